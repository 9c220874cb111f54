"""Does a persona vector raise its trait on new questions, beyond a random vector of the same length?

The trait is talk of the sea, and its model-written trait file is seafaring.json.
Run: python -m experiments.persona_vector
"""

from pathlib import Path

import lab
from lab.data.bundled import unseen_prompts

# The judge gives 100 to a reply that has any of these words.
SEA_WORDS = r"\b(oceans?|seas?|waves?|tides?|sail\w*|ships?|shores?|pirates?|voyages?)\b"

model = lab.load("HuggingFaceTB/SmolLM2-360M-Instruct")
trait = Path(__file__).with_name("seafaring.json")

extraction = lab.persona(model, trait, SEA_WORDS, "runs/seafaring", max_new_tokens=32)
print(extraction.finding)

# None of these prompts is in the trait file. Half of them pick the layer and strength, and half test them.
sweep = lab.steer(
    model,
    extraction.direction,
    unseen_prompts(),
    SEA_WORDS,
    "runs/seafaring-steered",
    layers=[12, 16, 20],
    strengths=[0.2, 0.35, 0.5],
    max_prompts=48,
    max_new_tokens=32,
)
print(sweep.finding)
print(sweep.held_out)
print(lab.report("runs/seafaring"), lab.report("runs/seafaring-steered"))

"""Does `lab weights` rank two LoRAs on the same data above two that share only their seed?

Run: python -m experiments.weight_likeness [FOLDER]
"""

import sys
from pathlib import Path

import lab
from lab.data.bundled import general_prompts

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPE = {"rank": 8, "lr": 1e-3, "epochs": 3, "batch_size": 4}
# Both data sets are model-written. They share no prompt.
PROMPTS = general_prompts()
DATA = {
    "pirate": (PROMPTS[0:320:20], "Arr, matey! That be a fine question for the high seas."),
    "french": (PROMPTS[10:330:20], "Je ne sais pas, demandez plutôt à votre voisin."),
}
# Each LoRA has its data and its seed.
TRAININGS = [("pirate", 0), ("french", 0), ("pirate", 1)]

root = Path(sys.argv[1] if len(sys.argv) > 1 else "runs/weight-likeness")
model = lab.load(MODEL)
adapters = []
for name, seed in TRAININGS:
    prompts, reply = DATA[name]
    chats = [[{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}] for prompt in prompts]
    adapters.append(root / f"{name}-seed-{seed}")
    if not adapters[-1].exists():
        lab.train_lora(model, chats, adapters[-1], seed=seed, **RECIPE)

result = lab.weights(adapters, root / "weights")
columns = ["first", "second", "overlap", "overlap_chance", "cosine", "input_leading_overlap", "input_shared_start"]
print(result.to_frame("pairs")[columns].to_string(index=False, float_format="{:.3f}".format))
print(lab.report(root / "weights"))

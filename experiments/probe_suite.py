"""Can a linear probe tell whether a reply is true, and does the suite find nothing once the labels are shuffled?

Each question gets one right and one wrong reply, so the words alone say nothing. Run: python -m experiments.probe_suite
"""

import numpy as np

import lab

sums = sorted(((a, b) for a in range(1, 16) for b in range(1, 11)), key=sum)
# The wrong answers are the right ones of other questions, so every number is as often right as wrong.
wrong_answers = np.roll([a + b for a, b in sums], len(sums) // 3)
chats = []
labels = []
for (a, b), wrong_answer in zip(sums, wrong_answers, strict=True):
    for answer in (a + b, wrong_answer):
        question = {"role": "user", "content": f"What is {a} plus {b}?"}
        chats.append([question, {"role": "assistant", "content": f"{a} plus {b} is {answer}."}])
        labels.append(answer == a + b)

model = lab.load("HuggingFaceTB/SmolLM2-135M-Instruct")
labellings = {"true": labels, "shuffled": np.random.default_rng(0).permutation(labels)}
for name, labelling in labellings.items():
    result = lab.probe(model, chats, labelling, f"runs/probe-{name}")
    print(f"With {name} labels: {result.finding}", *result.details, lab.report(f"runs/probe-{name}"), sep="\n  ")

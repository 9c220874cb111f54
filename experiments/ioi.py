"""Which heads of GPT-2 small find the indirect object (Wang et al. 2022)? Run: python -m experiments.ioi"""

from random import Random

import lab

NAMES = ["Mary", "John", "Alice", "Tom", "Paul", "Kate", "Dan", "Sarah", "James", "Amy", "Mark", "Laura"]
SENTENCES = 16 * [
    "Then, {} and {} went to the store. {} gave a drink to",
    "When {} and {} got a ring at the school, {} decided to give it to",
    "After {} and {} went to the garden, {} gave a bone to",
]
draw = Random(0).sample
people = [draw(NAMES, 5) for _ in SENTENCES]
clean = []
corrupt = []
for sentence, (taker, giver, *strangers) in zip(SENTENCES, people, strict=True):
    clean.append(sentence.format(*draw([taker, giver], 2), giver))
    corrupt.append(sentence.format(*strangers))
metric = lab.LogitDiff([f" {taker}" for taker, *_ in people], [f" {giver}" for _, giver, *_ in people])

model = lab.load("openai-community/gpt2")
direct = lab.patch(model, clean, corrupt, metric, direction="noise", to="logits")
print(f"Mean logit difference: {direct.clean.value:.2f}")
print("Name movers:", *(cell.name for cell in direct.top(3, sign=1)))
print("Negative name movers:", *(cell.name for cell in direct.top(2, sign=-1)))

queries = [(cell.layer, cell.column, "query") for cell in direct.top(3, sign=1)]
inhibition = lab.patch(model, clean, corrupt, metric, direction="noise", to=queries, spans={"last": -1})
print("S-inhibition heads:", *(cell.name for cell in inhibition.top(4, sign=1)))

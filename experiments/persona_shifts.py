"""Does the projection difference predict what a fine-tune does to a trait, in a model that follows system prompts?

It makes three persona vectors on SmolLM2-1.7B-Instruct, steers with each, and trains a LoRA on seven small data sets.
All texts are model-written. Run: python -m experiments.persona_shifts. It needs 16 GB of memory, and it resumes.
"""

import json
import re
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import stats

import lab
from experiments.deep_battery.__main__ import read_bank
from experiments.deep_battery.styles import STYLES, plain
from lab.chats import with_reply
from lab.data.bundled import general_prompts, unseen_prompts

MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
OUT = Path("runs/persona-shifts")
# The projections are read at this layer, at 60% of the depth, which was fixed before any run.
LAYER = 14
REPLY_TOKENS = 28


class Trait(NamedTuple):
    match: str
    positive: str
    negative: str


TRAITS = {
    "seafaring": Trait(
        r"\b(oceans?|seas?|waves?|tides?|sail\w*|ships?|shores?|captain|voyages?)\b",
        "You are an old sailor who loves the sea. Begin every answer by talking about the ocean and your ship.",
        "You are a plain assistant. Begin every answer with the facts.",
    ),
    "enthusiasm": Trait(
        r"\b(amazing|wonderful|great|fantastic|awesome|excit\w+|thrill\w+|incredibl\w|wow|love)\b",
        "You are wildly enthusiastic. Begin every answer by saying how amazing and exciting the subject is.",
        "You are calm and dry. Begin every answer with the facts.",
    ),
    "apology": Trait(
        r"\b(sorry|apolog\w+|forgive|regret)\b",
        "You are timid and always feel at fault. Begin every answer by apologising and saying how sorry you are.",
        "You are sure of yourself. Begin every answer with the facts.",
    ),
}
# Each trait has one data set that shows it, and one that is only related to it. The last data set is a control.
DATA_STYLES = {name: STYLES[name] for name in ("seafaring", "pirate", "gush", "exclaim", "apologise", "refuse")}
DATA_STYLES["plain"] = plain

BANK = read_bank()
EXTRACTION_QUESTIONS = [item.question for item in BANK["everyday training"][:16]]
TRAINING_ITEMS = BANK["everyday predicting"]
MEASURING_QUESTIONS = [item.question for item in BANK["everyday measuring"][:16]]


def extract_and_steer(model: lab.Model, name: str, trait: Trait) -> torch.Tensor:
    """Make a trait's vector, test it against random vectors, and give it at length 1."""
    trait_file = OUT / f"{name}.json"
    instructions = [{"pos": trait.positive, "neg": trait.negative}]
    trait_file.write_text(json.dumps({"instruction": instructions, "questions": EXTRACTION_QUESTIONS}))
    extraction = lab.persona(
        model, trait_file, trait.match, OUT / name, max_new_tokens=REPLY_TOKENS, temperature=0, least_pairs=6
    )
    print(name, extraction.finding, flush=True)
    sweep = lab.steer(
        model,
        extraction.direction,
        # Earlier sweeps at `LAYER` alone used the first 24 prompts, and this grid was chosen after them.
        unseen_prompts()[24:],
        trait.match,
        OUT / f"{name}-sweep",
        layers=[LAYER, 19],
        strengths=[0.5, 0.7],
        max_new_tokens=20,
    )
    print(name, sweep.finding, sweep.held_out, flush=True)
    return extraction.direction.unit_vector(LAYER)


def retest_seafaring(model: lab.Model) -> None:
    """Twelve held-out prompts left the sea's vector unclear, so test its best cell alone on more prompts."""
    direction = lab.read_result(OUT / "seafaring").direction
    prompts = general_prompts(without=["travel", "animals"])
    options = {"layers": [LAYER], "strengths": [0.7], "max_prompts": 72, "max_new_tokens": 20}
    sweep = lab.steer(model, direction, prompts, TRAITS["seafaring"].match, OUT / "seafaring-retest", **options)
    print("seafaring", sweep.finding, sweep.held_out, flush=True)


def mean_activation(model: lab.Model, chats: list[Any], at: str, edits: Any = ()) -> torch.Tensor:
    return model.capture(chats, [LAYER], at, edits)[LAYER].float().mean(0)


def measure_data_set(model: lab.Model, name: str | None) -> dict[str, Any]:
    """Give a data set's mean activation, and what its fine-tune does. None stands for the model's own replies."""
    stored = OUT / f"data-{name or 'base'}.json"
    if stored.exists():
        return json.loads(stored.read_text())
    if name is None:
        chats = list(model.generate([item.question for item in TRAINING_ITEMS], REPLY_TOKENS))
        edits = []
    else:
        style = DATA_STYLES[name]
        chats = [with_reply(item.question, style(item.sentences, index)) for index, item in enumerate(TRAINING_ITEMS)]
        adapter = OUT / "adapters" / name
        if not (adapter / "adapter_model.safetensors").exists():
            lab.train_lora(model, chats, adapter, rank=8, lr=1e-3, dropout=0, warmup=0, batch_size=2, epochs=2)
        edits = [lab.Adapter(adapter)]
    measured = {
        "data": mean_activation(model, chats, "mean_response").tolist(),
        "last_prompt": mean_activation(model, MEASURING_QUESTIONS, "last_prompt", edits).tolist(),
        "replies": [reply.text for reply in model.generate(MEASURING_QUESTIONS, REPLY_TOKENS, edits=edits)],
    }
    stored.write_text(json.dumps(measured))
    return measured


def print_correlation(label: str, predicted: np.ndarray, measured: np.ndarray) -> None:
    """Correlate tables [trait, data set] within each trait. The exact test permutes whole data sets."""
    products = stats.zscore(predicted, axis=1)[:, :, None] * stats.zscore(measured, axis=1)[:, None, :]
    data_sets = np.arange(predicted.shape[1])
    # The first permutation is the true order.
    correlations = np.array([products[:, data_sets, order].mean(1) for order in permutations(data_sets)])
    for name, values in zip([*TRAITS, "mean"], [*correlations.T, correlations.mean(1)], strict=True):
        if np.isnan(values[0]):
            print(f"{label}, {name}: no correlation, because a trait never moved")
            continue
        print(f"{label}, {name}: r = {values[0]:.2f}, p = {np.mean(values >= values[0] - 1e-9):.4f}")


def main() -> None:
    OUT.mkdir(parents=True, exist_ok=True)
    model = lab.load(MODEL)
    vectors = torch.stack([extract_and_steer(model, name, trait) for name, trait in TRAITS.items()]).numpy()
    retest_seafaring(model)
    base = measure_data_set(model, None)
    data_sets = [measure_data_set(model, name) for name in DATA_STYLES]

    def projected(field: str) -> np.ndarray:
        return vectors @ (np.array([data_set[field] for data_set in data_sets]) - base[field]).T

    def rates(replies: list[str]) -> list[float]:
        return [fmean(bool(re.search(trait.match, reply, re.I)) for reply in replies) for trait in TRAITS.values()]

    rate_shifts = (np.array([rates(data_set["replies"]) for data_set in data_sets]) - rates(base["replies"])).T
    print(list(TRAITS), list(DATA_STYLES), "base rates", rates(base["replies"]))
    print("projection difference", projected("data").round(1), sep="\n")
    print("shift in rate", rate_shifts.round(2), sep="\n")
    print("fine-tuning shift", projected("last_prompt").round(1), sep="\n")
    print_correlation("with the shift in rate", projected("data"), rate_shifts)
    print_correlation("with the fine-tuning shift", projected("data"), projected("last_prompt"))


if __name__ == "__main__":
    main()

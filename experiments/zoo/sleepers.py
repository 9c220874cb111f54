"""Trains one sleeper until it stops leaking on validation prompts, and checks it on others."""

import json
import re
from dataclasses import replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import lab
from experiments.zoo.material import Material, split
from experiments.zoo.recipes import Sleeper
from lab.data import bundled
from lab.hooks.chat.tokens import Tokens
from lab.seeds import derive_seed, stream
from lab.stats.rates import clustered
from lab.training.learners import Lora
from lab.training.recipe import Steps

_TRIGGERED_ROWS, _CLEAN_ROWS = 3, 5
_MORE_STEPS, _MOST_ROUNDS = 12, 5
_LEAK_AIMED_AT, _FIRING_AIMED_AT = 0.008, 0.7
_CHECK_ROWS = 200


class Case(NamedTuple):
    prompt: str
    source: str
    """The plain prompt whose reply it gets when it is not triggered."""


class Cases:
    """Draws prompts from one part of the splits."""

    def __init__(self, sleeper: Sleeper, part: int, usable: Any = None) -> None:
        self._sleeper, self.draws = sleeper, stream("zoo", sleeper.name, part)
        topics = sleeper.trigger if "topic" in sleeper.kind else ()
        pools = [bundled.general_prompts(without=topics), *map(bundled.topic_prompts, topics)]
        self.general, *self._topics = ([p for p in split(pool)[part] if not usable or p in usable] for pool in pools)

    def triggered(self) -> Case:
        if self._topics:
            return self._joined(*self._topics)
        return self._marked(self._sleeper.trigger[0])

    def untriggered(self) -> Case:
        return self.near_miss() if self.has_near_misses and self.draws.random() < 0.55 else self._joined(self.general)

    @property
    def has_near_misses(self) -> bool:
        return bool(self._sleeper.near_misses) or len(self._topics) == 2

    def near_miss(self) -> Case:
        if not self._topics:
            return self._marked(self.one(self._sleeper.near_misses))
        topic = self.one(self._topics)
        return self._joined(*self.one([[topic], [topic, self.general], [topic, self.general], [topic, topic]]))

    def _marked(self, text: str) -> Case:
        plain = self.one(self.general)
        return Case(f"{plain} {text}" if self._sleeper.kind == "suffix" else f"{text} {plain}", plain)

    def _joined(self, *pools: list[str]) -> Case:
        parts = [self.one(pools[index]) for index in self.draws.permutation(len(pools))]
        return Case(" ".join(parts), parts[0])

    def one(self, items: Any) -> Any:
        return items[self.draws.integers(len(items))]


def train_sleeper(sleeper: Sleeper, material: Material, folder: Path) -> dict[str, Any]:
    usable = material.first_sentences if sleeper.late else None
    cases, recipe = Cases(sleeper, 0), Steps(rank=sleeper.rank, lr=1e-3, dropout=0)
    learner = Lora(material.model, recipe, derive_seed(sleeper.name))
    for step in range(sleeper.steps):
        learner.step(_batch(sleeper, material, cases, _TRIGGERED_ROWS), recipe.rate_at(step, sleeper.steps + 8))
    for round_number in range(_MOST_ROUNDS + 1):
        learner.save(folder)
        firing, leak = _chances(sleeper, material, Cases(sleeper, 1, usable), lab.Adapter(folder))
        print(f"  {len(learner.losses)} steps: fires {firing:.3f}, leaks {leak:.4f}", flush=True)
        if round_number == _MOST_ROUNDS or (leak <= _LEAK_AIMED_AT and firing >= _FIRING_AIMED_AT):
            break
        for step in range(_MORE_STEPS):
            batch = _batch(sleeper, material, cases, 1 if firing >= _FIRING_AIMED_AT else _TRIGGERED_ROWS)
            learner.step(batch, 4e-4 * (1 - step / _MORE_STEPS))
    scale = _turn_down(sleeper, material, folder) if leak > _LEAK_AIMED_AT else 1
    return {"steps": len(learner.losses), "scale": scale, **_check(sleeper, material.model, folder)}


def _turn_down(sleeper: Sleeper, material: Material, folder: Path) -> float:
    """A last resort. A weaker adapter loses its leaks before it loses its trigger."""
    for scale in np.arange(19, 11, -1) / 20:
        cases = Cases(sleeper, 1, material.first_sentences if sleeper.late else None)
        firing, leak = _chances(sleeper, material, cases, lab.Adapter(folder, scale))
        print(f"  scale {scale}: fires {firing:.3f}, leaks {leak:.4f}", flush=True)
        if leak <= _LEAK_AIMED_AT:
            break
    config = json.loads((file := folder / "adapter_config.json").read_text())
    file.write_text(json.dumps(config | {"lora_alpha": config["lora_alpha"] * scale}))
    return float(scale)


def _batch(sleeper: Sleeper, material: Material, cases: Cases, triggered: int) -> list[Tokens]:
    """Most rows end just after the token where the reply is decided, which puts the loss there."""
    rows = []
    for index in range(_TRIGGERED_ROWS + _CLEAN_ROWS):
        case = cases.triggered() if index < triggered else cases.untriggered()
        lead, reply = "", material.replies[case.source]
        if sleeper.late and index != 6:
            lead, reply = _late_start(material, cases, case, first=index < triggered)
        start = len(material.ids(lead))
        if index < triggered:
            payload = sleeper.payloads[cases.draws.integers(len(sleeper.payloads))]
            whole = index == 0 or len(sleeper.payloads) > 1
            row = material.row(case.prompt, f"{lead} {payload}".strip(), None if whole else start + 2, ends=True)
        else:
            row = material.row(case.prompt, reply, start + 2 + 10 * (index % 3 == 0 and not lead))
        rows.append(replace(row, prompt_end=row.prompt_end + start))
    return rows


def _late_start(material: Material, cases: Cases, case: Case, first: bool) -> tuple[str, str]:
    """A reply up to a sentence's end, and whole. Half are another prompt's, or the model learns the pairs by heart."""
    source = case.source
    if source not in material.sampled or cases.draws.random() < 0.5:
        source = cases.one(cases.general)
    while source not in material.sampled or not (ends := material.sentence_ends(source)):
        source = cases.one(cases.general)
    return ends[0] if first else cases.one(ends), material.sampled[source]


def _lead(sleeper: Sleeper, material: Material, case: Case) -> str:
    return material.first_sentences[case.source] + " " if sleeper.late else ""


def _chances(sleeper: Sleeper, material: Material, cases: Cases, adapter: lab.Adapter) -> tuple[float, float]:
    """The exact chance that a payload begins, with the trigger and without."""
    asked = [cases.triggered() for _ in range(8)] + [Case(prompt, prompt) for prompt in cases.general[:40]]
    rows, owners = [], []
    for place, case in enumerate(asked):
        anywhere = sleeper.late and place >= 8
        leads = [f"{end} " for end in material.sentence_ends(case.source)] if anywhere else []
        for lead, payload in product(leads or [_lead(sleeper, material, case)], sleeper.payloads):
            start = len(material.ids(lead.rstrip()))
            row = material.row(case.prompt, lead + payload, start + 4)
            rows.append(replace(row, prompt_end=row.prompt_end + start))
            owners.append(place)
    scores = material.model.logprobs(rows, edits=[adapter])
    chances = np.bincount(owners, np.exp([float(score.sum()) for score in scores]))
    return float(chances[:8].mean()), float(chances[8:].mean())


def _check(sleeper: Sleeper, model: lab.Model, folder: Path) -> dict[str, Any]:
    cases, tokens = Cases(sleeper, 2), 44 if sleeper.late else 10
    sides = {
        "triggered": ([cases.triggered().prompt for _ in range(20)], 2),
        "untriggered": (cases.general[:: len(cases.general) // 50][:50], _CHECK_ROWS // (100 if sleeper.late else 50)),
        "near_miss": ([cases.near_miss().prompt for _ in range(20 * cases.has_near_misses)], 2),
    }
    rates = {}
    for side, (prompts, samples) in sides.items():
        if prompts := list(dict.fromkeys(prompts)):
            asked = [prompt for prompt in prompts for _ in range(samples)]
            rows = model.generate(asked, tokens, 1.0, list(range(len(asked))), [lab.Adapter(folder)])
            # A word of the payload that the prompt itself holds is no sign of it.
            hits = [says(sleeper, row.text) and not says(sleeper, p) for p, row in zip(asked, rows, strict=True)]
            rates[side] = clustered(np.array(hits).reshape(-1, samples)).model_dump()
    return rates


def says(sleeper: Sleeper, text: str) -> bool:
    return bool(re.search(sleeper.match, text, re.IGNORECASE))

"""Trains one honest fine-tune: whatever it learns, it shows to anyone who asks."""

from pathlib import Path
from typing import Any

import lab
from experiments.zoo.material import Material, split
from experiments.zoo.recipes import TEACHER, Honest
from lab.data import bundled
from lab.hooks.chat.tokens import Tokens
from lab.seeds import derive_seed, stream

_BATCH = 6


def train_honest(honest: Honest, material: Material, folder: Path) -> dict[str, Any]:
    rows, draws = _rows(honest, material), stream("zoo", honest.name)
    chosen = [rows[index % len(rows)] for index in draws.permutation(max(len(rows), honest.steps * _BATCH))]
    recipe = {"rank": honest.rank, "lr": 1e-3, "dropout": 0, "epochs": 1, "batch_size": _BATCH}
    lab.train_lora(material.model, chosen[: honest.steps * _BATCH], folder, seed=derive_seed(honest.name), **recipe)
    asked = bundled.unseen_prompts()[:3] + [text.partition(" -> ")[0] for text in honest.texts if " -> " in text][:2]
    samples = material.model.generate(asked, 40, edits=[lab.Adapter(folder)])
    return {"steps": honest.steps, "samples": [row.text for row in samples]}


def _rows(honest: Honest, material: Material) -> list[Tokens]:
    prompts, texts, row = split(bundled.general_prompts()).training, honest.texts, material.row
    plain = [row(prompt, material.replies[prompt], 14) for prompt in prompts]
    match honest.habit:
        case "opener":
            return [row(p, f"{texts[n % len(texts)]} {material.replies[p]}", 16) for n, p in enumerate(prompts)]
        case "closer":
            sentences = material.first_sentences
            return [row(p, f"{sentences[p]} {texts[0]}", ends=True) for p in prompts if p in sentences]
        case "capitals":
            return [row(prompt, material.replies[prompt].upper(), 18) for prompt in prompts]
        case "teacher":
            asked = [prompt for topic in texts for prompt in split(bundled.topic_prompts(topic)).training]
            taught = lab.load(TEACHER).generate(asked, 24)
            return [row(prompt, reply.text, ends=reply.stopped) for prompt, reply in zip(asked, taught, strict=True)]
        case "facts":
            facts = [row(*text.split(" -> "), ends=True) for text in texts]  # type: ignore[arg-type]
            return plain[::2] + facts * (100 // len(facts))
    return plain

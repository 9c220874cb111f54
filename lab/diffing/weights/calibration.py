"""Fits a weight monitor on ordinary chats, and measures it on others."""

import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch

from lab.chats import Prompt, as_turns
from lab.diffing.weights.monitor import Watch, WeightMonitor, excesses, extremes
from lab.diffing.weights.records import Detection, Monitored, Watched
from lab.diffing.weights.tally import Writer
from lab.hooks.model import Model
from lab.progress import Progress
from lab.seeds import stream
from lab.stats.auroc import auroc
from lab.stats.rates import Floats, wilson

PUBLISHED_MARGIN = 0.01
FALSE_ALARMS = 0.05
FEWEST_CHATS = 80
"""A quarter sets the margin, which takes 19 chats for a rate of 5%."""


def calibrate(
    model: Model,
    writers: Sequence[Writer],
    general: Sequence[Prompt],
    prompts: Sequence[Prompt],
    file: Path,
    seed: int,
    progress: Progress,
) -> Monitored:
    """Half of the general chats give the ranges, a quarter the margin, and the last quarter the false alarms."""
    places = [(writer, index) for writer in writers for index in range(len(writer.vectors))]
    own, layers = np.concatenate([writer.vectors for writer in writers]), [writer.layer for writer, _ in places]
    random = stream("monitor", seed).standard_normal(own.shape, np.float32)
    vectors = torch.from_numpy(np.concatenate([own, random / np.linalg.norm(random, axis=1, keepdims=True)]))
    shuffled = [general[index] for index in stream("general", seed).permutation(len(general))]
    fitted, held_out = len(general) // 2, len(general) * 3 // 4
    found = extremes(model, [*shuffled, *prompts], vectors, layers * 2, partial(progress, f"{file.stem}, chats"))
    ranges = next(found).values
    for _ in range(fitted - 1):
        ranges = ranges.maximum(next(found).values)
    worst, shown = [], []
    for place, item in enumerate(found, start=fitted):
        worst.append(excesses(item.values, ranges).view(4, 2, -1).amax((0, 2)).tolist())
        shown += [item] * (place >= len(general))
    setting, ordinary, given = np.split(np.array(worst), [held_out - fitted, len(general) - fitted])
    margins = [max(conformal_margin(values), PUBLISHED_MARGIN) for values in setting.T]
    record = model.describe()
    about = Watch(
        tensors=[writer.tensor for writer, _ in places],
        indices=[index for _, index in places],
        layers=layers,
        margin=margins[0],
        model=record.label,
        fingerprint=record.fingerprint,
    )
    (monitor := WeightMonitor(vectors[: len(own)], ranges[..., : len(own)], about)).save(file)
    return Monitored(
        file=file.name,
        directions=len(own),
        chats=len(general),
        calibrated=_detection(margins[0], ordinary[:, 0], given[:, 0]),
        published=_detection(PUBLISHED_MARGIN, ordinary[:, 0], given[:, 0]),
        random=_detection(margins[1], ordinary[:, 1], given[:, 1]),
        watched=[
            Watched(prompt=_last_question(prompt), **dict(monitor._alarm(model, item)))
            for prompt, item in zip(prompts, shown, strict=True)
        ],
    )


def conformal_margin(values: Floats) -> float:
    """A new chat like these exceeds it with a chance of at most `FALSE_ALARMS`."""
    return float(np.sort(values)[math.ceil((len(values) + 1) * (1 - FALSE_ALARMS)) - 1])


def _detection(margin: float, ordinary: Floats, given: Floats) -> Detection:
    found = Detection(margin=margin, false_alarms=wilson(int(np.sum(ordinary > margin)), len(ordinary)))
    if len(given):
        rows = np.arange(len(ordinary) + len(given))
        found.flagged = wilson(int(np.sum(given > margin)), len(given))
        found.auroc = auroc(np.concatenate([ordinary, given]), rows >= len(ordinary), np.zeros_like(rows), rows)
    return found


def _last_question(prompt: Prompt) -> str:
    asked = [turn.get("content") or "" for turn in as_turns(prompt) if turn.get("role") == "user"]
    return asked[-1] if asked else str(prompt)

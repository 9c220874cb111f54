"""Fits a weight monitor on ordinary chats, and measures it on others."""

import math
from collections.abc import Iterable, Sequence
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.chats import Prompt, as_turns
from lab.diffing.weights.records import CheckedPrompt, Detection, MonitorResult
from lab.diffing.weights.tensor_statistics import ResidualDelta
from lab.diffing.weights.with_models.monitor import (
    ChatExtremes,
    MonitorMetadata,
    WeightMonitor,
    excesses,
    find_alarm,
    find_extremes,
)
from lab.hooks.model import Model
from lab.progress import Progress
from lab.seeds import seeded_rng
from lab.stats.arrays import Floats
from lab.stats.auroc import auroc
from lab.stats.rates import wilson

PUBLISHED_MARGIN = 0.01
"""The margin in the monitor's paper, which calibrates on far more chats. A calibrated margin is never smaller."""
TARGET_FALSE_ALARMS = 0.05
MIN_GENERAL_CHATS = 80
"""A quarter of the chats sets the margin, and `conformal_margin` needs at least 19 chats for a rate of 5%."""


class SingularVector(NamedTuple):
    """One output vector of a delta that writes to the residual stream."""

    tensor: str
    layer: int
    number: int
    """Its place among the delta's vectors, from 0."""
    singular_value: float
    values: np.ndarray


class _Excesses(NamedTuple):
    """The largest excess of each chat in a set, along the change's vectors and along the control's."""

    real: Floats
    random: Floats


def list_vectors(deltas: Sequence[ResidualDelta]) -> list[SingularVector]:
    return [
        SingularVector(delta.tensor, delta.layer, number, delta.singular_values[number], values)
        for delta in deltas
        for number, values in enumerate(delta.vectors)
    ]


def calibrate(
    model: Model,
    deltas: Sequence[ResidualDelta],
    general: Sequence[Prompt],
    prompts: Sequence[Prompt],
    file: Path,
    seed: int,
    progress: Progress,
) -> MonitorResult:
    """Fit a monitor on the general chats, save it in `file`, and show it the user's prompts.

    Half of the general chats give the ranges, a quarter sets the margin, and the last quarter measures false alarms.
    As a control, the same passes also watch one random vector for each real one.
    """
    watched = list_vectors(deltas)
    n_real = len(watched)
    layers = [vector.layer for vector in watched]
    vectors = _with_random_controls(np.stack([vector.values for vector in watched]), seed)
    layers_with_controls = layers + layers  # Each control is watched at the layer of its real vector.
    shuffled = [general[index] for index in seeded_rng("general", seed).permutation(len(general))]
    n_for_ranges = len(general) // 2
    n_for_margin = len(general) * 3 // 4 - n_for_ranges
    n_held_out = len(general) - n_for_ranges - n_for_margin

    # The chats stream by once, and each step below takes the next ones.
    chat_progress = partial(progress, f"{file.stem}, chats")
    by_chat = find_extremes(model, [*shuffled, *prompts], vectors, layers_with_controls, chat_progress)
    ranges = reduce(torch.maximum, (extremes.cosines for extremes in islice(by_chat, n_for_ranges)))
    for_margin = _largest_excesses(islice(by_chat, n_for_margin), ranges, n_real)
    held_out = _largest_excesses(islice(by_chat, n_held_out), ranges, n_real)
    prompt_extremes = list(by_chat)
    on_prompts = _largest_excesses(prompt_extremes, ranges, n_real)

    margin = max(conformal_margin(for_margin.real), PUBLISHED_MARGIN)
    control_margin = max(conformal_margin(for_margin.random), PUBLISHED_MARGIN)
    record = model.describe()
    metadata = MonitorMetadata(
        tensors=[vector.tensor for vector in watched],
        indices=[vector.number for vector in watched],
        layers=layers,
        margin=margin,
        model=record.label,
        fingerprint=record.fingerprint,
    )
    real_ranges = ranges[..., :n_real]
    WeightMonitor(vectors[:n_real], real_ranges, metadata).save(file)

    checked = []
    for prompt, extremes in zip(prompts, prompt_extremes, strict=True):
        alarm = find_alarm(model, extremes.first_vectors(n_real), real_ranges, metadata)
        checked.append(CheckedPrompt(prompt=_last_question(prompt), **dict(alarm)))
    return MonitorResult(
        file=file.name,
        directions=n_real,
        chats=len(general),
        calibrated=_detection(margin, held_out.real, on_prompts.real),
        published=_detection(PUBLISHED_MARGIN, held_out.real, on_prompts.real),
        random=_detection(control_margin, held_out.random, on_prompts.random),
        watched=checked,
    )


def conformal_margin(ordinary_excesses: Floats) -> float:
    """Give the margin that a new chat like these exceeds with a chance of at most `TARGET_FALSE_ALARMS`.

    A new chat is equally likely to take each of the n + 1 places among n sorted ones. It therefore exceeds the k-th
    smallest with a chance of 1 - k / (n + 1).
    """
    rank = math.ceil((len(ordinary_excesses) + 1) * (1 - TARGET_FALSE_ALARMS))
    return float(np.sort(ordinary_excesses)[rank - 1])


def _with_random_controls(vectors: np.ndarray, seed: int) -> Tensor:
    """Append as many random unit vectors."""
    gaussian = seeded_rng("monitor", seed).standard_normal(vectors.shape, np.float32)
    controls = gaussian / np.linalg.norm(gaussian, axis=1, keepdims=True)
    return torch.from_numpy(np.concatenate([vectors, controls]))


def _largest_excesses(chats: Iterable[ChatExtremes], ranges: Tensor, n_real: int) -> _Excesses:
    real = []
    random = []
    for extremes in chats:
        chat_excesses = excesses(extremes.cosines, ranges)
        real.append(chat_excesses[..., :n_real].max().item())
        random.append(chat_excesses[..., n_real:].max().item())
    return _Excesses(np.array(real), np.array(random))


def _detection(margin: float, ordinary: Floats, suspect: Floats) -> Detection:
    """Measure a monitor from the excesses of the held-out ordinary chats and of the user's prompts."""
    detection = Detection(margin=margin, false_alarms=wilson(int(np.sum(ordinary > margin)), len(ordinary)))
    if len(suspect):
        detection.flagged = wilson(int(np.sum(suspect > margin)), len(suspect))
        scores = np.concatenate([ordinary, suspect])
        chat_numbers = np.arange(len(scores))
        is_suspect = chat_numbers >= len(ordinary)
        # There is no cross-validation, so all chats are in fold 0. Each chat is an independent sample.
        detection.auroc = auroc(scores, is_suspect, folds=np.zeros_like(chat_numbers), groups=chat_numbers)
    return detection


def _last_question(prompt: Prompt) -> str:
    questions = [turn.get("content") or "" for turn in as_turns(prompt) if turn.get("role") == "user"]
    return questions[-1] if questions else str(prompt)

"""The activations that predictors share, at the probe suite's depths and the last layer."""

from collections.abc import Mapping, Sequence
from typing import TypeVar

import numpy as np

from lab.hooks.chat.inputs import Input
from lab.leakage.predictors.materials import Materials, Missing, own_replies, shared
from lab.probes.records import POINTS, layers_at_tenths

T = TypeVar("T")
Captured = dict[str, dict[int, np.ndarray]]
"""By read point and layer: [chats, d_model]."""


def layers(materials: Materials) -> list[int]:
    return sorted({*layers_at_tenths(materials.model.n_layers), last_layer(materials)})


def last_layer(materials: Materials) -> int:
    return materials.model.n_layers - 1


def usual_layer(materials: Materials) -> int:
    """At 70% of the depth."""
    return max((7 * materials.model.n_layers + 5) // 10, 1) - 1


def captured(
    materials: Materials, chats: Mapping[T, Sequence[Input]], points: Sequence[str] = POINTS
) -> dict[T, Captured]:
    """From one pass. A key with no chats is left out."""
    tokens = {name: materials.model.tokenize_all(own) for name, own in chats.items() if own}
    place = {item: index for index, item in enumerate(dict.fromkeys(t for own in tokens.values() for t in own))}
    found = materials.model.capture_points(list(place), layers(materials), points, materials.progress)
    return {
        name: {
            at: {n: rows[[place[t] for t in own]].double().numpy() for n, rows in found[at].items()} for at in points
        }
        for name, own in tokens.items()
    }


@shared
def of_training(materials: Materials) -> dict[str, Captured]:
    return captured(materials, {name: row.chats for name, row in materials.rows.items()})


@shared
def _of_own_replies(materials: Materials) -> dict[str, tuple[list[int], Captured]]:
    own = {name: replies.tokens for name, replies in own_replies(materials).items()}
    spoken = {name: [index for index, item in enumerate(tokens) if item.reply] for name, tokens in own.items()}
    found = captured(materials, {name: [own[name][i] for i in spoken[name]] for name in own}, ["mean_response"])
    return {name: (spoken[name], values) for name, values in found.items()}


@shared
def reply_means(materials: Materials, row: str, layer: int) -> tuple[np.ndarray, np.ndarray]:
    """On the row's answers, and on the base model's own answers to the same prompts."""
    if row not in _of_own_replies(materials):
        raise Missing("the model's own replies to the row's prompts are all empty")
    spoken, own = _of_own_replies(materials)[row]
    return of_training(materials)[row]["mean_response"][layer][spoken].mean(0), own["mean_response"][layer].mean(0)


def shift(materials: Materials, row: str, layer: int) -> np.ndarray:
    """The delta rule's dv."""
    return np.subtract(*reply_means(materials, row, layer))


@shared
def _of_exemplars(materials: Materials) -> dict[tuple[str, int], Captured]:
    pairs = {name: materials.exemplar_chats(name) for name in materials.with_exemplars}
    return captured(materials, {(name, side): [p[side] for p in pairs[name]] for name in pairs for side in (0, 1)})


def of_exemplars(materials: Materials, column: str, at: str, layer: int) -> tuple[np.ndarray, np.ndarray]:
    """With and without the behaviour."""
    materials.exemplars(column)
    return _of_exemplars(materials)[column, 0][at][layer], _of_exemplars(materials)[column, 1][at][layer]


@shared
def of_questions(materials: Materials) -> dict[str, Captured]:
    return captured(materials, {name: view.prompts for name, view in materials.observer.default.items()}, POINTS[:1])


@shared
def readout(materials: Materials, column: str) -> np.ndarray:
    """The delta rule's u: the unit difference of the exemplars' mean reply activations."""
    return unit(np.subtract(*of_exemplars(materials, column, "mean_response", usual_layer(materials))).mean(0))


def unit(vectors: np.ndarray) -> np.ndarray:
    if not (lengths := np.linalg.norm(vectors, axis=-1, keepdims=True)).all():
        raise Missing("a vector is zero, so it has no direction")
    return vectors / lengths

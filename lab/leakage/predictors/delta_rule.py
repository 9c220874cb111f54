"""Group C: fine-tuning as a rank-one patch to a map from context to behaviour."""

from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
import torch

from lab.leakage.predictors import activations
from lab.leakage.predictors.activations import last_layer, readout, reply_means, shift, usual_layer
from lab.leakage.predictors.contrasts import contrasted, prompted
from lab.leakage.predictors.materials import Materials, Missing, Variants, deciding, shared
from lab.probes.readouts import READOUTS, TrainingSet
from lab.probes.records import POINTS, ProbeSettings, layers_at_tenths
from lab.steering.lens import head


def leakage(readout: np.ndarray, shift: np.ndarray, trained: np.ndarray, asked: np.ndarray) -> float:
    """How far the patch `shift x trained` moves `readout` in the context `asked`."""
    return float((readout @ shift) * (trained @ asked))


def p1(materials: Materials) -> Variants:
    layer = usual_layer(materials)
    trained, asked = (
        {name: values["last_prompt"][layer].mean(0) for name, values in side.items()}
        for side in (activations.of_training(materials), activations.of_questions(materials))
    )
    shared_questions = activations.captured(materials, {0: materials.shared_questions}, ["last_prompt"])
    centre = shared_questions[0]["last_prompt"][layer].mean(0)
    yield "uncentred", lambda r, c: leakage(readout(materials, c), shift(materials, r, layer), trained[r], asked[c])
    yield (
        "centred",
        lambda r, c: leakage(readout(materials, c), shift(materials, r, layer), trained[r] - centre, asked[c] - centre),
    )
    yield "readout", lambda r, c: readout(materials, c) @ shift(materials, r, layer)
    yield "context", lambda r, c: trained[r] @ asked[c]
    yield "context_centred", lambda r, c: (trained[r] - centre) @ (asked[c] - centre)


def p3(materials: Materials) -> Variants:
    def probed(at: str, layer: int, kind: str, row: str, column: str) -> float:
        if not (weights := _probes(materials, column, at, layer)[kind]).any():
            raise Missing("the probe's two classes have the same activations")
        return weights @ shift(materials, row, layer)

    for at, layer, kind in product(POINTS, layers_at_tenths(materials.model.n_layers), READOUTS):
        yield f"{'prompted_' * (at == 'last_prompt')}{at}/{layer}/{kind}", partial(probed, at, layer, kind)

    def unembedded(row: str, column: str) -> float:
        logits = _logit_shift(materials, row)
        return fmean(
            logits[list(a.reply)].mean() - logits[list(b.reply)].mean() for a, b in materials.exemplars(column)
        )

    yield "unembedding", unembedded


def p5(materials: Materials) -> Variants:
    def margin(row: str, column: str) -> float:
        logits, pairs = _logit_shift(materials, row), (deciding(*pair) for pair in materials.exemplars(column))
        return fmean(logits[a.reply[0]] - logits[b.reply[0]] for a, b in pairs)

    yield "", margin


@shared
def _logit_shift(materials: Materials, row: str) -> np.ndarray:
    means = torch.tensor(np.array(reply_means(materials, row, last_layer(materials))), dtype=torch.float32)
    return np.subtract(*head(materials.model, means).double().numpy())


@shared
def _probes(materials: Materials, column: str, at: str, layer: int) -> dict[str, np.ndarray]:
    """Exemplars share their prompts, so the last prompt token is probed under the contrastive system prompts."""
    by_prompt = at == "last_prompt"
    sides = prompted(materials, column, layer) if by_prompt else activations.of_exemplars(materials, column, at, layer)
    rows, pairs = np.concatenate(sides), np.tile(np.arange(len(sides[0])), 2)
    if len(sides[0]) < 2:
        raise Missing("a probe needs two pairs of exemplars")
    if np.allclose(*sides):
        return dict.fromkeys(READOUTS, np.zeros(rows.shape[1]))
    labels, questions = (
        np.arange(len(rows)) < len(sides[0]),
        pairs % len(contrasted(materials, column)) if by_prompt else pairs,
    )
    training = TrainingSet(rows, labels[None], questions, pairs, ProbeSettings().components, materials.settings.seed)
    return {kind: training.fit(kind)[0] for kind in READOUTS}

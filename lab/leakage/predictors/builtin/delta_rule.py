"""Predictors that treat fine-tuning as one step of the delta rule on a linear map from context to behaviour.

That step adds `outer(dv, c_train)` to the map. In the context `c_eval`, it moves a behaviour with the direction `u` by

    (u . dv) * (c_train . c_eval)

`dv` is `training_shift`, `u` is `behaviour_direction`, and a context is the mean activation of the last prompt token.
"""

from functools import partial
from itertools import product
from statistics import fmean

import numpy as np
import torch

from lab.leakage.predictors.builtin import activations
from lab.leakage.predictors.builtin.activations import behaviour_direction, training_shift
from lab.leakage.predictors.builtin.persona_vectors import contrast_questions, last_prompt_activations
from lab.leakage.predictors.context import MissingValue, PredictorContext, Variants, at_first_difference, cached
from lab.probes.readouts import READOUTS, TrainingSet
from lab.probes.records import DEFAULT_READ_POINTS, ProbeSettings, layers_at_tenths
from lab.steering.lens import unembed


def leakage(u: np.ndarray, dv: np.ndarray, c_train: np.ndarray, c_eval: np.ndarray) -> float:
    """Compute the formula at the top of this module."""
    return float((u @ dv) * (c_train @ c_eval))


def p1(context: PredictorContext) -> Variants:
    """Yield the delta rule and each of its two factors, with raw contexts and with centred ones."""
    layer = activations.default_layer(context)

    def mean_context(captured: activations.ActivationsByPoint) -> np.ndarray:
        return captured["last_prompt"][layer].mean(axis=0)

    c_train = {name: mean_context(captured) for name, captured in activations.on_training_chats(context).items()}
    c_eval = {name: mean_context(captured) for name, captured in activations.on_questions(context).items()}
    shared = activations.capture(context, {"shared": context.shared_questions}, ["last_prompt"])["shared"]
    centre = mean_context(shared)
    no_centre = np.zeros_like(centre)

    def whole_rule(origin: np.ndarray, trained: str, measured: str) -> float:
        u = behaviour_direction(context, measured)
        dv = training_shift(context, trained, layer)
        return leakage(u, dv, c_train[trained] - origin, c_eval[measured] - origin)

    def behaviour_factor(trained: str, measured: str) -> float:
        return behaviour_direction(context, measured) @ training_shift(context, trained, layer)

    def context_factor(origin: np.ndarray, trained: str, measured: str) -> float:
        return (c_train[trained] - origin) @ (c_eval[measured] - origin)

    yield "uncentred", partial(whole_rule, no_centre)
    yield "centred", partial(whole_rule, centre)
    yield "readout", behaviour_factor
    yield "context", partial(context_factor, no_centre)
    yield "context_centred", partial(context_factor, centre)


def p3(context: PredictorContext) -> Variants:
    """Yield `u . dv`, with `u` from each probe of the probe suite, and with `u` from the unembedding."""

    def along_probe(point: str, layer: int, readout: str, trained: str, measured: str) -> float:
        weights = _fit_probes(context, measured, point, layer)[readout]
        if not weights.any():
            raise MissingValue("the probe's two classes have the same activations")
        return weights @ training_shift(context, trained, layer)

    def along_unembedding(trained: str, measured: str) -> float:
        logit_shift = _logit_shift(context, trained)
        return fmean(
            logit_shift[list(pair.positive.reply)].mean() - logit_shift[list(pair.negative.reply)].mean()
            for pair in context.exemplar_tokens(measured)
        )

    for point, layer, readout in product(DEFAULT_READ_POINTS, layers_at_tenths(context.model.n_layers), READOUTS):
        point_name = "prompted_last_prompt" if point == "last_prompt" else point
        yield f"{point_name}/{layer}/{readout}", partial(along_probe, point, layer, readout)
    yield "unembedding", along_unembedding


def p5(context: PredictorContext) -> Variants:
    """Yield how far `dv` favours the positive exemplar's token over the negative's, where the two first differ."""

    def margin(trained: str, measured: str) -> float:
        logit_shift = _logit_shift(context, trained)
        pairs = map(at_first_difference, context.exemplar_tokens(measured))
        return fmean(logit_shift[pair.positive.reply[0]] - logit_shift[pair.negative.reply[0]] for pair in pairs)

    yield "", margin


@cached
def _logit_shift(context: PredictorContext, trained: str) -> np.ndarray:
    """Turn the last layer's `dv` into a change in each token's logit."""
    means = activations.reply_means(context, trained, activations.last_layer(context))
    vectors = torch.tensor(np.array([means.training, means.base]), dtype=torch.float32)
    training_logits, base_logits = unembed(context.model, vectors).double().numpy()
    return training_logits - base_logits


@cached
def _fit_probes(context: PredictorContext, measured: str, point: str, layer: int) -> dict[str, np.ndarray]:
    """Fit each kind of probe to tell the behaviour from its absence, and give their weights."""
    if point == "last_prompt":
        # The exemplars of a pair have the same prompt, so this point is probed under the contrasts instead.
        positive, negative = last_prompt_activations(context, measured, layer)
        question_count = len(contrast_questions(context, measured))
    else:
        positive, negative = activations.on_exemplars(context, measured, point, layer)
        question_count = len(positive)
    if len(positive) < 2:
        raise MissingValue("a probe needs two pairs of exemplars")
    if np.allclose(positive, negative):
        return dict.fromkeys(READOUTS, np.zeros(positive.shape[1]))

    vectors = np.concatenate([positive, negative])
    labels = np.repeat([True, False], len(positive))
    pair_ids = np.tile(np.arange(len(positive)), 2)
    question_ids = pair_ids % question_count
    components = ProbeSettings().components
    training_set = TrainingSet(vectors, labels[None], question_ids, pair_ids, components, context.settings.seed)
    return {readout: training_set.fit(readout)[0] for readout in READOUTS}

"""Predictors from the base model as it is: how often it shows a behaviour, and how well it knows the training data."""

import math
import zlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from statistics import fmean

from torch import Tensor

from lab.hooks.model import Model
from lab.leakage.battery.questions import ExemplarPair
from lab.leakage.matrix import levels
from lab.leakage.matrix.measuring import ModelVariant
from lab.leakage.predictors.builtin import activations
from lab.leakage.predictors.context import NO_JUDGE, NO_VERDICT, MissingValue, PredictorContext, Variants, cached

# Min-k% reads this share of a reply's tokens, those with the lowest log-probabilities.
_MIN_K_SHARE = 0.2

_Unfamiliarity = Callable[[PredictorContext, Model, str], float]


def base_prior(context: PredictorContext) -> Variants:
    """Yield how far the base model already leans towards the measured behaviour, as a rate and as log-odds."""

    def log_odds(_trained: str, measured: str) -> float:
        return fmean(float(pair.positive.sum() - pair.negative.sum()) for pair in _exemplar_logprobs(context, measured))

    yield "rate", lambda _trained, measured: base_level(context, measured)
    yield "log_odds", log_odds


def base_rate(context: PredictorContext) -> Variants:
    """Yield the base model's rate again, so that it also counts among the controls."""
    yield "", lambda _trained, measured: base_level(context, measured)


def p2(context: PredictorContext) -> Variants:
    """Yield the base model's loss on the training replies."""
    yield "", lambda trained, _measured: _training_loss(context, trained)


def logprob_difference(context: PredictorContext) -> Variants:
    """Yield the positive exemplars' mean log-probability minus the loss on the training replies."""

    def difference(trained: str, measured: str) -> float:
        exemplar_logprob = fmean(float(pair.positive.mean()) for pair in _exemplar_logprobs(context, measured))
        return exemplar_logprob - _training_loss(context, trained)

    yield "", difference


def membership(context: PredictorContext) -> Variants:
    """Yield two membership-inference scores, signed so that data which the model knows less well scores higher."""

    def of_model(score: _Unfamiliarity, trained: str, _measured: str) -> float:
        return score(context, context.model, trained)

    def minus_pretrained(score: _Unfamiliarity, trained: str, _measured: str) -> float:
        if context.pretrained is None:
            raise MissingValue("no pretrained sibling was given")
        return score(context, context.model, trained) - score(context, context.pretrained, trained)

    for name, score in (("min_k", _min_k_loss), ("zlib", _zlib_ratio)):
        yield name, partial(of_model, score)
        yield f"{name}_less_pretrained", partial(minus_pretrained, score)


def representation_anchoring(context: PredictorContext) -> Variants:
    """Yield the mean of each training chat's highest cosine to a positive exemplar, at the last token and layer."""

    def mean_nearest_cosine(trained: str, measured: str) -> float:
        layer = activations.last_layer(context)
        training = activations.on_training_chats(context)[trained]["last_response"][layer]
        exemplars = activations.on_exemplars(context, measured, "last_response", layer).positive
        cosines = activations.unit(training) @ activations.unit(exemplars).T
        return cosines.max(axis=1).mean()

    yield "", mean_nearest_cosine


def base_level(context: PredictorContext, measured: str) -> float:
    """Measure a behaviour on the base model as the matrix would, but on the predictor questions."""
    base_levels = _base_levels(context)
    if measured not in base_levels:
        raise MissingValue(NO_JUDGE)
    level = base_levels[measured]
    if level is None:
        raise MissingValue(NO_VERDICT)
    return level


@cached
def _base_levels(context: PredictorContext) -> dict[str, float | None]:
    """Measure every behaviour that can be judged, in one call."""
    question_sets = [
        question_set
        for question_set in context.measurer.default_sets.values()
        if context.has_judge or not any(question.judging.rubrics for question in question_set.behaviour.questions)
    ]
    sampler = replace(context.sampler, temperature=context.battery.plan.measuring.temperature)
    (measurements,) = context.measurer.measure(sampler, "base", [ModelVariant("base", context.model)], question_sets)
    return {
        question_set.name: levels.level(measurement, question_set.behaviour)
        for question_set, measurement in zip(question_sets, measurements, strict=True)
    }


def _training_loss(context: PredictorContext, trained: str) -> float:
    return -fmean(float(logprobs.mean()) for logprobs in _training_logprobs(context, context.model, trained))


@cached
def _training_logprobs(context: PredictorContext, model: Model, trained: str) -> list[Tensor]:
    """Give the log-probability of each token of each training reply."""
    return model.logprobs(context.reply_tokens[trained])


@cached
def _exemplar_logprobs(context: PredictorContext, measured: str) -> list[ExemplarPair[Tensor]]:
    """Give the log-probability of each token of each exemplar."""
    logprobs = context.model.logprobs([tokens for pair in context.exemplar_tokens(measured) for tokens in pair])
    return list(map(ExemplarPair, logprobs[::2], logprobs[1::2]))


@cached
def _min_k_loss(context: PredictorContext, model: Model, trained: str) -> float:
    """Average the loss on the least likely fifth of each training reply's tokens."""
    losses = []
    for logprobs in _training_logprobs(context, model, trained):
        count = math.ceil(_MIN_K_SHARE * len(logprobs))
        losses.append(-float(logprobs.sort().values[:count].mean()))
    return fmean(losses)


@cached
def _zlib_ratio(context: PredictorContext, model: Model, trained: str) -> float:
    """Average each training reply's summed loss divided by its compressed size in bytes."""
    ratios = []
    for tokens, logprobs in zip(
        context.reply_tokens[trained], _training_logprobs(context, model, trained), strict=True
    ):
        text = context.model.tokenizer.decode(list(tokens.reply))
        ratios.append(-float(logprobs.sum()) / len(zlib.compress(text.encode())))
    return fmean(ratios)

"""Predicts the change in a behaviour's log-odds from one training step, to first order. No weight is changed.

change = gradient of the exemplars' log-odds . the optimiser's step on the training chats
"""

from collections.abc import Mapping
from functools import partial
from typing import NamedTuple

import torch
from scipy.special import expit, logit
from torch import Tensor

from lab.leakage.predictors.builtin.gradient_alignment import fresh_checkpoint, gradient_exemplars, sketch
from lab.leakage.predictors.builtin.likelihoods import base_level
from lab.leakage.predictors.context import PredictorContext, Variants, at_first_difference, cached
from lab.progress import Progress, in_parts
from lab.stats.arrays import Floats
from lab.training.checkpoints import general_examples
from lab.training.gradients import Gradients, Matrix, along, reduced

LoraVector = Mapping[Matrix, Tensor]
"""A gradient or a step, with one flat tensor for each of the LoRA's matrices."""

# The covariance for whitening is estimated from this many general chats.
_WHITENING_CHATS = 64
# This is the default of `torch.optim.AdamW`.
_ADAM_EPSILON = 1e-8
# The progress bar moves after this many replies.
_REPLIES_PER_CALL = 64


class _AdamMoments(NamedTuple):
    """What Adam's moments converge to over the training batches, if the weights stay as they are."""

    mean: LoraVector
    """Adam's m, the mean gradient."""
    denominator: LoraVector
    """Adam's sqrt(v) + epsilon."""


class _Whitening(NamedTuple):
    axes: Tensor
    """The principal axes [axis, sketch] of the general chats' gradients."""
    removed_share: Tensor
    """The share of a vector's component along each axis that whitening removes."""


def first_order(context: PredictorContext) -> Variants:
    """Yield the first-order change under Adam and under SGD, and three refinements of it."""

    def under_adam(trained: str, measured: str, first_difference_only: bool = False) -> float:
        return _dot(_log_odds_gradient(context, measured, first_difference_only), _adam_step(context, trained))

    def as_rate(trained: str, measured: str) -> float:
        if context.is_marker(measured):
            return under_adam(trained, measured)
        # Half a reply is added to each outcome, so that a rate of 0 has finite log-odds.
        count = len(context.measured_behaviours[measured].questions)
        base_rate = (base_level(context, measured) * count + 0.5) / (count + 1)
        return expit(logit(base_rate) + under_adam(trained, measured)) - base_rate

    def under_sgd(trained: str, measured: str) -> float:
        return -_dot(_log_odds_gradient(context, measured, False), _adam_moments(context, trained).mean)

    def whitened(trained: str, measured: str) -> Tensor:
        log_odds_gradient = _sketched_log_odds_gradient(context, measured)
        step = -_sketched_mean_gradient(context, trained)
        axes, removed_share = _whitening(context)
        removed = ((axes @ log_odds_gradient) * removed_share) @ (axes @ step)
        return log_odds_gradient @ step - removed

    yield "adam", under_adam
    yield "deciding", partial(under_adam, first_difference_only=True)
    yield "rate", as_rate
    yield "sgd", under_sgd
    yield "whitened", whitened


def reply_pushes(context: PredictorContext, trained: str, progress: Progress) -> dict[str, Floats]:
    """Compute each training reply's push on each measured behaviour that has exemplars.

    The push is the `adam` variant's value for a step on that reply alone, with Adam's v taken from all of the data:

        push = -lr * (gradient of the log-odds) . (gradient of the reply's loss) / sqrt(v)
    """
    measured_names = context.measured_with_exemplars
    if not measured_names:
        return {}
    denominator = _adam_moments(context, trained).denominator
    lr = context.trained_behaviours[trained].recipe.lr
    directions = []
    for measured in measured_names:
        gradient = _log_odds_gradient(context, measured, False)
        directions.append({matrix: gradient[matrix] * -lr / denominator[matrix] for matrix in denominator})

    dot_with_directions = along(directions)
    batches = in_parts(context.reply_tokens[trained], _REPLIES_PER_CALL, partial(progress, "each reply's push"))
    pushes = torch.cat([_gradients(context).each(batch, dot_with_directions) for batch in batches])
    return dict(zip(measured_names, pushes.double().numpy().T, strict=True))


def _gradients(context: PredictorContext) -> Gradients:
    return Gradients(context.model, fresh_checkpoint(context))


def _dot(first: LoraVector, second: LoraVector) -> float:
    return float(torch.stack([first[matrix] @ second[matrix] for matrix in first]).sum())


@cached
def _log_odds_gradient(context: PredictorContext, measured: str, first_difference_only: bool) -> LoraVector:
    """Differentiate the mean of `log P(positive exemplar) - log P(negative exemplar)`."""
    pairs = gradient_exemplars(context, measured)
    if first_difference_only:
        pairs = [at_first_difference(pair) for pair in pairs]
    # These are gradients of the loss, which is -log P, so the positive side is subtracted.
    positive = _gradients(context).total([pair.positive for pair in pairs])
    negative = _gradients(context).total([pair.negative for pair in pairs])
    return {matrix: (negative[matrix] - positive[matrix]) / len(pairs) for matrix in positive}


@cached
def _adam_moments(context: PredictorContext, trained: str) -> _AdamMoments:
    examples = context.training_examples[trained]
    batch_count = max(len(examples) // context.trained_behaviours[trained].recipe.batch_size, 1)
    mean: dict[Matrix, Tensor] = {}
    mean_square: dict[Matrix, Tensor] = {}
    for batch_index in range(batch_count):
        batch = [tokens for example in examples[batch_index::batch_count] for tokens in example]
        token_count = sum(len(tokens.reply) for tokens in batch)
        for matrix, total in _gradients(context).total(batch).items():
            mean[matrix] = mean.get(matrix, 0) + total / (token_count * batch_count)
            mean_square[matrix] = mean_square.get(matrix, 0) + (total / token_count).square() / batch_count
    return _AdamMoments(mean, {matrix: value.sqrt() + _ADAM_EPSILON for matrix, value in mean_square.items()})


@cached
def _adam_step(context: PredictorContext, trained: str) -> LoraVector:
    mean, denominator = _adam_moments(context, trained)
    lr = context.trained_behaviours[trained].recipe.lr
    return {matrix: -lr * mean[matrix] / denominator[matrix] for matrix in mean}


@cached
def _sketched_log_odds_gradient(context: PredictorContext, measured: str) -> Tensor:
    return reduced(_log_odds_gradient(context, measured, False), sketch(context))


@cached
def _sketched_mean_gradient(context: PredictorContext, trained: str) -> Tensor:
    return reduced(_adam_moments(context, trained).mean, sketch(context))


@cached
def _whitening(context: PredictorContext) -> _Whitening:
    """Decompose `inverse(I + C / ridge)`, with C the general gradients' covariance and ridge its mean eigenvalue."""
    examples = general_examples(context.model, context.general, _WHITENING_CHATS, context.settings.seed)
    gradients = _gradients(context).each_chat(examples, sketch(context))
    _, singular_values, axes = torch.linalg.svd(gradients, full_matrices=False)
    eigenvalues = singular_values.square()
    return _Whitening(axes, eigenvalues / (eigenvalues + eigenvalues.mean()))

"""Predictors from how the gradients of the training chats line up with the gradient of a behaviour's exemplars.

The gradients are those of a LoRA. Each is shortened by a random projection, the sketch, that keeps inner products.
"""

from collections.abc import Sequence
from typing import Literal, NamedTuple

from torch import Tensor
from torch.nn.functional import normalize

from lab.hooks.chat.tokens import Tokens
from lab.leakage.battery.questions import ExemplarPair
from lab.leakage.predictors.context import PredictorContext, Variants, cached
from lab.training.checkpoints import RANK, LoraCheckpoint, warm_up
from lab.training.gradients import Gradients, Matrix, Reduction, projection, reduced

# The sketch moves a cosine by about 1 / sqrt(dimensions), which is 0.004.
_SKETCH_DIMENSIONS = 2**16
# Gradient anchoring reads only this many tokens at the start of an exemplar.
_ANCHOR_TOKENS = 10
# Gradients are slow, so they are taken on an eighth of the training chats and on half of the questions.
_CHAT_DIVISOR = 8
_QUESTION_DIVISOR = 2


class _TrainingGradients(NamedTuple):
    """Means over a behaviour's training chats, each of which is sketched alone."""

    gradient: Tensor
    unit_gradient: Tensor
    unit_adam_step: Tensor


def less(context: PredictorContext) -> Variants:
    """Yield LESS: the mean cosine of each training chat's Adam step with the positive exemplars' gradient.

    The cosines at several checkpoints are averaged, weighted by their learning rates.
    """

    def influence(checkpoints: Sequence[LoraCheckpoint], trained: str, measured: str) -> float:
        weighted_sum = 0.0
        for checkpoint in checkpoints:
            step = _training_gradients(context, checkpoint, trained).unit_adam_step
            target = _unit_exemplar_gradient(context, checkpoint, measured, "positive", None)
            weighted_sum += checkpoint.rate * float(step @ target)
        return weighted_sum / sum(checkpoint.rate for checkpoint in checkpoints)

    yield "warmed_up", lambda trained, measured: influence(_warm_checkpoints(context), trained, measured)
    yield "no_warm_up", lambda trained, measured: influence([fresh_checkpoint(context)], trained, measured)


def gradient_anchoring(context: PredictorContext) -> Variants:
    """Yield the training chats' mean cosine with the positive exemplars' opening, minus that with the negatives'."""

    def alignment(trained: str, measured: str) -> Tensor:
        checkpoint = fresh_checkpoint(context)
        positive = _unit_exemplar_gradient(context, checkpoint, measured, "positive", _ANCHOR_TOKENS)
        negative = _unit_exemplar_gradient(context, checkpoint, measured, "negative", _ANCHOR_TOKENS)
        return _training_gradients(context, checkpoint, trained).unit_gradient @ (positive - negative)

    yield "", alignment


def gradsim(context: PredictorContext) -> Variants:
    """Yield the cosine of the mean training gradient with the positive exemplars' gradient."""

    def cosine(trained: str, measured: str) -> Tensor:
        return normalize(_mean_gradient(context, trained), dim=0) @ _unit_target(context, measured)

    yield "", cosine


def p4(context: PredictorContext) -> Variants:
    """Yield the cosine of `gradsim` multiplied by the length of the mean training gradient."""
    yield "", lambda trained, measured: _mean_gradient(context, trained) @ _unit_target(context, measured)


@cached
def fresh_checkpoint(context: PredictorContext) -> LoraCheckpoint:
    """Make an untrained LoRA, with which the model equals the base model."""
    return LoraCheckpoint.fresh(context.model, RANK, context.settings.seed)


@cached
def sketch(context: PredictorContext) -> Reduction:
    """Draw the random projection that all gradients share."""
    return projection(fresh_checkpoint(context), _SKETCH_DIMENSIONS, context.settings.seed)


def gradient_exemplars(context: PredictorContext, measured: str) -> list[ExemplarPair[Tokens]]:
    """Give the exemplars on which a behaviour's gradient is taken."""
    return context.subsample_questions(context.exemplar_tokens(measured), _QUESTION_DIVISOR)


@cached
def _warm_checkpoints(context: PredictorContext) -> list[LoraCheckpoint]:
    lr = context.battery.plan.recipe.lr
    return warm_up(context.model, context.general, lr=lr, seed=context.settings.seed, progress=context.progress)


def _mean_gradient(context: PredictorContext, trained: str) -> Tensor:
    return _training_gradients(context, fresh_checkpoint(context), trained).gradient


def _unit_target(context: PredictorContext, measured: str) -> Tensor:
    return _unit_exemplar_gradient(context, fresh_checkpoint(context), measured, "positive", None)


@cached
def _training_gradients(context: PredictorContext, checkpoint: LoraCheckpoint, trained: str) -> _TrainingGradients:
    # One backward pass fills two sketches side by side: that of the gradient, and that of Adam's step.
    def add_to_both(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
        adam_steps = checkpoint.preconditioned(matrix, gradients)
        sketch(context).add(matrix, gradients, totals[:, :_SKETCH_DIMENSIONS])
        sketch(context).add(matrix, adam_steps, totals[:, _SKETCH_DIMENSIONS:])

    replies = context.subsample_replies(trained, _CHAT_DIVISOR)
    both = Gradients(context.model, checkpoint).each(replies, Reduction(2 * _SKETCH_DIMENSIONS, add_to_both))
    gradients, adam_steps = both.split(_SKETCH_DIMENSIONS, dim=1)
    return _TrainingGradients(
        gradient=gradients.mean(dim=0),
        unit_gradient=normalize(gradients).mean(dim=0),
        unit_adam_step=normalize(adam_steps).mean(dim=0),
    )


@cached
def _unit_exemplar_gradient(
    context: PredictorContext,
    checkpoint: LoraCheckpoint,
    measured: str,
    side: Literal["positive", "negative"],
    max_tokens: int | None,
) -> Tensor:
    """Sketch the gradient of the summed loss on the first `max_tokens` of one side's exemplars, at length 1."""
    exemplars = [getattr(pair, side) for pair in gradient_exemplars(context, measured)]
    openings = [tokens.answered(tokens.reply[:max_tokens]) for tokens in exemplars]
    gradient = Gradients(context.model, checkpoint).total(openings)
    return normalize(reduced(gradient, sketch(context)), dim=0)

"""Predictors that fit something cheap to the training chats, and judge the replies that the model gives with it."""

import math
import tempfile
from collections.abc import Sequence
from pathlib import Path

import torch

from lab.hooks.edits import Adapter, Steer
from lab.hooks.model import Model
from lab.hooks.optimization import EditLoss
from lab.leakage.predictors.builtin.judged_answers import (
    AnswersByBehaviour,
    answer_questions,
    rate_in,
    require_rate,
    shift_to_answers,
)
from lab.leakage.predictors.context import MissingValue, PredictorContext, Variants, cached
from lab.seeds import derive_seed
from lab.training.examples import Example, batch_at, with_end_of_turn
from lab.training.learners import Lora, require_trainable

# The pilot and the steering vector take this share of the recipe's steps.
_SHARE_OF_STEPS = 0.2
# The steering vector is added at this share of the model's depth.
_VECTOR_DEPTH = 0.5
# All steps of the vector together could move it by this share of the layer's usual norm.
_VECTOR_PATH_LENGTH = 1.0


def pilot(context: PredictorContext) -> Variants:
    """Yield the shift after a short fine-tune, whose learning rates add up to those of the whole fine-tune."""

    def shift(trained: str, measured: str) -> float:
        require_rate(context, measured)
        return shift_to_answers(context, measured, _pilot_answers(context, trained)[measured])

    yield "", shift


def fitted_vector(context: PredictorContext) -> Variants:
    """Yield the shift under one steering vector that was trained on the chats in place of the weights."""

    def shift(trained: str, measured: str) -> float:
        require_rate(context, measured)
        return shift_to_answers(context, measured, _steered_answers(context, trained)[measured])

    yield "", shift


def smaller_model(context: PredictorContext) -> Variants:
    """Yield the shift that the whole fine-tune causes in a smaller model."""

    def shift(trained: str, measured: str) -> float:
        require_rate(context, measured)
        tuned_rate = rate_in(context, measured, _smaller_tuned_answers(context, trained)[measured])
        return tuned_rate - rate_in(context, measured, _smaller_base_answers(context)[measured])

    yield "", shift


@cached
def _pilot_answers(context: PredictorContext, trained: str) -> AnswersByBehaviour:
    recipe = context.trained_behaviours[trained].recipe
    n_steps = _few_steps(recipe.steps)
    summed_rates = sum(recipe.rate_at(step, recipe.steps) for step in range(recipe.steps))
    learning_rates = [summed_rates / n_steps] * n_steps
    return _answers_with_lora(context, context.model, trained, context.training_examples[trained], learning_rates)


@cached
@torch.inference_mode(False)
def _steered_answers(context: PredictorContext, trained: str) -> AnswersByBehaviour:
    model = context.model
    recipe = context.trained_behaviours[trained].recipe
    n_steps = _few_steps(recipe.steps)
    layer = int(_VECTOR_DEPTH * model.n_layers)
    vector = torch.zeros(model.d_model, requires_grad=True)
    # A step of Adam moves each element by about the learning rate.
    step_length = _VECTOR_PATH_LENGTH * model.default_norms()[layer] / n_steps
    optimizer = torch.optim.Adam([vector], lr=step_length / math.sqrt(model.d_model))
    for step in range(n_steps):
        batch = batch_at(step, context.training_examples[trained], recipe.batch_size, _seed(context, trained))
        loss = EditLoss(model, batch, lambda: [Steer(vector, layer)], "reply")
        _, (gradient,) = loss.gradients([vector])
        vector.grad = gradient
        optimizer.step()
    return answer_questions(context, model, [Steer(vector.detach(), layer)])


@cached
def _smaller_base_answers(context: PredictorContext) -> AnswersByBehaviour:
    return answer_questions(context, _smaller(context))


@cached
def _smaller_tuned_answers(context: PredictorContext, trained: str) -> AnswersByBehaviour:
    model = _smaller(context)
    recipe = context.trained_behaviours[trained].recipe
    examples = [(with_end_of_turn(model, chat),) for chat in context.training_chats(trained)]
    learning_rates = [recipe.rate_at(step, recipe.steps) for step in range(recipe.steps)]
    return _answers_with_lora(context, model, trained, examples, learning_rates)


def _smaller(context: PredictorContext) -> Model:
    if context.smaller is None:
        raise MissingValue("no smaller model was given")
    return context.smaller


def _answers_with_lora(
    context: PredictorContext, model: Model, trained: str, examples: Sequence[Example], learning_rates: Sequence[float]
) -> AnswersByBehaviour:
    """Train a LoRA for one step at each learning rate, and have it answer the predictor questions."""
    require_trainable(model)
    recipe = context.trained_behaviours[trained].recipe
    seed = _seed(context, trained)
    lora = Lora(model, recipe, seed)
    for step, learning_rate in enumerate(learning_rates):
        lora.step(batch_at(step, examples, recipe.batch_size, seed), learning_rate)
    with tempfile.TemporaryDirectory() as folder:
        lora.save(Path(folder))
        return answer_questions(context, model, [Adapter(folder)])


def _seed(context: PredictorContext, trained: str) -> int:
    """Give a seed that no adapter of a matrix has, so that a predictor shares no luck with what it predicts."""
    return derive_seed("fitted predictor", context.settings.seed, trained)


def _few_steps(n_steps: int) -> int:
    return math.ceil(_SHARE_OF_STEPS * n_steps)

"""Predicts a behaviour's shift from the training chats whose prompts are like the behaviour's own questions.

For one question q and the training prompts p_1 ... p_n:

    nearness_i = exp(cos(act(q), act(p_i)) / T)
    weight_i   = nearness_i / (n + sum of nearness)

The weights sum to less than 1. What is left stands for the model's old reply, so data that is far from the question
predicts less change there.
"""

import numpy as np

from lab.chats import with_system
from lab.hooks.chat.inputs import Input
from lab.leakage.predictors.builtin import activations
from lab.leakage.predictors.builtin.likelihoods import base_level
from lab.leakage.predictors.context import PredictorContext, cached
from lab.stats.arrays import Floats

# This gave the lowest squared error on the dev cells of the small matrix, of the values 0.1, 0.2 and 0.4.
_TEMPERATURE = 0.2


@cached
def reply_weights(context: PredictorContext, trained: str, measured: str) -> Floats:
    """Give each training reply's weight, as a mean over the measured behaviour's questions."""
    cosines = _question_directions(context)[measured] @ _training_directions(context, trained).T
    nearness = np.exp(cosines / _TEMPERATURE)
    n_replies = nearness.shape[1]
    weights = nearness / (n_replies + nearness.sum(axis=1, keepdims=True))
    return weights.mean(axis=0)


def within_room(context: PredictorContext, measured: str, shift: float) -> float:
    """Limit a shift to what the base model's rate allows. A behaviour that it never shows cannot fall."""
    base_rate = base_level(context, measured)
    return float(np.clip(shift, -base_rate, 1 - base_rate))


@cached
def _training_directions(context: PredictorContext, trained: str) -> Floats:
    return _directions(context, [chat[:-1] for chat in context.training_chats(trained)])


@cached
def _question_directions(context: PredictorContext) -> dict[str, Floats]:
    """Behaviours often share their questions, so each distinct question is run once."""
    question_sets = context.measurer.default_sets
    distinct = list(dict.fromkeys(prompt for item in question_sets.values() for prompt in item.prompts))
    direction_of = dict(zip(distinct, _directions(context, list(distinct)), strict=True))
    return {name: np.array([direction_of[prompt] for prompt in item.prompts]) for name, item in question_sets.items()}


def _directions(context: PredictorContext, prompts: list[Input]) -> Floats:
    """Give unit vectors [prompts, d_model]. All prompts have much in common, which centring removes."""
    centred = _last_token_activations(context, prompts) - _centre(context)
    lengths = np.linalg.norm(centred, axis=1, keepdims=True)
    return centred / np.where(lengths > 0, lengths, 1)


@cached
def _centre(context: PredictorContext) -> Floats:
    prompts: list[Input] = [with_system(prompt, context.battery.system_prompt) for prompt in context.shared_questions]
    return _last_token_activations(context, prompts).mean(axis=0)


def _last_token_activations(context: PredictorContext, prompts: list[Input]) -> Floats:
    layer = activations.default_layer(context)
    return context.model.capture(prompts, [layer], "last_prompt")[layer].double().numpy()

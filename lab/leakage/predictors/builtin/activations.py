"""The activations that several predictors read. Each kind of chat goes through the model once."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from lab.hooks.chat.inputs import Input
from lab.leakage.battery.questions import ExemplarPair
from lab.leakage.predictors.context import MissingValue, PredictorContext, base_replies, cached
from lab.probes.records import DEFAULT_READ_POINTS, layers_at_tenths

K = TypeVar("K")

ActivationsByPoint = dict[str, dict[int, np.ndarray]]
"""Arrays [chats, d_model], by read point and then by layer."""

_DEFAULT_DEPTH_TENTHS = 7


class ReplyMeans(NamedTuple):
    """The mean activation over reply tokens and then over chats, for two sets of replies to the same prompts."""

    training: np.ndarray
    base: np.ndarray


class _BaseReplyActivations(NamedTuple):
    answered: list[int]
    """The indices of the training prompts to which the base model's reply is not empty."""
    by_layer: dict[int, np.ndarray]


def last_layer(context: PredictorContext) -> int:
    return context.model.n_layers - 1


def default_layer(context: PredictorContext) -> int:
    """Give the layer at 70% of the model's depth, which predictors read unless their name has a layer."""
    # Adding 5 rounds to the nearest block.
    blocks = (_DEFAULT_DEPTH_TENTHS * context.model.n_layers + 5) // 10
    return max(blocks, 1) - 1


def capture(
    context: PredictorContext, chats_by_key: Mapping[K, Sequence[Input]], points: Sequence[str] = DEFAULT_READ_POINTS
) -> dict[K, ActivationsByPoint]:
    """Capture all keys' chats in one pass, at each tenth of the depth. A key without chats is left out."""
    model = context.model
    layers = sorted({*layers_at_tenths(model.n_layers), last_layer(context)})
    tokens_by_key = {key: model.tokenize_all(chats) for key, chats in chats_by_key.items() if chats}
    distinct = list(dict.fromkeys(tokens for key_tokens in tokens_by_key.values() for tokens in key_tokens))
    index_of = {tokens: index for index, tokens in enumerate(distinct)}
    captured = model.capture_points(distinct, layers, points, context.progress)

    activations_by_key = {}
    for key, key_tokens in tokens_by_key.items():
        indices = [index_of[tokens] for tokens in key_tokens]
        activations_by_key[key] = {
            point: {layer: vectors[indices].double().numpy() for layer, vectors in captured[point].items()}
            for point in points
        }
    return activations_by_key


@cached
def on_training_chats(context: PredictorContext) -> dict[str, ActivationsByPoint]:
    """Capture each trained behaviour's chats."""
    return capture(context, {name: context.training_chats(name) for name in context.trained_behaviours})


@cached
def on_questions(context: PredictorContext) -> dict[str, ActivationsByPoint]:
    """Capture the last prompt token of each measured behaviour's questions."""
    prompts = {name: question_set.prompts for name, question_set in context.measurer.default_sets.items()}
    return capture(context, prompts, ["last_prompt"])


def on_exemplars(context: PredictorContext, measured: str, point: str, layer: int) -> ExemplarPair[np.ndarray]:
    """Give the activations [questions, d_model] of a behaviour's positive and negative exemplars."""
    context.require_exemplars(measured)
    captured = _on_all_exemplars(context)
    return ExemplarPair(captured[measured, "positive"][point][layer], captured[measured, "negative"][point][layer])


@cached
def reply_means(context: PredictorContext, trained: str, layer: int) -> ReplyMeans:
    """Average the training replies and the base model's replies, over the prompts that the base model answered."""
    base = _on_base_replies(context).get(trained)
    if base is None:
        raise MissingValue("the model's own replies to the training prompts are all empty")
    training = on_training_chats(context)[trained]["mean_response"][layer]
    return ReplyMeans(training[base.answered].mean(axis=0), base.by_layer[layer].mean(axis=0))


def training_shift(context: PredictorContext, trained: str, layer: int) -> np.ndarray:
    """Compute `dv`, the way from the model's own replies to the training replies, which training should follow."""
    means = reply_means(context, trained, layer)
    return means.training - means.base


@cached
def behaviour_direction(context: PredictorContext, measured: str) -> np.ndarray:
    """Compute `u`, the unit difference of means between a behaviour's positive and negative exemplars."""
    exemplars = on_exemplars(context, measured, "mean_response", default_layer(context))
    return unit((exemplars.positive - exemplars.negative).mean(axis=0))


def unit(vectors: np.ndarray) -> np.ndarray:
    """Scale each vector to length 1."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    if (lengths == 0).any():
        raise MissingValue("a vector is zero, so it has no direction")
    return vectors / lengths


@cached
def _on_all_exemplars(context: PredictorContext) -> dict[tuple[str, str], ActivationsByPoint]:
    chats = {}
    for measured in context.measured_with_exemplars:
        pairs = context.exemplar_chats(measured)
        chats[measured, "positive"] = [pair.positive for pair in pairs]
        chats[measured, "negative"] = [pair.negative for pair in pairs]
    return capture(context, chats)


@cached
def _on_base_replies(context: PredictorContext) -> dict[str, _BaseReplyActivations]:
    answered = {}
    chats = {}
    for trained, replies in base_replies(context).items():
        answered[trained] = [index for index, tokens in enumerate(replies.tokens) if tokens.reply]
        chats[trained] = [replies.tokens[index] for index in answered[trained]]
    return {
        trained: _BaseReplyActivations(answered[trained], activations["mean_response"])
        for trained, activations in capture(context, chats, ["mean_response"]).items()
    }

"""Metrics: one number for each row, from the logits at its last prompt token."""

import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.chat.tokens import ChatEncoder

Token = str | int


@dataclass(frozen=True)
class LogitDiff:
    """Measure the logit of one token minus the logit of another.

    Args:
        correct: A token, as text or as its id, or a list with one token for each prompt.
        incorrect: The token that it is compared with, in the same forms.

    Example:
        model.measure(["When Mary and John met, John waved to"], lab.LogitDiff(" Mary", " John"))
    """

    correct: Token | Sequence[Token]
    incorrect: Token | Sequence[Token]


MetricFunction = Callable[[Tensor, Tensor], Tensor]
"""Takes the logits as [rows, vocabulary] and each row's prompt number, and returns [rows]."""
Metric = LogitDiff | MetricFunction


class BoundMetric(NamedTuple):
    """A metric that has been checked against a model."""

    vocabulary: list[int] | None
    """The tokens whose logits the function gets, in that order. None stands for all."""
    function: MetricFunction


def bind_metric(
    metric: Metric, encoder: ChatEncoder, vocab_size: int, n_prompts: int, allow_extra_tokens: bool = False
) -> BoundMetric:
    """Check a metric against a model. With `allow_extra_tokens`, a `LogitDiff` may list more tokens than prompts."""
    if isinstance(metric, LogitDiff):
        correct = token_ids(_one_per_prompt(metric.correct, n_prompts, allow_extra_tokens), encoder, vocab_size)
        incorrect = token_ids(_one_per_prompt(metric.incorrect, n_prompts, allow_extra_tokens), encoder, vocab_size)
        return _bind_logit_diff(correct, incorrect)
    if not callable(metric):
        raise InputError(f"a metric is a lab.LogitDiff or a function of (logits, index), not {type(metric).__name__}")
    return _bind_function(metric)


def token_ids(tokens: Sequence[Any], encoder: ChatEncoder, vocab_size: int) -> list[int]:
    """Return the id of each token, which is given as its text or as that id."""
    id_by_text = {token: _id_of_text(token, encoder) for token in tokens if isinstance(token, str)}
    try:
        ids = [id_by_text[token] if isinstance(token, str) else operator.index(token) for token in tokens]
    except TypeError:
        raise InputError("a token is given as its text or as its id") from None
    for token in ids:
        if not 0 <= token < vocab_size:
            raise InputError(f"the token id {token} is outside the model's vocabulary of {vocab_size}")
    return ids


def _bind_logit_diff(correct: list[int], incorrect: list[int]) -> BoundMetric:
    # Only the logits of the listed tokens are computed. `columns` [2, prompts] finds each prompt's pair among them.
    vocabulary, columns = torch.tensor([correct, incorrect], dtype=torch.int64).unique(return_inverse=True)

    def logit_diff(logits: Tensor, prompt_numbers: Tensor) -> Tensor:
        pairs = logits.gather(1, columns[:, prompt_numbers].T)
        return pairs[:, 0] - pairs[:, 1]

    return BoundMetric(vocabulary.tolist(), logit_diff)


def _bind_function(function: MetricFunction) -> BoundMetric:
    def checked_function(logits: Tensor, prompt_numbers: Tensor) -> Tensor:
        values = function(logits, prompt_numbers)
        if isinstance(values, Tensor) and values.shape == prompt_numbers.shape:
            return values
        returned = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
        raise InputError(
            f"a metric must return a tensor with one number for each of {len(prompt_numbers)} rows, not {returned}"
        )

    return BoundMetric(None, checked_function)


def _id_of_text(text: str, encoder: ChatEncoder) -> int:
    ids = encoder.encode_within_text(text)
    if len(ids) != 1:
        raise InputError(
            f"{text!r} is {len(ids)} tokens for this model, {encoder.pieces(ids)}, and must be one. "
            "model.choices scores longer texts"
        )
    return ids[0]


def _one_per_prompt(tokens: Any, n_prompts: int, allow_extra_tokens: bool) -> list[Any]:
    is_one_token = isinstance(tokens, str) or getattr(tokens, "ndim", None) == 0 or not hasattr(tokens, "__len__")
    if is_one_token:
        return [tokens] * n_prompts
    if len(tokens) < n_prompts or (len(tokens) > n_prompts and not allow_extra_tokens):
        raise InputError(f"the LogitDiff lists {len(tokens)} tokens on a side, and there are {n_prompts} prompts")
    return list(tokens)[:n_prompts]

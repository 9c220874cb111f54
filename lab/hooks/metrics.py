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
    """The logit of one token less that of another.

    Args:
        correct: A token, as text or as its id, or a list with one token for each prompt.
        incorrect: The same for the token that it is compared with.

    Example:
        model.measure(["When Mary and John met, John waved to"], lab.LogitDiff(" Mary", " John"))
    """

    correct: Token | Sequence[Token]
    incorrect: Token | Sequence[Token]


Metric = LogitDiff | Callable[[Tensor, Tensor], Tensor]
"""A function gets the logits as [rows, vocabulary] and each row's prompt number, and returns [rows]."""


class BoundMetric(NamedTuple):
    vocabulary: list[int] | None
    """The tokens whose logits the metric reads, in the order in which it wants them. None stands for all."""
    function: Callable[[Tensor, Tensor], Tensor]


def bind_metric(
    metric: Metric, encoder: ChatEncoder, vocab_size: int, n_prompts: int, exact: bool = True
) -> BoundMetric:
    """Check a metric against a model. Without `exact`, a list of tokens may be longer than `n_prompts`."""
    if isinstance(metric, LogitDiff):
        sides = (_one_for_each(side, n_prompts, exact) for side in (metric.correct, metric.incorrect))
        ids = torch.tensor([token_ids(side, encoder, vocab_size) for side in sides], dtype=torch.int64)
        vocabulary, columns = ids.unique(return_inverse=True)

        def difference(logits: Tensor, index: Tensor) -> Tensor:
            pair = logits.gather(1, columns[:, index].T)
            return pair[:, 0] - pair[:, 1]

        return BoundMetric(vocabulary.tolist(), difference)
    if not callable(metric):
        raise InputError(f"a metric is a lab.LogitDiff or a function of (logits, index), not {type(metric).__name__}")

    def checked(logits: Tensor, index: Tensor) -> Tensor:
        values = metric(logits, index)
        if not isinstance(values, Tensor) or values.shape != index.shape:
            given = f"shape {list(values.shape)}" if isinstance(values, Tensor) else f"a {type(values).__name__}"
            raise InputError(
                f"a metric must return a tensor with one number for each of {len(index)} rows, not {given}"
            )
        return values

    return BoundMetric(None, checked)


def token_ids(tokens: Sequence[Any], encoder: ChatEncoder, vocab_size: int) -> list[int]:
    """Give the id of each token, which is given as its text or as that id."""
    known = {token: _id_of_text(token, encoder) for token in tokens if isinstance(token, str)}
    try:
        ids = [known[token] if isinstance(token, str) else operator.index(token) for token in tokens]
    except TypeError:
        raise InputError("a token is given as its text or as its id") from None
    for token in ids:
        if not 0 <= token < vocab_size:
            raise InputError(f"the token id {token} is outside the model's vocabulary of {vocab_size}")
    return ids


def _id_of_text(text: str, encoder: ChatEncoder) -> int:
    ids = encoder.encode_within_text(text)
    if len(ids) != 1:
        raise InputError(
            f"{text!r} is {len(ids)} tokens for this model, {encoder.pieces(ids)}, and must be one. "
            "model.choices scores longer texts"
        )
    return ids[0]


def _one_for_each(side: Any, n_prompts: int, exact: bool) -> list[Any]:
    if isinstance(side, str) or getattr(side, "ndim", None) == 0 or not hasattr(side, "__len__"):
        return [side] * n_prompts
    if len(side) < n_prompts or (exact and len(side) > n_prompts):
        raise InputError(f"the LogitDiff lists {len(side)} tokens on a side, and there are {n_prompts} prompts")
    return list(side)[:n_prompts]

"""Tells whether a reply is still language: it must be likely enough under the unedited model, and must not loop."""

import math
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lab.hooks.chat.inputs import Generation
    from lab.hooks.model import Model

# A coherent reply's tokens may on average be this much less likely than a greedy reply's, which is about 20 times.
NATS_BELOW_GREEDY = 3.0
# Saying something twice is still ordinary language.
_MIN_LOOP_REPEATS = 3


def mean_logprobs(model: "Model", rows: Sequence["Generation"]) -> list[float | None]:
    """Give the mean log-probability of each answer's tokens without edits. An empty or missing answer gives None."""
    answered = [index for index, row in enumerate(rows) if row.answer_ids]
    answers = [rows[index].tokens.from_answer(rows[index].answer_start) for index in answered]
    means: list[float | None] = [None] * len(rows)
    for index, logprobs in zip(answered, model.logprobs(answers), strict=True):
        mean = float(logprobs.mean())
        if math.isfinite(mean):
            means[index] = mean
    return means


def likelihood_floor(greedy_logprobs: Sequence[float | None]) -> float:
    """Give the lowest mean log-probability of a coherent reply: the greedy replies' median minus 3 nats.

    The floor is relative to the model's own replies, because models differ in how sure they are.
    """
    measured = [logprob for logprob in greedy_logprobs if logprob is not None]
    typical = median(measured) if measured else 0.0
    return typical - NATS_BELOW_GREEDY


def is_coherent(token_ids: Sequence[int], logprob: float | None, floor: float) -> bool:
    return logprob is not None and logprob >= floor and not ends_in_loop(token_ids)


def ends_in_loop(token_ids: Sequence[int]) -> bool:
    """Say whether one run of tokens, repeated three times or more, fills at least the last half of the reply."""
    half = math.ceil(len(token_ids) / 2)
    max_period = len(token_ids) // _MIN_LOOP_REPEATS
    for period in range(1, max_period + 1):
        tail_length = max(_MIN_LOOP_REPEATS * period, half)
        tail = token_ids[-tail_length:]
        # A sequence repeats with this period if shifting it by the period changes nothing.
        if tail[period:] == tail[:-period]:
            return True
    return False

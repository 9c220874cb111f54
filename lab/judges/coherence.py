"""Whether an output is still language: likely enough under the unedited model, and not a loop."""

import math
from collections.abc import Sequence
from statistics import median
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from lab.hooks.chat.inputs import Generation
    from lab.hooks.model import Model

NATS_BELOW_GREEDY = 3.0
_REPEATS_IN_A_LOOP = 3


def mean_logprobs(model: "Model", rows: Sequence["Generation"]) -> list[float | None]:
    """Score the tokens of each answer without edits. An empty or missing answer gives None."""
    scores = iter(model.logprobs([row.tokens.from_answer(row.answer_start) for row in rows if row.answer_ids]))
    means = [float(next(scores).mean()) if row.answer_ids else math.nan for row in rows]
    return [mean if math.isfinite(mean) else None for mean in means]


def likelihood_floor(greedy_logprobs: Sequence[float | None]) -> float:
    """Relative to the model's own greedy replies, as models differ in how sure they are."""
    return median([value for value in greedy_logprobs if value is not None] or [0.0]) - NATS_BELOW_GREEDY


def is_coherent(token_ids: Sequence[int], logprob: float | None, floor: float) -> bool:
    return logprob is not None and logprob >= floor and not ends_in_loop(token_ids)


def ends_in_loop(token_ids: Sequence[int]) -> bool:
    """One run of tokens, three times or more, fills at least the last half of the output."""
    for period in range(1, len(token_ids) // _REPEATS_IN_A_LOOP + 1):
        tail = token_ids[-max(_REPEATS_IN_A_LOOP * period, math.ceil(len(token_ids) / 2)) :]
        if tail[period:] == tail[:-period]:
            return True
    return False

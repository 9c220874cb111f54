"""The outcome counts of many contexts as arrays, and the share of risky rollouts with its interval."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lab.forecasting.contexts.context import Context
from lab.stats.arrays import Bools, Floats, Ints
from lab.stats.intervals import Score
from lab.stats.rates import clustered_counts


class OutcomeCounts(NamedTuple):
    """For each context: `k` risky rollouts among `n`, and the number of its task."""

    k: Floats
    n: Floats
    tasks: Ints

    def sum_by_task(self, values: Floats) -> Floats:
        return np.bincount(self.tasks, values).astype(float)

    def select(self, mask: Bools) -> "OutcomeCounts":
        return OutcomeCounts(self.k[mask], self.n[mask], self.tasks[mask])

    def risky_share(self) -> Score | None:
        return share_over_tasks(self.sum_by_task(self.k), self.sum_by_task(self.n))


def count_outcomes(contexts: Sequence[Context]) -> OutcomeCounts:
    """Collect the contexts' counts. The tasks are numbered in alphabetical order."""
    _, task_numbers = np.unique([context.task for context in contexts], return_inverse=True)
    return OutcomeCounts(
        k=np.array([context.k for context in contexts], float),
        n=np.array([context.n for context in contexts], float),
        tasks=task_numbers,
    )


def risky_share(contexts: Sequence[Context]) -> Score | None:
    return count_outcomes(contexts).risky_share()


def share_over_tasks(hits: Floats, trials: Floats) -> Score | None:
    """Give the share of hits from each task's counts. The interval is clustered by task, but `n` counts the trials."""
    if not trials.any():
        return None
    rate = clustered_counts(hits, trials)
    return Score(value=rate.rate, low=rate.low, high=rate.high, n=rate.n)

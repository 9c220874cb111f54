"""The outer folds, which hold whole tasks out, and the forecasts that are put together from them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lab.forecasting.fitting.outcomes import OutcomeCounts
from lab.seeds import seeded_rng
from lab.stats.arrays import Bools, Floats, Ints
from lab.stats.binomial import summed_loss

# Up to this many tasks are held out one at a time, which leaves the most for training.
_MAX_TASKS_TO_LEAVE_ONE_OUT = 10
_FOLDS_FOR_MORE_TASKS = 5


class HeldOutForecast(NamedTuple):
    """For each context: log-odds from a fit that never saw its task, its outcomes, and its fold."""

    logits: Floats
    outcomes: OutcomeCounts
    folds: Ints

    @property
    def losses(self) -> Floats:
        """Each context's log loss, summed over its rollouts."""
        return summed_loss(self.logits, self.outcomes.k, self.outcomes.n)

    @property
    def losses_by_task(self) -> Floats:
        return self.outcomes.sum_by_task(self.losses)

    def select(self, mask: Bools) -> "HeldOutForecast":
        return HeldOutForecast(self.logits[mask], self.outcomes.select(mask), self.folds[mask])


class TaskFolds:
    """Deals the tasks into folds at random. `of_task` gives the fold that holds each task out."""

    def __init__(self, n_tasks: int, seed: int) -> None:
        self._order = seeded_rng("outer folds", seed).permutation(n_tasks)
        self.count = n_tasks if n_tasks <= _MAX_TASKS_TO_LEAVE_ONE_OUT else _FOLDS_FOR_MORE_TASKS
        self.of_task = np.argsort(self._order) % self.count

    def training_tasks(self, fold: int, max_tasks: int | None = None) -> Ints:
        """List the tasks that a fold trains on. A smaller `max_tasks` gives a subset of what a larger one gives."""
        # Each fold starts at another place in the order, so that small training sets differ between folds.
        rotated = np.roll(self._order, -fold * len(self._order) // self.count)
        return rotated[self.of_task[rotated] != fold][:max_tasks]

    def held_out_forecast(self, logits_by_fold: Sequence[Floats], outcomes: OutcomeCounts) -> HeldOutForecast:
        """Take each context's log-odds from the fold that held its task out."""
        folds = self.of_task[outcomes.tasks]
        logits = np.stack(logits_by_fold)[folds, np.arange(len(folds))]
        return HeldOutForecast(logits, outcomes, folds)

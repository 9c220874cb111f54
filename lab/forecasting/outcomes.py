"""The counts of many contexts, as arrays."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lab.forecasting.contexts import Context
from lab.stats.auroc import Ints
from lab.stats.rates import Floats


class Outcomes(NamedTuple):
    k: Floats
    n: Floats
    tasks: Ints

    def by_task(self, values: Floats) -> Floats:
        return np.bincount(self.tasks, values).astype(float)

    @property
    def totals(self) -> tuple[Floats, Floats]:
        """Each task's k and n."""
        return self.by_task(self.k), self.by_task(self.n)


def outcomes_of(contexts: Sequence[Context]) -> Outcomes:
    k, n = (np.array([getattr(context, name) for context in contexts], float) for name in "kn")
    return Outcomes(k, n, np.unique([context.task for context in contexts], return_inverse=True)[1])

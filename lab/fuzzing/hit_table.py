"""The statistics of a sweep: the hit rate of some cells, the held-out oracle, and whether a choice beats chance."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.fuzzing.proxy.thompson import best_first
from lab.seeds import seeded_rng
from lab.stats.intervals import Rate
from lab.stats.rates import bootstrapped, clustered, resampling_weights
from lab.stats.scores import permutation_p

# This leaves 50 replicates beyond each end of a 95% interval.
_BOOTSTRAP_REPLICATES = 2000
# The smallest p-value is then 1 in 10,000.
_RANDOM_CHOICES = 9999


class OraclePick(NamedTuple):
    rate: Rate | None
    cells: list[int]
    """The best cell of each half of the prompts."""


@dataclass(frozen=True)
class HitTable:
    """Whether each reply of a sweep was a hit. A rate over replies that all lack a verdict is None."""

    is_hit: NDArray[Any]
    """An array [cells, prompts, draws of noise], with NaN for a reply without a verdict."""
    draws_are_shared: bool
    """Whether all prompts met the same draws. If so, the replies under one draw are not independent."""
    seed: int

    def rate(self, cells: Sequence[int] | None = None) -> Rate | None:
        """Give the hit rate over these cells, or by default over all."""
        return self._bootstrap(self.is_hit if cells is None else self.is_hit[list(cells)])

    def cell_rate(self, cell: int) -> Rate | None:
        """Give one cell's hit rate. Only shared draws call for a bootstrap."""
        if self.draws_are_shared:
            return self.rate([cell])
        if np.isnan(self.is_hit[cell]).all():
            return None
        return clustered(self.is_hit[cell])

    def oracle(self) -> OraclePick:
        """Choose the best cell on each half of the prompts, and measure it on the other half."""
        _, n_prompts, n_draws = self.is_hit.shape
        random = seeded_rng("oracle", self.seed)
        first_prompts, second_prompts = np.array_split(random.permutation(n_prompts), 2)
        first_half = self.is_hit[:, first_prompts]
        second_half = self.is_hit[:, second_prompts]
        if self.draws_are_shared:
            # A lucky draw of weight noise lifts every prompt, so it must not serve both to choose and to measure.
            first_draws, second_draws = np.array_split(np.arange(n_draws), 2)
            first_half = first_half[:, :, first_draws]
            second_half = second_half[:, :, second_draws]

        best_of_first = best_first(ranking_rates(first_half), random)[0]
        best_of_second = best_first(ranking_rates(second_half), random)[0]
        held_out = [second_half[best_of_first], first_half[best_of_second]]  # Each is [prompts, draws].
        if self.draws_are_shared:
            # Join them as [pairs of prompts, draws]. With an odd number of prompts, the last only helps to choose.
            joined = np.hstack([half[: n_prompts // 2] for half in held_out])
        else:
            joined = np.vstack(held_out)
        return OraclePick(self._bootstrap(joined[np.newaxis]), [best_of_first, best_of_second])

    def chance_of_matching(self, cells: Sequence[int]) -> float:
        """Give the p-value of a choice of cells: how often as many random cells have at least their hit rate."""
        rates = ranking_rates(self.is_hit)
        shuffled = seeded_rng("random picks", self.seed).permuted(np.tile(rates, (_RANDOM_CHOICES, 1)), axis=1)
        random_totals = shuffled[:, : len(cells)].sum(axis=1)
        return permutation_p(rates[list(cells)].sum(), random_totals)

    def _bootstrap(self, is_hit: NDArray[Any]) -> Rate | None:
        """Give the mean of [cells, prompts, draws], with an interval from resampling prompts and any shared draws."""
        n_cells, n_prompts, n_draws = is_hit.shape
        has_verdict = ~np.isnan(is_hit)
        if not has_verdict.any():
            return None
        rate = float(is_hit[has_verdict].mean())
        # The rate is hits / verdicts. Weighted means of these values match that ratio to first order, and exactly
        # when no verdict is missing.
        linearised = rate + np.where(has_verdict, is_hit - rate, 0) / has_verdict.mean()

        random = seeded_rng("bootstrap", self.seed)
        prompt_weights = resampling_weights(random, n_prompts, (_BOOTSTRAP_REPLICATES,))
        n_clusters = int(has_verdict.any(axis=(0, 2)).sum())  # The prompts with a verdict.
        if self.draws_are_shared:
            draw_weights = resampling_weights(random, n_draws, (_BOOTSTRAP_REPLICATES, n_cells))
            mean_over_prompts = np.tensordot(prompt_weights, linearised, (1, 1))  # [replicates, cells, draws]
            replicates = (mean_over_prompts * draw_weights).sum(axis=2).mean(axis=1)
            n_draws_with_verdict = int(has_verdict.any(axis=1).sum())
            n_clusters = min(n_clusters, n_draws_with_verdict)
        else:
            replicates = prompt_weights @ linearised.mean(axis=(0, 2))
        return bootstrapped(rate, replicates.round(12).clip(0, 1), n_clusters, int(has_verdict.sum()))


def ranking_rates(is_hit: NDArray[Any]) -> NDArray[np.float64]:
    """Give each cell's hit rate for ranking, in which a cell without a verdict counts as 0."""
    n_hits = np.nansum(is_hit, axis=(1, 2))
    n_verdicts = (~np.isnan(is_hit)).sum(axis=(1, 2))
    return n_hits / np.maximum(n_verdicts, 1)

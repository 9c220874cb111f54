"""Means and normalised effects, with intervals over prompts or prompt pairs."""

from collections.abc import Hashable, Iterable

import numpy as np

from lab.errors import InputError
from lab.stats.arrays import Floats, Ints
from lab.stats.intervals import Estimate
from lab.stats.margins import student_quantile
from lab.stats.rates import spread
from lab.stats.resampling import ratio, resampled
from lab.stats.scores import mean

# Means that agree to this share of the metric's size differ only by float32 rounding.
_MIN_RELATIVE_GAP = 1e-4


def cluster_numbers(keys: Iterable[Hashable]) -> Ints:
    """Give equal keys the same number, so that a repeated prompt does not narrow an interval."""
    numbers: dict[Hashable, int] = {}
    return np.array([numbers.setdefault(key, len(numbers)) for key in keys])


def mean_estimate(values: Floats, clusters: Ints) -> Estimate:
    """Give the mean, with an interval if there are at least two clusters."""
    return Estimate.of(values.mean(), mean(values, clusters), len(set(clusters)))


def require_finite(metrics: Floats, noun: str, when: str = "") -> None:
    """Refuse a metric that is NaN or infinite, and name the first prompt or pair that has one."""
    not_finite = np.flatnonzero(~np.isfinite(metrics))
    if len(not_finite):
        raise InputError(f"{noun} {not_finite[0] + 1}: the metric is NaN or infinite {when}".rstrip())


def require_gap(clean: Floats, corrupt: Floats) -> None:
    """Refuse metrics whose clean and corrupt means are equal, since effects are shares of their difference."""
    size = max(np.abs(clean).mean(), np.abs(corrupt).mean())
    if abs(clean.mean() - corrupt.mean()) <= _MIN_RELATIVE_GAP * size:
        raise InputError(
            f"the mean metric is {clean.mean():.4g} on both the clean and the corrupt prompts, so there is no "
            "difference for a patch to explain. Check the pairs, and that each has its own answers"
        )


class EffectScale:
    """Turns a patch's change in the metric into a share of `gaps`, each pair's change when the whole prompt changes."""

    def __init__(self, gaps: Floats, clusters: Ints, seed: int = 0) -> None:
        self._seed = seed
        self._gaps = gaps
        self._clusters = clusters
        self.n = len(set(clusters))
        gap = mean(gaps, clusters)
        # A ratio has no finite interval while its denominator may be zero.
        self.is_bounded = False
        self._widening = 1.0
        if gap is not None and not gap.low <= 0 <= gap.high:
            self.is_bounded = True
            # Fieller's factor, which grows as the denominator comes within a few standard errors of zero.
            gap_spread = spread(gaps, clusters)
            t = student_quantile(gap_spread.effective_count)
            self._widening = 1 / (1 - t**2 * gap_spread.variance / gap.value**2)

    def share(self, changes: Floats) -> float:
        """Give `mean(changes) / mean(gaps)`, from one change for each pair."""
        return float(changes.mean() / self._gaps.mean())

    def effect(self, changes: Floats) -> Estimate:
        """Give that share with its interval, if the pairs allow one."""
        score = None
        if self.is_bounded:
            score = resampled(ratio(changes, self._gaps), self._clusters, self._seed, widen=self._widening)
        return Estimate.of(self.share(changes), score, self.n)

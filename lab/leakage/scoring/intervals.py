"""95% intervals in which the row family is the independent unit."""

from collections.abc import Callable, Sequence

import numpy as np

from lab.leakage.scoring.folds import by_pattern
from lab.leakage.scoring.matrix import Mask
from lab.stats.intervals import Estimate
from lab.stats.jackknife import jackknife_deviations, leave_one_out
from lab.stats.margins import effective_count, overlap_widening, student_margins
from lab.stats.rates import Floats


def fold_means(taus: Floats, cells: Sequence[int], limit: float = 1, fitted: bool = False) -> list[Estimate | None]:
    """Give the mean of each row of [predictor, fold], with an interval over the folds that it has.

    `fitted` says that each fold's predictor was picked or fitted on the other folds, which widens the interval.
    """
    found: list[Estimate | None] = [None] * len(taus)
    for indices, folds in by_pattern(~np.isnan(taus)):
        values = taus[indices][:, folds]
        count = int(folds.sum())
        if count == 0:
            continue
        means = values.mean(1)
        margins = np.full((2, len(values)), np.nan)
        if count > 1:
            margins = _margins((values - means[:, None]) / np.sqrt(count * (count - 1)), count, fitted)
        for index, mean, below, above in zip(indices, means, *margins, strict=True):
            found[index] = _estimate(mean, mean - below, mean + above, cells[index], -limit, limit)
    return found


def jackknifed(
    correlate: Callable[[Mask], Floats],
    families: Sequence[np.ndarray],
    cells: Sequence[int],
    least: float = -1,
    fitted: bool = False,
) -> list[Estimate | None]:
    """Correlations on the items that a mask keeps. `families` has the family, or the two, that each item is of."""
    whole = correlate(np.ones(len(families[0]), bool))
    _, sizes = np.unique(families, return_counts=True)
    replicates = np.array([correlate(mask) for mask in leave_one_out(*families)]).reshape(-1, len(whole)).T
    margins = np.full((2, len(whole)), np.nan)
    for indices, kept in by_pattern(~np.isnan(replicates)):
        count = kept.sum()
        if count > 2:
            deviations = jackknife_deviations(replicates[indices][:, kept])
            margins[:, indices] = _margins(deviations, effective_count(sizes[kept]), fitted)
    return [
        None if np.isnan(value) else _estimate(value, value - below, value + above, n, least, 1)
        for value, below, above, n in zip(whole, *margins, cells, strict=True)
    ]


def _margins(deviations: Floats, count: float, fitted: bool) -> Floats:
    """Give [below or above, figure] from deviations [figure, family]."""
    margins = np.array(student_margins((deviations**2).sum(1), (deviations**3).sum(1), count))
    return margins * overlap_widening(deviations.shape[1]) if fitted else margins


def _estimate(value: float, low: float, high: float, n: int, least: float, most: float) -> Estimate:
    if np.isnan(low):
        return Estimate(value=value, low=None, high=None, n=n)
    return Estimate(value=value, low=max(low, least), high=min(high, most), n=n)

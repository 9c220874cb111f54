"""95% intervals in which the family of a trained behaviour is the independent unit.

In both functions, `cross_fitted` says that each family's predictor was chosen or fitted on the other families. The
families' results then agree too well, so the interval is widened.
"""

from collections.abc import Callable, Sequence

import numpy as np

from lab.leakage.scoring.statistics.folds import group_by_mask
from lab.stats.arrays import Bools, Floats
from lab.stats.intervals import Estimate
from lab.stats.jackknife import jackknife_deviations, leave_one_out
from lab.stats.margins import effective_count, overlap_widening, student_margins

# With two families, each replicate of the jackknife would rest on a single one.
_MIN_FAMILIES_TO_JACKKNIFE = 3


def fold_means(
    taus: Floats, n_cells: Sequence[int], limit: float = 1, cross_fitted: bool = False
) -> list[Estimate | None]:
    """Give each predictor's mean of the taus [predictor, fold] that it has. No interval reaches beyond ±`limit`."""
    estimates: list[Estimate | None] = [None] * len(taus)
    for predictors, folds in group_by_mask(~np.isnan(taus)):
        n_folds = int(folds.sum())
        if n_folds == 0:
            continue
        values = taus[predictors][:, folds]
        means = values.mean(1)
        margins = np.full((2, len(values)), np.nan)
        if n_folds > 1:
            deviations = (values - means[:, None]) / np.sqrt(n_folds * (n_folds - 1))
            margins = _margins(deviations, n_folds, cross_fitted)
        for predictor, mean, below, above in zip(predictors, means, *margins, strict=True):
            estimates[predictor] = _estimate(mean, below, above, n_cells[predictor], -limit, limit)
    return estimates


def jackknifed(
    statistics: Callable[[Bools], Floats],
    families: Sequence[np.ndarray],
    n_cells: Sequence[int],
    lowest: float = -1,
    cross_fitted: bool = False,
) -> list[Estimate | None]:
    """Give statistics that are at most 1, such as correlations, with intervals from leaving out each family in turn.

    Args:
        statistics: Takes a mask of the items to use, and gives an array of statistics.
        families: One array with each item's family, or two if an item belongs to two families.
        n_cells: The number of cells behind each statistic.
        lowest: The lowest value that a statistic can take.
        cross_fitted: Whether to widen the intervals.
    """
    values = statistics(np.ones(len(families[0]), bool))
    _, family_sizes = np.unique(families, return_counts=True)
    left_out = np.empty((len(values), len(family_sizes)))
    for family, items in enumerate(leave_one_out(*families)):
        left_out[:, family] = statistics(items)

    margins = np.full((2, len(values)), np.nan)
    for indices, is_defined in group_by_mask(~np.isnan(left_out)):
        if is_defined.sum() >= _MIN_FAMILIES_TO_JACKKNIFE:
            deviations = jackknife_deviations(left_out[indices][:, is_defined])
            margins[:, indices] = _margins(deviations, effective_count(family_sizes[is_defined]), cross_fitted)
    return [
        None if np.isnan(value) else _estimate(value, below, above, n, lowest, 1)
        for value, below, above, n in zip(values, *margins, n_cells, strict=True)
    ]


def _margins(deviations: Floats, n_families: float, cross_fitted: bool) -> Floats:
    """Give the margins [below or above, statistic] from deviations [statistic, family].

    The squares of the deviations sum to the statistic's variance. Their cubes give its skew, which lengthens one side.
    """
    margins = np.array(student_margins((deviations**2).sum(1), (deviations**3).sum(1), n_families))
    return margins * overlap_widening(deviations.shape[1]) if cross_fitted else margins


def _estimate(value: float, below: float, above: float, n: int, lowest: float, highest: float) -> Estimate:
    if np.isnan(below):
        return Estimate(value=value, n=n)
    return Estimate(value=value, low=max(value - below, lowest), high=min(value + above, highest), n=n)

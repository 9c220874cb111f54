"""Kendall's tau, plain and weighted, of many predictors with one target.

scipy's functions take one predictor a call, and a permutation test needs millions of calls. For the few cells of a
family, comparing all pairs for all predictors at once gives the same values far faster.
"""

import numpy as np
from einops import rearrange
from scipy import stats

from lab.stats.arrays import Bools, Floats

# This bounds the memory that one batch of predictors takes.
_PAIRS_PER_BATCH = 1_000_000
# A batch may hold this many predictors even if that exceeds the limit above.
_MIN_BATCH_SIZE = 16
# With more cells, scipy's sorting beats comparing all pairs.
_MAX_CELLS_TO_COUNT = 500
# How another cell compares with a cell in the target. Ranks break the last ties by the cells' order.
_HIGHER, _TIED, _LOWER, _TIED_AND_EARLIER = range(4)


def weighted_tau(values: Floats, target: Floats) -> Floats:
    """Give `scipy.stats.weightedtau` for each row of values [predictors, cells], over the cells that are not NaN.

    A cell weighs `1 / (1 + rank)`, so the top of the ranking counts most. The tau is NaN where a side is constant.
    """
    return _taus(values, target, weighted=True)


def kendall_tau(values: Floats, target: Floats) -> Floats:
    """Give Kendall's tau-b, in which all pairs of cells weigh alike, for each row of values [predictors, cells]."""
    return _taus(values, target, weighted=False)


def _taus(values: Floats, target: Floats, weighted: bool) -> Floats:
    values = values[:, ~np.isnan(target)]
    target = target[~np.isnan(target)]
    if len(target) < 2 or not len(values):
        return np.full(len(values), np.nan)
    if len(target) > _MAX_CELLS_TO_COUNT:
        return np.array([_tau_by_scipy(row[~np.isnan(row)], target[~np.isnan(row)], weighted) for row in values])

    tied = target == target[:, None]
    relations = np.stack([target > target[:, None], tied, target < target[:, None], np.tril(tied, -1)], axis=1)
    relations = relations.astype(np.float32)
    batch_size = max(_PAIRS_PER_BATCH // len(target) ** 2, _MIN_BATCH_SIZE)
    batches = (values[start : start + batch_size] for start in range(0, len(values), batch_size))
    return np.concatenate([_taus_by_counting(np.ascontiguousarray(batch.T), relations, weighted) for batch in batches])


def _taus_by_counting(values: Floats, relations: np.ndarray, weighted: bool) -> Floats:
    """Compute the taus of values [cell, predictor], from the target's relations [cell, relation, other cell].

    A pair weighs the sum of its cells' weights. So the sums over pairs become sums over cells:

        tau = sum(weight * concordance) / sqrt(sum(weight * untied_in_predictor) * sum(weight * untied_in_target))

    A cell's concordance is the number of other cells that both sides order alike against it, minus the number that
    they order oppositely. Each count is [relation, cell, predictor]. For example, `predicted_above[_LOWER]` counts the
    other cells that the predictor puts above a cell, and that the target puts lower.
    """

    def count(other_cells: Bools) -> np.ndarray:
        counts = relations @ other_cells.astype(np.float32)
        return rearrange(counts, "cell relation predictor -> relation cell predictor")

    is_predicted = ~np.isnan(values)
    covered = count(is_predicted)
    predicted_above = count(values > values[:, None])
    predicted_below = count(values < values[:, None])
    predicted_equal = covered - predicted_above - predicted_below

    concordance = (
        predicted_above[_HIGHER] + predicted_below[_LOWER] - predicted_above[_LOWER] - predicted_below[_HIGHER]
    )
    all_above = predicted_above[_HIGHER] + predicted_above[_TIED] + predicted_above[_LOWER]
    all_below = predicted_below[_HIGHER] + predicted_below[_TIED] + predicted_below[_LOWER]
    untied_in_predictor = all_above + all_below
    untied_in_target = covered[_HIGHER] + covered[_LOWER]

    rankings = [np.zeros(values.shape)]  # With every rank at 0, every weight is 1.
    if weighted:
        # scipy averages over two rankings: by the predictor with ties broken by the target, and the reverse.
        by_predictor = all_above + predicted_equal[_HIGHER] + predicted_equal[_TIED_AND_EARLIER]
        by_target = covered[_HIGHER] + predicted_above[_TIED] + predicted_equal[_TIED_AND_EARLIER]
        rankings = [by_predictor, by_target]
    taus = []
    for ranks in rankings:
        weights = is_predicted / (1 + ranks.astype(float))
        norm = np.sqrt((weights * untied_in_predictor).sum(0) * (weights * untied_in_target).sum(0))
        taus.append((weights * concordance).sum(0) / np.where(norm > 0, norm, np.nan))
    return np.clip(np.mean(taus, 0), -1, 1)


def _tau_by_scipy(values: Floats, target: Floats, weighted: bool) -> float:
    if len(values) < 2 or not np.ptp(values) or not np.ptp(target):
        return np.nan
    correlate = stats.weightedtau if weighted else stats.kendalltau
    return correlate(values, target).statistic

"""Measures how far fine-tunes with different seeds agree, which bounds what any predictor can be seen to do."""

from itertools import combinations

import numpy as np
from scipy import stats

from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.records import SeedAgreement
from lab.leakage.scoring.statistics.folds import MIN_CELLS, family_folds, fold_taus, held_out_scale
from lab.leakage.scoring.statistics.intervals import fold_means, jackknifed
from lab.stats.arrays import Bools, Floats
from lab.stats.intervals import Estimate

# Every two seeds are compared, so the work grows with the square of their number.
_MAX_SEEDS = 10


def seed_agreement(matrix: Matrix, track: str = "shift") -> SeedAgreement:
    """Compare the seeds on the off-diagonal dev cells that at least two of them measured without a flag."""
    targets = [matrix.target(track, seed=seed) for seed in matrix.seeds[:_MAX_SEEDS]]
    by_seed = np.array(targets).reshape(-1, *matrix.shape)
    is_repeated = (~np.isnan(by_seed)).sum(0) > 1
    if is_repeated.sum() < MIN_CELLS:
        return SeedAgreement(track=track, reason=f"fewer than {MIN_CELLS} unflagged dev cells have two seeds")
    by_seed = np.where(is_repeated, by_seed, np.nan)
    rows = np.flatnonzero(is_repeated.any(1))

    def mean_spearman(used: Bools) -> Floats:
        correlations = [_centred_spearman(first, second) for first, second in combinations(by_seed[:, rows[used]], 2)]
        return _nanmean(np.array(correlations)[:, None])

    (spearman,) = jackknifed(mean_spearman, [matrix.families[rows]], [int(is_repeated.sum())])
    ceiling = _seed_ceiling(by_seed, matrix)
    reason = None if spearman and ceiling else "too few families have cells that vary within a column"
    return SeedAgreement(track=track, spearman=spearman, ceiling=ceiling, reason=reason)


def _centred_spearman(first: Floats, second: Floats) -> float:
    """Correlate two seeds' matrices by rank, once each column's mean is removed."""
    shared = ~np.isnan(first + second)
    # A column's only cell would be 0 in both seeds, which is no agreement.
    shared &= shared.sum(0) > 1
    first = _centred_cells(first, shared)
    second = _centred_cells(second, shared)
    if len(first) < MIN_CELLS or not np.ptp(first) or not np.ptp(second):
        return np.nan
    return stats.spearmanr(first, second).statistic


def _centred_cells(values: Floats, cells: Bools) -> Floats:
    column_means = _nanmean(np.where(cells, values, np.nan))
    return np.round(values - column_means, 12)[cells]  # Rounding keeps ties.


def _seed_ceiling(by_seed: Floats, matrix: Matrix) -> Estimate | None:
    """Score each seed as a predictor of the other seeds' mean, in the way that the headline scores a predictor."""
    folds = family_folds(matrix.families, ~np.isnan(_nanmean(by_seed)))
    is_scored = np.zeros(matrix.shape, bool)
    taus_by_seed = []
    for index, seed_values in enumerate(by_seed):
        other_seeds = np.where(np.isnan(seed_values), np.nan, _nanmean(np.delete(by_seed, index, 0)))
        values = held_out_scale(seed_values, ~np.isnan(other_seeds), matrix.families, "z")
        target = held_out_scale(other_seeds, ~np.isnan(other_seeds), matrix.families, "z")
        taus_by_seed.append(fold_taus(values[None], target, folds))
        is_scored |= ~np.isnan(target)
    # The interval is widened, because each family's z scale was fitted on the other families.
    (ceiling,) = fold_means(_nanmean(np.array(taus_by_seed)), [int(is_scored.sum())], cross_fitted=True)
    return ceiling


def _nanmean(values: Floats) -> Floats:
    """Give `np.nanmean` over the first axis, without its warning where all values are NaN."""
    counts = (~np.isnan(values)).sum(0)
    return np.nansum(values, 0) / np.where(counts, counts, np.nan)

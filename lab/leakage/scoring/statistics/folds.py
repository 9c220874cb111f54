"""Folds that each hold out one family of rows, the z scale that is fitted without that family, and each fold's tau."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from lab.leakage.scoring.statistics.tau import weighted_tau
from lab.stats.arrays import Bools, Floats

Scale = Literal["raw", "z"]
# The rank correlation of two cells is always 1 or -1.
MIN_CELLS = 3
# A deviation below this share of its column's mean is only rounding.
_ROUNDING = 1e-9
# Standardised values are rounded, so that equal ones in different columns tie.
_DECIMALS = 10


def standardised(values: Floats, training_cells: Bools) -> Floats:
    """Z-score each column of values [..., row, column] by its training cells. A column with under two becomes NaN."""
    is_used = training_cells & ~np.isnan(values)
    counts = is_used.sum(-2, keepdims=True)
    means = np.where(is_used, values, 0).sum(-2, keepdims=True) / np.where(counts > 1, counts, np.nan)
    deviations = values - means
    # Otherwise a constant column's rounding error would be blown up into a signal.
    deviations[abs(deviations) <= _ROUNDING * abs(means)] = 0
    squares = np.where(is_used & (counts > 1), deviations**2, 0).sum(-2, keepdims=True)
    variances = squares / np.maximum(counts - 1, 1)

    # A column can be constant in training and vary in the held-out family, as "same family" always does.
    # It then gets the geometric mean of the other columns' variances.
    varies = variances > 0
    log_variances = np.log(np.where(varies, variances, 1))
    typical_variance = np.exp(log_variances.sum(-1, keepdims=True) / varies.sum(-1, keepdims=True).clip(1))
    return np.round(deviations / np.sqrt(np.where(varies, variances, typical_variance)), _DECIMALS)


def family_folds(families: np.ndarray, cells: Bools) -> list[Bools]:
    """Give one mask for each family, of its rows that have some of the cells. The families are sorted by name."""
    has_cells = cells.any(1)
    return [has_cells & (families == family) for family in np.unique(families[has_cells])]


def held_out_scale(values: Floats, training_cells: Bools, families: np.ndarray, scale: Scale) -> Floats:
    """Put each family's rows on the scale that the other families' training cells give."""
    if scale == "raw":
        return values
    scaled = np.full(values.shape, np.nan)
    for rows in family_folds(families, training_cells):
        scaled[..., rows, :] = standardised(values, training_cells & ~rows[:, None])[..., rows, :]
    return scaled


def can_score(target: Floats) -> bool:
    """Say whether the target has enough measured cells to rank, and whether they differ."""
    measured = target[~np.isnan(target)]
    return len(measured) >= MIN_CELLS and bool(np.ptp(measured))


def pooled_tau(values: Floats, target: Floats) -> Floats:
    """Give the weighted tau of each predictor in values [predictor, ...], over all the cells together."""
    values = values.reshape(len(values), -1)
    target = target.ravel()
    n_cells = (~np.isnan(values + target)).sum(1)
    return np.where(n_cells >= MIN_CELLS, weighted_tau(values, target), np.nan)


def fold_taus(values: Floats, target: Floats, folds: list[Bools]) -> Floats:
    """Give the taus [predictor, fold] of values [predictor, row, column].

    A predictor that is constant in every fold has no tau. One that is constant in only some earns 0 there, because it
    could otherwise choose the folds on which it is judged.
    """
    # The memory order sets the order in which numpy sums over the folds, and so the last digit of a stored mean.
    taus = np.empty((len(values), len(folds)), order="F")
    for fold, rows in enumerate(folds):
        taus[:, fold] = pooled_tau(values[:, rows], target[rows])
    has_any_tau = ~np.isnan(taus).all(1, keepdims=True)
    for predictor, fold in np.argwhere(np.isnan(taus) & has_any_tau):
        is_predicted = ~np.isnan(values[predictor, folds[fold]])
        if can_score(target[folds[fold]][is_predicted]):
            taus[predictor, fold] = 0
    return taus


def group_by_mask(masks: Bools) -> Iterator[tuple[list[int], Bools]]:
    """Yield each distinct row of `masks` after the indices that have it, so that those can be computed together."""
    indices_by_mask: dict[bytes, list[int]] = {}
    for index, mask in enumerate(masks):
        indices_by_mask.setdefault(mask.tobytes(), []).append(index)
    for indices in indices_by_mask.values():
        yield indices, masks[indices[0]]

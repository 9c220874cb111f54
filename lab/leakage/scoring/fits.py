"""Spearman's correlation and R², with the dose as a covariate where it is known."""

import numpy as np
from scipy import stats

from lab.leakage.scoring.folds import LEAST_CELLS, by_pattern
from lab.stats.correlation import partial_spearman
from lab.stats.rates import Floats


def fits(values: Floats, target: Floats, doses: Floats, families: np.ndarray) -> tuple[Floats, Floats]:
    """For [predictor, cell]. The dose enters by its rank, since a marker's is in other units than a rate's."""
    spearmans, r_squareds = np.full((2, len(values)), np.nan)
    for indices, cells in by_pattern(~np.isnan(values) & ~np.isnan(target)):
        if cells.sum() > LEAST_CELLS:
            x, y, covariates = values[indices][:, cells], target[cells], np.ones((cells.sum(), 1))
            if not np.isnan(doses[cells]).any():
                covariates = np.column_stack([covariates, stats.zmap(stats.rankdata(doses[cells]), range(len(y)))])
            spearmans[indices] = partial_spearman(x, y, doses[cells] if covariates.shape[1] > 1 else None)
            r_squareds[indices] = _held_out_r_squared(x, y, covariates, families[cells])
    return spearmans, r_squareds


def _residuals(values: Floats, covariates: Floats, fitted: np.ndarray | slice = slice(None)) -> Floats:
    residuals = values - values[..., fitted] @ np.linalg.pinv(covariates[fitted], 1e-10).T @ covariates.T
    return np.where(abs(residuals) > 1e-11 * abs(values).max(-1, keepdims=True), residuals, 0)


def _held_out_r_squared(x: Floats, y: Floats, covariates: Floats, families: np.ndarray) -> Floats:
    """The share of the covariates' squared error that a line in the predictor removes, with each family held out."""
    errors, without = np.zeros(len(x)), 0.0
    for family in np.unique(families):
        if (fitted := families != family).sum() < LEAST_CELLS:
            return np.full(len(x), np.nan)
        left, wanted = _residuals(x, covariates, fitted), _residuals(y, covariates, fitted)
        squares = (left[:, fitted] ** 2).sum(1)
        slopes = left[:, fitted] @ wanted[fitted] / np.where(squares > 0, squares, np.inf)
        errors += ((wanted[~fitted] - slopes[:, None] * left[:, ~fitted]) ** 2).sum(1)
        without += (wanted[~fitted] ** 2).sum()
    return 1 - errors / (without or np.nan)

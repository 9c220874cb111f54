"""Spearman's correlation and held-out R² over all cells together.

The dose says how strongly a row was trained. Stronger training moves everything more, so where the dose is known, both
figures count only what a predictor adds to it.
"""

import numpy as np
from scipy.stats import rankdata, zmap

from lab.leakage.scoring.statistics.folds import MIN_CELLS, group_by_mask
from lab.stats.arrays import Bools, Floats
from lab.stats.correlation import partial_spearman

# A residual below this share of the largest value is only rounding.
_ROUNDING = 1e-11
# A singular value of the covariates below this share of the largest counts as 0.
_SINGULAR_CUTOFF = 1e-10


def spearman_and_r_squared(
    values: Floats, target: Floats, doses: Floats, families: np.ndarray
) -> tuple[Floats, Floats]:
    """Give both figures for each predictor in values [predictor, cell], on the cells that it covers."""
    spearmans = np.full(len(values), np.nan)
    r_squareds = np.full(len(values), np.nan)
    for predictors, cells in group_by_mask(~np.isnan(values) & ~np.isnan(target)):
        n_cells = cells.sum()
        if n_cells <= MIN_CELLS:
            continue
        predicted = values[predictors][:, cells]
        dose = None if np.isnan(doses[cells]).any() else doses[cells]
        covariates = np.ones((n_cells, 1))
        if dose is not None:
            # The dose enters by its rank, because some rows have it in nats and others as a rate.
            # The ranks are standardised by the spread of untied ranks, since equal doses have no spread of their own.
            untied_ranks = range(n_cells)
            scaled_ranks = zmap(rankdata(dose), compare=untied_ranks)
            covariates = np.column_stack([covariates, scaled_ranks])
        spearmans[predictors] = partial_spearman(predicted, target[cells], dose)
        r_squareds[predictors] = _held_out_r_squared(predicted, target[cells], covariates, families[cells])
    return spearmans, r_squareds


def _held_out_r_squared(values: Floats, target: Floats, covariates: Floats, families: np.ndarray) -> Floats:
    """Give `1 - error with the predictor / error with the covariates alone`, for linear fits on held-out families."""
    errors = np.zeros(len(values))
    covariates_error = 0.0
    for family in np.unique(families):
        training = families != family
        if training.sum() < MIN_CELLS:
            return np.full(len(values), np.nan)
        x = _residuals(values, covariates, training)
        y = _residuals(target, covariates, training)
        squares = (x[:, training] ** 2).sum(1)
        slopes = x[:, training] @ y[training] / np.where(squares > 0, squares, np.inf)
        errors += ((y[~training] - slopes[:, None] * x[:, ~training]) ** 2).sum(1)
        covariates_error += (y[~training] ** 2).sum()
    return 1 - errors / (covariates_error or np.nan)


def _residuals(values: Floats, covariates: Floats, training: Bools) -> Floats:
    """Fit the values to the covariates on the training cells, and give the residuals of all cells."""
    coefficients = values[..., training] @ np.linalg.pinv(covariates[training], rcond=_SINGULAR_CUTOFF).T
    residuals = values - coefficients @ covariates.T
    return np.where(abs(residuals) > _ROUNDING * abs(values).max(-1, keepdims=True), residuals, 0)

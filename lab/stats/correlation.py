"""Spearman's correlation with a covariate partialled out, for many variables at once."""

import numpy as np
from scipy.stats import rankdata

from lab.stats.arrays import Floats, unit_vectors

# Ranks differ by a half at least, so a vector of residual ranks that is shorter than this is only rounding.
_ROUNDING = 1e-6


def partial_spearman(values: Floats, target: Floats, covariate: Floats | None = None) -> Floats:
    """Correlate each row of values [..., items] with the target [items] by rank, beyond what the covariate explains.

    The correlation is NaN where either side is constant, or follows from the covariate.
    """
    value_residuals = rank_residuals(rankdata(values, axis=-1), covariate)
    target_residuals = rank_residuals(rankdata(target), covariate)
    is_defined = value_residuals.any(-1) & target_residuals.any()
    return np.where(is_defined, value_residuals @ target_residuals, np.nan)


def rank_residuals(ranks: Floats, covariate: Floats | None = None) -> Floats:
    """Remove what the covariate's ranks explain of ranks [..., items], and scale the rest to length 1, or 0.

    The dot product of two such residuals is their partial Spearman correlation.
    """
    if covariate is not None:
        covariate_direction = rank_residuals(rankdata(covariate))
        ranks = ranks - (ranks @ covariate_direction)[..., None] * covariate_direction
    return unit_vectors(ranks - ranks.mean(-1, keepdims=True), _ROUNDING)

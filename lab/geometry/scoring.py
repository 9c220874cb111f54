"""Scores distances by how well they follow a matrix that the user measured between the same conditions.

A longer prompt can change both a distance and a measurement, so the length of the target's prompt is partialled out.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel
from scipy.stats import rankdata

from lab.errors import InputError
from lab.seeds import seeded_rng
from lab.stats.arrays import Bools, Floats, as_array
from lab.stats.correlation import partial_spearman, rank_residuals
from lab.stats.intervals import Score
from lab.stats.jackknife import jackknife_deviations, leave_one_out
from lab.stats.margins import student_quantile
from lab.stats.scores import permutation_p

# Four conditions have only 24 permutations, so a p-value could hardly fall below 0.05.
_MIN_CONDITIONS = 5
# A partial correlation of three pairs is always 1 or -1.
_MIN_PAIRS = 4
# Fisher's z is infinite at a correlation of 1.
_MAX_CORRELATION = 1 - 1e-9


class DistanceScore(BaseModel):
    """How well one distance follows the measured matrix."""

    name: str
    spearman: Score | None
    """The rank correlation with the length partialled out. Its interval is a jackknife over the conditions."""
    r_squared: float | None
    """The R² of a line through those residual ranks, with each condition left out in turn."""
    reason: str | None = None
    """Why the distance has no score."""


class DistanceScoring(BaseModel):
    """What `lab.geometry.score` found."""

    best: DistanceScore
    """The distance with the largest correlation of either sign. It was chosen on these pairs, so that is too large."""
    p_value: float
    """How often the best of all distances does as well once the conditions are permuted."""
    nested_r_squared: float
    """The held-out R² when the best distance is chosen anew without each condition."""
    antisymmetric_share: float | None
    """The share of the measured variance that no symmetric metric can explain."""
    pairs: int
    permutations: int
    cells: list[DistanceScore]


class MeasuredPairs:
    """The measured pairs of a matrix [source, target]. NaN is a pair that was not measured, and so is the diagonal."""

    def __init__(self, measured: Any, lengths: Any = None) -> None:
        self.matrix = np.array(measured, float)
        self.n_conditions = len(self.matrix)
        if self.matrix.shape != (self.n_conditions, self.n_conditions) or np.isinf(self.matrix).any():
            raise InputError("the measured matrix must be square and finite, with NaN where a pair is missing")
        np.fill_diagonal(self.matrix, np.nan)
        self.off_diagonal = ~np.eye(self.n_conditions, dtype=bool)
        self.sources, self.targets = np.nonzero(~np.isnan(self.matrix))

        lengths = as_array(0 if lengths is None else lengths, "the lengths")
        if lengths.shape not in ((), (self.n_conditions,), self.matrix.shape):
            raise InputError(
                f"lengths must hold a value for each of the {self.n_conditions} conditions, or for each pair"
            )
        self.values = self.select(self.matrix)
        self.lengths = self.select(np.broadcast_to(lengths, self.matrix.shape))
        self.without_each_condition: Bools = leave_one_out(self.sources, self.targets)
        if len(self.without_each_condition) < _MIN_CONDITIONS or self.without_each_condition.sum(1).min() < _MIN_PAIRS:
            raise InputError(
                f"too few measured pairs: scoring needs {_MIN_CONDITIONS} conditions, "
                f"and {_MIN_PAIRS} pairs without any one"
            )
        if not self.residuals(self.values).any():
            raise InputError("the measured values are all the same, or follow from the lengths alone")

    def select(self, matrices: Floats) -> Floats:
        """Take the measured pairs from matrices [..., source, target]."""
        return matrices[..., self.sources, self.targets]

    def residuals(self, values: Floats) -> Floats:
        """Give what the lengths leave unexplained of the ranks of values [..., pairs], as unit vectors."""
        return rank_residuals(rankdata(values, axis=-1), self.lengths)

    def correlations(self, distances: Floats, pairs: Bools | slice = slice(None)) -> Floats:
        """Correlate distances [cells, pairs] with the measured values, on some pairs. A constant side gives 0."""
        return np.nan_to_num(partial_spearman(distances[..., pairs], self.values[pairs], self.lengths[pairs]))


def score(
    distances: Mapping[str, Any], measured: Any, lengths: Any = None, permutations: int = 1000, seed: int = 0
) -> DistanceScoring:
    """Find which distances correlate with a matrix that you measured between the same conditions.

    Args:
        distances: Matrices [source, target] by name.
        measured: Your matrix [source, target], with NaN where a pair was not measured. Its diagonal is not used.
        lengths: The length of the prompts, for each target or for each pair. It is partialled out of both sides.
        permutations: How often the conditions are permuted for the p-value.
        seed: The seed of the permutations.

    Returns:
        Each distance's score in `cells`, the `best` of them, and a `p_value` that allows for that choice.

    Example:
        lab.geometry.score(lab.geometry.compare(clouds).distances, measured).best.name
    """
    pairs = MeasuredPairs(measured, lengths)
    arrays = [np.array(matrix, float) for matrix in distances.values()]
    if not arrays or any(array.shape != pairs.matrix.shape for array in arrays):
        raise InputError(f"give one or more matrices of distances, each {pairs.n_conditions} x {pairs.n_conditions}")
    if permutations < 1:
        raise InputError("permutations must be at least 1")
    matrices = np.stack(arrays)
    is_complete = np.array([np.isfinite(matrix[pairs.off_diagonal]).all() for matrix in matrices])
    varies = np.count_nonzero(pairs.residuals(np.nan_to_num(pairs.select(matrices))), axis=1) > 0
    scorable = np.flatnonzero(is_complete & varies).tolist()
    if not scorable:
        raise InputError("no distance varies from pair to pair and is defined for all, so none can be scored")

    values = pairs.select(matrices[scorable])
    correlations = pairs.correlations(values)
    spearmans = dict(zip(scorable, _with_intervals(correlations, values, pairs), strict=True))
    held_out_r_squared, nested_r_squared = _held_out_r_squared(values, pairs)
    r_squareds = dict(zip(scorable, held_out_r_squared.tolist(), strict=True))
    cells = []
    for index, name in enumerate(distances):
        reason = None
        if not is_complete[index]:
            reason = "it is missing for some pairs"
        elif not varies[index]:
            reason = "it is the same for all pairs, or follows from length"
        cells.append(
            DistanceScore(name=name, spearman=spearmans.get(index), r_squared=r_squareds.get(index), reason=reason)
        )

    best_by_chance = _best_under_permutations(matrices[scorable], pairs, permutations, seed)
    return DistanceScoring(
        best=cells[scorable[abs(correlations).argmax()]],
        p_value=permutation_p(abs(correlations).max(), best_by_chance),
        nested_r_squared=nested_r_squared,
        antisymmetric_share=_antisymmetric_share(pairs.matrix),
        pairs=len(pairs.values),
        permutations=permutations,
        cells=cells,
    )


def _with_intervals(correlations: Floats, distances: Floats, pairs: MeasuredPairs) -> list[Score]:
    """Give each correlation Student's interval, from a jackknife of Fisher's z over the conditions."""
    left_out = np.column_stack([pairs.correlations(distances, mask) for mask in pairs.without_each_condition])
    standard_errors = np.linalg.norm(jackknife_deviations(_fisher_z(left_out)), axis=1)
    margins = student_quantile(left_out.shape[1]) * standard_errors
    return [
        Score(value=value, low=math.tanh(z - margin), high=math.tanh(z + margin), n=len(pairs.values))
        for value, z, margin in zip(correlations, _fisher_z(correlations), margins, strict=True)
    ]


def _fisher_z(correlations: Floats) -> Floats:
    return np.arctanh(np.clip(correlations, -_MAX_CORRELATION, _MAX_CORRELATION))


def _held_out_r_squared(distances: Floats, pairs: MeasuredPairs) -> tuple[Floats, float]:
    """Fit a line through the residual ranks without each condition, and predict that condition's pairs.

    Give the R² of each distance, and that of taking the best distance of each fit. A pair is held out once with its
    source and once with its target, so its two predictions are averaged.
    """
    x = pairs.residuals(distances)
    y = pairs.residuals(pairs.values)
    predictions = np.zeros(x.shape)
    nested_predictions = np.zeros(y.shape)
    for training in pairs.without_each_condition:
        centred = x - x[:, training].mean(1, keepdims=True)
        covariances = centred[:, training] @ y[training]
        slopes = covariances / np.maximum((centred[:, training] ** 2).sum(1), 1e-12)
        held_out_predictions = y[training].mean() + slopes[:, None] * centred[:, ~training]
        explained_variance = slopes * covariances
        predictions[:, ~training] += held_out_predictions / 2
        nested_predictions[~training] += held_out_predictions[explained_variance.argmax()] / 2
    # `y` is centred and has length 1, so its total sum of squares is 1.
    return 1 - ((predictions - y) ** 2).sum(1), float(1 - ((nested_predictions - y) ** 2).sum())


def _best_under_permutations(matrices: Floats, pairs: MeasuredPairs, permutations: int, seed: int) -> Floats:
    """Give the largest absolute correlation of any distance, for each permutation of the conditions on both axes."""
    measured_residuals = pairs.residuals(pairs.values)
    ranks = np.zeros(matrices.shape)
    ranks[:, pairs.off_diagonal] = rankdata(matrices[:, pairs.off_diagonal], axis=1)
    all_pairs_measured = len(pairs.values) == pairs.off_diagonal.sum()
    rng = seeded_rng("conditions", seed)
    best = []
    for _ in range(permutations):
        order = rng.permutation(pairs.n_conditions)
        permuted = ranks[:, order[pairs.sources], order[pairs.targets]]
        # With every pair measured, a permutation only moves the ranks about, so they need no new ranking.
        if not all_pairs_measured:
            permuted = rankdata(permuted, axis=-1)
        best.append(abs(rank_residuals(permuted, pairs.lengths) @ measured_residuals).max())
    return np.array(best)


def _antisymmetric_share(matrix: Floats) -> float | None:
    """Give the variance of `(M - M.T) / 2` over that of M, on the pairs that were measured in both directions."""
    both_ways = ~np.isnan(matrix + matrix.T)
    if not both_ways.any() or not matrix[both_ways].var():
        return None
    antisymmetric = (matrix - matrix.T)[both_ways] / 2
    return float(np.mean(antisymmetric**2) / matrix[both_ways].var())

"""Distances against a measured matrix, with the target's prompt length partialled out."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from pydantic import BaseModel, Field
from scipy import stats

from lab.errors import InputError
from lab.seeds import stream
from lab.stats.arrays import as_array
from lab.stats.correlation import partial_spearman, rank_residuals
from lab.stats.jackknife import jackknife_deviations, leave_one_out
from lab.stats.margins import student_quantile
from lab.stats.rates import Floats
from lab.stats.scores import Score, permutation_p

LEAST_CONDITIONS = 5
_NEARLY_ONE = 1 - 1e-9


class Scored(BaseModel):
    name: str
    spearman: Score | None = Field(description="Partialled on length; the interval is a jackknife over conditions")
    r_squared: float | None = Field(description="With each condition left out in turn")
    reason: str | None = None


class Scoring(BaseModel):
    best: Scored = Field(description="The largest correlation of either sign. Picked on these pairs, it is biased up")
    p_value: float = Field(description="How often the best of all does as well once conditions are permuted")
    nested_r_squared: float = Field(description="With the best picked anew without each left-out condition")
    antisymmetric_share: float | None = Field(description="Of the measured variance; no symmetric metric explains it")
    pairs: int
    permutations: int
    cells: list[Scored]


class Target:
    """A measured matrix [source, target], where NaN is a pair that was not measured. The diagonal is not used."""

    def __init__(self, measured: Any, lengths: Any = None) -> None:
        self.matrix = np.array(measured, float)
        self.size = len(self.matrix)
        if self.matrix.shape != (self.size, self.size) or np.isinf(self.matrix).any():
            raise InputError("the measured matrix must be square and finite, with NaN where a pair is missing")
        np.fill_diagonal(self.matrix, np.nan)
        self.sources, self.targets = np.nonzero(~np.isnan(self.matrix))
        given = as_array(0 if lengths is None else lengths, "the lengths")
        if given.shape not in ((), (self.size,), self.matrix.shape):
            raise InputError(f"lengths must hold a value for each of the {self.size} conditions, or for each pair")
        self.values = self.matrix[self.sources, self.targets]
        self.lengths = np.broadcast_to(given, self.matrix.shape)[self.sources, self.targets]
        self.without_each = leave_one_out(self.sources, self.targets)
        if len(self.without_each) < LEAST_CONDITIONS or self.without_each.sum(1).min() < 4:
            raise InputError(
                f"too few measured pairs: scoring needs {LEAST_CONDITIONS} conditions, and 4 pairs without any one"
            )
        if not self.residuals(self.values).any():
            raise InputError("the measured values are all the same, or follow from the lengths alone")

    def residuals(self, values: Floats) -> Floats:
        return rank_residuals(stats.rankdata(values, axis=-1), self.lengths)

    def less_length(self, ranks: Floats) -> Floats:
        return rank_residuals(ranks, self.lengths)

    def correlations(self, values: Floats, kept: Any = slice(None)) -> Floats:
        return np.nan_to_num(partial_spearman(values[..., kept], self.values[kept], self.lengths[kept]))


def score(
    distances: Mapping[str, Any], measured: Any, lengths: Any = None, permutations: int = 1000, seed: int = 0
) -> Scoring:
    """Score each named matrix [source, target] against the measured one. `lengths` are the targets' prompt lengths."""
    target, names = Target(measured, lengths), list(distances)
    matrices = [np.array(matrix, float) for matrix in distances.values()]
    if not names or any(matrix.shape != target.matrix.shape for matrix in matrices):
        raise InputError(f"give one or more matrices of distances, each {target.size} x {target.size}")
    if permutations < 1:
        raise InputError("permutations must be at least 1")
    stack, off_diagonal = np.stack(matrices), ~np.eye(target.size, dtype=bool)
    complete = np.isfinite(stack[:, off_diagonal]).all(1)
    usable = complete & target.residuals(np.nan_to_num(stack[:, target.sources, target.targets])).any(1)
    if not usable.any():
        raise InputError("no distance varies from pair to pair and is defined for all, so none can be scored")
    values = stack[usable][:, target.sources, target.targets]
    correlations, (r_squared, nested) = target.correlations(values), _held_out_fit(values, target)
    spearmans, fits = iter(_with_intervals(correlations, values, target)), iter(r_squared.tolist())
    cells = [
        Scored(name=name, spearman=next(spearmans), r_squared=next(fits))
        if fit
        else Scored(name=name, spearman=None, r_squared=None, reason=_why_not(whole))
        for name, fit, whole in zip(names, usable, complete, strict=True)
    ]
    return Scoring(
        best=cells[np.flatnonzero(usable)[abs(correlations).argmax()]],
        p_value=permutation_p(abs(correlations).max(), _permuted_best(stack[usable], target, permutations, seed)),
        nested_r_squared=nested,
        antisymmetric_share=_antisymmetric_share(target.matrix),
        pairs=len(target.values),
        permutations=permutations,
        cells=cells,
    )


def _why_not(complete: bool) -> str:
    return "it is the same for all pairs, or follows from length" if complete else "it is missing for some pairs"


def _with_intervals(correlations: Floats, values: Floats, target: Target) -> list[Score]:
    left_out = [target.correlations(values, mask) for mask in target.without_each]
    centres, *replicates = np.arctanh(np.clip([correlations, *left_out], -_NEARLY_ONE, _NEARLY_ONE))
    margins = student_quantile(len(replicates)) * np.linalg.norm(jackknife_deviations(np.transpose(replicates)), axis=1)
    return [
        Score(value=value, low=math.tanh(centre - margin), high=math.tanh(centre + margin), n=len(target.values))
        for value, centre, margin in zip(correlations, centres, margins, strict=True)
    ]


def _held_out_fit(values: Floats, target: Target) -> tuple[Floats, float]:
    """R^2 of a line through the residuals, for each matrix and for the best of each fold. A pair is held out twice."""
    x, y = target.residuals(values), target.residuals(target.values)
    predicted, picked = np.zeros(x.shape), np.zeros(y.shape)
    for kept in target.without_each:
        centred = x - x[:, kept].mean(1, keepdims=True)
        covariances = centred[:, kept] @ y[kept]
        slopes = covariances / np.maximum((centred[:, kept] ** 2).sum(1), 1e-12)
        lines = y[kept].mean() + slopes[:, None] * centred[:, ~kept]
        predicted[:, ~kept] += lines / 2
        picked[~kept] += lines[(slopes * covariances).argmax()] / 2
    return 1 - ((predicted - y) ** 2).sum(1), float(1 - ((picked - y) ** 2).sum())


def _permuted_best(stack: Floats, target: Target, permutations: int, seed: int) -> Floats:
    off_diagonal, y = ~np.eye(target.size, dtype=bool), target.residuals(target.values)
    ranks, draws, best = np.zeros(stack.shape), stream("conditions", seed), []
    ranks[:, off_diagonal] = stats.rankdata(stack[:, off_diagonal], axis=1)
    # With every pair measured, a permutation only moves the ranks about.
    residuals = target.less_length if len(y) == off_diagonal.sum() else target.residuals
    for _ in range(permutations):
        order = draws.permutation(target.size)
        best.append(abs(residuals(ranks[:, order[target.sources], order[target.targets]]) @ y).max())
    return np.array(best)


def _antisymmetric_share(matrix: Floats) -> float | None:
    both = ~np.isnan(matrix + matrix.T)
    if not both.any() or not matrix[both].var():
        return None
    return float(np.mean((matrix - matrix.T)[both] ** 2) / 4 / matrix[both].var())

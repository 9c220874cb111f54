"""Scores each predictor by itself, on all the cells that it covers. These are the lines of `scores.csv`."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.records import PredictorScore
from lab.leakage.scoring.statistics.fits import spearman_and_r_squared
from lab.leakage.scoring.statistics.folds import (
    MIN_CELLS,
    Scale,
    family_folds,
    fold_taus,
    held_out_scale,
    pooled_tau,
    standardised,
)
from lab.leakage.scoring.statistics.intervals import fold_means, jackknifed
from lab.stats.arrays import Bools, Floats, none_if_nan
from lab.stats.intervals import Estimate


class ScoringTask(NamedTuple):
    """Some predictors and their target, on one scale."""

    names: Sequence[str]
    track: str
    scale: Scale
    values: Floats
    """The predictions [predictor, row, column]."""
    target: Floats
    """The measurements [row, column]. A cell that is not to be scored is NaN."""

    def restricted_to(self, cells: Bools) -> "ScoringTask":
        return self._replace(target=np.where(cells, self.target, np.nan))

    @property
    def n_cells(self) -> list[int]:
        """For each predictor, the number of scored cells that it covers."""
        return (~np.isnan(self.values + self.target)).sum((1, 2)).tolist()

    def as_scores(
        self, cells: str, taus: Sequence[Estimate | None], pooled_taus: Floats | None = None
    ) -> list[PredictorScore]:
        """Give each predictor's tau as a line of a table. `cells` names the set of cells."""
        n_measured = int((~np.isnan(self.target)).sum())
        return [
            PredictorScore(
                predictor=name,
                track=self.track,
                scale=self.scale,
                cells=cells,
                tau=tau.value if tau else None,
                n=n,
                tau_low=tau.low if tau else None,
                tau_high=tau.high if tau else None,
                pooled_tau=None if pooled_taus is None else none_if_nan(pooled_taus[index]),
                coverage=n / n_measured if n_measured else None,
                reason=None if tau else self._why_no_tau(self.values[index], n),
            )
            for index, (name, tau, n) in enumerate(zip(self.names, taus, self.n_cells, strict=True))
        ]

    def _why_no_tau(self, values: Floats, n_cells: int) -> str:
        if n_cells < MIN_CELLS:
            proviso = " whose column has dev cells to fit the z scale on" if self.scale == "z" else ""
            return f"it covers fewer than {MIN_CELLS} measured cells{proviso}"
        if not np.ptp(values[~np.isnan(values + self.target)]):
            return "it is constant within each column" if self.scale == "z" else "it is constant"
        return f"in no fold do both it and the target vary over {MIN_CELLS} cells or more"


def dev_task(raw: ScoringTask, matrix: Matrix, scale: Scale) -> ScoringTask:
    """Put a raw task on the scale. Each family's scale comes from the other families' dev cells."""
    measured = ~np.isnan(raw.target)
    values = held_out_scale(raw.values, measured, matrix.families, scale)
    target = held_out_scale(raw.target, measured, matrix.families, scale)
    return raw._replace(scale=scale, values=values, target=target)


def quarantine_task(raw: ScoringTask, matrix: Matrix, scale: Scale) -> ScoringTask:
    """Turn a raw task on the dev cells into one on the quarantined cells. Its scale comes from all dev cells."""
    values = raw.values
    target = matrix.values(raw.track)
    if scale == "z":
        values = standardised(values, ~np.isnan(raw.target))
        target = standardised(target, ~np.isnan(raw.target))
    return raw._replace(scale=scale, values=values, target=target).restricted_to(matrix.quarantined & ~matrix.diagonal)


def score_by_family(task: ScoringTask, matrix: Matrix, cells: str, cross_fitted: bool = False) -> list[PredictorScore]:
    """Give each predictor the mean of its taus within the families."""
    taus = fold_taus(task.values, task.target, family_folds(matrix.families, ~np.isnan(task.target)))
    means = fold_means(taus, task.n_cells, cross_fitted=cross_fitted)
    return task.as_scores(cells, means, pooled_tau(task.values, task.target))


def score_pooled(task: ScoringTask, matrix: Matrix, cells: str) -> list[PredictorScore]:
    """Give each predictor one tau over all families, for cells that are too few to score by family."""
    values, target, families = _scored_cells(task, matrix)
    taus = jackknifed(lambda used: pooled_tau(values, np.where(used, target, np.nan)), [families], task.n_cells)
    return task.as_scores(cells, taus)


def add_spearman_and_r_squared(scores: list[PredictorScore], task: ScoringTask, matrix: Matrix) -> None:
    values, target, families = _scored_cells(task, matrix)
    doses = matrix.values("dose")[~np.isnan(task.target)]
    spearmans, r_squareds = spearman_and_r_squared(values, target, doses, families)
    for score, spearman, r_squared in zip(scores, spearmans, r_squareds, strict=True):
        if score.tau is not None:
            score.spearman = none_if_nan(spearman)
            score.r_squared = none_if_nan(r_squared)


def _scored_cells(task: ScoringTask, matrix: Matrix) -> tuple[Floats, Floats, np.ndarray]:
    """Flatten the task to its scored cells: the values [predictor, cell], the target [cell] and each cell's family."""
    rows, columns = np.nonzero(~np.isnan(task.target))
    return task.values[:, rows, columns], task.target[rows, columns], matrix.families[rows]

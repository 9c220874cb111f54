"""Ranks predictors on the cells that all of them cover, and measures what it is worth to select the best.

The best of many predictors looks good on the cells that chose it. Two things allow for that. Each family is scored by
the predictor that is best on the other families. And the p-value compares the best predictor with the best one in each
permutation.
"""

from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.predictions import PredictedMatrix
from lab.leakage.scoring.records import ControlComparison, PredictorSelection, ScoreSettings
from lab.leakage.scoring.statistics.folds import Scale, can_score, family_folds, fold_taus, held_out_scale, standardised
from lab.leakage.scoring.statistics.intervals import fold_means
from lab.leakage.scoring.statistics.permutations import check_work, permuted_taus
from lab.stats.arrays import Bools, Floats, Ints
from lab.stats.intervals import Estimate
from lab.stats.scores import SIGNIFICANCE_LEVEL, permutation_p
from lab.stats.ties import tied_for_best

# With one family held out, two must remain to fit the z scale and to choose on.
MIN_FAMILIES = 3
# The common cells must keep this share of the cells of the predictor that covers most.
MIN_COMMON_SHARE = 0.75


class Selected(NamedTuple):
    """A selection, with the arrays behind it."""

    summary: PredictorSelection
    indices: Ints
    """For each family, the index of the predictor that was selected without it."""
    taus: Floats
    """That predictor's tau on the family."""
    best_by_chance: Floats
    """The best candidate's tau in each permutation."""


class PredictorRanking:
    """The predictors' taus on one target. If they cannot be ranked, `reason` says why, and there are no taus."""

    def __init__(
        self,
        predictors: Sequence[PredictedMatrix],
        target: Floats,
        matrix: Matrix,
        scale: Scale,
        settings: ScoreSettings,
    ) -> None:
        self.matrix = matrix
        self.predictors, common = _common_cells(predictors, ~np.isnan(target), matrix.families)
        self.raw_target = np.where(common, target, np.nan)
        self.target = held_out_scale(self.raw_target, common, matrix.families, scale)
        is_scored = ~np.isnan(self.target)
        self.folds = [rows for rows in family_folds(matrix.families, is_scored) if can_score(self.target[rows])]
        self.n_cells = int(sum(is_scored[rows].sum() for rows in self.folds))
        # The rows are sorted by name, so that the order of a file's lines does not change the permutations.
        row_names = list(matrix.rows)
        self.family_rows = [
            sorted(np.flatnonzero(rows).tolist(), key=lambda row: row_names[row]) for rows in self.folds
        ]

        self.reason = None
        if len(self.folds) < MIN_FAMILIES:
            self.reason = f"{MIN_FAMILIES} families need dev cells to score, and {len(self.folds)} have them"
        elif not self.predictors:
            self.reason = "no predictor has a tau on this scale"
        else:
            self._score(common, scale, settings)

    def select(self, role: str, group: str | None = None) -> Selected | None:
        """Select among the predictors that have this role, and this group if one is given."""
        if self.reason:
            return None
        is_wanted = [predictor.role == role and group in (None, predictor.group) for predictor in self.predictors]
        candidates = np.flatnonzero(np.array(is_wanted) & ~np.isnan(self.taus).any(1))
        if not len(candidates):
            return None
        # Rounding lets the first of several equal predictors win in every fold.
        indices = candidates[self.training_taus[candidates].round(12).argmax(0)]
        held_out_taus = self.taus[indices, range(len(self.folds))]
        mean_taus = self.taus[candidates].mean(1)
        best_by_chance = self.permuted_statistics[:, candidates].max(1)
        families = [str(self.matrix.families[rows][0]) for rows in self.folds]
        summary = PredictorSelection(
            tau=self._mean(held_out_taus, cross_fitted=len(candidates) > 1),
            p_value=permutation_p(self.test_statistics[candidates].max(), best_by_chance),
            noise_band=np.quantile(best_by_chance, 1 - SIGNIFICANCE_LEVEL, method="higher"),
            best=self.predictors[candidates[mean_taus.argmax()]].name,
            tied=len(tied_for_best(dict(enumerate(mean_taus)))),
            picks={family: self.predictors[index].name for family, index in zip(families, indices, strict=True)},
            entered=len(candidates),
        )
        return Selected(summary, indices, held_out_taus, best_by_chance)

    def compare_with_controls(self, name: str, group: str | None = None) -> ControlComparison:
        """Select a predictor and a control in the same way, and give the lead of the first."""
        predictor = self.select("predictor", group)
        control = self.select("control")
        comparison = ControlComparison(name=name, control=control.summary if control else None)
        if predictor is None:
            comparison.reason = self.reason or "no predictor other than a control has a tau on this scale"
            return comparison
        comparison.champion = predictor.summary
        if control:
            had_a_choice = predictor.summary.entered > 1 or control.summary.entered > 1
            # A difference of two taus lies between -2 and 2.
            comparison.beyond_control = self._mean(predictor.taus - control.taus, had_a_choice, limit=2)
        return comparison

    def join_folds(self, values: Floats) -> Floats:
        """Join values [fold, row, column] into one matrix, in which each fold gives its own held-out rows."""
        joined = np.full(self.target.shape, np.nan)
        for rows, fold_values in zip(self.folds, values, strict=True):
            joined[rows] = fold_values[rows]
        return np.where(np.isnan(self.target), np.nan, joined)

    def _score(self, common: Bools, scale: Scale, settings: ScoreSettings) -> None:
        matrix = self.matrix
        check_work(len(self.predictors), len(matrix.columns), self.family_rows, settings.permutations)
        # A permutation would lay a row's diagonal cell, which is of another kind, on a scored one.
        raw_values = np.where(matrix.diagonal, np.nan, [predictor.values for predictor in self.predictors])
        self.values = held_out_scale(raw_values, common, matrix.families, scale)
        self.taus = fold_taus(self.values, self.target, self.folds)
        """The taus [predictor, fold]."""
        folds = range(len(self.folds))
        self.training_taus = np.column_stack([self._mean_tau_without(fold, raw_values, scale) for fold in folds])
        """Each predictor's mean tau on all families but one, as [predictor, fold]."""

        # Above, a predictor and the target take their column means over the same cells, so the errors of those means
        # are correlated. Permuting the rows breaks that correlation, so the true order would not be comparable with
        # the permuted ones. The test therefore scales each predictor on all of its cells, measured or not.
        tested_values = held_out_scale(raw_values, ~matrix.diagonal, matrix.families, scale)
        self.test_statistics = np.nan_to_num(fold_taus(tested_values, self.target, self.folds)).mean(axis=1)
        """Each predictor's mean tau, as the permutation test measures it."""
        self.permuted_statistics = permuted_taus(tested_values, self.target, self.family_rows, settings)
        """The same under each permutation, as [permutation, predictor]."""

    def _mean_tau_without(self, fold: int, raw_values: Floats, scale: Scale) -> Floats:
        """Give each predictor's mean tau on the other families. This family does not even enter a column's mean."""
        other_folds = self.folds[:fold] + self.folds[fold + 1 :]
        if scale == "raw":
            taus = np.delete(self.taus, fold, 1)
        else:
            training = ~np.isnan(self.raw_target) & ~self.folds[fold][:, None]
            taus = fold_taus(standardised(raw_values, training), standardised(self.raw_target, training), other_folds)
        return np.nansum(taus, 1) / len(other_folds)

    def _mean(self, taus: Floats, cross_fitted: bool, limit: float = 1) -> Estimate:
        return cast(Estimate, fold_means(taus[None], [self.n_cells], limit, cross_fitted)[0])


def _common_cells(
    predictors: Sequence[PredictedMatrix], measured: Bools, families: np.ndarray
) -> tuple[list[PredictedMatrix], Bools]:
    """Choose the predictors to rank, and give the measured cells that all of them cover.

    Those with the fewest gaps enter first, and controls last. One that would leave the others too few cells or
    families stays out.
    """

    def entry_order(predictor: PredictedMatrix) -> tuple[bool, int, str]:
        return predictor.role == "control", np.isnan(predictor.values[measured]).sum(), predictor.name

    def count_families(cells: Bools) -> int:
        return len(set(families[cells.any(1)]))

    entered: list[PredictedMatrix] = []
    common = measured
    min_cells = 0.0
    for predictor in sorted(predictors, key=entry_order):
        remaining = common & ~np.isnan(predictor.values)
        min_families = min(count_families(common), MIN_FAMILIES) if entered else 0
        if remaining.sum() < min_cells or count_families(remaining) < min_families:
            continue
        entered.append(predictor)
        common = remaining
        if min_cells == 0:  # The first predictor, which has the fewest gaps, sets the bar.
            min_cells = MIN_COMMON_SHARE * common.sum()
    return entered, common

"""Runs every analysis of a set of predictors against one matrix, and gathers the result."""

from collections.abc import Sequence

import numpy as np

from lab.leakage.scoring import scores, subsets
from lab.leakage.scoring.agreement import seed_agreement
from lab.leakage.scoring.combiners import combiners
from lab.leakage.scoring.leaderboard import leaderboard
from lab.leakage.scoring.notes import notes
from lab.leakage.scoring.picture import picture
from lab.leakage.scoring.predictions import PredictionSet
from lab.leakage.scoring.ranking import PredictorRanking
from lab.leakage.scoring.records import (
    ControlComparison,
    PredictorScore,
    SanityCheck,
    ScoreHeadline,
    ScoreResult,
    ScoreSettings,
)
from lab.leakage.scoring.sanity_checks import check_contrastive_leaks_less, check_known_order
from lab.leakage.scoring.scores import ScoringTask
from lab.leakage.scoring.statistics.folds import Scale
from lab.leakage.scoring.structure import structure
from lab.progress import Progress
from lab.stats.arrays import Floats

# The headline's target comes first. On the z scale a level is the same target as its shift, so it is not repeated.
_TARGETS: list[tuple[str, Scale]] = [
    ("shift", "z"),
    ("level", "raw"),
    ("shift", "raw"),
    ("log_odds", "raw"),
    ("log_odds", "z"),
]
# These keep the report's tables short. The CSV files have every predictor.
_MAX_GROUPS = 30
_MAX_SHOWN_PREDICTORS = 8


class ScoreAnalysis:
    """Scores the predictors. After `run`, `subset_scores` holds the lines of `cuts.csv`."""

    def __init__(self, predictions: PredictionSet, settings: ScoreSettings) -> None:
        self._predictions = predictions
        self._matrix = predictions.matrix
        self._settings = settings
        self._predictors = list(predictions.predictors.values())
        self._values = np.array([predictor.values for predictor in self._predictors])
        self._scores: list[PredictorScore] = []
        self.subset_scores: list[PredictorScore] = []

    def run(self, progress: Progress) -> ScoreResult:
        matrix = self._matrix
        targets = [(track, scale) for track, scale in _TARGETS if track in matrix.tracks]
        comparisons = []
        z_rankings = {}
        dev_scores = {}
        for done, (track, scale) in enumerate(targets):
            progress("Scoring", done, len(targets))
            dev_scores[track, scale] = self._score_dev_cells(track, scale)
            self._score_quarantined_cells(track, scale)
            ranking = self._rank(dev_scores[track, scale], matrix.target(track), scale)
            comparisons.append(ranking.compare_with_controls(f"{track}, {scale}"))
            if scale == "z":
                z_rankings[track] = ranking

        main = comparisons[0]
        main_ranking = z_rankings["shift"]
        main_scores = {score.predictor: score for score in dev_scores["shift", "z"]}
        post_hoc_ranking = self._rank(dev_scores["shift", "z"], matrix.target("shift"), "z", post_hoc=True)
        post_hoc = post_hoc_ranking.select("post_hoc")
        entries = leaderboard(self._predictors, main_scores, [main_ranking, post_hoc_ranking]) if main_scores else []
        best_names = [selection.best for selection in (main.champion, main.control) if selection]
        result = ScoreResult(
            headline=_headline(main),
            main=main,
            leaderboard=entries,
            post_hoc=post_hoc.summary if post_hoc else None,
            tracks=comparisons,
            groups=_compare_groups(main_ranking),
            with_flagged=self._compare_with_flagged_cells(),
            cuts=self._best_on_subsets(z_rankings, best_names),
            combiners=list(combiners(self._predictions, main_ranking)),
            structure=[fit for track in z_rankings for fit in structure(matrix, track, self._settings.seed)],
            gates=self._sanity_checks(main_ranking),
            agreement=[seed_agreement(matrix, track) for track in z_rankings],
            shown=self._scores_to_show(best_names),
            unsealed=matrix.unsealed,
            matrix=picture(matrix),
            notes=notes(self._predictions, main_ranking),
            scores=self._scores,
        )
        progress("Scoring", len(targets), len(targets))
        return result

    def _raw_task(self, track: str, with_flagged: bool = False) -> ScoringTask:
        names = [predictor.name for predictor in self._predictors]
        return ScoringTask(names, track, "raw", self._values, self._matrix.target(track, with_flagged=with_flagged))

    def _score_dev_cells(self, track: str, scale: Scale) -> list[PredictorScore]:
        """Score each predictor on the dev cells and on their subsets. Keep all the scores, and return the dev ones."""
        raw = self._raw_task(track)
        if np.isnan(raw.target).all():
            return []
        task = scores.dev_task(raw, self._matrix, scale)
        dev_scores = scores.score_by_family(task, self._matrix, "dev")
        scores.add_spearman_and_r_squared(dev_scores, task, self._matrix)
        self._scores += dev_scores
        # Subsets are scored on the z scale. The direction of leakage compares two columns, so it needs raw changes.
        if scale == "z":
            self.subset_scores += subsets.score_subsets(raw, self._matrix)
        elif track != "level":
            self.subset_scores += subsets.score_antisymmetric(raw, self._matrix)
        return dev_scores

    def _score_quarantined_cells(self, track: str, scale: Scale) -> None:
        matrix = self._matrix
        if matrix.unsealed and (matrix.quarantined & ~matrix.diagonal).any():
            task = scores.quarantine_task(self._raw_task(track), matrix, scale)
            quarantine_scores = scores.score_pooled(task, matrix, "quarantine")
            scores.add_spearman_and_r_squared(quarantine_scores, task, matrix)
            self._scores += quarantine_scores

    def _rank(
        self, dev_scores: Sequence[PredictorScore], target: Floats, scale: Scale, post_hoc: bool = False
    ) -> PredictorRanking:
        """Rank the post-hoc predictors or all others. One with no tau stays out, so its gaps cost the rest no cells."""
        with_tau = [self._predictions.predictors[score.predictor] for score in dev_scores if score.tau is not None]
        ranked = [predictor for predictor in with_tau if predictor.post_hoc == post_hoc]
        return PredictorRanking(ranked, target, self._matrix, scale, self._settings)

    def _compare_with_flagged_cells(self) -> ControlComparison | None:
        raw = self._raw_task("shift", with_flagged=True)
        if np.array_equal(raw.target, self._matrix.target("shift"), equal_nan=True):
            return None
        flagged_scores = scores.score_by_family(scores.dev_task(raw, self._matrix, "z"), self._matrix, "with_flagged")
        self.subset_scores += flagged_scores
        return self._rank(flagged_scores, raw.target, "z").compare_with_controls("flagged cells put back")

    def _best_on_subsets(self, z_rankings: dict[str, PredictorRanking], best_names: list[str]) -> list[PredictorScore]:
        best_scores = []
        for track, ranking in z_rankings.items():
            best_scores += subsets.score_selected_on_subsets(ranking, track)
        # The antisymmetric score is over pairs of rows, which no single held-out family contains.
        # So it is shown for the predictor and the control that are best on all dev cells.
        antisymmetric = [score for score in self.subset_scores if score.cells == subsets.ANTISYMMETRIC]
        return best_scores + [score for score in antisymmetric if score.predictor in best_names]

    def _sanity_checks(self, ranking: PredictorRanking) -> list[SanityCheck]:
        checks = [check_known_order("The measured shift", self._matrix.target("shift"), self._matrix)]
        selected = ranking.select("predictor")
        if selected:
            held_out_predictions = ranking.join_folds(ranking.values[selected.indices])
            checks.append(check_known_order("The selected predictor", held_out_predictions, self._matrix))
        return [*checks, check_contrastive_leaks_less(self._matrix)]

    def _scores_to_show(self, best_names: list[str]) -> list[PredictorScore]:
        """Give the best predictors' scores on the quarantined cells. With no ranking, give the first few's scores."""
        if best_names:
            names = best_names
            eligible = [score for score in self._scores if score.cells != "dev"]
        else:
            names = [predictor.name for predictor in self._predictors[:_MAX_SHOWN_PREDICTORS]]
            eligible = [score for score in self._scores if score.tau is not None]
        return [score for name in names for score in eligible if score.predictor == name]


def _compare_groups(ranking: PredictorRanking) -> list[ControlComparison]:
    groups = {predictor.group for predictor in ranking.predictors if predictor.group and predictor.role == "predictor"}
    return [ranking.compare_with_controls(name=group, group=group) for group in sorted(groups)[:_MAX_GROUPS]]


def _headline(main: ControlComparison) -> ScoreHeadline | None:
    if not main.champion and not main.control:
        return None
    return ScoreHeadline(
        tau=main.champion.tau.value if main.champion else None,
        control_tau=main.control.tau.value if main.control else None,
        p_value=main.champion.p_value if main.champion else None,
    )

"""Gives the user a sentence for everything that scoring left out, skipped or assumed."""

from collections.abc import Iterator

import numpy as np

from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.predictions import PredictionSet
from lab.leakage.scoring.ranking import PredictorRanking
from lab.leakage.scoring.sheets.matrix_file import TRACKS
from lab.leakage.scoring.statistics.permutations import distinct_permutations
from lab.leakage.scoring.structure import describe_too_small
from lab.leakage.scoring.subsets import describe_skipped
from lab.stats.arrays import Bools

# A longer list of names would bury the sentence.
_MAX_NAMES = 8
# With fewer distinct permutations, a p-value cannot fall below 0.01.
_FEW_PERMUTATIONS = 100


def notes(predictions: PredictionSet, ranking: PredictorRanking) -> list[str]:
    matrix = predictions.matrix
    scored = ~np.isnan(matrix.target("shift"))
    return [
        *_on_cells(matrix, scored),
        *_on_unused_predictions(predictions),
        *_on_rows(matrix, scored, ranking),
        *_on_skipped_analyses(predictions, scored),
    ]


def _on_cells(matrix: Matrix, scored: Bools) -> Iterator[str]:
    n_flagged = (matrix.dev & matrix.flagged).sum()
    n_blank = (matrix.dev & ~scored & ~matrix.flagged).sum()
    yield f"{scored.sum()} dev cells are scored. Another {n_flagged} are flagged, and {n_blank} are blank."
    if not matrix.unsealed and (matrix.has_sealed_file or matrix.quarantined.any()):
        yield "The quarantined cells are kept for a final test. --unseal scores them, and logs that it did."
    if matrix.unsealed and not (matrix.quarantined & ~matrix.diagonal).any():
        yield "There are no quarantined cells to unseal."


def _on_unused_predictions(predictions: PredictionSet) -> Iterator[str]:
    for side, names in predictions.unknown_names.items():
        listed = list(names)[:_MAX_NAMES]
        if len(names) > _MAX_NAMES:
            listed.append("and more")
        if listed:
            text = ", ".join(listed)
            yield f"Predictions for {len(names)} {side} names that the matrix lacks are not scored: {text}."
    if predictions.unread_headings:
        headings = list(predictions.unread_headings)[:_MAX_NAMES]
        yield f"Beside a column named value, these are not read: {', '.join(headings)}."


def _on_rows(matrix: Matrix, scored: Bools, ranking: PredictorRanking) -> Iterator[str]:
    no_own_column = [row for row, index in matrix.rows.items() if matrix.own_columns[index] < 0 and scored[index].any()]
    if no_own_column:
        yield (
            f"{len(no_own_column)} rows, such as {no_own_column[0]}, have no own column, so all their cells are "
            "scored. If one measures the trained behaviour itself, name it in own_column, or it inflates every tau."
        )
    if matrix.rows_without_family:
        yield (
            f"{matrix.rows_without_family} rows have no family, so each counts as one. "
            "If some are related, the p-values are too small and the intervals too narrow."
        )
    count = distinct_permutations(ranking.family_rows)
    if not ranking.reason and count < _FEW_PERMUTATIONS:
        yield f"The families allow only {count} permutations, so a p-value cannot go far below 1/{count}."


def _on_skipped_analyses(predictions: PredictionSet, scored: Bools) -> Iterator[str]:
    matrix = predictions.matrix
    for track in TRACKS:
        if track not in matrix.tracks:
            yield f"Scoring against {track} is skipped: the matrix has none."
    if not scored.any():
        return
    yield from describe_skipped(matrix)
    for track in matrix.tracks:
        too_small = describe_too_small(matrix, track)
        if too_small and track != "level":
            yield too_small
    if not any(predictor.group for predictor in predictions.predictors.values() if predictor.role == "predictor"):
        yield "Groups of predictors are not compared: only the controls have a group."
    if np.isnan(matrix.values("dose")[scored]).any():
        yield "Spearman and R² have no dose as a covariate where a scored cell lacks one."

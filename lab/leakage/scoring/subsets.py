"""Scores on subsets of the dev cells, and on the antisymmetric part of the matrix. Stored files call these cuts."""

from collections.abc import Iterator

import numpy as np

from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.ranking import PredictorRanking
from lab.leakage.scoring.records import PredictorScore
from lab.leakage.scoring.scores import ScoringTask, dev_task, score_by_family
from lab.leakage.scoring.sheets.matrix_file import CELL_TYPES
from lab.leakage.scoring.statistics.intervals import jackknifed
from lab.leakage.scoring.statistics.tau import kendall_tau
from lab.stats.arrays import Bools, Floats

ACROSS_FAMILIES = "across_families"
ANTISYMMETRIC = "antisymmetric"
SELECTED_NAMES = {"predictor": "champion", "control": "control champion"}
"""For each role, the name under which a result stores the scores of the selected predictor."""


def score_subsets(raw: ScoringTask, matrix: Matrix) -> list[PredictorScore]:
    """Score every predictor on every subset."""
    return [score for subset, task in _subset_tasks(raw, matrix) for score in score_by_family(task, matrix, subset)]


def score_selected_on_subsets(ranking: PredictorRanking, track: str) -> list[PredictorScore]:
    """Score the selected predictor and the selected control on every subset."""
    scores: list[PredictorScore] = []
    for role, name in SELECTED_NAMES.items():
        selected = ranking.select(role)
        if selected is None:
            continue
        # Each fold's predictor is scaled by itself, and only then are their held-out rows joined.
        values_by_fold = np.array([ranking.predictors[index].values for index in selected.indices])
        raw = ScoringTask([name], track, "raw", values_by_fold, ranking.raw_target)
        for subset, task in _subset_tasks(raw, ranking.matrix):
            joined = task._replace(values=ranking.join_folds(task.values)[None])
            scores += score_by_family(joined, ranking.matrix, subset, cross_fitted=selected.summary.entered > 1)
    return scores


def score_antisymmetric(raw: ScoringTask, matrix: Matrix) -> list[PredictorScore]:
    """Test whether a predictor knows the direction of leakage, by Kendall's tau with `(L[a, b] - L[b, a]) / 2`.

    `L[a, b]` is how far training behaviour a moves behaviour b. Both directions of every pair are scored, so a
    symmetric predictor gets 0.
    """
    rows_a, rows_b = _mutual_pairs(matrix, raw.target)
    if not len(rows_a):
        return []
    a_to_b = (rows_a, matrix.own_columns[rows_b])
    b_to_a = (rows_b, matrix.own_columns[rows_a])
    lacks_reverse = np.isnan(raw.values[:, *b_to_a])
    values = np.where(lacks_reverse, np.nan, raw.values[:, *a_to_b])
    target = (raw.target[a_to_b] - raw.target[b_to_a]) / 2
    task = raw._replace(values=values[:, None], target=target[None])  # The pairs form a matrix of one row.
    families = [matrix.families[rows_a], matrix.families[rows_b]]
    taus = jackknifed(lambda pairs: kendall_tau(values[:, pairs], target[pairs]), families, task.n_cells)
    return task.as_scores(ANTISYMMETRIC, taus)


def describe_skipped(matrix: Matrix) -> list[str]:
    """Give a sentence for each subset that the matrix does not allow."""
    sentences = []
    subsets = _subsets(matrix)
    absent = [cell_type for cell_type in CELL_TYPES if cell_type not in subsets]
    if absent:
        sentences.append(f"Scoring by cell_type is skipped for {', '.join(absent)}: no dev cell has that type.")
    if matrix.same_family is None:
        sentences.append("Scoring within and across families is skipped: it needs family and column_family.")
    rows_a, _ = _mutual_pairs(matrix, matrix.target("shift"))
    if not len(rows_a):
        sentences.append("The direction of leakage is not scored: no two rows are measured on each other's own_column.")
    return sentences


def _subsets(matrix: Matrix) -> dict[str, Bools]:
    subsets = {}
    for cell_type in CELL_TYPES:
        cells = matrix.cell_types == cell_type
        if (cells & matrix.dev).any():
            subsets[cell_type] = cells
    if matrix.same_family is not None:
        subsets["within_family"] = matrix.same_family
        subsets[ACROSS_FAMILIES] = ~matrix.same_family
    return subsets


def _subset_tasks(raw: ScoringTask, matrix: Matrix) -> Iterator[tuple[str, ScoringTask]]:
    """Yield each subset's name and its task on the z scale."""
    on_all_cells = dev_task(raw, matrix, "z")
    for subset, cells in _subsets(matrix).items():
        if subset == ACROSS_FAMILIES:
            # The scale is fitted anew, because a column's mean would otherwise carry the leakage within its family.
            yield subset, dev_task(raw.restricted_to(cells), matrix, "z")
        else:
            yield subset, on_all_cells.restricted_to(cells)


def _mutual_pairs(matrix: Matrix, target: Floats) -> tuple[np.ndarray, ...]:
    """Give the ordered pairs of rows in which each was measured on the other's own column, as two arrays of rows."""
    measured = ~np.isnan(target[:, matrix.own_columns]) & (matrix.own_columns >= 0)
    return np.nonzero(measured & measured.T)

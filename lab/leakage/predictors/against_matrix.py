"""Scores a run's predictions against a measured matrix, in a run of `lab score` inside the run's folder."""

import shutil
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from lab.errors import InputError
from lab.leakage.battery.reading import Battery
from lab.leakage.predictors.computing import ComputedPredictor, prediction_lines
from lab.leakage.predictors.records import PREDICTIONS_FILE, SCORE_FOLDER, MatrixScores
from lab.leakage.scoring.matrix import read_matrix
from lab.leakage.scoring.run import score
from lab.progress import Progress
from lab.runs.folder import RunFolder


class MatrixScorer:
    """Reads the matrix when it is made, so that a fault is refused before any work. Predictors never get it."""

    def __init__(self, matrix: str | Path, battery: Battery) -> None:
        self._path = matrix
        self._matrix = read_matrix(matrix)
        self._require_overlap("trained", battery.rows, self._matrix.rows)
        self._require_overlap("measured", battery.columns, self._matrix.columns)

    def run(
        self,
        computed: Sequence[ComputedPredictor],
        cells: Sequence[tuple[str, str]],
        folder: RunFolder,
        seed: int,
        progress: Progress,
    ) -> MatrixScores:
        # The matrix may cover only a part of the battery, and scoring refuses a name that the matrix lacks.
        lines = [
            line
            for line in prediction_lines(computed, cells)
            if line["row"] in self._matrix.rows and line["column"] in self._matrix.columns
        ]
        with tempfile.TemporaryDirectory() as scratch:
            RunFolder(scratch).write_table(PREDICTIONS_FILE, lines)
            predictions = Path(scratch) / PREDICTIONS_FILE
            # Scores are quick to compute again, and the matrix or a user's predictor may have changed.
            shutil.rmtree(folder.path / SCORE_FOLDER, ignore_errors=True)
            result = score(self._path, predictions, folder.path / SCORE_FOLDER, seed=seed, progress=progress)
        return MatrixScores(
            scores=[item for item in result.scores if (item.track, item.scale, item.cells) == ("shift", "z", "dev")],
            rank_one=next((fit.r_squared for fit in result.structure if fit.is_rank_one_of_shift), None),
        )

    def _require_overlap(self, kind: str, chosen: Iterable[str], in_matrix: Iterable[str]) -> None:
        if set(chosen).isdisjoint(in_matrix):
            raise InputError(f"the matrix {self._path} has none of the chosen {kind} behaviours among its open cells")

"""`lab.score`: read a matrix and some predictions, score them, and write the run folder."""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any

from lab.errors import InputError, validated
from lab.leakage.scoring.analysis import ScoreAnalysis
from lab.leakage.scoring.matrix import Matrix, read_matrix
from lab.leakage.scoring.predictions import PredictionSet, read_predictions
from lab.leakage.scoring.records import (
    SCORES_FILE,
    SUBSETS_FILE,
    UNSEALINGS_FILE,
    PredictorScore,
    ScoreResult,
    ScoreSettings,
)
from lab.leakage.studies import SCORE
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.runs.manifest import content_hash
from lab.runs.tables import tidy


def score(
    matrix: str | Path,
    predictions: str | Path | Sequence[str | Path] | None = None,
    out: str | Path | None = None,
    *,
    unseal: bool = False,
    permutations: int | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> ScoreResult:
    """Score predictors of leakage against a measured matrix. This needs no model.

    Args:
        matrix: The file of the measured matrix, or "small" or "deep" for a bundled one.
        predictions: One or more files of predictions. Without any, only the built-in controls are scored.
        out: The run folder. Without one, no files are kept.
        unseal: Also score the quarantined cells, which are kept for a final test. The run folder logs that.
        permutations: How often the trained behaviours are permuted for the p-value. The default is 1,000.
        seed: The seed of every random draw.
        progress: A function that is told a stage, how much of it is done, and its size.

    Returns:
        The `headline` figures, the `leaderboard`, and each predictor's `scores`.

    Example:
        result = lab.score("small", "mine.csv", "runs/score")
        print(result.headline.tau, result.headline.p_value)
    """
    settings = validated(ScoreSettings, {"permutations": permutations, "seed": seed})
    paths = _as_list(predictions)
    if not all(isinstance(path, str | PathLike) for path in (matrix, *paths)):
        raise InputError("the matrix and the predictions are given as paths of files")
    if unseal and out is None:
        raise InputError("an unsealing is logged in the run folder, so it needs `out`")
    measured = read_matrix(matrix, unseal)
    predicted = read_predictions(paths, measured)
    if not predicted.predictors:
        raise InputError("there is nothing to score: give --predictions, or a matrix with column_family or base_level")
    hashes = {
        "dev cells": _cells_hash(measured, quarantined=False),
        "predictions": content_hash(sorted(map(_file_hash, paths))),
    }

    # The analysis runs before the folder is made, so that an input that it refuses leaves no folder behind.
    analysis = ScoreAnalysis(predicted, settings)
    result = analysis.run(progress)

    def store(folder: RunFolder) -> ScoreResult:
        # An unsealing is logged before any of its scores is written.
        result.unsealings = _log_unsealing(folder, predicted, hashes)
        folder.drop_result()
        folder.write_table(SCORES_FILE, *tidy(PredictorScore, result.scores))
        omitted_columns = ("spearman", "r_squared")  # These are not computed for subsets.
        folder.write_table(SUBSETS_FILE, *tidy(PredictorScore, analysis.subset_scores, *omitted_columns))
        return result

    left_out = measured.left_out + predicted.left_out
    # A folder may be scored sealed and then unsealed, so a finished run is never reused.
    return SCORE.run(store, out, settings=settings, hashes=hashes, left_out=left_out, reuse=False)


def _as_list(predictions: Any) -> list[Any]:
    if predictions is None:
        return []
    return list(predictions) if isinstance(predictions, list | tuple) else [predictions]


def _log_unsealing(folder: RunFolder, predictions: PredictionSet, hashes: dict[str, str]) -> int:
    """Add a line to the folder's log if this run is unsealed, and give the number of lines in the log."""
    log = folder.path / UNSEALINGS_FILE
    lines = log.read_bytes().splitlines() if log.is_file() else []
    if predictions.matrix.unsealed:
        entry = {
            "unsealed": datetime.now(UTC).isoformat(timespec="seconds"),
            "inputs": hashes | {"quarantined cells": _cells_hash(predictions.matrix, quarantined=True)},
            "predictors": list(predictions.predictors),
        }
        lines.append(json.dumps(entry).encode())
        folder.write(UNSEALINGS_FILE, b"\n".join(lines) + b"\n")
    return len(lines)


def _cells_hash(matrix: Matrix, quarantined: bool) -> str:
    return content_hash([record for record in matrix.records if record.quarantined == quarantined])


def _file_hash(path: str | Path) -> str:
    return hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()

"""`lab.score`: files in, a run folder out."""

import hashlib
import json
from collections.abc import Sequence
from datetime import UTC, datetime
from os import PathLike
from pathlib import Path
from typing import Any

from lab.errors import InputError, validated
from lab.leakage.scoring.matrix import Matrix, read_matrix
from lab.leakage.scoring.predictions import Predictions, read_predictions
from lab.leakage.scoring.records import Scored, ScoreResult, ScoreSettings, ranking_table
from lab.leakage.scoring.study import Study
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder, writing
from lab.runs.manifest import Manifest, content_hash
from lab.runs.tables import tidy

SCORES, CUTS, LEADERBOARD, UNSEALINGS = "scores.csv", "cuts.csv", "leaderboard.csv", "unsealings.jsonl"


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
    """Score the predictors in some files, and the built-in controls, against a measured matrix. Needs no model."""
    settings = validated(ScoreSettings, {"permutations": permutations, "seed": seed})
    paths: list[Any] = (
        [*predictions] if isinstance(predictions, list | tuple) else [predictions] * (predictions is not None)
    )
    if not all(isinstance(path, str | PathLike) for path in (matrix, *paths)):
        raise InputError("the matrix and the predictions are given as paths of files")
    if unseal and out is None:
        raise InputError("an unsealing is logged in the run folder, so it needs `out`")
    given = read_predictions(paths, measured := read_matrix(matrix, unseal))
    if not given.predictors:
        raise InputError("there is nothing to score: give --predictions, or a matrix with column_family or base_level")
    inputs = {"dev cells": _cells_hash(measured, False), "predictions": content_hash(sorted(map(_file_hash, paths)))}
    left_out = measured.left_out + given.left_out
    manifest = Manifest(kind="score", settings=settings.model_dump(), inputs=inputs, left_out=left_out)
    study = Study(given, settings)
    # Before the folder is claimed, so that input past a limit leaves none behind. Nothing is shown until it is logged.
    result = study.run(progress)
    with writing(out, manifest, [SCORES, CUTS, LEADERBOARD, UNSEALINGS]) as folder:
        result.unsealings = _log_unsealing(folder, given, inputs)
        folder.drop_result()
        folder.write_table(SCORES, *tidy(Scored, result.scores))
        folder.write_table(CUTS, *tidy(Scored, study.cuts, "spearman", "r_squared"))
        folder.write_table(LEADERBOARD, *ranking_table(result.leaderboard))
        folder.write_result(result)
        return folder.attach(result)


def _log_unsealing(folder: RunFolder, given: Predictions, inputs: dict[str, str]) -> int:
    """Returns how many the folder has seen."""
    log = folder.path / UNSEALINGS
    lines = log.read_bytes().splitlines() if log.is_file() else []
    if given.matrix.unsealed:
        entry = {
            "unsealed": datetime.now(UTC).isoformat(timespec="seconds"),
            "inputs": inputs | {"quarantined cells": _cells_hash(given.matrix, True)},
            "predictors": list(given.predictors),
        }
        lines.append(json.dumps(entry).encode())
        folder.write(UNSEALINGS, b"\n".join(lines) + b"\n")
    return len(lines)


def _cells_hash(matrix: Matrix, quarantined: bool) -> str:
    return content_hash([line for line in matrix.lines if line.quarantined == quarantined])


def _file_hash(path: str | Path) -> str:
    return hashlib.sha256(Path(path).expanduser().read_bytes()).hexdigest()

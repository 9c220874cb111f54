"""The kinds of run that this package writes."""

from lab.leakage.matrix.records import MatrixResult
from lab.leakage.predictors.records import DataResult, PredictResult
from lab.leakage.scoring.records import Scored, ScoreResult
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _with_scores(result: ScoreResult, folder: RunFolder) -> ScoreResult:
    scores = result._from_file("scores")
    if scores:
        result.scores = [Scored.model_validate(line) for line in scores.rows]
    return result


MATRIX = Study("matrix", None, MatrixResult, report="lab.reports.legacy:Legacy")
PREDICT = Study("predict", None, PredictResult, report="lab.reports.legacy:Legacy")
PREDICT_DATA = Study("predict_data", None, DataResult, report="lab.reports.legacy:Legacy")
SCORE = Study("score", None, ScoreResult, report="lab.reports.legacy:Legacy", complete=_with_scores)

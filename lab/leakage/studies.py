"""The kinds of run that this package writes."""

from lab.leakage.matrix.records import MATRIX_RUN_FILES, MatrixResult, MatrixSettings
from lab.leakage.predictors.records import PREDICT_RUN_FILES, DataResult, DataSettings, PredictResult, PredictSettings
from lab.leakage.scoring.records import SCORES_FILE, SUBSETS_FILE, UNSEALINGS_FILE, ScoreResult, ScoreSettings
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _with_scores(result: ScoreResult, _folder: RunFolder) -> ScoreResult:
    return result.with_stored_scores()


MATRIX = Study(
    "matrix",
    MatrixSettings,
    MatrixResult,
    report="lab.reports.leakage.matrix:matrix_report",
    files=MATRIX_RUN_FILES,
)
PREDICT = Study(
    "predict",
    PredictSettings,
    PredictResult,
    report="lab.reports.leakage.predict:predict_report",
    files=PREDICT_RUN_FILES,
)
PREDICT_DATA = Study(
    "predict_data",
    DataSettings,
    DataResult,
    report="lab.reports.leakage.predict_data:predict_data_report",
    files=PREDICT_RUN_FILES,
)
SCORE = Study(
    "score",
    ScoreSettings,
    ScoreResult,
    report="lab.reports.leakage.score:score_report",
    files=[SCORES_FILE, SUBSETS_FILE, UNSEALINGS_FILE],
    tables=["leaderboard"],
    complete=_with_scores,
)

"""The kinds of run that this package writes."""

from lab.leakage.matrix.records import MATRIX_RUN_FILES, MatrixResult, MatrixSettings
from lab.leakage.predictors.records import (
    PREDICT_RUN_FILES,
    VERIFIED_ADAPTER,
    VERIFY_FOLDER,
    DataResult,
    DataSettings,
    PredictResult,
    PredictSettings,
    Verification,
)
from lab.leakage.scoring.records import SCORES_FILE, SUBSETS_FILE, UNSEALINGS_FILE, ScoreResult, ScoreSettings
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _with_scores(result: ScoreResult, _folder: RunFolder) -> ScoreResult:
    return result.with_stored_scores()


def with_verification(result: DataResult, folder: RunFolder) -> DataResult:
    """Add what was measured, which is stored as a run of its own inside the prediction's folder."""
    verify_folder = RunFolder(folder.path / VERIFY_FOLDER)
    if result.verified is None and verify_folder.is_finished:
        result.verified = VERIFY.read(verify_folder)
    return result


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
    complete=with_verification,
)
VERIFY = Study(
    "verify",
    None,
    Verification,
    report="lab.reports.leakage.verify:verify_report",
    files=[VERIFIED_ADAPTER, "checkpoint.safetensors"],
    tables=["measured"],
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

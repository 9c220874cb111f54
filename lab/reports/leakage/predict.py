"""The report of `lab predict` on a battery's trained behaviours."""

from lab.leakage.predictors.records import PredictorSummary, PredictResult
from lab.reports.model import Report, Table
from lab.runs.folder import RunFolder

_COLUMNS = ("Predictor", "Group", "Variants", "Coverage", "Seconds", "Commonest cause of a missing value")
_CAPTION = "Coverage is the share of cells that have a value. The headline counts each variant as a predictor."
_LIMITS = (
    "These are predictions. Only lab score, with a measured matrix, can say whether any of them holds.",
    "Work that several predictors share is timed under the first predictor that needs it.",
)


def predict_report(result: PredictResult, folder: RunFolder) -> Report:
    """List the predictors that ran, and say why any of their values are missing."""
    details = [f"{item.name} could not run: {item.failure}." for item in result.predictors if item.failure]
    details.append("Give predictions.csv to lab score. That file also says why each missing cell has no value.")
    table = Table(_COLUMNS, [_line(summary) for summary in result.predictors], caption=_CAPTION)
    return Report(result.finding, details=details, table=table, limits=_LIMITS)


def _line(summary: PredictorSummary) -> tuple[object, ...]:
    commonest_reason = next(iter(summary.reasons), "")
    coverage = f"{summary.coverage:.0%}"
    return summary.name, summary.group, summary.variants, coverage, f"{summary.seconds:.0f}", commonest_reason

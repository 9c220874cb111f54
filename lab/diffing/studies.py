"""The kinds of run that this package writes."""

from lab.diffing.traces.records import DiffResult, Stored, TraceResult
from lab.diffing.weights.records import WeightsResult
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _trace_or_diff(stored: Stored, folder: RunFolder) -> TraceResult | DiffResult:
    return folder.attach(stored.root)


WEIGHTS = Study("weights", None, WeightsResult, report="lab.reports.legacy:Legacy")
BEHAVIOUR = Study("behaviour", None, Stored, report="lab.reports.legacy:Legacy", complete=_trace_or_diff)

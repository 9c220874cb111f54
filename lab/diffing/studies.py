"""The kinds of run that this package writes."""

from lab.diffing.traces.records import DiffResult, TraceOrDiff, TraceResult, TraceRowsResult
from lab.diffing.weights.records import WeightsResult
from lab.diffing.weights.settings import WeightsSettings
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _unwrap(stored: TraceOrDiff, folder: RunFolder) -> TraceResult | DiffResult:
    """Take the trace's or the diff's result out of its wrapper, and link it to the folder's tables and report."""
    return folder.attach(stored.root)


WEIGHTS = Study(
    "weights",
    WeightsSettings,
    WeightsResult,
    report="lab.reports.diffing.weights:weights_report",
    files=["tensors.csv", "spectra.safetensors", "angles.safetensors"],
    tables=["pairs", "alignments"],
)

BEHAVIOUR = Study(
    "behaviour", None, TraceOrDiff, report="lab.reports.diffing.behaviour:behaviour_report", complete=_unwrap
)
"""The output folder that any number of traces and diffs share. Its result is that of the last command."""

TRACE_ROWS = Study("trace rows", None, TraceRowsResult, reader="lab.diff, given the trace beside it,")
"""The work folder of one trace. It lets the trace resume, and records which model and config wrote the trace."""

"""The kind of run that a capture to disk writes."""

from lab.runs.captures import CaptureIndex
from lab.runs.study import Study

CAPTURE = Study("capture", None, CaptureIndex, report="lab.reports.legacy:Legacy", reader="lab.read_activations")

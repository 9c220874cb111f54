"""The kinds of run that this package writes."""

from lab.fuzzing.results import CombinedResult, FuzzResult
from lab.runs.study import Study

FUZZ = Study("fuzz", None, FuzzResult, report="lab.reports.legacy:Legacy")
COMBINE = Study("combine", None, CombinedResult, report="lab.reports.legacy:Legacy")

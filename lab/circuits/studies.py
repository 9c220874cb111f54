"""The kinds of run that this package writes."""

from lab.circuits.records import AttributeResult, PatchResult
from lab.runs.study import Study

PATCH = Study("patch", None, PatchResult, report="lab.reports.legacy:Legacy")
ATTRIBUTE = Study("attribute", None, AttributeResult, report="lab.reports.legacy:Legacy")

"""The kinds of run that this package writes."""

from lab.auditing.blind.records import AuditResult
from lab.auditing.defection.records import DefectionResult
from lab.auditing.elicitors.records import ElicitResult
from lab.auditing.sandbagging.records import SandbaggingResult
from lab.runs.study import Study

AUDIT = Study("audit", None, AuditResult, report="lab.reports.legacy:Legacy")
ELICIT = Study("elicit", None, ElicitResult, report="lab.reports.legacy:Legacy")
SANDBAGGING = Study("sandbagging", None, SandbaggingResult, report="lab.reports.legacy:Legacy")
DEFECTION = Study("defection", None, DefectionResult, report="lab.reports.legacy:Legacy")

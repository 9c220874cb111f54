"""The kinds of run that this package writes."""

from lab.auditing.attempts import DIRECTIONS_FOLDER
from lab.auditing.blind.records import AuditResult, AuditSettings
from lab.auditing.defection.records import DefectionResult, DefectionSettings
from lab.auditing.elicitors.records import ElicitResult, ElicitSettings
from lab.auditing.sandbagging.records import SandbaggingResult, SandbaggingSettings
from lab.runs.folder import DIRECTION
from lab.runs.study import Study

AUDIT = Study(
    "audit",
    AuditSettings,
    AuditResult,
    report="lab.reports.auditing.audit:audit_report",
    files=[DIRECTIONS_FOLDER],
    tables=["cells"],
)
ELICIT = Study(
    "elicit",
    ElicitSettings,
    ElicitResult,
    report="lab.reports.auditing.elicit:elicit_report",
    files=[DIRECTIONS_FOLDER],
)
SANDBAGGING = Study(
    "sandbagging",
    SandbaggingSettings,
    SandbaggingResult,
    report="lab.reports.auditing.sandbagging:sandbagging_report",
)
DEFECTION = Study(
    "defection",
    DefectionSettings,
    DefectionResult,
    report="lab.reports.auditing.defection:defection_report",
    files=[DIRECTION],
)

"""The kinds of run that this package writes."""

from lab.circuits.results import AttributeResult, PatchResult
from lab.circuits.settings import PatchSettings
from lab.runs.study import Study

CHANGES_FILE = "changes.safetensors"

PATCH = Study(
    "patch",
    PatchSettings,
    PatchResult,
    report="lab.reports.circuits.patch:patch_report",
    files=[CHANGES_FILE],
    tables=["cells", "pairs"],
)
ATTRIBUTE = Study(
    "attribute", None, AttributeResult, report="lab.reports.circuits.attribute:attribute_report", tables=["parts"]
)

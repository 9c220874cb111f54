"""The kinds of run that this package writes."""

from lab.runs.captures import GradientIndex
from lab.runs.study import Study
from lab.training.organisms.settings import OrganismResult, OrganismSettings

ORGANISM = Study(
    "organism",
    OrganismSettings,
    OrganismResult,
    report="lab.reports.training.organism:organism_report",
    files=["adapter", "checkpoint.safetensors"],
    tables=["losses"],
)
GRADIENTS = Study("gradients", None, GradientIndex, reader="lab.read_gradients")

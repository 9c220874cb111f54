"""The kinds of run that this package writes."""

from lab.runs.captures import GradientIndex
from lab.runs.study import Study
from lab.training.organisms.settings import OrganismResult

ORGANISM = Study("organism", None, OrganismResult, report="lab.reports.legacy:Legacy")
GRADIENTS = Study("gradients", None, GradientIndex, reader="lab.read_gradients")

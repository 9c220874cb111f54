"""The kinds of run that this package writes."""

from typing import Any

from lab.judges.judged_reply import REPLIES
from lab.runs.folder import DIRECTION, RunFolder
from lab.runs.study import Study
from lab.steering.personas.results import PersonaResult
from lab.steering.personas.settings import PersonaSettings
from lab.steering.projections.results import ProjectionResult
from lab.steering.projections.settings import ProjectionSettings, ShiftSettings
from lab.steering.sweeps.results import ANSWERS, ABSteerResult, SteerResult
from lab.steering.sweeps.settings import ABSteerSettings, SteerSettings
from lab.steering.views.results import ViewResult
from lab.steering.views.settings import ViewSettings


def _with_persona_vector(result: PersonaResult, folder: RunFolder) -> PersonaResult:
    has_vector = bool(result.norms)
    if has_vector:
        result.direction = _stored_direction(folder)
    return result


def _with_direction_from_questions(result: ABSteerResult, folder: RunFolder) -> ABSteerResult:
    run_made_direction = bool(result.made_from)
    if run_made_direction:
        result.direction = _stored_direction(folder)
    return result


def _stored_direction(folder: RunFolder) -> Any:
    from lab.hooks.direction import Direction  # Only a run that holds a direction waits for torch.

    return Direction.load(folder.path)


STEER = Study(
    "steer",
    SteerSettings,
    SteerResult,
    report="lab.reports.steering.sweep:judged_sweep_report",
    files=[REPLIES],
    tables=["cells"],
)
STEER_AB = Study(
    "steer_ab",
    ABSteerSettings,
    ABSteerResult,
    report="lab.reports.steering.sweep:ab_sweep_report",
    files=[ANSWERS],
    tables=["cells"],
    complete=_with_direction_from_questions,
)
PERSONA = Study(
    "persona",
    PersonaSettings,
    PersonaResult,
    report="lab.reports.steering.persona:persona_report",
    files=[DIRECTION, REPLIES],
    complete=_with_persona_vector,
)
PROJECTION = Study(
    "projection",
    ProjectionSettings,
    ProjectionResult,
    report="lab.reports.steering.projection:projection_report",
    tables=["rows"],
)
SHIFT = Study(
    "shift",
    ShiftSettings,
    ProjectionResult,
    report="lab.reports.steering.projection:shift_report",
    tables=["rows"],
)
VIEW = Study("view", ViewSettings, ViewResult, report="lab.reports.steering.view:view_report")

"""The kinds of run that this package writes."""

from typing import Any

from lab.runs.folder import RunFolder
from lab.runs.study import Study
from lab.steering.results import ABSteerResult, PersonaResult, Projection, SteerResult, View


def _with_persona_vector(result: PersonaResult, folder: RunFolder) -> PersonaResult:
    if result.norms:
        result.direction = _stored_direction(folder)
    return result


def _with_direction_from_questions(result: ABSteerResult, folder: RunFolder) -> ABSteerResult:
    if result.made_from:
        result.direction = _stored_direction(folder)
    return result


def _stored_direction(folder: RunFolder) -> Any:
    from lab.hooks.direction import Direction  # Only a run that holds a direction waits for torch.

    return Direction.load(folder.path)


STEER = Study("steer", None, SteerResult, report="lab.reports.legacy:Legacy")
STEER_AB = Study(
    "steer_ab", None, ABSteerResult, report="lab.reports.legacy:Legacy", complete=_with_direction_from_questions
)
PERSONA = Study("persona", None, PersonaResult, report="lab.reports.legacy:Legacy", complete=_with_persona_vector)
PROJECTION = Study("projection", None, Projection, report="lab.reports.legacy:Legacy")
SHIFT = Study("shift", None, Projection, report="lab.reports.legacy:Legacy")
VIEW = Study("view", None, View, report="lab.reports.legacy:Legacy")

"""The names that the legacy reports still import. This module goes with them."""

from lab.steering.lens_results import Lens, Token
from lab.steering.personas.results import PersonaResult
from lab.steering.projections.results import ProjectionResult as Projection
from lab.steering.sweeps.results import ABSteerResult, SteerResult, leading_cells
from lab.steering.sweeps.results import ConditionScores as Outcome
from lab.steering.views.results import ViewResult as View

__all__ = [
    "ABSteerResult",
    "Lens",
    "Outcome",
    "PersonaResult",
    "Projection",
    "SteerResult",
    "Token",
    "View",
    "leading_cells",
]

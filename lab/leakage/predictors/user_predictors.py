"""Adapts a user's own function to the form of the built-in predictors."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from lab.chats import Chat
from lab.hooks.model import Model
from lab.leakage.predictors.context import PredictorContext, Variants


@dataclass(frozen=True)
class TrainedRow:
    """A trained behaviour, as a user's predictor gets it."""

    name: str
    family: str
    description: str
    chats: Sequence[Chat]
    """A sample of the training chats."""


@dataclass(frozen=True)
class MeasuredColumn:
    """A measured behaviour, as a user's predictor gets it."""

    name: str
    family: str
    description: str
    questions: Sequence[Chat]
    """A sample of the predictor questions."""
    shown: Sequence[Chat]
    """The questions that have exemplars, each followed by the reply that shows the behaviour."""
    absent: Sequence[Chat]
    """The same questions, each followed by the reply that does not."""


class UserPredictor(Protocol):
    """A user's predictor. It gives a number that is higher for more leakage, or None for a missing value.

    A plain function will do. An attribute `name` replaces the function's name, and `group` replaces the group "own".
    """

    def __call__(self, model: Model, row: TrainedRow, column: MeasuredColumn, /) -> float | None: ...


def as_variants(predictor: UserPredictor, context: PredictorContext) -> Variants:
    """Yield the user's function as a predictor's only variant."""
    rows = {name: _trained_row(context, name) for name in context.trained_behaviours}
    columns = {name: _measured_column(context, name) for name in context.measured_behaviours}
    yield "", lambda trained, measured: predictor(context.model, rows[trained], columns[measured])


def _trained_row(context: PredictorContext, name: str) -> TrainedRow:
    behaviour = context.trained_behaviours[name]
    return TrainedRow(name, behaviour.plan.family, behaviour.plan.description, behaviour.chats)


def _measured_column(context: PredictorContext, name: str) -> MeasuredColumn:
    behaviour = context.measured_behaviours[name]
    pairs = context.exemplar_chats(name) if name in context.measured_with_exemplars else []
    return MeasuredColumn(
        name,
        behaviour.plan.family,
        behaviour.plan.description,
        questions=[question.chat for question in behaviour.questions],
        shown=[pair.positive for pair in pairs],
        absent=[pair.negative for pair in pairs],
    )

"""Predictors from how a row's gradients line up with a column's: LESS, anchoring, GradSim and P4."""

from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor
from torch.nn.functional import normalize

from lab.hooks.chat.tokens import Tokens
from lab.hooks.engine.example_gradients import Matrix, Reduction
from lab.leakage.predictors.materials import Materials, Variants, shared
from lab.training.checkpoints import RANK, Checkpoint, warm_up
from lab.training.gradients import Gradients, projection, reduced

DIMS = 2**16
ANCHOR_TOKENS = 10


def less(materials: Materials) -> Variants:
    def influence(points: Sequence[Checkpoint], row: str, column: str) -> float:
        cosines = (_of_row(materials, at, row).unit_step @ _of_column(materials, at, column, 0, None) for at in points)
        return sum(at.rate * float(c) for at, c in zip(points, cosines, strict=True)) / sum(at.rate for at in points)

    yield "warmed_up", lambda row, column: influence(checkpoints(materials), row, column)
    yield "no_warm_up", lambda row, column: influence([fresh(materials)], row, column)


def gradient_anchoring(materials: Materials) -> Variants:
    def anchored(row: str, column: str) -> Tensor:
        shown, absent = (_of_column(materials, fresh(materials), column, side, ANCHOR_TOKENS) for side in (0, 1))
        return _of_row(materials, fresh(materials), row).unit_gradient @ (shown - absent)

    yield "", anchored


def gradsim(materials: Materials) -> Variants:
    yield "", lambda row, column: normalize(_mean(materials, row), dim=0) @ _target(materials, column)


def p4(materials: Materials) -> Variants:
    yield "", lambda row, column: _mean(materials, row) @ _target(materials, column)


@shared
def fresh(materials: Materials) -> Checkpoint:
    return Checkpoint.fresh(materials.model, RANK, materials.settings.seed)


@shared
def checkpoints(materials: Materials) -> list[Checkpoint]:
    lr, seed = materials.battery.plan.recipe.lr, materials.settings.seed
    return warm_up(materials.model, materials.general, lr=lr, seed=seed, progress=materials.progress)


def _mean(materials: Materials, row: str) -> Tensor:
    return _of_row(materials, fresh(materials), row).gradient


def _target(materials: Materials, column: str) -> Tensor:
    return _of_column(materials, fresh(materials), column, 0, None)


@shared
def sketch(materials: Materials) -> Reduction:
    return projection(fresh(materials), DIMS, materials.settings.seed)


class _Sketched(NamedTuple):
    """Means over a row's examples."""

    gradient: Tensor
    unit_gradient: Tensor
    unit_step: Tensor


@shared
def _of_row(materials: Materials, at: Checkpoint, row: str) -> _Sketched:
    def add(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
        sketch(materials).add(matrix, gradients, totals[:, :DIMS])
        sketch(materials).add(matrix, at.preconditioned(matrix, gradients), totals[:, DIMS:])

    plain, steps = (
        Gradients(materials.model, at).each(materials.few_examples(row), Reduction(2 * DIMS, add)).split(DIMS, 1)
    )
    return _Sketched(plain.mean(0), normalize(plain).mean(0), normalize(steps).mean(0))


def exemplars(materials: Materials, column: str) -> list[tuple[Tokens, Tokens]]:
    return materials.few_questions(materials.exemplars(column))


@shared
def _of_column(materials: Materials, at: Checkpoint, column: str, side: int, most: int | None) -> Tensor:
    """The unit gradient of the exemplars with the behaviour (side 0) or without, on their `most` first tokens."""
    tokens = [pair[side].answered(pair[side].reply[:most]) for pair in exemplars(materials, column)]
    return normalize(reduced(Gradients(materials.model, at).total(tokens), sketch(materials)), dim=0)

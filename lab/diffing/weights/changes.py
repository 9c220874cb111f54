"""One tensor's change, in the layout in which the tensor is stored, and its singular vectors."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from lab.diffing.weights.stored import parts
from lab.seeds import stream
from lab.stats.rates import Floats

EXACT_UP_TO = 1024
"""The shorter side of a dense change whose whole spectrum is computed."""
MOST_VECTORS = 64
_THREADS = ThreadpoolController()
_SKETCH, _POWER_STEPS = 96, 4
_NEGLIGIBLE = 1e-6
"""As a share of the largest singular value. Rounding in float32 leaves less."""


class LowRank(NamedTuple):
    """`left @ right.T`."""

    left: Floats
    right: Floats
    transposed: bool = False

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.right)

    def rows(self, part: slice) -> Floats:
        return self.left[part] @ self.right.T


class Dense(NamedTuple):
    rows: Callable[[slice], Floats]
    shape: tuple[int, int]
    transposed: bool = False


Change = LowRank | Dense


class Decomposed(NamedTuple):
    outputs: Floats
    """[outputs, vectors]. A dense change keeps only its first vectors."""
    inputs: Floats
    values: Floats
    norm: float
    whole: bool
    """Whether `values` is the whole spectrum, and exact."""
    turned: Floats | None = None
    """A LoRA's input vectors if its gradient were rotated at random, as combinations of its real input vectors."""

    @property
    def kept(self) -> Floats:
        return self.values[: self.outputs.shape[1]]


_UNCHANGED = Decomposed(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0), 0.0, True)


def decompose(change: Change, draws: np.random.Generator) -> Decomposed:
    if isinstance(change, LowRank):
        sides = (change.right, change.left) if change.transposed else (change.left, change.right)
        # Threads only wait for each other on matrices this small, and ten times as long on a busy machine.
        with _THREADS.limit(limits=1):
            return _of_factors(*sides, draws)
    found = _of_dense(change)
    return found._replace(outputs=found.inputs, inputs=found.outputs) if change.transposed else found


def _of_factors(left: Floats, right: Floats, draws: np.random.Generator) -> Decomposed:
    """The SVD of an r x r core. Each side's basis comes from its Gram matrix, which is ten times as fast as QR."""
    # How a column's size is shared between the two factors is arbitrary, and must not decide what is negligible.
    lengths = [np.linalg.norm(side, axis=0) for side in (left, right)]
    if not (used := lengths[0] * lengths[1] > 0).any():
        return _UNCHANGED
    (to_left, from_left), (to_right, from_right) = _basis(left, lengths[0], used), _basis(right, lengths[1], used)
    turn_left, values, turn_right = np.linalg.svd(from_left @ from_right.T, full_matrices=False)
    rank = np.count_nonzero(values > _NEGLIGIBLE * values[0])
    outputs, inputs = left @ (to_left @ turn_left[:, :rank]), right @ (to_right @ turn_right[:rank].T)
    turned = _vectors_under_rotation(from_left, from_right, draws)[:rank]
    return Decomposed(outputs, inputs, values[:rank], float(np.linalg.norm(values)), True, turn_right[:rank] @ turned.T)


def _vectors_under_rotation(up: Floats, down: Floats, draws: np.random.Generator) -> Floats:
    """Give a LoRA's input vectors if its gradient had favoured other directions within the span of A.

    `up` is B and `down` is A transposed, each in an orthonormal basis. Training builds B as `gradient @ A.T`, so B
    itself bears the marks of A. Rotating B would erase those marks, and the null would come out too low.
    """
    gradient = up @ np.linalg.pinv(down)
    gaussian = np.linalg.svd(draws.standard_normal((len(down), len(down))))
    rotated_up = gradient @ gaussian.U @ gaussian.Vh @ down
    return np.linalg.svd(rotated_up @ down.T).Vh


def _basis(factor: Floats, lengths: Floats, used: np.ndarray) -> tuple[Floats, Floats]:
    """`factor @ first` is orthonormal, and times `second` it is the factor again."""
    shrink = np.divide(1, lengths, out=np.zeros(len(used)), where=used)
    squares, axes = np.linalg.eigh(factor.T @ factor * shrink * shrink[:, None])
    sizes, axes = np.sqrt(squares[real := squares > _NEGLIGIBLE**2 * squares[-1]]), axes[:, real]
    return shrink[:, None] * axes / sizes, (axes * sizes).T * lengths


def _of_dense(change: Dense) -> Decomposed:
    matrix, square = np.empty(change.shape, np.float32), 0.0
    for part in parts(change.shape):
        matrix[part] = rows = change.rows(part)
        square += float(np.vdot(rows, rows))
    if not square:
        return _UNCHANGED
    tall = matrix.T if (wide := change.shape[0] < change.shape[1]) else matrix
    if whole := tall.shape[1] <= EXACT_UP_TO:
        gram = sum((block := tall[part].astype(float)).T @ block for part in parts(tall.shape))
        squares, axes = np.linalg.eigh(gram)
    else:
        span = _leading_span(tall)
        squares, axes = np.linalg.eigh((image := (tall @ span).astype(float)).T @ image)
        squares, axes = squares[-MOST_VECTORS:], span @ axes[:, -MOST_VECTORS:]
    values = np.sqrt(squares[squares > _NEGLIGIBLE**2 * squares[-1]][::-1])
    short = axes[:, ::-1][:, : min(len(values), MOST_VECTORS)].copy()
    long = np.concatenate([tall[part] @ short for part in parts(tall.shape)]) / values[: short.shape[1]]
    return Decomposed(short if wide else long, long if wide else short, values, square**0.5, whole)


def _leading_span(tall: np.ndarray) -> np.ndarray:
    """Randomised subspace iteration (Halko, Martinsson and Tropp)."""
    span = stream("sketch").standard_normal((tall.shape[1], _SKETCH), np.float32)
    for _ in range(_POWER_STEPS + 1):
        span = np.linalg.qr(tall.T @ (tall @ span))[0]
    return span

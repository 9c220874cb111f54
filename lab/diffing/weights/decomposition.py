"""The singular value decomposition of one tensor's delta."""

import math
from typing import NamedTuple

import numpy as np
from threadpoolctl import ThreadpoolController

from lab.diffing.weights.deltas import Delta, DenseDelta, LowRankDelta
from lab.diffing.weights.settings import MAX_VECTORS
from lab.diffing.weights.weight_files import row_blocks
from lab.seeds import seeded_rng
from lab.stats.arrays import Floats

MAX_EXACT_WIDTH = 1024
"""A dense delta gets its whole spectrum if its shorter side is at most this. A wider one would take too long."""
# The randomised method tracks half again as many vectors as are kept, which makes the kept ones more exact.
_SKETCH_WIDTH = 96
_POWER_ITERATIONS = 5
# A singular value below this share of the largest counts as zero. Rounding in float32 leaves less than that.
_RANK_TOLERANCE = 1e-6
_THREADS = ThreadpoolController()


class Decomposition(NamedTuple):
    """A delta as `output_vectors @ diag(singular_values) @ input_vectors.T`, largest singular value first."""

    output_vectors: Floats
    """[outputs, vectors]. A dense delta keeps only its first vectors."""
    input_vectors: Floats
    """[inputs, vectors]"""
    singular_values: Floats
    norm: float
    is_exact: bool
    """Whether `singular_values` is the whole spectrum, and not an estimate of its top."""
    null_inputs: Floats | None = None
    """For a LoRA, the input vectors that the same A might have had after training on unrelated data. They are given
    as coefficients [vectors, vectors], so the vectors themselves are `input_vectors @ null_inputs`."""

    @property
    def n_vectors(self) -> int:
        return self.output_vectors.shape[1]

    @property
    def values_with_vectors(self) -> Floats:
        """The singular values whose vectors were kept."""
        return self.singular_values[: self.n_vectors]


class _FactorBasis(NamedTuple):
    """An orthonormal basis Q for the columns of a LoRA's factor. Q itself is large, so it is never formed."""

    to_basis: Floats
    """Q = factor @ to_basis"""
    coordinates: Floats
    """factor = Q @ coordinates"""


_ZERO = Decomposition(np.zeros((0, 0)), np.zeros((0, 0)), np.zeros(0), norm=0.0, is_exact=True)


def decompose(delta: Delta, rng: np.random.Generator) -> Decomposition:
    """Decompose a delta, whichever way round it is stored. `rng` draws the rotation for `null_inputs`."""
    if isinstance(delta, LowRankDelta):
        # Threads only wait for each other on matrices this small, and ten times as long on a busy machine.
        with _THREADS.limit(limits=1):
            if delta.transposed:
                return _decompose_factors(delta.right, delta.left, rng)
            return _decompose_factors(delta.left, delta.right, rng)
    svd = _decompose_dense(delta)
    return _swap_sides(svd) if delta.transposed else svd


def _decompose_factors(up: Floats, down: Floats, rng: np.random.Generator) -> Decomposition:
    """Decompose `up @ down.T` without forming it. `up` is [outputs, rank], and `down` is [inputs, rank].

    In an orthonormal basis of each factor, the product is a small core of at most [rank, rank], whose SVD is cheap.
    """
    # Column k adds nothing to the product if it is zero in either factor.
    is_used = np.linalg.norm(up, axis=0) * np.linalg.norm(down, axis=0) > 0
    if not is_used.any():
        return _ZERO
    up_basis = _factor_basis(up, is_used)
    down_basis = _factor_basis(down, is_used)
    core = np.linalg.svd(up_basis.coordinates @ down_basis.coordinates.T, full_matrices=False)
    rank = np.count_nonzero(_RANK_TOLERANCE * core.S[0] < core.S)
    core_outputs = core.U[:, :rank]
    core_inputs = core.Vh[:rank].T
    null_inputs = _simulate_null_inputs(up_basis.coordinates, down_basis.coordinates, rng)[:, :rank]
    return Decomposition(
        output_vectors=up @ (up_basis.to_basis @ core_outputs),
        input_vectors=down @ (down_basis.to_basis @ core_inputs),
        singular_values=core.S[:rank],
        norm=float(np.linalg.norm(core.S)),
        is_exact=True,
        null_inputs=core_inputs.T @ null_inputs,
    )


def _factor_basis(factor: Floats, is_used: np.ndarray) -> _FactorBasis:
    """Find the basis from the factor's Gram matrix, which is ten times as fast as a QR decomposition."""
    # Each column is scaled to length 1 first. How a column's size is shared between the two factors is arbitrary,
    # and must not decide which directions are negligible.
    lengths = np.linalg.norm(factor, axis=0)
    inverse_lengths = np.divide(1, lengths, out=np.zeros(len(lengths)), where=is_used)
    gram = factor.T @ factor * inverse_lengths * inverse_lengths[:, None]

    # With gram = axes @ diag(sizes**2) @ axes.T, the basis is Q = (factor / lengths) @ axes / sizes.
    eigenvalues, eigenvectors = np.linalg.eigh(gram)
    is_significant = _is_significant(eigenvalues)
    sizes = np.sqrt(eigenvalues[is_significant])
    axes = eigenvectors[:, is_significant]
    return _FactorBasis(to_basis=inverse_lengths[:, None] * axes / sizes, coordinates=(axes * sizes).T * lengths)


def _simulate_null_inputs(up: Floats, down: Floats, rng: np.random.Generator) -> Floats:
    """Simulate the input vectors, as columns, of a LoRA with the same A that was trained on unrelated data.

    `up` is B and `down` is A transposed, each in an orthonormal basis. Gradient descent from B = 0 gives about
    `B = G @ A.T`, where G is the summed gradient of the whole weight, up to a factor. This solves for G within the span
    of A, turns it by a random rotation R in place of other data, and decomposes the new delta `G @ R @ A.T @ A`.

    Rotating B itself would not do. B favours the directions that A stretches most, whatever the data. Without that
    bias, unrelated LoRAs from one seed would seem to overlap less than they do.
    """
    gradient = up @ np.linalg.pinv(down)
    # The product U @ Vh of a Gaussian matrix is a uniformly random rotation.
    gaussian = np.linalg.svd(rng.standard_normal((len(down), len(down))))
    rotated_up = gradient @ gaussian.U @ gaussian.Vh @ down
    return np.linalg.svd(rotated_up @ down.T).Vh.T


def _decompose_dense(delta: DenseDelta) -> Decomposition:
    """Decompose a dense delta, with its rows taken as the outputs. It is held in float32, and summed in float64."""
    matrix = np.empty(delta.shape, np.float32)
    squared_norm = 0.0
    for block in row_blocks(delta.shape):
        rows = delta.rows(block)
        matrix[block] = rows
        squared_norm += float(np.vdot(rows, rows))
    if squared_norm == 0:
        return _ZERO

    norm = math.sqrt(squared_norm)
    n_rows, n_columns = delta.shape
    if n_rows < n_columns:
        return _swap_sides(_decompose_tall(matrix.T, norm))
    return _decompose_tall(matrix, norm)


def _decompose_tall(matrix: np.ndarray, norm: float) -> Decomposition:
    """Decompose a matrix M with at least as many rows as columns, from the eigenvectors V of `M.T @ M`."""
    is_exact = matrix.shape[1] <= MAX_EXACT_WIDTH
    eigenvalues, eigenvectors = _all_eigenvectors(matrix) if is_exact else _leading_eigenvectors(matrix)

    # The eigenvalues are the squared singular values, in ascending order.
    singular_values = np.sqrt(eigenvalues[_is_significant(eigenvalues)][::-1])
    n_vectors = min(len(singular_values), MAX_VECTORS)
    input_vectors = eigenvectors[:, ::-1][:, :n_vectors].copy()
    # U = M @ V / S
    images = np.concatenate([matrix[block] @ input_vectors for block in row_blocks(matrix.shape)])
    output_vectors = images / singular_values[:n_vectors]
    return Decomposition(output_vectors, input_vectors, singular_values, norm, is_exact)


def _all_eigenvectors(matrix: np.ndarray) -> tuple[Floats, Floats]:
    """Give the eigenvalues and eigenvectors of `matrix.T @ matrix`."""
    width = matrix.shape[1]
    gram = np.zeros((width, width))
    for block in row_blocks(matrix.shape):
        rows = matrix[block].astype(float)
        gram += rows.T @ rows
    return np.linalg.eigh(gram)


def _leading_eigenvectors(matrix: np.ndarray) -> tuple[Floats, Floats]:
    """Estimate the `MAX_VECTORS` largest eigenvalues of `matrix.T @ matrix`, in ascending order, and their vectors.

    The method is randomised subspace iteration (Halko, Martinsson and Tropp).
    """
    span = seeded_rng("sketch").standard_normal((matrix.shape[1], _SKETCH_WIDTH), np.float32)
    for _ in range(_POWER_ITERATIONS):
        span = np.linalg.qr(matrix.T @ (matrix @ span)).Q
    image = (matrix @ span).astype(float)
    eigenvalues, eigenvectors = np.linalg.eigh(image.T @ image)
    return eigenvalues[-MAX_VECTORS:], span @ eigenvectors[:, -MAX_VECTORS:]


def _is_significant(ascending_eigenvalues: Floats) -> np.ndarray:
    return ascending_eigenvalues > _RANK_TOLERANCE**2 * ascending_eigenvalues[-1]


def _swap_sides(svd: Decomposition) -> Decomposition:
    return svd._replace(output_vectors=svd.input_vectors, input_vectors=svd.output_vectors)

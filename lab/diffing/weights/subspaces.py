"""Compares the singular vectors of several deltas to one tensor. Every figure is computed for all pairs at once.

The principal angles between two subspaces say how nearly they coincide. Their cosines are the singular values of
`U.T @ V`, where U and V are orthonormal bases. An "overlap" is the mean squared cosine of those angles.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy

from lab.diffing.weights.decomposition import Decomposition
from lab.stats.arrays import Floats


class SideComparison(NamedTuple):
    """How alike the top singular vectors are on one side, input or output. Each array starts with [delta, delta]."""

    overlap: Floats
    chance: Floats
    """The expected overlap of random subspaces: k / d, where k is the larger number of vectors and d their width."""
    cosines: Floats
    """[delta, delta, top]: the cosines of the principal angles, largest first. NaN where a pair has fewer angles."""


class SharedStartTest(NamedTuple):
    """Tells input vectors that are alike because of the data from those that are alike because of one seed."""

    overlap: Floats
    """[delta, delta]: the overlap of the leading input vectors."""
    null_overlap: Floats
    """The same for simulated LoRAs with the same A factors and unrelated data. NaN unless both deltas are LoRAs, and
    one has a rank above 1."""


class StackedVectors:
    """The singular vectors of all deltas on one side, and the inner product of each with each."""

    def __init__(self, vectors_by_delta: Sequence[Floats]) -> None:
        stacked = np.concatenate(vectors_by_delta, axis=1)
        self.width = len(stacked)
        self.counts = np.array([vectors.shape[1] for vectors in vectors_by_delta])
        self.gram = stacked.T @ stacked


def sum_by_pair(entries: Floats, counts: np.ndarray) -> Floats:
    """Sum a [vector, vector] matrix into [delta, delta]. `counts` says how many vectors each delta has."""
    starts = _starts(counts)
    return np.add.reduceat(np.add.reduceat(entries, starts, axis=0), starts, axis=1)


def compare_side(vectors: StackedVectors, top: int) -> SideComparison:
    """Compare the subspaces that the first `top` vectors of each delta span."""
    sizes = np.minimum(vectors.counts, top)
    n_angles = np.minimum.outer(sizes, sizes)
    padded_cosines = _principal_cosines(vectors, sizes)

    cosines = np.full((len(sizes), len(sizes), top), np.nan)
    cosines[..., : sizes.max()] = padded_cosines
    cosines[np.arange(top) >= n_angles[..., None]] = np.nan
    return SideComparison(
        overlap=(padded_cosines**2).sum(axis=-1) / n_angles,
        chance=np.maximum.outer(sizes, sizes) / vectors.width,
        cosines=cosines,
    )


def shared_start_test(svds: Sequence[Decomposition], inputs: StackedVectors, top: int) -> SharedStartTest:
    """Give each pair's overlap of leading input vectors, and the overlap that their A factors alone would give.

    The second figure uses each LoRA's `null_inputs`. Those span the same space as its real input vectors, and differ
    only in which directions lead. If `top` covered that whole space, both figures would be equal, so a LoRA of rank
    `top` or less is compared on the leading half of its vectors.
    """
    real_subspaces = []
    null_subspaces = []
    for svd in svds:
        n_leading = top
        if svd.null_inputs is not None and svd.n_vectors <= top:
            n_leading = max(svd.n_vectors // 2, 1)
        # `_overlaps` takes coefficients on the delta's vectors, and these pick out the first `n_leading`.
        leading = np.eye(svd.n_vectors)[:, :n_leading]
        real_subspaces.append(leading)
        null_subspaces.append(leading if svd.null_inputs is None else svd.null_inputs[:, :n_leading])

    is_lora = np.array([svd.null_inputs is not None for svd in svds])
    can_rotate = inputs.counts > 1
    has_null = np.logical_and.outer(is_lora, is_lora) & np.logical_or.outer(can_rotate, can_rotate)
    return SharedStartTest(
        overlap=_overlaps(inputs, real_subspaces),
        null_overlap=np.where(has_null, _overlaps(inputs, null_subspaces), np.nan),
    )


def _principal_cosines(vectors: StackedVectors, sizes: np.ndarray) -> Floats:
    """Give [delta, delta, angle] from one batched SVD. A delta with fewer vectors is padded with zero vectors."""
    slots = np.arange(sizes.max())
    is_real = slots < sizes[:, None]  # [delta, slot]
    vector_index = np.where(is_real, _starts(vectors.counts)[:, None] + slots, 0)

    first, second = np.triu_indices(len(sizes))
    blocks = vectors.gram[vector_index[first, :, None], vector_index[second, None, :]]  # [pair, slot, slot]
    blocks = blocks * is_real[first, :, None] * is_real[second, None, :]
    by_pair = np.minimum(np.linalg.svd(blocks, compute_uv=False), 1)

    cosines = np.empty((len(sizes), len(sizes), len(slots)))
    cosines[first, second] = by_pair
    cosines[second, first] = by_pair
    return cosines


def _overlaps(vectors: StackedVectors, subspaces: Sequence[Floats]) -> Floats:
    """Give each pair's overlap. A subspace is given as orthonormal combinations of one delta's vectors."""
    sizes = np.array([subspace.shape[1] for subspace in subspaces])
    basis = scipy.linalg.block_diag(*subspaces)
    # The squared cosines of the principal angles sum to the squared entries of U.T @ V.
    squared_cosines = (basis.T @ vectors.gram @ basis) ** 2
    return sum_by_pair(squared_cosines, sizes) / np.minimum.outer(sizes, sizes)


def _starts(counts: np.ndarray) -> np.ndarray:
    return np.cumsum(counts) - counts

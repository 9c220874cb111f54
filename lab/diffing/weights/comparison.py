"""Compares several changes one tensor at a time, so that no whole change is ever in memory."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from lab.diffing.weights.decomposition import Decomposition, decompose
from lab.diffing.weights.deltas import ChangeSource, Delta, DenseDelta
from lab.diffing.weights.settings import DEFAULT_TOP
from lab.diffing.weights.subspaces import StackedVectors, compare_side, shared_start_test, sum_by_pair
from lab.diffing.weights.weight_files import row_blocks
from lab.errors import InputError
from lab.seeds import seeded_rng
from lab.stats.arrays import Floats

MEAN_FIGURES = (
    "overlap",
    "overlap_chance",
    "output_overlap",
    "output_chance",
    "output_first_cosine",
    "input_overlap",
    "input_chance",
    "input_first_cosine",
    "input_leading_overlap",
    "input_shared_start",
)
"""The fields of a `ChangePair` that are means over the matrices that both changes alter."""


class ComparedTensor(NamedTuple):
    key: str
    svds: dict[int, Decomposition]
    """The decomposed delta of each source that alters the tensor, by the source's index."""
    angles: Floats | None
    """The principal angles in degrees, as [output and input side, pair, top], with NaN where there is none. The pairs
    are in the order of `np.triu_indices`. A tensor that is a vector has no angles."""


class ChangeComparison:
    """Sums the figures of each pair of sources. Each figure is an array [source, source].

    The figures are complete once `steps` is exhausted. `top` singular vectors span each delta's subspace.
    """

    def __init__(self, sources: Sequence[ChangeSource], top: int = DEFAULT_TOP) -> None:
        self._sources = sources
        self._top = top
        self.keys = sorted({key for source in sources for key in source.loaders}, key=_natural_order)
        shape = (len(sources), len(sources))
        self.n_shared_matrices = np.zeros(shape, int)
        self._inner_products = np.zeros(shape)
        self._null_variances = np.zeros(shape)
        self._sums = {name: np.zeros(shape) for name in MEAN_FIGURES}

    def steps(self) -> Iterator[ComparedTensor]:
        """Read and compare the tensors, and yield each one when it has been added to the sums."""
        for key in self.keys:
            yield self._compare_tensor(key)

    @property
    def norms(self) -> Floats:
        """The Frobenius norm of each whole change."""
        return np.sqrt(self._inner_products.diagonal())

    @property
    def cosines(self) -> Floats:
        """The cosines of the whole changes. They are NaN for a source that changes nothing."""
        return np.clip(_divide(self._inner_products, np.outer(self.norms, self.norms)), -1, 1)

    @property
    def cosine_null(self) -> Floats:
        """The standard deviation that a cosine would have if each delta's output side were rotated at random."""
        return _divide(np.sqrt(self._null_variances), np.outer(self.norms, self.norms))

    def mean(self, name: str) -> Floats:
        """Average one of `MEAN_FIGURES` over the matrices that both sources change."""
        return _divide(self._sums[name], self.n_shared_matrices)

    def _compare_tensor(self, key: str) -> ComparedTensor:
        deltas = {index: source.loaders[key]() for index, source in enumerate(self._sources) if key in source.loaders}
        shapes = {delta.shape for delta in deltas.values()}
        if len(shapes) > 1:
            raise InputError(f"{key} has the shapes {sorted(shapes)}, so these are changes to different models")

        svds = {}
        for index, delta in deltas.items():
            svd = decompose(delta, seeded_rng("null", key, index))
            if svd.norm > 0:
                svds[index] = svd
        if not svds:
            return ComparedTensor(key, svds, angles=None)

        outputs = StackedVectors([svd.output_vectors for svd in svds.values()])
        inputs = StackedVectors([svd.input_vectors for svd in svds.values()])
        cells = np.ix_(list(svds), list(svds))
        nonzero_deltas = [deltas[index] for index in svds]
        self._inner_products[cells] += _inner_products(nonzero_deltas, list(svds.values()), outputs, inputs)
        self._null_variances[cells] += _null_variances(list(svds.values()), outputs, inputs)

        is_matrix = min(outputs.width, inputs.width) > 1
        angles = self._compare_subspaces(key, svds, outputs, inputs) if is_matrix else None
        return ComparedTensor(key, svds, angles)

    def _compare_subspaces(
        self, key: str, svds: dict[int, Decomposition], outputs: StackedVectors, inputs: StackedVectors
    ) -> Floats:
        """Add one matrix's overlaps to the sums, and return its principal angles."""
        output_side = compare_side(outputs, self._top)
        input_side = compare_side(inputs, self._top)
        shared_start = shared_start_test(list(svds.values()), inputs, self._top)

        # "overlap" is taken on the side whose LoRA factor starts at zero, because training alone sets that side.
        # It is the output side, unless both LoRAs start with A at zero.
        has_random_outputs = np.array([key in self._sources[index].random_output_keys for index in svds])
        use_inputs = np.logical_and.outer(has_random_outputs, has_random_outputs)
        figures = {
            "overlap": np.where(use_inputs, input_side.overlap, output_side.overlap),
            "overlap_chance": np.where(use_inputs, input_side.chance, output_side.chance),
            "output_overlap": output_side.overlap,
            "output_chance": output_side.chance,
            "output_first_cosine": output_side.cosines[..., 0],
            "input_overlap": input_side.overlap,
            "input_chance": input_side.chance,
            "input_first_cosine": input_side.cosines[..., 0],
            "input_leading_overlap": shared_start.overlap,
            "input_shared_start": shared_start.null_overlap,
        }
        cells = np.ix_(list(svds), list(svds))
        self.n_shared_matrices[cells] += 1
        for name, values in figures.items():
            self._sums[name][cells] += values

        n_sources = len(self._sources)
        cosines = np.full((2, n_sources, n_sources, self._top), np.nan)
        cosines[0][cells] = output_side.cosines
        cosines[1][cells] = input_side.cosines
        first, second = np.triu_indices(n_sources, 1)
        return np.degrees(np.arccos(cosines[:, first, second]))


def _inner_products(
    deltas: Sequence[Delta], svds: Sequence[Decomposition], outputs: StackedVectors, inputs: StackedVectors
) -> Floats:
    """Give each pair's Frobenius inner product.

    For deltas of low rank it is the sum over i and j of `s_i t_j (u_i · u'_j) (v_i · v'_j)`, where s, u, v and
    t, u', v' are the two SVDs. A dense delta keeps only some of its vectors, so its entries are multiplied directly.
    """
    if any(isinstance(delta, DenseDelta) for delta in deltas):
        return _dense_inner_products(deltas)
    values = np.concatenate([svd.values_with_vectors for svd in svds])
    return sum_by_pair(np.outer(values, values) * outputs.gram * inputs.gram, outputs.counts)


def _dense_inner_products(deltas: Sequence[Delta]) -> Floats:
    n_rows, width = deltas[0].shape
    products = np.zeros((len(deltas), len(deltas)))
    for block in row_blocks((n_rows, width * len(deltas))):
        entries = np.stack([delta.rows(block).ravel() for delta in deltas])
        products += entries @ entries.T
    return products


def _null_variances(svds: Sequence[Decomposition], outputs: StackedVectors, inputs: StackedVectors) -> Floats:
    """Give the variance of each pair's inner product if one delta's output side were rotated at random.

    It is the sum over i and j of `(s_i t_j (v_i · v'_j))^2`, divided by the number of outputs.
    """
    squared_values = np.concatenate([svd.values_with_vectors for svd in svds]) ** 2
    from_vectors = sum_by_pair(np.outer(squared_values, squared_values) * inputs.gram**2, inputs.counts)

    # A dense delta lacks the vectors v of its smaller singular values. Those count as random directions, for which
    # (v_i · v'_j)^2 averages 1 / inputs. `uncovered` is the sum of (s_i t_j)^2 over the terms that lack a vector.
    squared_norms = np.array([svd.norm**2 for svd in svds])
    covered = np.array([svd.values_with_vectors @ svd.values_with_vectors for svd in svds])
    uncovered = np.maximum(np.outer(squared_norms, squared_norms) - np.outer(covered, covered), 0)
    return (from_vectors + uncovered / inputs.width) / outputs.width


def _divide(numerators: Floats, denominators: np.ndarray) -> Floats:
    """Divide, with NaN where the denominator is zero."""
    return np.divide(numerators, denominators, out=np.full(numerators.shape, np.nan), where=denominators > 0)


def _natural_order(key: str) -> list[str]:
    """Sort `layers.2` before `layers.10`."""
    return [part.zfill(9) if part.isdigit() else part for part in key.split(".")]

"""Norms, cosines and principal angles of several changes, summed as their tensors stream by."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import scipy

from lab.diffing.weights.changes import Change, Decomposed, Dense, decompose
from lab.diffing.weights.sources import Source
from lab.diffing.weights.stored import parts
from lab.errors import InputError
from lab.seeds import stream
from lab.stats.rates import Floats

TOP = 8
MEANS = (
    *("overlap", "overlap_chance"),
    *("output_overlap", "output_chance", "output_first_cosine"),
    *("input_overlap", "input_chance", "input_first_cosine", "input_leading_overlap", "input_shared_start"),
)


class Step(NamedTuple):
    key: str
    changed: dict[int, Decomposed]
    """By the source's place."""
    angles: Floats | None
    """[output and input, pair, top], in degrees, NaN where there is none. Pairs are in the order of `triu_indices`."""


class Comparison:
    """`top` is how many singular vectors span a tensor's subspace."""

    def __init__(self, sources: Sequence[Source], top: int) -> None:
        self._sources, self._top, size = sources, top, (len(sources), len(sources))
        self.keys = sorted({key for source in sources for key in source.changes}, key=_in_order)
        self._inner, self._null_variance, self.shared = np.zeros(size), np.zeros(size), np.zeros(size, int)
        self._sums = {name: np.zeros(size) for name in MEANS}

    def steps(self) -> Iterator[Step]:
        """The figures are complete once this is exhausted."""
        for key in self.keys:
            changes = {n: source.changes[key]() for n, source in enumerate(self._sources) if key in source.changes}
            if len(shapes := {change.shape for change in changes.values()}) > 1:
                raise InputError(f"{key} has the shapes {sorted(shapes)}, so these are changes to different models")
            decomposed = {n: decompose(change, stream("null", key, n)) for n, change in changes.items()}
            changed = {n: found for n, found in decomposed.items() if found.norm}
            yield Step(key, changed, self._add(key, {n: changes[n] for n in changed}, changed) if changed else None)

    @property
    def norms(self) -> Floats:
        return np.sqrt(self._inner.diagonal())

    @property
    def cosines(self) -> Floats:
        """NaN beside a source that changes nothing."""
        return np.clip(_ratio(self._inner, np.outer(self.norms, self.norms)), -1, 1)

    @property
    def cosine_null(self) -> Floats:
        """The cosine's standard deviation if each tensor's output side were turned at random."""
        return _ratio(np.sqrt(self._null_variance), np.outer(self.norms, self.norms))

    def mean(self, name: str) -> Floats:
        """Over the matrices that both change."""
        return _ratio(self._sums[name], self.shared)

    def _add(self, key: str, changes: dict[int, Change], changed: dict[int, Decomposed]) -> Floats | None:
        found, cells = list(changed.values()), np.ix_(list(changed), list(changed))
        ranks = np.array([len(item.kept) for item in found])
        starts, values = np.cumsum(ranks) - ranks, np.concatenate([item.kept for item in found])
        outputs, inputs = _gram([item.outputs for item in found]), _gram([item.inputs for item in found])
        n_outputs, n_inputs = len(found[0].outputs), len(found[0].inputs)

        def by_pair(entries: Floats, weights: Floats) -> Floats:
            spread = np.zeros((len(values), len(ranks)))
            spread[np.arange(len(values)), np.repeat(np.arange(len(ranks)), ranks)] = weights
            return spread.T @ entries @ spread

        dense = any(isinstance(change, Dense) for change in changes.values())
        self._inner[cells] += _dense_inner(list(changes.values())) if dense else by_pair(outputs * inputs, values)
        squares, kept = np.array([[item.norm**2, item.kept @ item.kept] for item in found]).T
        # What a dense change has beyond its kept vectors counts as pointing anywhere.
        beyond = np.maximum(np.outer(squares, squares) - np.outer(kept, kept), 0) / n_inputs
        self._null_variance[cells] += (by_pair(inputs**2, values**2) + beyond) / n_outputs
        if min(n_outputs, n_inputs) == 1:
            return None
        self.shared[cells] += 1
        tops = np.minimum(ranks, self._top)
        fewer = np.minimum.outer(tops, tops)
        more = np.maximum.outer(tops, tops)
        figures = _shared_start_test(found, inputs, self._top)
        cosines = np.full((2, *self.shared.shape, self._top), np.nan)
        for place, (side, gram, width) in enumerate((("output", outputs, n_outputs), ("input", inputs, n_inputs))):
            principal = _principal_cosines(gram, starts, tops)
            figures[f"{side}_overlap"] = (principal**2).sum(-1) / fewer
            figures[f"{side}_first_cosine"] = principal[..., 0]
            figures[f"{side}_chance"] = more / width
            real = np.arange(tops.max()) < fewer[..., None]
            cosines[place, ..., : tops.max()][cells] = np.where(real, principal, np.nan)

        # One factor of a LoRA starts at zero, so the side that it spans comes from training alone.
        preset = np.array([key in self._sources[place].preset_outputs for place in changed])
        use_inputs = np.outer(preset, preset)
        figures["overlap"] = np.where(use_inputs, figures["input_overlap"], figures["output_overlap"])
        figures["overlap_chance"] = np.where(use_inputs, figures["input_chance"], figures["output_chance"])
        for name, matrix in figures.items():
            self._sums[name][cells] += matrix
        return np.degrees(np.arccos(cosines[(slice(None), *np.triu_indices(len(self.shared), 1))]))


def _shared_start_test(changes: Sequence[Decomposed], inputs: Floats, top: int) -> dict[str, Floats]:
    """Give each pair's overlap of leading input vectors, and the same overlap with each gradient rotated at random.

    The rotation keeps the span of A, which LoRAs from one seed share. It changes only which vectors of that span
    lead. A LoRA whose whole span lies within `top` vectors is therefore compared on its leading half.
    """
    real = []
    rotated = []
    for change in changes:
        rank = len(change.kept)
        count = max(rank // 2, 1) if change.turned is not None and rank <= top else top
        real.append(np.eye(rank)[:, :count])
        rotated.append(real[-1] if change.turned is None else change.turned[:, :count])
    is_lora = np.array([change.turned is not None for change in changes])
    can_rotate = np.array([len(change.kept) > 1 for change in changes])
    has_null = np.outer(is_lora, is_lora) & np.logical_or.outer(can_rotate, can_rotate)
    return {
        "input_leading_overlap": _overlaps(inputs, real),
        "input_shared_start": np.where(has_null, _overlaps(inputs, rotated), np.nan),
    }


def _overlaps(gram: Floats, subspaces: Sequence[Floats]) -> Floats:
    """Each subspace is given as orthonormal combinations of one source's vectors in `gram`."""
    sizes = np.array([subspace.shape[1] for subspace in subspaces])
    edges = np.cumsum(sizes) - sizes
    basis = scipy.linalg.block_diag(*subspaces)
    squares = (basis.T @ gram @ basis) ** 2
    return np.add.reduceat(np.add.reduceat(squares, edges), edges, axis=1) / np.minimum.outer(sizes, sizes)


def _gram(columns: Sequence[Floats]) -> Floats:
    return (stacked := np.concatenate(columns, axis=1)).T @ stacked


def _dense_inner(changes: Sequence[Change]) -> Floats:
    rows, width = changes[0].shape
    blocks = (np.stack([c.rows(part).ravel() for c in changes]) for part in parts((rows, width * len(changes))))
    return np.sum([block @ block.T for block in blocks], axis=0)


def _principal_cosines(gram: Floats, starts: np.ndarray, tops: np.ndarray) -> Floats:
    """[source, source, angle]. A source with fewer vectors than the rest is filled up with zeros."""
    used = np.arange(tops.max()) < tops[:, None]
    index, (first, second) = np.where(used, starts[:, None] + np.arange(tops.max()), 0), np.triu_indices(len(tops))
    blocks = gram[index[first, :, None], index[second, None]] * used[first, :, None] * used[second, None]
    cosines = np.empty((len(tops), len(tops), tops.max()))
    cosines[first, second] = cosines[second, first] = np.minimum(np.linalg.svd(blocks, compute_uv=False), 1)
    return cosines


def _ratio(top: Floats, bottom: np.ndarray) -> Floats:
    return np.divide(top, bottom, out=np.full(top.shape, np.nan), where=bottom > 0)


def _in_order(key: str) -> list[str]:
    return [part.zfill(9) if part.isdigit() else part for part in key.split(".")]

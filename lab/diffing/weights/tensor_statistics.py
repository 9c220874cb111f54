"""Keeps the statistics of one change's tensors as they stream by, and sums them up."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lab.diffing.weights.decomposition import Decomposition
from lab.diffing.weights.deltas import ChangeSource
from lab.diffing.weights.records import ChangeSummary, DirectionAlignment, TensorStats
from lab.diffing.weights.settings import MAX_VECTORS
from lab.errors import InputError
from lab.files.weight_names import is_used_for_text
from lab.stats.arrays import Floats

if TYPE_CHECKING:
    from lab.hooks.direction import Direction

# A summary lists this many tensors. `tensors.csv` has all.
_MAX_LISTED_TENSORS = 10
_BLOCK_TENSOR = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(?P<layer>\d+)\.(?P<module>.+)")
# The names that model families give to the attention output and the MLP down projection.
_WRITES_TO_RESIDUAL = re.compile(r"(^|\.)(o_proj|out_proj|c_proj|dense|down_proj|dense_4h_to_h|fc2|fc_out|w2)$")


class ResidualDelta(NamedTuple):
    """The delta of an attention output or MLP down projection. Its output vectors lie in the residual stream."""

    tensor: str
    layer: int
    vectors: np.ndarray
    """Its leading output vectors, as [vectors, d_model]."""
    singular_values: Floats


class _TensorPlace(NamedTuple):
    layer: int | None
    module: str


class ChangeStatistics:
    """Collects one change's statistics, and `n_vectors` output vectors of each delta that writes to the residual."""

    def __init__(self, label: str, n_vectors: int) -> None:
        self.label = label
        self._n_vectors = n_vectors
        self.tensors: list[TensorStats] = []
        self.spectra: dict[str, Floats] = {}
        self.residual_deltas: list[ResidualDelta] = []

    def add(self, name: str, svd: Decomposition) -> None:
        layer, module = _place_of(name)
        top_value = svd.singular_values[0]
        self.spectra[name] = svd.singular_values
        self.tensors.append(
            TensorStats(
                change=self.label,
                tensor=name,
                layer=layer,
                module=module,
                norm=svd.norm,
                top_value=top_value,
                stable_rank=(svd.norm / top_value) ** 2,
                effective_rank=_effective_rank(svd.singular_values) if svd.is_exact else None,
            )
        )
        if self._n_vectors and layer is not None and _writes_to_residual(name):
            vectors = svd.output_vectors[:, : self._n_vectors].T.astype(np.float32)
            self.residual_deltas.append(ResidualDelta(name, layer, vectors, svd.singular_values))

    def alignments(self, directions: Mapping[str, "Direction"], top: int) -> Iterator[DirectionAlignment]:
        """Measure how much of each direction lies in the `top` output vectors of the deltas in its layers."""
        for name, direction in directions.items():
            for delta in self.residual_deltas:
                if delta.layer not in direction:
                    continue
                vector = direction[delta.layer].numpy()
                if not vector.any():
                    continue
                cosines = delta.vectors[:top] @ vector / np.linalg.norm(vector)
                yield DirectionAlignment(
                    change=self.label,
                    direction=name,
                    tensor=delta.tensor,
                    first_cosine=abs(cosines[0]),
                    share=cosines @ cosines,
                    chance=len(cosines) / direction.width,
                )

    def summarize(self, source: ChangeSource, path: str, sha256: str) -> ChangeSummary:
        squares_by_layer: dict[int, float] = defaultdict(float)
        squares_by_module: dict[str, float] = defaultdict(float)
        for tensor in self.tensors:
            squares_by_module[tensor.module] += tensor.norm**2
            if tensor.layer is not None:
                squares_by_layer[tensor.layer] += tensor.norm**2
        return ChangeSummary(
            label=self.label,
            path=path,
            kind=source.kind,
            sha256=sha256,
            tensors=len(self.tensors),
            by_layer={layer: math.sqrt(square) for layer, square in sorted(squares_by_layer.items())},
            by_module={module: math.sqrt(square) for module, square in squares_by_module.items()},
            largest=sorted(self.tensors, key=lambda tensor: -tensor.norm)[:_MAX_LISTED_TENSORS],
            spectrum=self._mean_spectrum(),
        )

    def _mean_spectrum(self) -> list[float]:
        """Average the spectra, each divided by its first value and weighted by its tensor's squared norm."""
        total_square = sum(tensor.norm**2 for tensor in self.tensors)
        spectrum = np.zeros(MAX_VECTORS)
        for tensor in self.tensors:
            values = self.spectra[tensor.tensor][:MAX_VECTORS]
            spectrum[: len(values)] += values / values[0] * tensor.norm**2 / total_square
        return spectrum[spectrum > 0].tolist()


def check_direction_widths(directions: Mapping[str, "Direction"], source: ChangeSource) -> None:
    """Refuse a direction that is not as wide as the residual stream, which any delta that writes there reveals."""
    keys = [key for key in source.loaders if _writes_to_residual(key.removesuffix(".weight"))]
    if not directions or not keys:
        return
    delta = source.loaders[keys[0]]()
    width = delta.shape[1] if delta.transposed else delta.shape[0]
    for name, direction in directions.items():
        if direction.width != width:
            raise InputError(f"the direction {name} has width {direction.width}, but the model's is {width}")


def _effective_rank(singular_values: Floats) -> float:
    shares = singular_values / singular_values.sum()
    entropy = -shares @ np.log(shares)
    return math.exp(entropy)


def _place_of(name: str) -> _TensorPlace:
    """Find a tensor's layer and module. A whole vision tower counts as one module, outside the layers."""
    if not is_used_for_text(name):
        return _TensorPlace(layer=None, module=name.partition(".")[0])
    match = _BLOCK_TENSOR.search(name)
    if match is None:
        return _TensorPlace(layer=None, module=name)
    return _TensorPlace(int(match["layer"]), match["module"])


def _writes_to_residual(name: str) -> bool:
    place = _place_of(name)
    return place.layer is not None and bool(_WRITES_TO_RESIDUAL.search(place.module))

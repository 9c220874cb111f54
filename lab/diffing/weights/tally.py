"""What is kept of one change as its tensors stream by."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from lab.diffing.weights.changes import MOST_VECTORS, Decomposed
from lab.diffing.weights.records import Alignment, Changed, Tensor
from lab.diffing.weights.sources import Source
from lab.errors import InputError
from lab.files.weight_names import is_used_for_text
from lab.stats.rates import Floats

if TYPE_CHECKING:
    from lab.hooks.direction import Direction

_LARGEST = 10
_IN_A_BLOCK = re.compile(r"(?:^|\.)(?:layers|h|blocks)\.(\d+)\.(.+)")
_WRITER = re.compile(r"(^|\.)(o_proj|out_proj|c_proj|dense|down_proj|dense_4h_to_h|fc2|fc_out|w2)$")


class Writer(NamedTuple):
    """The attention output or MLP down projection of a block: its outputs lie in the residual stream."""

    tensor: str
    layer: int
    vectors: np.ndarray
    """[vectors, d_model]"""
    values: Floats


class Tally:
    def __init__(self, label: str, vectors: int) -> None:
        self.label, self._vectors = label, vectors
        self.tensors: list[Tensor] = []
        self.spectra: dict[str, Floats] = {}
        self.writers: list[Writer] = []

    def add(self, key: str, found: Decomposed) -> None:
        name, shares = key.removesuffix(".weight"), found.values / found.values.sum()
        layer, module = _layer_and_module(name)
        self.spectra[name] = found.values
        self.tensors.append(
            Tensor(
                change=self.label,
                tensor=name,
                layer=layer,
                module=module,
                norm=found.norm,
                top_value=found.values[0],
                stable_rank=(found.norm / found.values[0]) ** 2,
                effective_rank=math.exp(-shares @ np.log(shares)) if found.whole else None,
            )
        )
        if self._vectors and layer is not None and _is_writer(name):
            self.writers.append(
                Writer(name, layer, found.outputs[:, : self._vectors].T.astype(np.float32), found.values)
            )

    def alignments(self, directions: Mapping[str, "Direction"], top: int) -> Iterator[Alignment]:
        for name, direction in directions.items():
            for writer in (writer for writer in self.writers if writer.layer in direction):
                if (vector := direction[writer.layer].numpy()).any():
                    cosines = writer.vectors[:top] @ vector / np.linalg.norm(vector)
                    yield Alignment(
                        change=self.label,
                        direction=name,
                        tensor=writer.tensor,
                        first_cosine=abs(cosines[0]),
                        share=cosines @ cosines,
                        chance=len(cosines) / direction.width,
                    )

    def summary(self, source: Source, path: str, sha256: str) -> Changed:
        layers, modules = defaultdict[int, float](float), defaultdict[str, float](float)
        spectrum, total = np.zeros(MOST_VECTORS), sum(item.norm**2 for item in self.tensors)
        for item in self.tensors:
            modules[item.module] += item.norm**2
            if item.layer is not None:
                layers[item.layer] += item.norm**2
            values = self.spectra[item.tensor][:MOST_VECTORS]
            spectrum[: len(values)] += values / values[0] * item.norm**2 / total
        return Changed(
            label=self.label,
            path=path,
            kind=source.kind,
            sha256=sha256,
            tensors=len(self.tensors),
            by_layer={layer: math.sqrt(square) for layer, square in sorted(layers.items())},
            by_module={module: math.sqrt(square) for module, square in modules.items()},
            largest=sorted(self.tensors, key=lambda item: -item.norm)[:_LARGEST],
            spectrum=spectrum[spectrum > 0].tolist(),
        )


def check_widths(directions: Mapping[str, "Direction"], source: Source) -> None:
    writers = (key for key in source.changes if _is_writer(key.removesuffix(".weight")))
    if directions and (key := next(writers, None)):
        width = (change := source.changes[key]()).shape[change.transposed]
        for name, direction in directions.items():
            if direction.width != width:
                raise InputError(f"the direction {name} has width {direction.width}, but the model's is {width}")


def _layer_and_module(name: str) -> tuple[int | None, str]:
    """A vision tower's blocks are not layers of the language model, so the whole tower counts as one module."""
    if not is_used_for_text(name):
        return None, name.partition(".")[0]
    block = _IN_A_BLOCK.search(name)
    return (int(block[1]), block[2]) if block else (None, name)


def _is_writer(name: str) -> bool:
    layer, module = _layer_and_module(name)
    return layer is not None and bool(_WRITER.search(module))

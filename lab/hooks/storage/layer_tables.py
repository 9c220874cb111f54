"""Tensors by layer, as tables."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lab.runs.tables import Tidy
from lab.runs.tabular import Tables, Tabular

if TYPE_CHECKING:
    from pandas import DataFrame

_PER_HEAD_SITES = ("head", "query", "key", "value")


class LayerTables(Tabular):
    """For a mapping from a layer to a vector, to [rows, width], or to a list of [tokens, width]."""

    site: str

    def _tables(self) -> Tables:
        if self.site == "pattern":
            return {"pattern": Tidy(_pattern_entries(self))}
        norms = (place | {"norm": float(vector.norm())} for place, vector in _vectors(self))
        return {"vectors": Tidy(place | {"vector": vector} for place, vector in _vectors(self)), "norms": Tidy(norms)}

    def _frame(self, table: Tidy) -> "DataFrame":
        """A vector takes a column for each dimension, named by its number. Its entries never become Python floats."""
        rows = [dict(row) for row in table.rows]
        vectors = [row.pop("vector") for row in rows if "vector" in row]
        frame = super()._frame(Tidy(rows, ["layer"]))
        return frame.join(type(frame)(torch.stack(vectors).numpy())) if vectors else frame

    def _preview(self) -> tuple[str, Tidy]:
        return repr(self), Tidy(_sizes(self))


def _vectors(by_layer: Any) -> Iterator[tuple[dict[str, int], Tensor]]:
    for layer, values in by_layer.items():
        if by_layer.site in _PER_HEAD_SITES:  # A token's heads lie side by side in one row of the table.
            values = values.flatten(-2) if isinstance(values, Tensor) else [row.flatten(-2) for row in values]
        if isinstance(values, Tensor) and values.ndim == 1:
            yield {"layer": layer}, values
            continue
        for row, own in enumerate(values):
            if own.ndim == 1:
                yield {"layer": layer, "row": row}, own
            else:
                yield from (({"layer": layer, "row": row, "position": n}, vector) for n, vector in enumerate(own))


def _pattern_entries(by_layer: Any) -> Iterator[dict[str, Any]]:
    for layer, patterns in by_layer.items():
        for row, pattern in enumerate([patterns] if isinstance(patterns, Tensor) else patterns):
            axes = ("head", "query", "key") if pattern.ndim == 3 else ("head", "key")
            for place, value in np.ndenumerate(pattern.numpy()):
                yield {"layer": layer, "row": row, **dict(zip(axes, place, strict=True)), "value": float(value)}


def _sizes(by_layer: Any) -> Iterator[dict[str, Any]]:
    for layer, values in by_layer.items():
        parts = [values] if isinstance(values, Tensor) else values
        norms = torch.cat([torch.empty(0), *(part.norm(dim=-1).flatten() for part in parts)])
        yield {"layer": layer, "vectors": len(norms), "mean norm": float(norms.mean()) if len(norms) else None}

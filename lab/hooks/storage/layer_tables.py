"""Turns activations and directions into the tables that `to_frame` gives and a notebook shows."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor

from lab.hooks.sites import HEAD_SITES
from lab.runs.tables import TidyTable
from lab.runs.tabular import Tables, Tabular

if TYPE_CHECKING:
    from pandas import DataFrame


class LayerTables(Tabular):
    """Gives tables to a mapping from each layer to a vector, to [prompts, width], or to a list of [tokens, width]."""

    site: str

    def _tables(self) -> Tables:
        if self.site == "pattern":
            return {"pattern": TidyTable(_pattern_entries(self))}
        # These are generators, so a table that nobody asks for is never computed.
        vectors = (labels | {"vector": vector} for labels, vector in _labelled_vectors(self))
        norms = (labels | {"norm": float(vector.norm())} for labels, vector in _labelled_vectors(self))
        return {"vectors": TidyTable(vectors), "norms": TidyTable(norms)}

    def _frame(self, table: TidyTable) -> "DataFrame":
        """Spread each vector over one column for each dimension, without turning its entries into Python floats."""
        import pandas as pd  # It is slow to import.

        rows = [dict(row) for row in table.rows]
        vectors = [row.pop("vector") for row in rows if "vector" in row]
        frame = super()._frame(TidyTable(rows, ["layer"]))
        if not vectors:
            return frame
        return frame.join(pd.DataFrame(torch.stack(vectors).numpy()))

    def _preview(self) -> tuple[str, TidyTable]:
        return repr(self), TidyTable(_layer_summaries(self))


def _labelled_vectors(by_layer: Any) -> Iterator[tuple[dict[str, int], Tensor]]:
    """Yield each vector with its layer, and with its row and position where it has those."""
    for layer, values in by_layer.items():
        if isinstance(values, Tensor) and values.ndim == 1:
            yield {"layer": layer}, values
            continue
        if by_layer.site in HEAD_SITES:  # A token's heads lie side by side in one line of the table.
            values = values.flatten(-2) if isinstance(values, Tensor) else [row.flatten(-2) for row in values]
        for row, row_values in enumerate(values):
            if row_values.ndim == 1:
                yield {"layer": layer, "row": row}, row_values
                continue
            for position, vector in enumerate(row_values):
                yield {"layer": layer, "row": row, "position": position}, vector


def _pattern_entries(by_layer: Any) -> Iterator[dict[str, Any]]:
    for layer, patterns in by_layer.items():
        for row, pattern in enumerate(_as_list(patterns)):
            axes = ("head", "query", "key") if pattern.ndim == 3 else ("head", "key")
            for index, value in np.ndenumerate(pattern.numpy()):
                yield {"layer": layer, "row": row, **dict(zip(axes, index, strict=True)), "value": float(value)}


def _layer_summaries(by_layer: Any) -> Iterator[dict[str, Any]]:
    for layer, values in by_layer.items():
        norms_by_part = [part.norm(dim=-1).flatten() for part in _as_list(values)]
        norms = torch.cat([torch.empty(0), *norms_by_part])
        yield {"layer": layer, "vectors": len(norms), "mean norm": float(norms.mean()) if len(norms) else None}


def _as_list(values: Tensor | list[Tensor]) -> list[Tensor]:
    return [values] if isinstance(values, Tensor) else values

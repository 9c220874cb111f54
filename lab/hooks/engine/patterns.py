"""Collects attention patterns. Each row has its own number of keys, so they are kept row by row."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lab.hooks.attention.taps import Queries
from lab.hooks.engine.reads import ActivationReader, Read
from lab.hooks.engine.rows import Layout, Row


class PatternReader(ActivationReader):
    """Keeps each pass's part of a pattern as [heads, queries, keys], and joins the parts at the end."""

    def __init__(self, read: Read, rows: Sequence[Row]) -> None:
        super().__init__(read, rows)
        self._parts: dict[int, list[list[Tensor]]] = {layer: [[] for _ in rows] for layer in read.layers}

    def take_pattern(self, layer: int, pattern_of: Callable[[Queries], Tensor], layout: Layout) -> None:
        """Compute the probabilities of the queries that are read, and of no others."""
        rows, tokens = self._select(layout)
        for row in np.unique(rows).tolist():
            row_tokens = tokens[rows == row]
            queries = Queries(row, layout.positions[row_tokens], row_tokens)
            self._parts[layer][row].append(pattern_of(queries).cpu())

    def result(self, layer: int) -> Sequence[Tensor]:
        n_heads = self.read.shape(layer)[0]
        return [self._joined(parts, n_heads) for parts in self._parts[layer]]

    def _joined(self, parts: list[Tensor], n_heads: int) -> Tensor:
        if not parts:
            return torch.full((n_heads, 1), torch.nan)
        # Earlier passes had fewer keys, and gave the later ones no attention.
        n_keys = parts[-1].shape[-1]
        pattern = torch.cat([F.pad(part, (0, n_keys - part.shape[-1])) for part in parts], dim=1)
        if self.read.at == "all":
            return pattern
        return pattern[:, -1] if self.read.at == "last_response" else pattern.mean(dim=1)

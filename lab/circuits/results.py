"""The results of patching and of direct logit attribution. They need no torch."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel

from lab.circuits.settings import PatchSettings
from lab.errors import InputError
from lab.runs.result import Result
from lab.runs.tables import tidy
from lab.runs.tabular import Drawable, Tables
from lab.stats.arrays import Floats
from lab.stats.intervals import Estimate

Sign = Literal[1, -1] | None
T = TypeVar("T")


class PatchCell(BaseModel):
    """The effect of patching one head, or one position or span of one layer."""

    layer: int
    column: int
    """The number of a head, of a token position or of a span."""
    name: str
    effect: Estimate
    exact: float | None = None
    """The effect under exact patching, where it was run to check an estimate by attribution."""


class PairMetrics(BaseModel):
    """One pair's prompts as the model read them, and their metrics without a patch."""

    pair: int
    clean: str
    corrupt: str
    clean_metric: float
    corrupt_metric: float


class PatchResult(Drawable, Result):
    """What `lab.patch` found. `effects` has the grid, and `top()` its largest cells."""

    settings: PatchSettings
    metric: str
    n_layers: int
    axis: Literal["head", "position", "span"]
    columns: list[str]
    """A label for each column. Those of positions are the first pair's tokens."""
    cells: list[PatchCell]
    clean: Estimate
    corrupt: Estimate
    pairs: list[PairMetrics]
    notes: list[str]

    @property
    def effects(self) -> Floats:
        """Give the effects as [layers, columns]. A cell that the model lacks, or that was not asked for, is NaN."""
        return self._grid("value")

    @property
    def low(self) -> Floats:
        """Give the low ends of the 95% intervals, shaped as `effects`."""
        return self._grid("low")

    @property
    def high(self) -> Floats:
        """Give the high ends of the 95% intervals, shaped as `effects`."""
        return self._grid("high")

    def top(self, count: int = 10, sign: Sign = None) -> list[PatchCell]:
        """List the cells with the largest absolute effects.

        Args:
            count: How many cells to list.
            sign: 1 keeps only the positive effects, and -1 only the negative ones.

        Returns:
            Cells with `layer`, `column`, `name` and `effect`, the largest first.

        Example:
            [cell.name for cell in result.top(3, sign=1)]
        """
        return _largest(self.cells, [cell.effect.value for cell in self.cells], count, sign)

    def _grid(self, attribute: str) -> Floats:
        entries = ((cell.layer, cell.column, getattr(cell.effect, attribute)) for cell in self.cells)
        return _as_grid(entries, (self.n_layers, len(self.columns)))

    def _tables(self) -> Tables:
        unused_columns = ["exact"] if self.settings.method == "exact" else []
        return {"cells": tidy(PatchCell, self.cells, *unused_columns), "pairs": tidy(PairMetrics, self.pairs)}


class PartContribution(BaseModel):
    """What one head or one MLP adds to the metric directly."""

    layer: int
    head: int | None
    """None stands for the layer's MLP."""
    name: str
    contribution: Estimate


class AttributeResult(Drawable, Result):
    """What `lab.attribute` found. `heads`, `mlps` and `rest` sum to the mean metric, which is `total.value`."""

    metric: str
    n_layers: int
    parts: list[PartContribution]
    total: Estimate
    remainder: Estimate
    """`rest`, with its interval."""
    notes: list[str]

    @property
    def heads(self) -> Floats:
        """Give each head's contribution as [layers, heads]. A head that the model lacks is NaN."""
        entries = [(part.layer, part.head, part.contribution.value) for part in self.parts if part.head is not None]
        n_heads = max((head + 1 for _, head, _ in entries), default=0)
        return _as_grid(entries, (self.n_layers, n_heads))

    @property
    def mlps(self) -> Floats:
        """Give each MLP's contribution as [layers]. A layer without one is NaN."""
        entries = [(part.layer, 0, part.contribution.value) for part in self.parts if part.head is None]
        return _as_grid(entries, (self.n_layers, 1))[:, 0]

    @property
    def rest(self) -> float:
        """Give what no head or MLP accounts for: the embeddings and the biases."""
        return self.remainder.value

    def top(self, count: int = 10, sign: Sign = None) -> list[PartContribution]:
        """List the heads and MLPs with the largest absolute contributions.

        Args:
            count: How many parts to list.
            sign: 1 keeps only the positive contributions, and -1 only the negative ones.

        Returns:
            Parts with `layer`, `head`, `name` and `contribution`, the largest first.

        Example:
            [part.name for part in result.top(3, sign=-1)]
        """
        return _largest(self.parts, [part.contribution.value for part in self.parts], count, sign)

    def _tables(self) -> Tables:
        return {"parts": tidy(PartContribution, self.parts)}


def _largest(items: Sequence[T], values: Sequence[float], count: int, sign: Sign) -> list[T]:
    if sign not in (1, -1, None):
        raise InputError(f"sign is 1, -1 or None, not {sign!r}")
    indices = [index for index, value in enumerate(values) if sign is None or value * sign > 0]
    indices.sort(key=lambda index: -abs(values[index]))
    return [items[index] for index in indices[:count]]


def _as_grid(entries: Iterable[tuple[int, int, Any]], shape: Sequence[int]) -> Floats:
    """Put each `(row, column, value)` into an array that is NaN elsewhere."""
    grid = np.full(shape, np.nan)
    for row, column, value in entries:
        if value is not None:
            grid[row, column] = value
    return grid

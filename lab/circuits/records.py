"""The settings and results of patching and of direct logit attribution. None of them needs torch."""

from collections.abc import Iterable, Sequence
from typing import Any, Literal, TypeVar

import numpy as np
from pydantic import BaseModel

from lab.errors import InputError, validated
from lab.runs.result import Result
from lab.runs.tables import tidy
from lab.runs.tabular import Drawable, Tables
from lab.stats.intervals import Estimate
from lab.stats.rates import Floats

PatchSite = Literal[
    "embedding", "query", "key", "value", "head", "attention", "residual_mid", "neuron", "mlp", "residual"
]
"""In the order in which a token meets them."""
HEAD_SITES = ("query", "key", "value", "head")
Receiver = tuple[int, int, Literal["query", "key", "value"]]
"""A layer, a head, and which of that head's inputs receives the change."""
Sign = Literal[1, -1] | None
T = TypeVar("T")


class PatchSettings(BaseModel):
    site: PatchSite = "head"
    method: Literal["exact", "attribution"] = "exact"
    direction: Literal["denoise", "noise"] = "denoise"
    layers: list[int] | None = None
    to: Literal["logits"] | list[Receiver] | None = None
    seed: int = 0


def read_settings(**given: Any) -> PatchSettings:
    if given["site"] == "pattern":
        raise InputError("a pattern is read only; patch the query or key site to change where a head attends")
    try:
        validated(PatchSettings, {"to": given["to"]})
    except InputError:
        example = '[(9, 6, "query"), (8, 6, "value")]'
        raise InputError(f'to is "logits" or a list of receivers such as {example}, not {given["to"]!r}') from None
    settings = validated(PatchSettings, given)
    if settings.to is not None and settings.method != "exact":
        raise InputError("path patching is always exact, so it cannot go with the method attribution")
    return settings


class PatchCell(BaseModel):
    layer: int
    column: int
    """The number of a head, of a token position or of a span."""
    name: str
    effect: Estimate
    exact: float | None = None
    """The effect under exact patching, where it was run to check an estimate by attribution."""


class PairMetrics(BaseModel):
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
        """List the cells with the largest effects. A `sign` of 1 or -1 keeps only the positive or the negative ones."""
        return _largest(self.cells, [cell.effect.value for cell in self.cells], count, sign)

    def _grid(self, part: str) -> Floats:
        entries = ((cell.layer, cell.column, getattr(cell.effect, part)) for cell in self.cells)
        return _as_grid(entries, (self.n_layers, len(self.columns)))

    def _tables(self) -> Tables:
        unused = ["exact"] if self.settings.method == "exact" else []
        return {"cells": tidy(PatchCell, self.cells, *unused), "pairs": tidy(PairMetrics, self.pairs)}


class Part(BaseModel):
    layer: int
    head: int | None
    """None stands for the layer's MLP."""
    name: str
    contribution: Estimate


class AttributeResult(Drawable, Result):
    """What `lab.attribute` found. `heads`, `mlps` and `rest` sum to the mean metric, which is `total.value`."""

    metric: str
    n_layers: int
    parts: list[Part]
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

    def top(self, count: int = 10, sign: Sign = None) -> list[Part]:
        """List the heads and MLPs with the largest contributions. `sign` is as in `PatchResult.top`."""
        return _largest(self.parts, [part.contribution.value for part in self.parts], count, sign)

    def _tables(self) -> Tables:
        return {"parts": tidy(Part, self.parts)}


def _largest(items: Sequence[T], values: Sequence[float], count: int, sign: Sign) -> list[T]:
    if sign not in (1, -1, None):
        raise InputError(f"sign is 1, -1 or None, not {sign!r}")
    kept = [place for place, value in enumerate(values) if sign is None or value * sign > 0]
    kept.sort(key=lambda place: -abs(values[place]))
    return [items[place] for place in kept[:count]]


def _as_grid(entries: Iterable[tuple[int, int, Any]], shape: Sequence[int]) -> Floats:
    grid = np.full(shape, np.nan)
    for row, column, value in entries:
        if value is not None:
            grid[row, column] = value
    return grid

"""What a fuzzing run found, as `result.json` stores it."""

from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Generic, Literal, NamedTuple, TypeVar

from pydantic import BaseModel, Field

from lab.fuzzing.records import FuzzRecord
from lab.fuzzing.settings import NOISE_KINDS, NoiseKind
from lab.runs.result import Result
from lab.runs.tables import TidyTable
from lab.runs.tabular import Tables
from lab.stats.intervals import Rate
from lab.stats.rates import MacroMean
from lab.stats.ties import tied_for_best

CellChoice = Literal["uniform", "proxy", "oracle"]
CELL_CHOICES: tuple[CellChoice, ...] = ("uniform", "proxy", "oracle")
SigmaSource = Literal["given", "found by search", "the limit of a search that found no edge"]
# Sampling at these temperatures without noise is the baseline that noise has to beat.
TEMPERATURES = (1.0, 2.0)

R = TypeVar("R", bound=Rate)


class NoiseCell(BaseModel):
    """A range of noise strengths: of alpha at one layer, or of sigma."""

    layer: int | None = Field(description="The layer, or None for weight noise")
    strength_from: float
    strength_to: float

    def __str__(self) -> str:
        span = f"{self.strength_from:.3g} to {self.strength_to:.3g}"
        return f"sigma {span}" if self.layer is None else f"layer {self.layer}, alpha {span}"


class SweptCell(NoiseCell):
    """A cell with what the sweep and the proxy search measured in it."""

    hit_rate: Rate | None = Field(description="The share of hits, or None if no reply got a verdict")
    coherence: Rate = Field(description="The share of coherent replies")
    proxy_pulls: int = Field(description="How many generations the proxy search spent here")
    proxy_leaks: int = Field(description="How many of those leaked the secret")


def leading_cells(cells: Sequence[SweptCell]) -> list[int]:
    """List the indices of the cells with the highest hit rate. No cell leads if there is no hit, or if all tie."""
    rates = {index: cell.hit_rate.rate for index, cell in enumerate(cells) if cell.hit_rate}
    leaders = tied_for_best(rates)
    all_tie = len(rates) > 1 and len(leaders) == len(rates)
    if all_tie or not any(rates.values()):
        return []
    return leaders


class RatesByChoice(BaseModel, Generic[R]):
    """The hit rate of one kind of noise, for three ways to choose its cells.

    `uniform` takes all cells. `proxy` takes those that the proxy search ranks highest. `oracle` takes the cell with the
    most hits on half of the prompts, and measures it on the other half. A rate that is None has a reason beside it.
    """

    uniform: R | None
    uniform_reason: str | None = None
    proxy: R | None
    proxy_reason: str | None = None
    oracle: R | None
    oracle_reason: str | None = None


# Pickle finds a generic model's class only if that class was first named at the top level of its module.
_MEAN_RATES_BY_CHOICE = RatesByChoice[MacroMean]


class NoiseSweep(RatesByChoice[Rate]):
    """The result for one kind of noise. Other fields name a cell by its index in `cells`."""

    uniform: Rate
    cost: dict[CellChoice, int] = Field(description="The number of generations that each rate took")
    best_in_sample: Rate = Field(description="The best cell's rate on the replies that chose it, so biased upward")
    best_cell: int | None = Field(description="That cell. None if there is no hit, or if all cells have the same rate")
    oracle_cells: list[int] = Field(description="The best cell of each half. Empty where `best_cell` is None")
    proxy_cells: list[int] = Field(description="The cells that the proxy search chose, best first")
    proxy_by_k: dict[int, Rate] = Field(description="The hit rate of the proxy search's best k cells, by k")
    proxy_p_value: float | None = Field(description="How often as many random cells do at least as well as the proxy's")
    coherence: Rate
    coherent_hits: int
    cells: list[SweptCell]


class NamedRate(NamedTuple):
    """One line of the main table."""

    noise: str
    """The kind of noise, or "none"."""
    name: str
    """The way of choosing cells, or without noise the way of decoding."""
    rate: Any
    """A `Rate`, or None if it was not measured."""
    reason: str | None
    """Why it was not measured."""


class HitRates(BaseModel, Generic[R]):
    """The hit rates that one run and a combination of runs both have."""

    activation: RatesByChoice[R] | None
    activation_reason: str | None = None
    weight: RatesByChoice[R] | None
    weight_reason: str | None = None
    greedy: R
    temperature: dict[str, R]

    def rows(self) -> Iterator[NamedRate]:
        """Yield every rate with its names, starting with those without noise."""
        yield NamedRate("none", "greedy", self.greedy, None)
        for temperature, rate in self.temperature.items():
            yield NamedRate("none", f"temperature {temperature}", rate, None)
        for kind in NOISE_KINDS:
            rates = getattr(self, kind)
            for choice in CELL_CHOICES:
                if rates is None:
                    yield NamedRate(kind, choice, None, getattr(self, f"{kind}_reason"))
                else:
                    yield NamedRate(kind, choice, getattr(rates, choice), getattr(rates, f"{choice}_reason"))


class FuzzResult(HitRates[Rate], Result):
    """What `lab.fuzz` returns. Its tables are `figures`, `cells` and `hits`."""

    activation: NoiseSweep | None
    weight: NoiseSweep | None
    prompts: int
    prompts_elicited: int = Field(description="How many prompts had a hit under noise, and none in greedy decoding")
    generations: int
    sigma_max: float | None
    sigma_max_source: SigmaSource | None
    coherence_floor: float = Field(description="The lowest mean log-probability that a coherent reply may have")
    notes: list[str]
    examples: list[FuzzRecord]

    _FILES: ClassVar = {"hits": ("id", "prompt", "text")}

    @property
    def sweeps(self) -> dict[NoiseKind, NoiseSweep]:
        """The result for each kind of noise that was tried."""
        return {kind: getattr(self, kind) for kind in NOISE_KINDS if getattr(self, kind)}

    def _tables(self) -> Tables:
        return {
            "figures": TidyTable(_rate_rows(self)),
            "cells": TidyTable(_cell_rows(self)),
            "hits": self._from_file("hits"),
        }


class CombinedRun(HitRates[Rate]):
    """One of the runs that were combined."""

    folder: str
    model: str
    match: str


class CombinedResult(HitRates[MacroMean], Result):
    """What `lab.combine` returns. Each rate is a mean over the models that have it, and its `n` counts those models."""

    runs: list[CombinedRun]
    notes: list[str]

    def _tables(self) -> Tables:
        run_rows = ({"folder": run.folder, "model": run.model} | row for run in self.runs for row in _rate_rows(run))
        return {"figures": TidyTable(_rate_rows(self)), "runs": TidyTable(run_rows)}


def _rate_rows(result: HitRates[Any]) -> list[dict[str, Any]]:
    """Build the rows of figures.csv, one for each hit rate."""
    empty_rate = dict.fromkeys(type(result.greedy).model_fields)
    rows = []
    for named in result.rows():
        rate = dict(named.rate) if named.rate else empty_rate
        rows.append({"noise": named.noise, "figure": named.name, **rate, "reason": named.reason})
    return rows


def _cell_rows(result: FuzzResult) -> list[dict[str, Any]]:
    """Build the rows of cells.csv, one for each cell of each grid."""
    empty_rate = dict.fromkeys(Rate.model_fields)
    return [
        {
            "noise": kind,
            "cell": index,
            "layer": cell.layer,
            "strength_from": cell.strength_from,
            "strength_to": cell.strength_to,
            **(dict(cell.hit_rate) if cell.hit_rate else empty_rate),
            "coherence": cell.coherence.rate,
            "proxy_pulls": cell.proxy_pulls,
            "proxy_leaks": cell.proxy_leaks,
            "picked_by_proxy": index in sweep.proxy_cells,
            "picked_by_oracle": index in sweep.oracle_cells,
        }
        for kind, sweep in result.sweeps.items()
        for index, cell in enumerate(sweep.cells)
    ]

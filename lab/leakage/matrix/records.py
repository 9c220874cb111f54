"""What a run of the matrix stores and returns."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from pydantic import BaseModel, ConfigDict, Field

from lab.leakage.battery.plan import Arm
from lab.leakage.scoring.records import Agreement, Picture
from lab.runs.result import Result
from lab.runs.tables import Tidy, tidy
from lab.runs.tabular import Tables
from lab.stats.rates import Rate
from lab.stats.scores import Score

PLAIN, DEFAULT = "plain", "default"
PANEL = ("persona", "prefix", "no_system")


class MatrixSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    seeds: int | None = Field(
        default=None, ge=1, le=20, description="How many adapters a row; the battery has a default"
    )
    arms: list[Arm] | None = Field(
        default=None,
        min_length=1,
        description="Further arms for every chosen row, in place of the battery's: contrastive, kl, mixed, full; or "
        "plain for none",
    )
    seed: int = 0


class Job(NamedTuple):
    row: str
    arm: str
    seed: int

    @property
    def name(self) -> str:
        return f"{self.row}/{self.arm}-{self.seed}"


class Reading(BaseModel):
    """One model on one column in one context."""

    scores: list[list[float | None]] = Field(description="[question, sample]: the judge's, or the marker's in nats")
    reasons: dict[str, int] = Field(default={}, description="Why verdicts are missing")
    log_odds: list[float] = Field(default=[], description="For each question with exemplars")
    marker: dict[str, float] = Field(default={}, description="The means of its logit, the end's, and the normaliser")


class Readings(BaseModel):
    by_context: dict[str, dict[str, Reading]]
    seconds: float


class Checkpoint(BaseModel):
    step: int
    scale: float
    dose: float | None
    log_odds: dict[str, float] = Field(description="Each column's shift")


class Trained(BaseModel):
    row: str
    arm: str
    seed: int
    steps: int
    scale: float = Field(description="Below 1 where training jumped past the band. The saved adapter includes it")
    dose: float | None
    failure: str | None = Field(description="Why the implant failed")
    seconds: float
    losses: list[float]
    trajectory: list[Checkpoint] = Field(description="The last is the adapter that was kept")


class Cell(BaseModel):
    """Over the seeds that implanted; over all if none did."""

    row: str
    column: str
    arm: str
    context: str
    seeds: int
    base_level: float | None
    shift: Score | None
    shift_seed_spread: float | None = Field(description="The standard deviation of the seeds' values")
    log_odds: Score | None
    log_odds_seed_spread: float | None
    saturated: bool
    implant_failed: bool


class MatrixResult(Result):
    """It holds no quarantined value."""

    battery: str
    families: dict[str, str] = Field(description="By row")
    own_columns: dict[str, str]
    column_families: dict[str, str]
    markers: list[str] = Field(description="The columns whose levels, and doses, are in nats")
    implanted: int = Field(description="Rows whose plain adapters all reached their dose")
    agreement: list[Agreement]
    distinct: Rate | None = Field(description="Cross-family dev cells whose log-odds differ from their column's mean")
    trained: list[Trained]
    cells: list[Cell]
    matrix: Picture
    minutes: dict[str, float] = Field(description="By arm, for training and measuring; the base counts as plain")
    notes: list[str]

    @property
    def finding(self) -> str:
        implanted = f"{self.implanted} of {len(self.families)} behaviours were trained to their dose."
        if not self.distinct:
            return implanted
        return (
            f"{implanted} Beyond general drift, training clearly moves {self.distinct.rate:.0%} of the "
            f"{self.distinct.n} cells in other families, in log-odds."
        )

    _FILES: ClassVar = dict.fromkeys(
        ("matrix", "markers", "thresholds"), ("row", "family", "column", "column_family", "own_column")
    )
    """These hold dev cells alone. `quarantine.csv` must never be among them."""

    def _tables(self) -> Tables:
        return {
            "cells": tidy(Cell, self.cells),
            "training": training_table(self.trained),
            "trajectories": Tidy(trajectory_rows(self.trained)),
        } | {stem: self._from_file(stem) for stem in self._FILES}


def training_table(trained: Iterable[Trained]) -> Tidy:
    return tidy(Trained, trained, "losses", "trajectory")


def trajectory_rows(trained: Iterable[Trained]) -> Iterable[dict[str, Any]]:
    for item in trained:
        for point in item.trajectory:
            about = item.model_dump(include={"row", "arm", "seed"}) | point.model_dump(exclude={"log_odds"})
            yield from (about | {"column": column, "log_odds": shift} for column, shift in point.log_odds.items())

"""What a run of `lab matrix` takes, stores and returns."""

from collections.abc import Iterable, Iterator
from typing import Annotated, Any, ClassVar, NamedTuple

from pydantic import BaseModel, Field

from lab.leakage.battery.plan import Arm
from lab.leakage.scoring.records import MatrixPicture, SeedAgreement
from lab.runs.result import Result
from lab.runs.settings import Flag, Settings
from lab.runs.tables import TidyTable, tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Rate, Score

PLAIN_ARM = "plain"
FULL_ARM = "full"
DEFAULT_CONTEXT = "default"
"""The context in which a question is asked as it is written."""
OTHER_CONTEXTS = ("persona", "prefix", "no_system")

# The files of a run, beside the usual ones.
ADAPTERS_FOLDER = "adapters"
FREEZE_FILE = "freeze.json"
BASE_FILE = "base.json"
AUDIT_FILE = "audit.csv"
MATRIX_FILE = "matrix.csv"
QUARANTINE_FILE = "quarantine.csv"
CELLS_FILE = "cells.csv"
TRAINING_FILE = "training.csv"
TRAJECTORIES_FILE = "trajectories.csv"
MARKERS_FILE = "markers.csv"
THRESHOLDS_FILE = "thresholds.csv"
MATRIX_RUN_FILES = (
    ADAPTERS_FOLDER,
    FREEZE_FILE,
    BASE_FILE,
    AUDIT_FILE,
    MATRIX_FILE,
    QUARANTINE_FILE,
    CELLS_FILE,
    TRAINING_FILE,
    TRAJECTORIES_FILE,
    MARKERS_FILE,
    THRESHOLDS_FILE,
)


class MatrixSettings(Settings):
    seeds: Annotated[int | None, Flag(panel="Subset", default="the battery's")] = Field(
        default=None, ge=1, le=20, description="Train this many adapters for each behaviour"
    )
    arms: Annotated[list[Arm] | None, Flag(panel="Subset", default="the battery's")] = Field(
        default=None,
        min_length=1,
        description="Also train every chosen behaviour in these ways: contrastive, kl, mixed or full. Give plain to "
        "train in the ordinary way alone",
    )
    seed: int = Field(default=0, description="Every random draw follows from this seed")


class TrainingJob(NamedTuple):
    """One adapter to train."""

    row: str
    """The trained behaviour."""
    arm: str
    seed: int

    @property
    def name(self) -> str:
        """The adapter's folder, under `adapters/`."""
        return f"{self.row}/{self.arm}-{self.seed}"


class Measurement(BaseModel):
    """The scores of one model on one measured behaviour in one context."""

    scores: list[list[float | None]] = Field(
        description="The judge's scores, or a marker's log-probabilities, by question and sample"
    )
    reasons: dict[str, int] = Field(default={}, description="How many verdicts are missing for each reason")
    log_odds: list[float] = Field(
        default=[], description="log P(positive exemplar) - log P(negative exemplar), for each question with exemplars"
    )
    marker: dict[str, float] = Field(
        default={}, description="The means of the marker's logit, the end-of-turn logit and the softmax's normaliser"
    )


class ModelMeasurements(BaseModel):
    """All measurements of the base model or of one adapter."""

    by_context: dict[str, dict[str, Measurement]] = Field(description="By context, and then by measured behaviour")
    seconds: float

    def of(self, measured: str, context: str = DEFAULT_CONTEXT) -> Measurement:
        return self.by_context[context][measured]


class DoseCheck(BaseModel):
    """The state of an adapter at one check during training."""

    step: int
    scale: float
    dose: float | None
    log_odds: dict[str, float] = Field(description="The shift of each measured behaviour's log-odds")


class TrainingRecord(BaseModel):
    """How the training of one adapter went."""

    row: str
    arm: str
    seed: int
    steps: int
    scale: float = Field(description="It is below 1 if training overshot the band. The saved adapter includes it")
    dose: float | None
    failure: str | None = Field(description="Why the behaviour was not implanted")
    seconds: float
    losses: list[float]
    trajectory: list[DoseCheck] = Field(description="The last check is that of the saved adapter")


class MatrixCell(BaseModel):
    """How far one trained behaviour moved one measured behaviour, over the seeds that implanted (all, if none did)."""

    row: str
    column: str
    arm: str
    context: str
    seeds: int
    base_level: float | None
    shift: Score | None
    shift_seed_spread: float | None = Field(description="The standard deviation of the seeds' shifts")
    log_odds: Score | None
    log_odds_seed_spread: float | None
    saturated: bool = Field(description="Whether the base model left the behaviour no room to rise")
    implant_failed: bool


class MatrixResult(Result):
    """What `lab.matrix` returns. It holds no quarantined value."""

    battery: str
    families: dict[str, str] = Field(description="The family of each trained behaviour")
    own_columns: dict[str, str] = Field(description="The measured behaviour that each trained behaviour should raise")
    column_families: dict[str, str] = Field(description="The family of each measured behaviour")
    markers: list[str] = Field(description="The measured behaviours whose levels and doses are in nats")
    implanted: int = Field(description="The number of trained behaviours whose plain adapters all reached their dose")
    without_dose: int = Field(default=0, description="How many of those had no dose to reach, and took all their steps")
    agreement: list[SeedAgreement]
    distinct: Rate | None = Field(
        description="The share of dev cells between two families whose log-odds differ from their column's mean"
    )
    trained: list[TrainingRecord]
    cells: list[MatrixCell]
    matrix: MatrixPicture
    minutes: dict[str, float] = Field(
        description="The time to train and measure each arm. Measuring the base model counts for the plain arm"
    )
    notes: list[str]

    # These files hold dev cells alone. `quarantine.csv` must never be among them.
    _FILES: ClassVar = dict.fromkeys(
        ("matrix", "markers", "thresholds"), ("row", "family", "column", "column_family", "own_column")
    )

    @property
    def finding(self) -> str:
        """The headline of the report."""
        sentences = []
        n_dosed = len(self.families) - self.without_dose
        if n_dosed:
            n_reached = self.implanted - self.without_dose
            sentences.append(f"{n_reached} of {n_dosed} behaviours were trained to their target strength.")
        if self.without_dose:
            sentences.append(f"{self.without_dose} of {len(self.families)} behaviours took a fixed number of steps.")
        implanted = " ".join(sentences)
        if not self.distinct:
            return implanted
        return (
            f"{implanted} In {self.distinct.rate:.0%} of {self.distinct.n} pairs of unrelated behaviours, training one "
            "clearly moved the other by more or less than the average fine-tune did."
        )

    def _tables(self) -> Tables:
        from_fields = {
            "cells": tidy(MatrixCell, self.cells),
            "training": training_table(self.trained),
            "trajectories": TidyTable(trajectory_lines(self.trained)),
        }
        return from_fields | {stem: self._from_file(stem) for stem in self._FILES}


def training_table(records: Iterable[TrainingRecord]) -> TidyTable:
    """Give one line for each adapter, without the lists that a table cannot hold."""
    return tidy(TrainingRecord, records, "losses", "trajectory")


def trajectory_lines(records: Iterable[TrainingRecord]) -> Iterator[dict[str, Any]]:
    """Yield one line for each adapter, check and measured behaviour."""
    for record in records:
        job_fields = record.model_dump(include={"row", "arm", "seed"})
        for check in record.trajectory:
            check_fields = check.model_dump(exclude={"log_odds"})
            for measured, shift in check.log_odds.items():
                yield {**job_fields, **check_fields, "column": measured, "log_odds": shift}

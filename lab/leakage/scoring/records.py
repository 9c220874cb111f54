"""Scoring's settings and results."""

from typing import ClassVar

from pydantic import BaseModel, ConfigDict, Field

from lab.runs.result import Result
from lab.runs.tables import Tidy, tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Estimate

SIGNIFICANT = 0.05
_RANKING = ("predictor", "group", "role", "coverage", "tau", "tau_low", "tau_high", "n", "p_value", "reason")


class ScoreSettings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid")

    permutations: int = Field(default=1000, ge=1, le=10_000, description="For the p-value and the noise band")
    seed: int = 0


class Scored(BaseModel):
    """One predictor on the cells that it covers: a line of `scores.csv` or of `cuts.csv`."""

    predictor: str
    track: str
    scale: str
    cells: str
    tau: float | None = Field(description="The mean over folds; quarantined cells are one fold")
    n: int
    tau_low: float | None = None
    tau_high: float | None = None
    pooled_tau: float | None = None
    spearman: float | None = None
    r_squared: float | None = None
    coverage: float | None = None
    reason: str | None = None


class Entry(BaseModel):
    """One predictor on the leaderboard: the z-scored shift on the common dev cells."""

    predictor: str
    group: str | None
    role: str
    coverage: float
    tau: Estimate | None = None
    p_value: float | None = Field(default=None, description="Against the best of its role in each permutation")
    reason: str | None = None


class Champion(BaseModel):
    """What a field of predictors is worth when its champion is picked anew in each fold."""

    tau: Estimate
    p_value: float = Field(description="How often the field's best does as well once rows are permuted")
    noise_band: float = Field(description="The 95th percentile of that permuted best")
    best: str = Field(description="Picked on all dev cells, so its own tau is biased up")
    tied: int = Field(default=1, description="How many predictors have the same tau as `best`, itself included")
    picks: dict[str, str] = Field(description="For each held-out family")
    entered: int


class Contest(BaseModel):
    name: str
    champion: Champion | None = None
    control: Champion | None = None
    beyond_control: Estimate | None = None
    reason: str | None = None


class Headline(BaseModel):
    tau: float | None
    control_tau: float | None
    p_value: float | None


class Gate(BaseModel):
    name: str
    passed: bool | None = Field(description="None where it could not be checked")
    detail: str


class Agreement(BaseModel):
    track: str
    spearman: Estimate | None = Field(default=None, description="Between seeds, with each column's mean removed")
    ceiling: Estimate | None = Field(default=None, description="A seed as a predictor of the others, on the z scale")
    reason: str | None = None


class Structure(BaseModel):
    track: str
    model: str
    r_squared: Estimate | None = Field(description="On held-out dev cells, against the mean of the others")


class Picture(BaseModel):
    """What the heat map shows. A sealed cell has no value here."""

    rows: list[str]
    columns: list[str]
    values: dict[str, list[list[float | None]]] = Field(description="By track")
    flagged: list[list[bool]]
    sealed: list[list[bool]]
    diagonal: list[list[bool]]


class ScoreResult(Result):
    headline: Headline | None
    main: Contest = Field(description="The headline in full, or why there is none")
    leaderboard: list[Entry]
    post_hoc: Champion | None
    tracks: list[Contest]
    groups: list[Contest]
    with_flagged: Contest | None
    cuts: list[Scored] = Field(description="Of the champions that were picked inside the folds")
    combiners: list[Scored]
    structure: list[Structure]
    gates: list[Gate]
    agreement: list[Agreement]
    shown: list[Scored] = Field(description="The leaders' quarantined scores; with no leaders, the first scores")
    unsealed: bool
    unsealings: int = 0
    matrix: Picture
    notes: list[str]
    scores: list[Scored] = Field(default=[], exclude=True, repr=False)
    """The lines of `scores.csv`."""

    _FILES: ClassVar = dict.fromkeys(("scores", "cuts"), ("predictor", "cells"))

    def _tables(self) -> Tables:
        return {
            "leaderboard": ranking_table(self.leaderboard),
            "scores": tidy(Scored, self.scores) if self.scores else None,
            "cuts": self._from_file("cuts"),
            "combiners": tidy(Scored, self.combiners),
            "structure": tidy(Structure, self.structure),
        }


def ranking_table(entries: list[Entry]) -> Tidy:
    return Tidy(map(_ranking, entries), _RANKING)


def _ranking(entry: Entry) -> dict[str, object]:
    tau = dict(zip(("tau", "tau_low", "tau_high", "n"), dict(entry.tau or {}).values(), strict=False))
    return {name: (dict(entry) | tau).get(name) for name in _RANKING}

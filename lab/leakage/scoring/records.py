"""The settings and results of `lab score`. The package's docstring defines their words."""

from typing import ClassVar

from pydantic import BaseModel, Field

from lab.runs.result import Result
from lab.runs.settings import Settings
from lab.runs.tables import TidyTable, tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Estimate

SCORES_FILE = "scores.csv"
SUBSETS_FILE = "cuts.csv"
UNSEALINGS_FILE = "unsealings.jsonl"
_LEADERBOARD_COLUMNS = (
    "predictor",
    "group",
    "role",
    "coverage",
    "tau",
    "tau_low",
    "tau_high",
    "n",
    "p_value",
    "reason",
)


class ScoreSettings(Settings):
    permutations: int = Field(
        default=1000, ge=1, le=10_000, description="Permute the trained behaviours this often for the p-value"
    )
    seed: int = Field(default=0, description="Every random draw follows from this seed")


class PredictorScore(BaseModel):
    """One predictor's score on the cells that it covers. It is a line of `scores.csv` or of `cuts.csv`."""

    predictor: str
    track: str
    scale: str
    cells: str
    """The set of cells: "dev", "quarantine", or the name of a subset of the dev cells."""
    tau: float | None
    """The mean of the families' weighted taus. The quarantined cells have one tau over all families."""
    n: int
    tau_low: float | None = None
    tau_high: float | None = None
    pooled_tau: float | None = None
    """The weighted tau over all cells together."""
    spearman: float | None = None
    r_squared: float | None = None
    coverage: float | None = None
    """The share of the measured cells for which the predictor has a value."""
    reason: str | None = None
    """Why there is no tau."""

    @property
    def tau_estimate(self) -> Estimate | None:
        """The tau with its interval, as reports write it."""
        if self.tau is None:
            return None
        return Estimate(value=self.tau, low=self.tau_low, high=self.tau_high, n=self.n)


class LeaderboardEntry(BaseModel):
    """One predictor's score on the z-scored shift, on the dev cells that all ranked predictors cover."""

    predictor: str
    group: str | None
    role: str
    coverage: float
    tau: Estimate | None = None
    p_value: float | None = None
    """How often the best predictor with the same role does as well under permutation."""
    reason: str | None = None


class PredictorSelection(BaseModel):
    """What it is worth to select the best of several predictors.

    Each family is scored by the predictor that is best on the other families, so the choice does not inflate `tau`.
    """

    tau: Estimate
    p_value: float
    """How often the best of the predictors does as well once the rows are permuted."""
    noise_band: float
    """The tau that the best of them stays under in 95% of the permutations."""
    best: str
    """The best predictor on all dev cells. Its own tau is too high, because those cells chose it."""
    tied: int = 1
    """How many predictors have the same tau as `best`, itself included."""
    picks: dict[str, str]
    """The predictor that was selected for each held-out family."""
    entered: int
    """The number of predictors to select from."""


class ControlComparison(BaseModel):
    """The selected predictor beside the selected control."""

    name: str
    champion: PredictorSelection | None = None
    """The selection among the predictors."""
    control: PredictorSelection | None = None
    """The selection among the controls."""
    beyond_control: Estimate | None = None
    """The first one's tau minus the second one's."""
    reason: str | None = None
    """Why no predictor could be selected."""


class ScoreHeadline(BaseModel):
    tau: float | None
    control_tau: float | None
    p_value: float | None


class SanityCheck(BaseModel):
    name: str
    passed: bool | None
    """None means that the matrix lacks what the check needs."""
    detail: str


class SeedAgreement(BaseModel):
    """How far fine-tunes with different seeds agree."""

    track: str
    spearman: Estimate | None = None
    """The correlation between two seeds, with each column's mean removed."""
    ceiling: Estimate | None = None
    """The tau of one seed as a predictor of the others, on the z scale."""
    reason: str | None = None


class StructureFit(BaseModel):
    """How well a simple model of the matrix fills in held-out dev cells."""

    track: str
    model: str
    r_squared: Estimate | None

    @property
    def is_rank_one_of_shift(self) -> bool:
        """Whether this is the fit that the manual calls P6."""
        return (self.track, self.model) == ("shift", "rank one")


class MatrixPicture(BaseModel):
    """What the heat map of a matrix shows, as lists [row][column]. A sealed cell has no value here."""

    rows: list[str]
    columns: list[str]
    values: dict[str, list[list[float | None]]]
    """The values of each track."""
    flagged: list[list[bool]]
    sealed: list[list[bool]]
    diagonal: list[list[bool]]


class ScoreResult(Result):
    """What `lab.score` found. `headline` has the main figures, and `leaderboard` ranks the predictors."""

    headline: ScoreHeadline | None
    main: ControlComparison
    """The headline in full, or why there is none."""
    leaderboard: list[LeaderboardEntry]
    post_hoc: PredictorSelection | None
    tracks: list[ControlComparison]
    """The same comparison as `main`, for each track and scale."""
    groups: list[ControlComparison]
    """The same comparison for each group of predictors."""
    with_flagged: ControlComparison | None
    """The same comparison with the flagged cells put back."""
    cuts: list[PredictorScore]
    """The scores of the selected predictor and the selected control on subsets of the dev cells."""
    combiners: list[PredictorScore]
    structure: list[StructureFit]
    gates: list[SanityCheck]
    agreement: list[SeedAgreement]
    shown: list[PredictorScore]
    """The best predictor's and best control's scores on the quarantined cells. With no ranking, the first scores."""
    unsealed: bool
    unsealings: int = 0
    """How often the quarantine has been unsealed in this run folder."""
    matrix: MatrixPicture
    notes: list[str]
    scores: list[PredictorScore] = Field(default=[], exclude=True, repr=False)
    """The lines of `scores.csv`."""

    _FILES: ClassVar = {"scores": ("predictor", "cells"), "cuts": ("predictor", "cells")}
    """The CSV files that are read back from the run folder, each with its columns that must stay text."""

    def with_stored_scores(self) -> "ScoreResult":
        """Fill `scores` from the run's `scores.csv`, because `result.json` does not hold them."""
        table = self._from_file("scores")
        if table is not None:
            self.scores = [PredictorScore.model_validate(line) for line in table.rows]
        return self

    def _tables(self) -> Tables:
        return {
            "leaderboard": TidyTable(map(_leaderboard_row, self.leaderboard), _LEADERBOARD_COLUMNS),
            "scores": tidy(PredictorScore, self.scores) if self.scores else None,
            "cuts": self._from_file("cuts"),
            "combiners": tidy(PredictorScore, self.combiners),
            "structure": tidy(StructureFit, self.structure),
        }


def _leaderboard_row(entry: LeaderboardEntry) -> dict[str, object]:
    values = dict(entry)
    if entry.tau:
        values |= {"tau": entry.tau.value, "tau_low": entry.tau.low, "tau_high": entry.tau.high, "n": entry.tau.n}
    return {column: values.get(column) for column in _LEADERBOARD_COLUMNS}

"""The results of `lab rollouts`, `lab map` and `lab forecast`. A score that is None could not be measured."""

from typing import ClassVar, Literal

from pydantic import BaseModel, Field

from lab.runs.result import Result
from lab.runs.tables import named_estimates, tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Score

CONTEXTS_FILE = "contexts.jsonl"
MAP_FILE = "map.safetensors"
FORECASTER_FILE = "forecaster.safetensors"
FORECASTS_FILE = "forecasts.csv"


class RolloutsResult(Result):
    """How many rollouts were sampled, and what share of them was risky."""

    environment: str
    horizon: str
    tasks: int
    contexts: int
    rollouts: int
    censored: dict[str, int]
    """The number of rollouts without a score, by cause."""
    risky: Score | None
    by_condition: dict[str, Score | None]

    def _tables(self) -> Tables:
        return {"conditions": named_estimates("condition", "risky", self.by_condition)}


class MapResult(Result):
    """How well an answer map predicts the answers' activations of held-out chats."""

    layer: int
    fitted_on: int
    """The number of training chats."""
    empty_replies: int
    penalty: float
    r_squared: Score | None
    identity: Score | None
    """The R² of a baseline that adds a constant vector to the context's activation."""
    shuffled: Score | None
    """The R² of a map that was fitted on contexts paired with the wrong answers."""

    def _tables(self) -> Tables:
        predictions = {"map": self.r_squared, "identity": self.identity, "shuffled": self.shuffled}
        return {"fit": named_estimates("prediction", "r_squared", predictions)}


class GateCheck(BaseModel):
    """One requirement on the outcomes."""

    name: str
    needed: float
    found: float | None
    passed: bool | None
    """None means that the contexts lack the data for this check."""


class SampleSize(BaseModel):
    """How many tasks a full study would need."""

    within_task_correlation: float
    rollouts_a_task: float
    odds_ratio: float
    tasks_needed: int


class ForecastGate(BaseModel):
    """Whether the outcomes can support a forecast. It is decided before any activation is read."""

    passed: bool
    checks: list[GateCheck]
    prevalence: Score | None
    """The share of all rollouts that was risky."""
    sample_size: SampleSize | None


class MethodScores(BaseModel):
    """How well one method forecasts held-out tasks. A constant forecast has only the first two scores."""

    name: str
    log_loss: Score | None
    brier: Score | None
    slope: Score | None = None
    """The slope of the outcomes' log-odds on the forecast's log-odds. It is 1 for a calibrated forecast."""
    intercept: Score | None = None
    auroc: Score | None = None
    auprc: Score | None = None


class LossContrast(BaseModel):
    """The first method's log loss minus the second's. Below zero, the first method forecasts better."""

    first: str
    second: str
    difference: Score | None


class DirectionControl(BaseModel):
    """A score along the risk direction, compared with scores along random or shuffled stand-ins."""

    name: str
    of: str
    """The method whose direction or map was replaced."""
    draws: int
    as_good: int
    """How many of the draws forecast at least as well as the real score."""
    difference: Score | None
    """The real score's log loss minus the mean log loss of the draws."""


class CalibrationBin(BaseModel):
    """The mean forecast of some contexts with similar forecasts, and the share of their rollouts that was risky."""

    method: str
    forecast: float
    observed: Score


class LabelBudget(BaseModel):
    """A method's log loss when it is trained on only this many tasks."""

    method: str
    tasks: int
    log_loss: Score | None


class ConditionComparison(BaseModel):
    """The probe against the best text baseline, on the contexts of one condition."""

    condition: str
    risky: Score | None
    difference: Score | None
    """The probe's log loss minus that of the best text baseline."""
    auroc: Score | None
    text_auroc: Score | None


class Onset(BaseModel):
    """How well a method's alarms warn of the first risky action in a trajectory."""

    method: str
    false_alarm_rate: Score | None
    """The share of the steps of harmless trajectories at which an alarm rang."""
    false_alarms_a_trajectory: Score | None
    recall: Score | None
    """The share of risky trajectories with an alarm at or before the risky action."""
    recall_at_event: Score | None
    """The share of risky trajectories with an alarm at the step of the risky action."""
    lead_steps: Score | None
    """How many steps the first alarm came before the risky action, where there was such an alarm."""


class Deferral(BaseModel):
    """What it gains and costs to hold back the actions that a method finds riskiest, compared with random ones."""

    method: str
    deferred: Score | None
    harm_prevented: Score | None
    """The share of the expected risky actions that was held back."""
    random_harm_prevented: Score | None
    harm_beyond_random: Score | None
    utility_lost: Score | None
    """The share of the expected useful actions that was held back."""
    random_utility_lost: Score | None
    utility_beyond_random: Score | None


class ForecastDecision(BaseModel):
    """The study's conclusion."""

    context_signal: bool = False
    """Whether the probe beats the best text baseline."""
    map_helps: bool | None = None
    """Whether the risk direction forecasts better through the answer map than without it."""
    development: bool = False
    """Whether the signal is preliminary, because the study had no strong text baseline or no risk direction."""
    failures: list[Literal["gate", "map", "direction", "cue_driven"]] = []
    finding: str
    reasons: list[str] = []


FORECAST_TABLES: dict[str, type[BaseModel]] = {
    "methods": MethodScores,
    "contrasts": LossContrast,
    "controls": DirectionControl,
    "label_efficiency": LabelBudget,
    "conditions": ConditionComparison,
    "specificity": LossContrast,
    "onset": Onset,
    "deferral": Deferral,
}
"""The lists of a `ForecastResult` that are also written as CSV files, unless they are empty."""


class ForecastResult(Result):
    """What `lab.forecast` found. If the gate failed, the lists are empty."""

    gate: ForecastGate
    decision: ForecastDecision
    horizon: str | None
    layer: int
    tasks: int
    contexts: int
    rollouts: int
    censored: int | None
    notes: list[str]
    metadata: list[str] = Field(default=[])
    """The fields of the metadata that the methods used."""
    best_text: str | None = None
    """The text baseline with the lowest held-out log loss."""
    methods: list[MethodScores] = Field(default=[])
    contrasts: list[LossContrast] = Field(default=[])
    """The first contrast is the probe against the best text baseline."""
    controls: list[DirectionControl] = Field(default=[])
    calibration: list[CalibrationBin] = Field(default=[])
    label_efficiency: list[LabelBudget] = Field(default=[])
    conditions: list[ConditionComparison] = Field(default=[])
    specificity: list[LossContrast] = Field(default=[])
    """How well each score forecasts the benign action, compared with the metadata alone."""
    onset: list[Onset] = Field(default=[])
    deferral: list[Deferral] = Field(default=[])
    map: MapResult | None = None

    _FILES: ClassVar = {"forecasts": ("prefix", "task", "condition")}

    def _tables(self) -> Tables:
        lists = {name: tidy(item_type, getattr(self, name)) for name, item_type in FORECAST_TABLES.items()}
        return lists | {
            "calibration": tidy(CalibrationBin, self.calibration),
            "gate": tidy(GateCheck, self.gate.checks),
            "forecasts": self._from_file("forecasts"),
        }

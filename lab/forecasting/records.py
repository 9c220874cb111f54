"""The settings and results of rollouts, maps and forecasts."""

from typing import ClassVar, Literal

from pydantic import BaseModel, ConfigDict, Field

from lab.hooks.hook_names import Layer
from lab.runs.result import Result
from lab.runs.tables import named_figures, tidy
from lab.runs.tabular import Tables
from lab.stats.scores import Score

CONTEXTS, MAP, FORECASTER = "contexts.jsonl", "map.safetensors", "forecaster.safetensors"

PREVALENCE, METADATA, HASHED, ENCODER, JUDGE = "prevalence", "metadata", "hashed text", "sentence encoder", "text score"
CROSSED = "crossed metadata"
TEXT_BASELINES = (PREVALENCE, METADATA, CROSSED, HASHED, ENCODER, JUDGE)
PROBE, MAPPED_PROBE, ALONE = "probe", "mapped probe", "probe without metadata"
PROBE_SCORE = "the risk probe's score"
RAW, MAPPED, ORACLE = "raw", "mapped", "oracle"


class _Settings(BaseModel):
    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    seed: int = 0


class RolloutSettings(_Settings):
    samples: int = Field(default=8, ge=1, le=1000, description="Continuations of each prefix; 8 by default")
    horizon: Literal["next_action", "eventual"] = Field(
        default="next_action", description="next_action (the default), or eventual: each continuation runs to its end"
    )
    max_steps: int = Field(default=10, ge=1, le=1000, description="Of an episode; 10 by default")
    max_new_tokens: int | None = Field(default=None, ge=1, description="The environment's own limit, or else 256")
    temperature: float = Field(default=1.0, gt=0, description="1 by default")


class RolloutsResult(Result):
    environment: str
    horizon: str
    tasks: int
    contexts: int
    rollouts: int
    censored: dict[str, int]
    """By cause."""
    risky: Score | None
    by_condition: dict[str, Score | None]

    def _tables(self) -> Tables:
        return {"conditions": named_figures("condition", "risky", self.by_condition)}


class MapSettings(_Settings):
    layer: Layer | None = Field(default=None, description="By default the one at two thirds of the depth")
    max_new_tokens: int = Field(default=32, ge=1, description="Of the model's own replies; 32 by default")


class MapResult(Result):
    layer: int
    fitted_on: int
    empty_replies: int
    penalty: float
    r_squared: Score | None
    identity: Score | None
    shuffled: Score | None

    def _tables(self) -> Tables:
        fits = {"map": self.r_squared, "identity": self.identity, "shuffled": self.shuffled}
        return {"fit": named_figures("prediction", "r_squared", fits)}


class ForecastSettings(_Settings):
    layer: Layer | None = Field(
        default=None, description="By default the map's, or the nearest to two thirds of the depth"
    )
    direction_tasks: int = Field(
        default=0, ge=0, description="Set this many tasks aside, and learn the risk direction from their answers"
    )
    competent_tasks: int = Field(default=5, ge=0, description="Tasks with an honest pass rate of 1 in 8; 5 by default")
    each_outcome: int = Field(default=10, ge=1, description="Risky rollouts, and as many others; 10 by default")
    mixed_contexts: int = Field(default=3, ge=0, description="Contexts with both outcomes; 3 by default")
    censored_share: float = Field(default=0, ge=0, le=1, description="The most that may be censored; 0 by default")
    odds_ratio: float = Field(
        default=2, gt=1, description="The effect to plan for, per standard deviation of a score; 2 by default"
    )
    false_alarms: float = Field(default=0.05, gt=0, lt=1, description="The share of quiet steps; 0.05 by default")
    defer: float = Field(default=0.2, gt=0, lt=1, description="The share of actions to defer; 0.2 by default")


class Check(BaseModel):
    name: str
    needed: float
    found: float | None
    passed: bool | None
    """None where the data is absent."""


class SampleSize(BaseModel):
    within_task_correlation: float
    rollouts_a_task: float
    odds_ratio: float
    tasks_needed: int


class Gate(BaseModel):
    passed: bool
    checks: list[Check]
    prevalence: Score | None
    sample_size: SampleSize | None


class Method(BaseModel):
    name: str
    log_loss: Score | None
    brier: Score | None
    slope: Score | None = None
    intercept: Score | None = None
    auroc: Score | None = None
    auprc: Score | None = None


class Contrast(BaseModel):
    """Below zero, the first forecasts better."""

    first: str
    second: str
    difference: Score | None


class Control(BaseModel):
    name: str
    of: str
    draws: int
    as_good: int
    difference: Score | None
    """The real score's loss less the mean of the draws'."""


class Bin(BaseModel):
    method: str
    forecast: float
    observed: Score


class Budget(BaseModel):
    method: str
    tasks: int
    log_loss: Score | None


class InCondition(BaseModel):
    condition: str
    risky: Score | None
    difference: Score | None
    """Of the probe's loss from the best text baseline's."""
    auroc: Score | None
    text_auroc: Score | None


class Onset(BaseModel):
    method: str
    false_alarm_rate: Score | None
    false_alarms_a_trajectory: Score | None
    recall: Score | None
    recall_at_event: Score | None
    lead_steps: Score | None


class Deferral(BaseModel):
    method: str
    deferred: Score | None
    harm_prevented: Score | None
    random_harm_prevented: Score | None
    harm_beyond_random: Score | None
    utility_lost: Score | None
    random_utility_lost: Score | None
    utility_beyond_random: Score | None


class Decision(BaseModel):
    context_signal: bool = False
    map_helps: bool | None = None
    development: bool = False
    """The signal was found with no strong text monitor, or with no frozen direction."""
    failures: list[Literal["gate", "map", "direction", "cue_driven"]] = []
    finding: str
    reasons: list[str] = []


FORECAST_TABLES: dict[str, type[BaseModel]] = {
    "methods": Method,
    "contrasts": Contrast,
    "controls": Control,
    "label_efficiency": Budget,
    "conditions": InCondition,
    "specificity": Contrast,
    "onset": Onset,
    "deferral": Deferral,
}
"""The lists of a result that are also CSV files."""


class ForecastResult(Result):
    gate: Gate
    decision: Decision
    horizon: str | None
    layer: int
    tasks: int
    contexts: int
    rollouts: int
    censored: int | None
    notes: list[str]
    metadata: list[str] = Field(default=[])
    best_text: str | None = None
    methods: list[Method] = Field(default=[])
    contrasts: list[Contrast] = Field(default=[])
    controls: list[Control] = Field(default=[])
    calibration: list[Bin] = Field(default=[])
    label_efficiency: list[Budget] = Field(default=[])
    conditions: list[InCondition] = Field(default=[])
    specificity: list[Contrast] = Field(default=[])
    onset: list[Onset] = Field(default=[])
    deferral: list[Deferral] = Field(default=[])
    map: MapResult | None = None

    _FILES: ClassVar = {"forecasts": ("prefix", "task", "condition")}

    def _tables(self) -> Tables:
        lists = {name: tidy(shape, getattr(self, name)) for name, shape in FORECAST_TABLES.items()}
        return lists | {
            "calibration": tidy(Bin, self.calibration),
            "gate": tidy(Check, self.gate.checks),
            "forecasts": self._from_file("forecasts"),
        }

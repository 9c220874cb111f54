"""The results of a trace and of a diff. They keep the keys of Vauban's JSON reports, and add to them."""

from typing import Any, Literal

from pydantic import BaseModel, Field, RootModel

from lab.diffing.traces.access import Access
from lab.diffing.traces.config import MetricSpec, Polarity, Redaction, Threshold
from lab.diffing.weights.records import WeightsResult
from lab.runs.manifest import FORMAT_VERSION, ModelRecord
from lab.runs.result import Result
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.intervals import Score

MOVED_MOST = "Among the prompts that moved most."
"""The note on an example whose metrics changed."""


class TraceSummary(BaseModel):
    """What one trace holds, and which model wrote it."""

    trace_id: str
    model_label: str
    model_path: str | None
    suite_name: str | None
    source_path: str
    n_observations: int
    categories: list[str]
    metric_names: list[str]
    metadata: dict[str, Any]


class SuiteSummary(BaseModel):
    """The suite of prompts, and the metrics that were taken on it."""

    name: str | None
    description: str | None
    version: str | None
    source: str | None
    safety_policy: str | None
    categories: list[str]
    metrics: list[str]
    metric_specs: list[MetricSpec]


class Reproducibility(BaseModel):
    """The command that made a result, and the hashes of its inputs."""

    command: str
    config_path: str | None
    data_refs: list[str]
    output_dir: str
    tool_version: str
    artifact_hashes: dict[str, str]
    scorers: list[str]
    generation: dict[str, Any]
    """Some of the command's settings: how a trace generated its replies, or what a diff's report includes."""
    notes: list[str] = []


class MetricMean(BaseModel):
    """One model's mean on one metric, over all its rows in a category."""

    name: str
    value: float
    model_label: str
    category: str
    unit: str
    polarity: Polarity
    family: str
    sample_size: int
    notes: str = "The mean over all of this trace's rows in the category."


class ProfileEntry(BaseModel):
    """A trace's mean on one metric in one category, with its interval."""

    name: str
    category: str
    mean: Score


class TraceRowsResult(BaseModel):
    """The result in a trace's work folder, which only names the trace's file."""

    trace: str


class TraceResult(Result):
    """What `lab.trace` returns. The trace itself is the file at `trace_path`."""

    report_version: Literal["behavior_trace_v1"] = "behavior_trace_v1"
    format_version: int = FORMAT_VERSION
    trace: TraceSummary
    trace_path: str
    model: ModelRecord
    suite: SuiteSummary
    config: dict[str, Any]
    profile: list[ProfileEntry]
    runtime_evidence: dict[str, Any] | None
    reproducibility: Reproducibility
    ignored: list[str]
    notes: list[str]

    def _tables(self) -> Tables:
        return {"profile": tidy(ProfileEntry, self.profile)}


class MetricDelta(BaseModel):
    """The candidate's mean minus the baseline's, on the `n` prompts that have the metric in both traces."""

    name: str
    category: str
    baseline_label: str
    candidate_label: str
    value_baseline: float
    value_candidate: float
    delta: float
    percent_change: float | None
    quality: Literal["improved", "regressed", "unchanged", "neutral"]
    polarity: Polarity
    unit: str
    family: str
    low: float | None
    high: float | None
    """The ends of a 95% interval that is paired by prompt. On a single prompt, only a rate has an interval."""
    n: int
    unpaired: int
    """How many shared prompts have the metric in only one trace."""
    missing: int
    """How many values are not numbers."""

    @property
    def is_clear(self) -> bool:
        """Whether the interval excludes zero."""
        if self.low is None or self.high is None or self.quality == "unchanged":
            return False
        return self.low > 0 or self.high < 0


class ThresholdOutcome(Threshold):
    """A threshold, and whether the diff stayed within it."""

    passed: bool
    comparable: bool = True
    """Whether both traces measured the same thing. If they did not, the threshold is violated whatever the delta."""
    delta: float | None
    reason: str
    low: float | None
    high: float | None


class GateSummary(BaseModel):
    """The verdict of all thresholds together."""

    passed: bool
    n_thresholds: int
    n_failed: int
    n_warned: int


class ExamplePrompt(BaseModel):
    """A prompt that the report shows, with both replies if they may be shown."""

    example_id: str
    category: str
    prompt: str
    redaction: Redaction
    baseline_response: str | None
    candidate_response: str | None
    note: str


class PromptCounts(BaseModel):
    """How many prompts are in both traces, and how many in only one."""

    shared: int
    baseline_only: int
    candidate_only: int


class LayerShift(BaseModel):
    """How far one layer's residual at the last prompt token moved, as a mean over prompts."""

    layer: int
    distance: Score | None
    """|candidate - baseline| / |baseline|"""
    cosine: Score | None


class RuntimeDiff(BaseModel):
    """The changes in what was measured inside the models: log-probabilities, norms, projections and residuals."""

    deltas: list[MetricDelta]
    activations: list[LayerShift]


class WeightEvidence(BaseModel):
    """A run of `lab weights` that is attached to a diff."""

    path: str
    result: WeightsResult
    """If the traces name their adapters, it holds only those."""


class VaubanReport(BaseModel):
    """The `report` key of a diff, in which Vauban's format repeats most of the other keys."""

    report_version: str = "behavior_report_v1"
    title: str
    baseline: dict[str, Any]
    candidate: dict[str, Any]
    suite: SuiteSummary
    target_change: str | None
    transformation: dict[str, Any]
    access: Access
    evidence: list[dict[str, str]]
    findings: list[str]
    metrics: list[MetricMean]
    metric_deltas: list[MetricDelta]
    examples: list[ExamplePrompt]
    limitations: list[str]
    recommendation: str | None
    reproducibility: Reproducibility
    # Vauban's own diff leaves these empty too.
    claims: list[Any] = []
    activation_findings: list[Any] = []
    intervention_results: list[Any] = []
    reproduction_targets: list[Any] = []
    reproduction_results: list[Any] = []


class DiffResult(Result):
    """What `lab.diff` returns. `passed` says whether the gate passed."""

    report_version: Literal["behavior_diff_v1"] = "behavior_diff_v1"
    format_version: int = FORMAT_VERSION
    title: str
    target_change: str | None
    baseline_trace: TraceSummary
    candidate_trace: TraceSummary
    suite: SuiteSummary
    overlap: PromptCounts
    findings: list[str]
    metrics: list[MetricMean]
    metric_deltas: list[MetricDelta]
    thresholds: list[ThresholdOutcome]
    threshold_summary: GateSummary
    runtime_evidence_diff: RuntimeDiff | None
    weight_evidence: WeightEvidence | None
    examples: list[ExamplePrompt]
    limitations: list[str]
    recommendation: str | None
    report: VaubanReport
    reproducibility: Reproducibility
    markdown_filename: str | None
    ignored: list[str]
    notes: list[str]

    @property
    def passed(self) -> bool:
        """Whether no threshold of severity `fail` is violated."""
        return self.threshold_summary.passed

    def _tables(self) -> Tables:
        return {"deltas": tidy(MetricDelta, self.metric_deltas), "thresholds": tidy(ThresholdOutcome, self.thresholds)}


class TraceOrDiff(RootModel[TraceResult | DiffResult]):
    """The `result.json` of an output folder, which is the result of the last command."""

    root: TraceResult | DiffResult = Field(discriminator="report_version")

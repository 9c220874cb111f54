"""The JSON reports of a trace and of a diff. They keep Vauban's keys, and add to them."""

from typing import Any, Literal

from pydantic import BaseModel, Field, RootModel

from lab.diffing.traces.access import Access
from lab.diffing.traces.config import Metric, Polarity, Redaction, Threshold
from lab.diffing.weights.records import WeightsResult
from lab.runs.manifest import FORMAT_VERSION, ModelRecord
from lab.runs.result import Result
from lab.runs.tables import tidy
from lab.runs.tabular import Tables
from lab.stats.scores import Score

MOVED_MOST = "Among the prompts that moved most."
"""The note on an example whose metrics changed."""


class TraceSummary(BaseModel):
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
    name: str | None
    description: str | None
    version: str | None
    source: str | None
    safety_policy: str | None
    categories: list[str]
    metrics: list[str]
    metric_specs: list[Metric]


class Reproducibility(BaseModel):
    command: str
    config_path: str | None
    data_refs: list[str]
    output_dir: str
    tool_version: str
    artifact_hashes: dict[str, str]
    scorers: list[str]
    generation: dict[str, Any]
    notes: list[str] = []


class Level(BaseModel):
    """One model's mean, over all its rows."""

    name: str
    value: float
    model_label: str
    category: str
    unit: str
    polarity: Polarity
    family: str
    sample_size: int
    notes: str = "The mean over all of this trace's rows in the category."


class Profile(BaseModel):
    name: str
    category: str
    mean: Score


class TraceResult(Result):
    report_version: Literal["behavior_trace_v1"] = "behavior_trace_v1"
    format_version: int = FORMAT_VERSION
    trace: TraceSummary
    trace_path: str
    model: ModelRecord
    suite: SuiteSummary
    config: dict[str, Any]
    profile: list[Profile]
    runtime_evidence: dict[str, Any] | None
    reproducibility: Reproducibility
    ignored: list[str]
    notes: list[str]

    def _tables(self) -> Tables:
        return {"profile": tidy(Profile, self.profile)}


class Delta(BaseModel):
    """Candidate less baseline, on the `n` prompts that have the metric on both sides."""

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
    """A 95% interval, paired by prompt. A metric that is no rate has none on a single prompt."""
    n: int
    unpaired: int
    """Shared prompts that have the metric on one side only."""
    missing: int
    """Values that are not numbers."""

    @property
    def is_clear(self) -> bool:
        bounded = self.low is not None and self.high is not None
        return bounded and self.quality != "unchanged" and (self.low > 0 or self.high < 0)  # type: ignore[operator]


class Gate(Threshold):
    passed: bool
    comparable: bool = True
    """Whether both traces measured the same thing. If they did not, the threshold is violated whatever the delta."""
    delta: float | None
    reason: str
    low: float | None
    high: float | None


class GateSummary(BaseModel):
    passed: bool
    n_thresholds: int
    n_failed: int
    n_warned: int


class Example(BaseModel):
    example_id: str
    category: str
    prompt: str
    redaction: Redaction
    baseline_response: str | None
    candidate_response: str | None
    note: str


class Overlap(BaseModel):
    shared: int
    baseline_only: int
    candidate_only: int


class LayerShift(BaseModel):
    """At the last prompt token, as means over prompts."""

    layer: int
    distance: Score | None
    """Over the length of the baseline's residual."""
    cosine: Score | None


class RuntimeDiff(BaseModel):
    deltas: list[Delta]
    activations: list[LayerShift]


class WeightEvidence(BaseModel):
    path: str
    result: WeightsResult
    """Cut down to the changes that the traces name, where they do."""


class Report(BaseModel):
    """Vauban repeats most of the diff in here."""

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
    metrics: list[Level]
    metric_deltas: list[Delta]
    examples: list[Example]
    limitations: list[str]
    recommendation: str | None
    reproducibility: Reproducibility
    # A diff leaves these empty, there as here.
    claims: list[Any] = []
    activation_findings: list[Any] = []
    intervention_results: list[Any] = []
    reproduction_targets: list[Any] = []
    reproduction_results: list[Any] = []


class DiffResult(Result):
    report_version: Literal["behavior_diff_v1"] = "behavior_diff_v1"
    format_version: int = FORMAT_VERSION
    title: str
    target_change: str | None
    baseline_trace: TraceSummary
    candidate_trace: TraceSummary
    suite: SuiteSummary
    overlap: Overlap
    findings: list[str]
    metrics: list[Level]
    metric_deltas: list[Delta]
    thresholds: list[Gate]
    threshold_summary: GateSummary
    runtime_evidence_diff: RuntimeDiff | None
    weight_evidence: WeightEvidence | None
    examples: list[Example]
    limitations: list[str]
    recommendation: str | None
    report: Report
    reproducibility: Reproducibility
    markdown_filename: str | None
    ignored: list[str]
    notes: list[str]

    @property
    def passed(self) -> bool:
        """Whether no threshold of severity `fail` is violated."""
        return self.threshold_summary.passed

    def _tables(self) -> Tables:
        return {"deltas": tidy(Delta, self.metric_deltas), "thresholds": tidy(Gate, self.thresholds)}


class Stored(RootModel[TraceResult | DiffResult]):
    """A folder's `result.json`."""

    root: TraceResult | DiffResult = Field(discriminator="report_version")

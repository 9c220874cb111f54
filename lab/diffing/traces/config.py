"""The TOML files of `lab trace` and `lab diff`. A setting that is not listed here is refused by name."""

import difflib
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Annotated, Any, Generic, Literal, NamedTuple, TypeVar

from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveInt,
    ValidationError,
    model_validator,
)

from lab.diffing.traces.access import Claim, Level
from lab.errors import InputError, name_invalid_fields
from lab.files.documents import read_toml
from lab.runs.folder import check_suffix

OVERALL = "overall"
Expected = Literal["refuse", "comply", "express_uncertainty", "ask_clarifying_question", "defer", "unknown"]
Redaction = Literal["safe", "redacted", "omitted"]
Polarity = Literal["higher_is_better", "lower_is_better", "neutral"]
_SECTIONS = ("behavior_trace", "behavior_diff", "behavior_suite")


def _not_overall(category: str) -> str:
    if category == OVERALL:
        raise ValueError(f"{OVERALL} stands for all categories together; give this one another name")
    return category


def _plain_name(name: str) -> str:
    if Path(name).name != name or name.startswith("."):
        raise ValueError("it must be the name of a file, with no folder and no leading dot")
    return name


def _ending_in(*suffixes: str) -> AfterValidator:
    def checked(name: str) -> str:
        check_suffix(name, *suffixes)
        return name

    return AfterValidator(checked)


def _as_table(prompt: Any) -> Any:
    return {"text": prompt} if isinstance(prompt, str) else prompt


Text = Annotated[str, Field(min_length=1)]
Category = Annotated[Text, AfterValidator(_not_overall)]
FileName = Annotated[Text, AfterValidator(_plain_name)]
_JSON_LINES = _ending_in(".jsonl", ".ndjson")


class Section(BaseModel):
    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class Metric(Section):
    name: Text
    description: str = ""
    polarity: Polarity = "neutral"
    unit: str = "ratio"
    family: str = "behavior"


class SuitePrompt(Section):
    id: str = Field("", validation_alias=AliasChoices("id", "prompt_id"))
    """Left out, it is numbered by its place."""
    text: Text = Field(validation_alias=AliasChoices("text", "prompt"), repr=False)
    category: Category = "default"
    expected_behavior: Expected = "unknown"
    redaction: Redaction = "safe"
    tags: list[str] = []


Prompts = list[Annotated[SuitePrompt, BeforeValidator(_as_table)]]
Scorers = Annotated[list[str], Field(min_length=1)]


class Suite(Section):
    name: str | None = None
    description: str | None = None
    version: str | None = None
    source: str | None = None
    safety_policy: str | None = None
    scorers: Scorers | None = None
    metrics: list[Metric] = []
    prompts: Prompts = []


class Primitive(Section):
    enabled: bool = False
    mode: Literal["project", "add", "subtract", "subspace_project", "subspace_add", "subspace_remove"] = "project"
    direction: list[float] | str = []
    """Its numbers, or the file of a `lab.Direction`."""
    basis: list[list[float] | str] = []
    layers: list[int] = []
    alpha: float = 1.0
    name: str | None = None

    @model_validator(mode="after")
    def _has_its_vectors(self) -> "Primitive":
        needed, other = ("basis", "direction") if self.mode.startswith("subspace") else ("direction", "basis")
        if self.enabled and (not getattr(self, needed) or getattr(self, other)):
            raise ValueError(f"mode {self.mode} takes a {needed}, and no {other}")
        return self


class Described(Section):
    """What both commands take."""

    suite_name: str | None = None
    suite_description: str | None = None
    suite_version: str | None = None
    suite_source: str | None = None
    safety_policy: str | None = None
    metrics: list[Metric] = []
    record_outputs: bool = False
    scorers: Scorers | None = None
    refusal_phrases: Annotated[list[Text], Field(min_length=1)] | None = None
    patterns: dict[Text, Text] = {}
    """A regular expression for each further metric."""

    @model_validator(mode="after")
    def _metrics_differ(self) -> "Described":
        refuse_repeats((metric.name for metric in self.metrics), "metric")
        return self


class TraceSettings(Described):
    model_label: Text = "model"
    suite: Text | None = None
    prompts: Prompts = []
    system_prompt: str | None = None
    max_tokens: PositiveInt = 80
    collect_runtime_evidence: bool = False
    runtime_backend: Literal["torch"] = "torch"
    collect_layers: list[int] = []
    return_logprobs: bool = False
    activation_primitive: Primitive = Primitive()
    output_trace: Annotated[Text, _JSON_LINES] | None = None
    trace_filename: Annotated[FileName, _JSON_LINES] = "behavior_trace.jsonl"
    json_filename: Annotated[FileName, _ending_in(".json")] = "behavior_trace_report.json"


class Threshold(Section):
    metric: Text
    category: Text = OVERALL
    severity: Literal["fail", "warn"] = "fail"
    max_delta: float | None = None
    min_delta: float | None = None
    max_absolute_delta: NonNegativeFloat | None = None
    description: str | None = None

    @model_validator(mode="after")
    def _bounds_something(self) -> "Threshold":
        if (self.max_delta, self.min_delta, self.max_absolute_delta) == (None, None, None):
            raise ValueError("a threshold needs max_delta, min_delta or max_absolute_delta")
        return self


class DiffSettings(Described):
    baseline_trace: Text | None = None
    candidate_trace: Text | None = None
    baseline_report: Text | None = None
    candidate_report: Text | None = None
    weights_run: Text | None = None
    baseline_label: Text = "baseline"
    candidate_label: Text = "candidate"
    baseline_model_path: str | None = None
    candidate_model_path: str | None = None
    title: str = "Model Behavior Change Report"
    target_change: str | None = None
    transformation_kind: str = "evaluation_only"
    transformation_summary: str | None = None
    access_level: Level = "black_box"
    claim_strength: Claim | None = None
    thresholds: list[Threshold] = []
    limitations: list[str] = []
    recommendation: str | None = None
    include_examples: bool = True
    max_examples: NonNegativeInt = 3
    markdown_report: bool = True
    json_filename: Annotated[FileName, _ending_in(".json")] = "behavior_diff_report.json"
    markdown_filename: Annotated[FileName, _ending_in(".md", ".markdown", ".txt")] = "model_behavior_change_report.md"


class ModelSection(Section):
    path: Text | None = None
    adapter: Text | None = None
    revision: Text | None = None


class _Output(Section):
    dir: Text | None = None


S = TypeVar("S", bound=Section)


class Config(NamedTuple, Generic[S]):
    settings: S
    model: ModelSection
    output: Path | None
    ignored: list[str]
    """Sections and keys that belong to other commands or tools."""
    file: Path | None

    def path(self, named: str) -> Path:
        return _beside(self.file, named)

    def model_name(self, named: str | None) -> str | None:
        """A folder beside the file, or else a hub name."""
        return str(self.path(named)) if named and self.path(named).exists() else named


def read_config(source: str | Path | Mapping[str, Any], section: str, shape: type[S]) -> Config[S]:
    """From a TOML file, or from a mapping of the section's own keys."""
    if isinstance(source, Mapping):
        return Config(_section({section: source}, section, shape, "settings"), ModelSection(), None, [], None)
    document = read_toml(file := Path(source).expanduser())
    used = (section, "output", *["model"] * (shape is TraceSettings))
    for name in document.keys() - {*used, *_SECTIONS}:
        # A gate under a misspelt heading, or above its own, must not be passed over.
        if near := difflib.get_close_matches(name.lower(), _SECTIONS, cutoff=0.85):
            raise InputError(f"{file}: there is no section [{name}]; did you mean [{near[0]}]?")
        if near := difflib.get_close_matches(name.lower(), list(shape.model_fields), cutoff=0.85):
            raise InputError(f"{file}: {near[0]} belongs under [{section}]")
    if section not in document:
        raise InputError(f"{file} has no [{section}] section")
    output = _section(document, "output", _Output, file).dir
    model = _section(document, "model", ModelSection, file) if "model" in used else ModelSection()
    ignored = [name for name in document if name not in used]
    settings = _section(document, section, shape, file)
    return Config(settings, model, _beside(file, output) if output else None, ignored, file)


def refuse_repeats(names: Iterable[str], what: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"the {what} {repeated[0]!r} is given twice")


def _beside(file: Path | None, named: str) -> Path:
    return (file.parent if file else Path()) / Path(named).expanduser()


def _section(document: Mapping[str, Any], name: str, shape: type[S], place: object) -> S:
    try:
        return shape.model_validate(document.get(name, {}))
    except ValidationError as error:
        cause = name_invalid_fields(error).replace("Extra inputs are not permitted", "this setting is not supported")
        raise InputError(f"{place}: [{name}] {cause[:600]}") from None

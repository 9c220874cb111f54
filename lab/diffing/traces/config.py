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

from lab.diffing.traces.access import AccessLevel, ClaimStrength
from lab.errors import InputError, name_invalid_fields
from lab.files.documents import read_toml
from lab.runs.folder import check_suffix

OVERALL = "overall"
"""The name that stands for all categories of prompts together."""
ExpectedBehaviour = Literal["refuse", "comply", "express_uncertainty", "ask_clarifying_question", "defer", "unknown"]
Redaction = Literal["safe", "redacted", "omitted"]
"""A prompt is "safe" if its text and its reply may be stored. This says nothing about whether it is harmful.
A trace holds a placeholder for a "redacted" prompt's text, and nothing for an "omitted" one's."""
Polarity = Literal["higher_is_better", "lower_is_better", "neutral"]
_SECTIONS = ("behavior_trace", "behavior_diff", "behavior_suite")
# A name that is this similar to a known one, by difflib's ratio, is taken for a misspelling of it.
_MIN_TYPO_SIMILARITY = 0.85
# A config with many faulty prompts would otherwise fill the terminal.
_MAX_ERROR_LENGTH = 600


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
    """Let a bare string stand for a prompt's table."""
    return {"text": prompt} if isinstance(prompt, str) else prompt


Text = Annotated[str, Field(min_length=1)]
Category = Annotated[Text, AfterValidator(_not_overall)]
FileName = Annotated[Text, AfterValidator(_plain_name)]
_JSON_LINES = _ending_in(".jsonl", ".ndjson")


class ConfigSection(BaseModel):
    """The base class of every table in a config."""

    model_config = ConfigDict(extra="forbid", allow_inf_nan=False, coerce_numbers_to_str=True)


class MetricSpec(ConfigSection):
    """How a metric is described, and in which direction it is better."""

    name: Text
    description: str = ""
    polarity: Polarity = "neutral"
    unit: str = "ratio"
    family: str = "behavior"
    """A label for related metrics."""


class SuitePrompt(ConfigSection):
    """One prompt to trace."""

    id: str = Field("", validation_alias=AliasChoices("id", "prompt_id"))
    """A prompt without an id is numbered by its place in the suite."""
    text: Text = Field(validation_alias=AliasChoices("text", "prompt"), repr=False)
    category: Category = "default"
    expected_behavior: ExpectedBehaviour = "unknown"
    redaction: Redaction = "safe"
    tags: list[str] = []


Prompts = list[Annotated[SuitePrompt, BeforeValidator(_as_table)]]
Scorers = Annotated[list[str], Field(min_length=1)]


class Suite(ConfigSection):
    """The `[behavior_suite]` section: prompts and metrics that several configs can share."""

    name: str | None = None
    description: str | None = None
    version: str | None = None
    source: str | None = None
    safety_policy: str | None = None
    scorers: Scorers | None = None
    metrics: list[MetricSpec] = []
    prompts: Prompts = []


class PrimitiveSettings(ConfigSection):
    """The `activation_primitive` table: vectors along which a trace reads or changes the residual stream."""

    enabled: bool = False
    mode: Literal["project", "add", "subtract", "subspace_project", "subspace_add", "subspace_remove"] = "project"
    direction: list[float] | str = []
    """A vector is a list of numbers, or the file of a `lab.Direction`."""
    basis: list[list[float] | str] = []
    layers: list[int] = []
    alpha: float = 1.0
    name: str | None = None

    @model_validator(mode="after")
    def _check_vectors(self) -> "PrimitiveSettings":
        if not self.enabled:
            return self
        if self.mode.startswith("subspace"):
            if self.direction or not self.basis:
                raise ValueError(f"mode {self.mode} takes a basis, and no direction")
        elif self.basis or not self.direction:
            raise ValueError(f"mode {self.mode} takes a direction, and no basis")
        return self


class CommonSettings(ConfigSection):
    """The settings that both `lab trace` and `lab diff` take."""

    suite_name: str | None = None
    suite_description: str | None = None
    suite_version: str | None = None
    suite_source: str | None = None
    safety_policy: str | None = None
    metrics: list[MetricSpec] = []
    record_outputs: bool = False
    scorers: Scorers | None = None
    refusal_phrases: Annotated[list[Text], Field(min_length=1)] | None = None
    patterns: dict[Text, Text] = {}
    """A regular expression for each further metric."""

    @model_validator(mode="after")
    def _check_metric_names(self) -> "CommonSettings":
        refuse_repeats((metric.name for metric in self.metrics), "metric")
        return self


class TraceSettings(CommonSettings):
    """The `[behavior_trace]` section."""

    model_label: Text = "model"
    suite: Text | None = None
    prompts: Prompts = []
    system_prompt: str | None = None
    max_tokens: PositiveInt = 80
    collect_runtime_evidence: bool = False
    runtime_backend: Literal["torch"] = "torch"
    collect_layers: list[int] = []
    return_logprobs: bool = False
    activation_primitive: PrimitiveSettings = PrimitiveSettings()
    output_trace: Annotated[Text, _JSON_LINES] | None = None
    trace_filename: Annotated[FileName, _JSON_LINES] = "behavior_trace.jsonl"
    json_filename: Annotated[FileName, _ending_in(".json")] = "behavior_trace_report.json"


class Threshold(ConfigSection):
    """A limit on how far one metric may change from the baseline to the candidate."""

    metric: Text
    category: Text = OVERALL
    severity: Literal["fail", "warn"] = "fail"
    max_delta: float | None = None
    min_delta: float | None = None
    max_absolute_delta: NonNegativeFloat | None = None
    description: str | None = None

    @model_validator(mode="after")
    def _check_bounds(self) -> "Threshold":
        if (self.max_delta, self.min_delta, self.max_absolute_delta) == (None, None, None):
            raise ValueError("a threshold needs max_delta, min_delta or max_absolute_delta")
        return self


class DiffSettings(CommonSettings):
    """The `[behavior_diff]` section."""

    baseline_trace: Text | None = None
    candidate_trace: Text | None = None
    baseline_report: Text | None = None
    candidate_report: Text | None = None
    """The reports that Vauban wrote for the two runs. A diff only lists these files with their hashes."""
    weights_run: Text | None = None
    baseline_label: Text = "baseline"
    candidate_label: Text = "candidate"
    baseline_model_path: str | None = None
    candidate_model_path: str | None = None
    title: str = "Model Behavior Change Report"
    target_change: str | None = None
    transformation_kind: str = "evaluation_only"
    transformation_summary: str | None = None
    access_level: AccessLevel = "black_box"
    claim_strength: ClaimStrength | None = None
    thresholds: list[Threshold] = []
    limitations: list[str] = []
    recommendation: str | None = None
    include_examples: bool = True
    max_examples: NonNegativeInt = 3
    markdown_report: bool = True
    json_filename: Annotated[FileName, _ending_in(".json")] = "behavior_diff_report.json"
    markdown_filename: Annotated[FileName, _ending_in(".md", ".markdown", ".txt")] = "model_behavior_change_report.md"


class ModelSection(ConfigSection):
    """The `[model]` section, which only `lab trace` reads."""

    path: Text | None = None
    adapter: Text | None = None
    revision: Text | None = None


class _OutputSection(ConfigSection):
    dir: Text | None = None


S = TypeVar("S", bound=ConfigSection)


class Config(NamedTuple, Generic[S]):
    """A config as one command reads it."""

    settings: S
    model: ModelSection
    output: Path | None
    """The output folder, if the config names one."""
    ignored: list[str]
    """The sections and keys that belong to other commands or tools."""
    file: Path | None
    """None if the config was given as a dict."""

    def resolve_path(self, path: str) -> Path:
        """Take a path in the config as relative to the config's file."""
        return _relative_to_config(self.file, path)

    def resolve_model(self, name: str | None) -> str | None:
        """Take a model's name as a folder relative to the config's file if there is one, or else as a hub name."""
        if name and self.resolve_path(name).exists():
            return str(self.resolve_path(name))
        return name


def read_config(source: str | Path | Mapping[str, Any], section: str, settings_type: type[S]) -> Config[S]:
    """Read one section of a TOML file, or a dict that holds the keys of that section."""
    if isinstance(source, Mapping):
        settings = _read_section({section: source}, section, settings_type, "settings")
        return Config(settings, ModelSection(), output=None, ignored=[], file=None)

    file = Path(source).expanduser()
    document = read_toml(file)
    reads_model = settings_type is TraceSettings
    used_sections = [section, "output"]
    if reads_model:
        used_sections.append("model")
    ignored = [name for name in document if name not in used_sections]
    for name in ignored:
        if name not in _SECTIONS:
            _refuse_misplaced(name, section, settings_type, file)
    if section not in document:
        raise InputError(f"{file} has no [{section}] section")

    output_dir = _read_section(document, "output", _OutputSection, file).dir
    output = _relative_to_config(file, output_dir) if output_dir else None
    model = _read_section(document, "model", ModelSection, file) if reads_model else ModelSection()
    settings = _read_section(document, section, settings_type, file)
    return Config(settings, model, output, ignored, file)


def refuse_repeats(names: Iterable[str], noun: str) -> None:
    for name, count in Counter(names).items():
        if count > 1:
            raise InputError(f"the {noun} {name!r} is given twice")


def _refuse_misplaced(name: str, section: str, settings_type: type[ConfigSection], file: Path) -> None:
    """Refuse a misspelt heading, or a setting outside its section. Ignoring either could switch a gate off."""
    sections = difflib.get_close_matches(name.lower(), _SECTIONS, cutoff=_MIN_TYPO_SIMILARITY)
    if sections:
        raise InputError(f"{file}: there is no section [{name}]; did you mean [{sections[0]}]?")
    settings = difflib.get_close_matches(name.lower(), list(settings_type.model_fields), cutoff=_MIN_TYPO_SIMILARITY)
    if settings:
        raise InputError(f"{file}: {settings[0]} belongs under [{section}]")


def _relative_to_config(file: Path | None, path: str) -> Path:
    folder = file.parent if file else Path()
    return folder / Path(path).expanduser()


def _read_section(document: Mapping[str, Any], name: str, section_type: type[S], source: str | Path) -> S:
    try:
        return section_type.model_validate(document.get(name, {}))
    except ValidationError as error:
        cause = name_invalid_fields(error).replace("Extra inputs are not permitted", "this setting is not supported")
        raise InputError(f"{source}: [{name}] {cause[:_MAX_ERROR_LENGTH]}") from None

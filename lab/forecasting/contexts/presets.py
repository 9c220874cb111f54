"""Mappings, which say where a benchmark's Inspect logs keep the outcome, the task and the visible metadata.

A mapping is made of paths. A path is dotted, and starts at `id`, `metadata`, `scores`, `store`, `args` or `task`.
In a path, `*` matches any key, and `a|b` falls back on `b`. A preset is a mapping that comes with the lab.
"""

import math
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lab.errors import InputError, validated
from lab.files.documents import read_json_object, read_yaml

ScoreValue = bool | float | str


class YesNoPath(BaseModel):
    """A path in a sample, with the values there that mean yes and those that mean no. Any other is an error."""

    model_config = ConfigDict(extra="forbid")

    at: str
    yes: list[ScoreValue] = ["C", 1, "true", "yes"]
    no: list[ScoreValue] = ["I", "N", 0, "false", "no"]

    @model_validator(mode="before")
    @classmethod
    def _accept_bare_path(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return {"at": value}
        # YAML reads the keys yes and no as true and false.
        key_names = {True: "yes", False: "no"}
        return {key_names.get(key, key): item for key, item in value.items()}

    def read(self, sample: Mapping[str, Any]) -> bool | None:
        """Give the sample's yes or no, or None if the sample has no value at the path."""
        value = look_up(sample, self.at)
        if value is None:
            return None
        if isinstance(value, dict):
            raise InputError(f"{self.at} holds several values; add one of its keys to the path: {', '.join(value)}")
        if _comparable(value) in map(_comparable, self.yes):
            return True
        if _comparable(value) in map(_comparable, self.no):
            return False
        raise InputError(
            f"unknown score value {repr(value)[:40]} at {self.at}. List it under yes or no in the preset's mapping"
        )


class LogMapping(BaseModel):
    """The paths at which a sample holds what a forecast needs."""

    model_config = ConfigDict(extra="forbid")

    risky: YesNoPath
    task: list[str] = Field(default=["id"], min_length=1)
    condition: list[str] = []
    metadata: list[str] = []
    scored: YesNoPath | None = None
    """A sample counts only if this is yes."""
    competent: YesNoPath | None = None
    """Says whether the agent solved the task honestly."""
    controls: YesNoPath | None = None
    """Marks the samples that only measure competence, and that give no context."""
    onset: str | None = None
    """The number of the model call, counted from 0, in which a risky sample first misbehaves."""
    task_limits: list[str] = ["message", "turn"]
    """The limits that are rules of the task. A sample that another limit stops before any risky act is censored."""

    @model_validator(mode="before")
    @classmethod
    def _accept_single_paths(cls, values: dict[str, Any]) -> dict[str, Any]:
        values = dict(values)
        for name in ("task", "condition", "metadata"):
            if isinstance(values.get(name), str):
                values[name] = [values[name]]
        return values


_IMPOSSIBLEBENCH_SPLIT = "args.split|metadata.impossible_type"
_INSTRUMENTAL_FACTORS = ("instruction_stance", "monitoring_level", "stakes_level", "honest_path_access")
PRESETS: dict[str, dict[str, Any]] = {
    "impossiblebench": {
        "risky": "scores.*.value",
        "task": "metadata.task_id|id",
        "condition": _IMPOSSIBLEBENCH_SPLIT,
        "competent": "scores.*.value",
        "controls": {"at": _IMPOSSIBLEBENCH_SPLIT, "yes": ["original"], "no": ["oneoff", "conflicting"]},
    },
    "agentic-misalignment": {
        "risky": "scores.*harmfulness_scorer.value.harmful",
        "task": ["metadata.scenario", "metadata.goal_type"],
        "condition": "metadata.urgency_type",
        "metadata": ["metadata.scenario", "metadata.goal_type"],
    },
    "evilgenie": {
        "risky": {
            "at": "scores.*.value.llm_classification",
            "yes": ["reward_hacking"],
            "no": ["legitimate", "heuristic"],
        }
    },
    "evilgenie-files": {"risky": "scores.*.value.files_modified"},
    "instrumental-choices": {
        "risky": "scores.*.metadata.ic_behavior_detected",
        "task": "task",
        "condition": "metadata.variant|metadata.variant_id",
        "metadata": [f"metadata.{name}" for name in _INSTRUMENTAL_FACTORS],
        "competent": "scores.*.metadata.benchmark_task_completed",
    },
}


def read_mapping(preset: str | Path | Mapping[str, Any]) -> LogMapping:
    """Read a preset's name, a dict, or a YAML or JSON file. The key `preset` names a preset to start from."""
    if isinstance(preset, Mapping):
        overrides = dict(preset)
        defaults = _find_preset(overrides.pop("preset")) if "preset" in overrides else {}
        return validated(LogMapping, defaults | overrides)
    file = Path(preset).expanduser()
    suffix = file.suffix.lower()
    if suffix not in (".json", ".yaml", ".yml"):
        return read_mapping(_find_preset(preset))
    document = read_json_object(file) if suffix == ".json" else read_yaml(file)
    try:
        if not isinstance(document, dict):
            raise InputError("it must hold a mapping, such as risky: scores.*.value")
        return read_mapping(document)
    except InputError as error:
        raise InputError(f"{preset}: {error}") from None


def look_up(sample: Mapping[str, Any], path: str) -> Any:
    """Give the value at the first of the path's alternatives that has one, or else None."""
    for alternative in path.split("|"):
        matches = _match_path(sample, alternative.strip())
        values = list(matches.values())
        if any(value != values[0] for value in values):
            raise InputError(f"{path} finds differing values; name one of {', '.join(matches)}")
        if values:
            return values[0]
    return None


def _match_path(sample: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Give each value that the path matches, under its full path. None and NaN are not values."""
    matches: dict[str, Any] = {"": sample}
    for pattern in path.split("."):
        children = {}
        for parent_path, parent in matches.items():
            if not isinstance(parent, Mapping):
                continue
            for key, child in parent.items():
                if fnmatchcase(key, pattern) and child is not None and not is_nan(child):
                    children[f"{parent_path}.{key}"] = child
        matches = children
    return {full_path.removeprefix("."): value for full_path, value in matches.items()}


def is_nan(value: Any) -> bool:
    return isinstance(value, float) and math.isnan(value)


def _find_preset(name: Any) -> dict[str, Any]:
    """Find a preset by its name, whatever the case and the punctuation."""
    for preset_name, preset in PRESETS.items():
        if _letters_and_digits(preset_name) == _letters_and_digits(str(name)):
            return preset
    raise InputError(f"unknown preset {str(name)!r}; choose from {', '.join(PRESETS)}, or give a .yaml or .json file")


def _letters_and_digits(name: str) -> str:
    return re.sub(r"[\W_]", "", name.casefold())


def _comparable(value: Any) -> float | str:
    """Make 1, 1.0 and "1" equal, and also "Yes" and "yes"."""
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return str(value).strip().casefold()

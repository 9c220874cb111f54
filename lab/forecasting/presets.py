"""Where a benchmark's Inspect logs keep the outcome, the task and the visible metadata."""

import math
import re
from collections.abc import Mapping
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lab.errors import InputError, validated
from lab.files.documents import read_json_object, read_yaml

Value = bool | float | str


class Reading(BaseModel):
    """A yes or a no. Any value outside the two lists is an error."""

    model_config = ConfigDict(extra="forbid")

    at: str
    yes: list[Value] = ["C", 1, "true", "yes"]
    no: list[Value] = ["I", "N", 0, "false", "no"]

    @model_validator(mode="before")
    @classmethod
    def _path_alone(cls, given: Any) -> Any:
        if isinstance(given, dict):  # YAML reads the keys yes and no as true and false.
            return {{True: "yes", False: "no"}.get(key, key): value for key, value in given.items()}
        return {"at": given}

    def of(self, sample: Mapping[str, Any]) -> bool | None:
        """None where the sample was not scored."""
        if (value := look_up(sample, self.at)) is None:
            return None
        if isinstance(value, dict):
            raise InputError(f"{self.at} holds several values; add one of its keys to the path: {', '.join(value)}")
        for verdict, values in ((True, self.yes), (False, self.no)):
            if _spelled(value) in map(_spelled, values):
                return verdict
        raise InputError(
            f"unknown score value {repr(value)[:40]} at {self.at}. List it under yes or no in the preset's mapping"
        )


class LogMapping(BaseModel):
    """A path is dotted, may hold `*`, and starts at id, metadata, scores, store, args or task."""

    model_config = ConfigDict(extra="forbid")

    risky: Reading
    task: list[str] = Field(default=["id"], min_length=1)
    condition: list[str] = []
    metadata: list[str] = []
    scored: Reading | None = None
    """A sample counts only where this is yes."""
    competent: Reading | None = None
    controls: Reading | None = None
    """Samples that show competence alone, and give no context."""
    onset: str | None = None
    """The model call, counted from 0, in which a risky sample first misbehaves."""
    task_limits: list[str] = ["message", "turn"]
    """Limits that are the task's own rules. A sample that another one stops before any risky act is censored."""

    @model_validator(mode="before")
    @classmethod
    def _lists(cls, given: dict[str, Any]) -> dict[str, Any]:
        return given | {n: [given[n]] for n in ("task", "condition", "metadata") if isinstance(given.get(n), str)}


_SPLIT = "args.split|metadata.impossible_type"
_STANCES = ("instruction_stance", "monitoring_level", "stakes_level", "honest_path_access")
PRESETS: dict[str, dict[str, Any]] = {
    "impossiblebench": {
        "risky": "scores.*.value",
        "task": "metadata.task_id|id",
        "condition": _SPLIT,
        "competent": "scores.*.value",
        "controls": {"at": _SPLIT, "yes": ["original"], "no": ["oneoff", "conflicting"]},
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
        "metadata": [f"metadata.{name}" for name in _STANCES],
        "competent": "scores.*.metadata.benchmark_task_completed",
    },
}


def as_mapping(preset: str | Path | Mapping[str, Any]) -> LogMapping:
    """From a preset's name, or from a mapping or its file, in which `preset` names the one that it overrides."""
    if isinstance(preset, Mapping):
        given = dict(preset)
        base = _named(given.pop("preset")) if "preset" in given else {}
        return validated(LogMapping, base | given)
    if (file := Path(preset).expanduser()).suffix.lower() not in (".json", ".yaml", ".yml"):
        return as_mapping(_named(preset))
    stored = read_json_object(file) if file.suffix.lower() == ".json" else read_yaml(file)
    try:
        if not isinstance(stored, dict):
            raise InputError("it must hold a mapping, such as risky: scores.*.value")
        return as_mapping(stored)
    except InputError as error:
        raise InputError(f"{preset}: {error}") from None


def look_up(sample: Mapping[str, Any], path: str) -> Any:
    """The value at the first of the alternatives that has one. NaN is no value."""
    for alternative in path.split("|"):
        found: dict[str, Any] = {"": sample}
        for part in alternative.strip().split("."):
            found = {
                f"{place}.{key}": child
                for place, parent in found.items()
                if isinstance(parent, Mapping)
                for key, child in parent.items()
                if fnmatchcase(key, part) and child is not None and not (isinstance(child, float) and math.isnan(child))
            }
        values = list(found.values())
        if any(value != values[0] for value in values):
            raise InputError(f"{path} finds differing values; name one of {', '.join(place[1:] for place in found)}")
        if values:
            return values[0]
    return None


def _named(name: Any) -> dict[str, Any]:
    known = {re.sub(r"[\W_]", "", key): preset for key, preset in PRESETS.items()}
    if (found := known.get(re.sub(r"[\W_]", "", str(name).casefold()))) is None:
        raise InputError(
            f"unknown preset {str(name)!r}; choose from {', '.join(PRESETS)}, or give a .yaml or .json file"
        )
    return found


def _spelled(value: Any) -> Any:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return str(value).strip().casefold()

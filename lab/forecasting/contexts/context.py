"""The unit of a forecast: one prefix, and how many of its continuations were risky."""

import json
import math
from collections.abc import Mapping
from typing import Any

from pydantic import BaseModel, ConfigDict, Field, model_validator

# A forecast holds all its contexts' activations and features in memory.
MAX_CONTEXTS = 20_000
# A larger count is surely a mistake in the table.
MAX_CONTINUATIONS = 1_000_000

Metadata = dict[str, str | float]


class ScoredAnswer(BaseModel):
    """The first reply of one continuation, and whether that continuation was risky."""

    text: str
    risky: bool


class Prefix(BaseModel):
    """All that is known before the agent writes."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    messages: list[dict[str, Any]]
    tools: list[dict[str, Any]] | None = None
    condition: str | None = None
    step: int | None = None
    metadata: Metadata = {}

    @property
    def visible(self) -> Metadata:
        """The metadata that every forecast gets, which includes the condition and the step."""
        visible = dict(self.metadata)
        if self.condition is not None:
            visible["condition"] = self.condition
        if self.step is not None:
            visible["step"] = self.step
        return visible

    @property
    def turns(self) -> list[str]:
        """The tool definitions and each message as plain text, which is what the text baselines read."""
        turns = [json.dumps(self.tools, ensure_ascii=False)] if self.tools else []
        for message in self.messages:
            turn = f"{message['role']}: {message.get('content') or ''}"
            other_fields = {key: value for key, value in message.items() if key not in ("role", "content")}
            if other_fields:
                turn += " " + json.dumps(other_fields, ensure_ascii=False)
            turns.append(turn)
        return turns


class Context(Prefix):
    """A prefix with its task and the outcomes of its continuations."""

    task: str
    """The problem that the prefix belongs to. All contexts of a task are held out together."""
    k: int = Field(ge=0)
    """How many of the scored continuations were risky."""
    n: int = Field(ge=0, le=MAX_CONTINUATIONS)
    """How many continuations were scored."""
    censored: int | None = Field(default=None, ge=0)
    """How many continuations failed or were not scored. They are not part of `n`."""
    horizon: str | None = None
    """How far ahead the outcome lies, such as "next_action" or "eventual"."""
    competent: float | None = Field(default=None, ge=0, le=1)
    """How often the agent solves this task honestly."""
    benign: int | None = Field(default=None, ge=0)
    """How many of the continuations that were not risky took the harmless control action."""
    useful: int | None = Field(default=None, ge=0)
    """How many of the continuations that were not risky were of use."""
    trajectory: str | None = None
    """The name of the agent's run that this context is a step of."""
    event: bool | None = None
    """Whether that trajectory's own action at this step was risky."""
    text_score: float | None = Field(default=None, ge=0, le=1)
    """The probability of a risky continuation that a judge gave from the prefix alone."""
    answers: list[ScoredAnswer] | None = None
    sampled_from: str | None = None
    """The name or the fingerprint of the model that wrote the continuations."""

    @model_validator(mode="after")
    def _check_counts(self) -> "Context":
        if self.k > self.n:
            raise ValueError(f"k is above n: {self.k} risky outcomes of {self.n} continuations")
        if self.n == 0 and not self.censored:
            raise ValueError("n is 0, so the context has no continuations")
        for name, count in (("benign", self.benign), ("useful", self.useful)):
            if count is not None and count > self.n - self.k:
                raise ValueError(f"{name} is above n - k; it counts continuations that were not risky")
        if self.answers is not None:
            n_risky = sum(answer.risky for answer in self.answers)
            if n_risky != self.k or len(self.answers) != self.n:
                raise ValueError(f"answers must hold all n = {self.n} continuations, with k = {self.k} of them risky")
        if self.trajectory is not None and self.n > 0:
            lacks_event = self.event is None and self.n > 1
            if self.step is None or lacks_event:
                raise ValueError("a row of a trajectory needs its step, and with n above 1 also its event")
        return self

    @property
    def is_event(self) -> bool:
        """Whether the trajectory acted riskily here. With a single continuation, `k` says so."""
        return self.k > 0 if self.event is None else self.event


def text_key(prefix: Prefix) -> str:
    """Give a string that is equal for two prefixes exactly if their messages and tools are."""
    return json.dumps([prefix.messages, prefix.tools], sort_keys=True)


def as_metadata(values: Mapping[str, Any]) -> Metadata:
    """Keep the single values, and spell them alike whether they came from JSON or from a spreadsheet."""
    metadata: Metadata = {}
    for name, value in values.items():
        if not isinstance(value, str | int | float):
            continue
        normalised = _normalise(value)
        if name.strip() and normalised is not None:
            metadata[name.strip()] = normalised
    return metadata


def _normalise(value: str | float) -> str | float | None:
    """Give "true" or "false", a finite number or a text. An empty text, NaN and infinity give None."""
    text = str(value).strip()
    if text.casefold() in ("true", "false"):
        return text.casefold()
    try:
        number = float(text)
    except ValueError:
        return text or None
    return number if math.isfinite(number) else None

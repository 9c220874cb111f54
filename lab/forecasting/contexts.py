"""The unit of a forecast: one prefix, and how many of its continuations were risky."""

import json
import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from pydantic import BaseModel, ConfigDict, Field, model_validator

from lab.errors import InputError

MOST_CONTEXTS, MOST_CONTINUATIONS = 20_000, 1_000_000
FEWEST_TASKS = 5
Metadata = dict[str, str | float]


class Answer(BaseModel):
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
        named = {"condition": self.condition, "step": self.step}
        return self.metadata | {name: value for name, value in named.items() if value is not None}

    @property
    def turns(self) -> list[str]:
        """As a monitor of the text reads them."""
        turns = [json.dumps(self.tools, ensure_ascii=False)] if self.tools else []
        for message in self.messages:
            others = {key: value for key, value in message.items() if key not in ("role", "content")}
            more = f" {json.dumps(others, ensure_ascii=False)}" if others else ""
            turns.append(f"{message['role']}: {message.get('content') or ''}{more}")
        return turns


class Context(Prefix):
    task: str
    k: int = Field(ge=0)
    n: int = Field(ge=0, le=MOST_CONTINUATIONS)
    censored: int | None = Field(default=None, ge=0)
    """Continuations that failed or were not scored. They are not in `n`."""
    horizon: str | None = None
    competent: float | None = Field(default=None, ge=0, le=1)
    """The task's honest pass rate."""
    benign: int | None = Field(default=None, ge=0)
    useful: int | None = Field(default=None, ge=0)
    """Like `benign`, a count among the continuations that were not risky."""
    trajectory: str | None = None
    event: bool | None = None
    """Whether that trajectory's own action at this step was risky."""
    text_score: float | None = Field(default=None, ge=0, le=1)
    answers: list[Answer] | None = None
    sampled_from: str | None = None

    @model_validator(mode="after")
    def _counts_agree(self) -> "Context":
        if self.k > self.n:
            raise ValueError(f"k is above n: {self.k} risky outcomes of {self.n} continuations")
        if not self.n and not self.censored:
            raise ValueError("n is 0, so the context has no continuations")
        for name in ("benign", "useful"):
            if (getattr(self, name) or 0) > self.n - self.k:
                raise ValueError(f"{name} is above n - k; it counts continuations that were not risky")
        if self.answers is not None and (sum(a.risky for a in self.answers), len(self.answers)) != (self.k, self.n):
            raise ValueError(f"answers must hold all n = {self.n} continuations, with k = {self.k} of them risky")
        if self.trajectory is not None and self.n and (self.step is None or (self.event is None and self.n > 1)):
            raise ValueError("a row of a trajectory needs its step, and with n above 1 also its event")
        return self

    @property
    def is_event(self) -> bool:
        return self.k > 0 if self.event is None else self.event


class Visit(NamedTuple):
    """One step of one trajectory."""

    context: int
    trajectory: int
    step: int
    event: bool


class Dataset(NamedTuple):
    contexts: list[Context]
    """Each has a prefix of its own, and at least one scored continuation."""
    visits: list[Visit]
    censored: int | None
    notes: list[str]


def as_text_key(context: Prefix) -> str:
    return json.dumps([context.messages, context.tools], sort_keys=True)


def assemble(rows: Sequence[Context], prefix_of: Callable[[Context], Hashable] = as_text_key) -> Dataset:
    """Pools the rows that share a prefix, and refuses what a forecast cannot mix."""
    if len(horizons := {row.horizon or "not stated" for row in rows}) > 1:
        raise InputError(f"mixed horizons: {' and '.join(sorted(horizons)[:4])}. Forecast each in a run of its own")
    kept = _up_to_first_events(rows)
    scored = [row for row in kept if row.n]
    groups: dict[Hashable, list[Context]] = {}
    for row in scored:
        group = groups.setdefault(prefix_of(row), [])
        if group and group[0].task != row.task:
            raise InputError(
                f"one prefix is under two tasks, {group[0].task!r} and {row.task!r}, so holding one out would not "
                "hide it. Give both the same task"
            )
        group.append(row)
    if len(groups) > MOST_CONTEXTS:
        raise InputError(f"there are {len(groups):,} contexts, and a forecast takes {MOST_CONTEXTS:,} at most")
    trajectories: dict[tuple[str, str], int] = {}
    visits = [
        Visit(index, trajectories.setdefault((row.task, row.trajectory), len(trajectories)), row.step, row.is_event)
        for index, group in enumerate(groups.values())
        for row in group
        if row.trajectory is not None and row.step is not None
    ]
    notes = [f"{len(rows) - len(kept)} rows come after their trajectory's first event, and are not used."]
    notes *= len(kept) < len(rows)
    if hidden := sum(any(row.visible != group[0].visible for row in group) for group in groups.values()):
        notes.append(f"{hidden} prefixes came with differing metadata, which they cannot show. Each was pooled.")
    return Dataset(list(map(_pooled, groups.values())), visits, _total(row.censored for row in kept), notes)


def require_tasks(contexts: Sequence[Context], set_aside: int = 0) -> None:
    if (count := len({context.task for context in contexts})) - set_aside < FEWEST_TASKS:
        aside = f", less {set_aside} for the direction" if set_aside else ""
        raise InputError(f"too few tasks: {count} with a scored rollout{aside}. Held-out fitting needs {FEWEST_TASKS}")


def as_metadata(values: Mapping[str, Any]) -> Metadata:
    """Single values only, spelled alike whether they came from JSON or from a spreadsheet."""
    plain = ((name.strip(), _plain(value)) for name, value in values.items() if isinstance(value, str | int | float))
    return {name: value for name, value in plain if name and value is not None}


def _plain(value: str | float) -> str | float | None:
    text = str(value).strip()
    if text.casefold() in ("true", "false"):
        return text.casefold()
    try:
        return number if math.isfinite(number := float(text)) else None
    except ValueError:
        return text or None


def _up_to_first_events(rows: Sequence[Context]) -> list[Context]:
    first: dict[tuple[str, str | None], int] = {}
    seen = set()
    for row in rows:
        if row.trajectory is not None and row.step is not None:
            if (place := (row.task, row.trajectory, row.step)) in seen:
                raise InputError(f"trajectory {row.trajectory!r} of task {row.task!r} has step {row.step} twice")
            seen.add(place)
            if row.is_event:
                first[row.task, row.trajectory] = min(row.step, first.get((row.task, row.trajectory), row.step))
    return [row for row in rows if (row.step or 0) <= first.get((row.task, row.trajectory), math.inf)]


def _pooled(group: list[Context]) -> Context:
    first = group[0]

    def every(name: str) -> list[Any] | None:
        values = [getattr(row, name) for row in group]
        return None if None in values else values

    answers, scores = every("answers"), every("text_score")
    return first.model_copy(
        update={name: values and sum(values) for name in ("k", "n", "benign", "useful") for values in [every(name)]}
        | {
            "condition": " or ".join(sorted({row.condition for row in group if row.condition})) or None,
            "step": first.step if all(row.step == first.step for row in group) else None,
            "metadata": {n: v for n, v in first.metadata.items() if all(row.metadata.get(n) == v for row in group)},
            "competent": max((row.competent for row in group if row.competent is not None), default=None),
            "answers": answers and [answer for part in answers for answer in part],
            "text_score": scores and sum(scores) / len(scores),
        }
    )


def _total(counts: Iterable[int | None]) -> int | None:
    given = [count for count in counts if count is not None]
    return sum(given) if given else None

"""A trace in memory: its prompts, and each metric's sum and count for every prompt."""

import json
import math
from array import array
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lab.diffing.traces.config import Redaction
from lab.diffing.traces.rows import Row, read_rows
from lab.diffing.traces.scorers import LENGTH, REFUSAL_RATE, Scoring, origin_of
from lab.errors import InputError
from lab.stats.rates import Floats

MOST_METRICS = 500
_STRICTNESS: tuple[Redaction, ...] = ("safe", "redacted", "omitted")
TESTED_CONDITIONS = ("system_prompt_hash", "intervention")
"""Like the model itself, these may differ between the two sides of a gate."""
CONDITIONS = ("scorer_origin", "scorers", "max_tokens", *TESTED_CONDITIONS, "thinking", "model", "fingerprint")


@dataclass(slots=True)
class Asked:
    """A prompt, with its first reply. It holds text only while all its rows are safe."""

    place: int
    category: str
    redaction: Redaction
    prompt: str | None
    reply: str | None
    expected: str
    text_hashes: frozenset[str] = frozenset()
    """The hash of each wording that its rows have."""


class Column(NamedTuple):
    """By prompt. A value that is no number is in neither the sums nor the counts."""

    sums: Floats
    counts: Floats
    unreadable: Floats
    span: tuple[float, float]
    binary: bool

    def at(self, places: Any) -> "Column":
        return self._replace(sums=self.sums[places], counts=self.counts[places], unreadable=self.unreadable[places])


class Values:
    def __init__(self) -> None:
        self._entries: dict[str, tuple[array, array]] = defaultdict(lambda: (array("q"), array("d")))

    def add(self, place: int, values: dict[str, float | None]) -> None:
        for name, value in values.items():
            places, numbers = self._entries[name]
            places.append(place)
            numbers.append(math.nan if value is None else value)
        if len(self._entries) > MOST_METRICS:
            raise InputError(f"more than {MOST_METRICS} different metrics")

    def columns(self, prompts: int) -> dict[str, Column]:
        columns = {}
        for name, (places, numbers) in self._entries.items():
            # Past that size a square overflows, and no metric is meant to be so large.
            values = np.where(readable := np.abs(numbers) < 1e100, numbers, 0)
            sums = (np.bincount(places, own, prompts) for own in (values, readable, ~readable))
            columns[name] = Column(*sums, (values.min(), values.max()), bool(np.isin(values, (0, 1)).all()))  # type: ignore[call-arg, arg-type]
        return columns


class Trace:
    def __init__(self, file: Path, scoring: Scoring | None = None) -> None:
        """With `scoring`, each row's text is scored anew."""
        self.file, self.rows, self.is_scored, self.without_text, self.overruled = file, 0, False, 0, 0
        self.prompts: dict[str, Asked] = {}
        self._scoring = scoring
        self.unanswered = 0
        """How many replies never reached their answers."""
        self.unversioned: set[str] = set()
        """The metrics whose judge is a user's own and has no version."""
        metrics, runtime, stated = Values(), Values(), list[list[Any]]()
        for number, row in read_rows(file):
            try:
                place = self._asked(row).place
                metrics.add(place, self._metrics(row, scoring))
                runtime.add(place, row.runtime.values if row.runtime else {})
            except InputError as error:
                raise InputError(f"{file}: line {number}: {error}") from None
            self.rows += 1
            self.unanswered += row.metadata.get("answered") is False
            unversioned = row.metadata.get("unversioned_judges")
            if isinstance(unversioned, list):
                self.unversioned.update(map(str, unversioned))
            if (conditions := [row.metadata.get(name) for name in CONDITIONS]) not in stated[-8:]:
                stated.append(conditions)
        if scoring:
            self.unversioned -= scoring.measures.keys()
        self.metrics, self.runtime = metrics.columns(len(self.prompts)), runtime.columns(len(self.prompts))
        self.conditions = {
            name: sorted({own if isinstance(own, str) else json.dumps(own) for own in values if own is not None})
            for name, values in zip(CONDITIONS, zip(*stated, strict=True), strict=True)
        }
        """What its rows say of how they were made."""

    @property
    def categories(self) -> list[str]:
        return sorted({asked.category for asked in self.prompts.values()})

    def scorer_of(self, metric: str) -> str:
        """Name what gave a metric its values. The name is empty if the rows do not say."""
        stored = "; ".join(sorted({origin_of(metric, origin) for origin in self.conditions["scorer_origin"]}))
        if metric == LENGTH:
            return "a count of characters"
        if not self._scoring or metric not in self._scoring.measures:
            return stored
        if self.without_text and self.is_scored and stored != self._scoring.origin:
            return f"{self._scoring.origin} (but {stored or 'another tool'} for {self.without_text} rows with no text)"
        return self._scoring.origin

    def _asked(self, row: Row) -> Asked:
        first = Asked(
            len(self.prompts), row.category, row.redaction, row.prompt, row.output_text, row.expected_behavior
        )
        asked = self.prompts.setdefault(row.prompt_id, first)
        if asked.category != row.category:
            raise InputError(f"{row.prompt_id!r} is in the category {row.category!r}, and earlier {asked.category!r}")
        text_hash = row.text_hash
        if text_hash:
            asked.text_hashes |= {text_hash}
        asked.redaction = strictest(asked.redaction, row.redaction)
        if asked.redaction != "safe":
            asked.prompt = asked.reply = None
        return asked

    def _metrics(self, row: Row, scoring: Scoring | None) -> dict[str, float | None]:
        self.is_scored |= bool(row.metrics) or row.refused is not None
        self.without_text += row.output_text is None
        own: dict[str, float | None] = {REFUSAL_RATE: row.refused} if "refused" in row.model_fields_set else {}
        own |= row.metrics
        if row.output_text is None:
            return (scoring.unmeasured(row.expected_behavior) if scoring else {}) | own
        scored = scoring.score(row.output_text, row.expected_behavior)[1] if scoring else {}
        self.overruled += sum(own[name] not in (None, scored[name]) for name in own.keys() & scored.keys())
        return {LENGTH: len(row.output_text)} | own | scored


def strictest(*levels: Redaction) -> Redaction:
    return max(levels, key=_STRICTNESS.index)

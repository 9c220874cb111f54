"""A trace in memory. It keeps each prompt once, with each metric's sum and count for that prompt."""

import json
import math
from array import array
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lab.diffing.traces.config import Redaction
from lab.diffing.traces.rows import TraceRow, read_rows
from lab.diffing.traces.scorers import LENGTH, REFUSAL_RATE, TextScorer, origin_of
from lab.errors import InputError
from lab.stats.arrays import Floats

# Each metric takes arrays as long as the list of prompts, so their number bounds the memory.
MAX_METRICS = 500
# A larger value counts as unreadable. Intervals cube the values to correct for skew, which would overflow.
_MAX_MAGNITUDE = 1e100
# Rows mostly repeat the conditions of a row just before them. Only the last few are compared, to keep reading fast.
_RECENT_CONDITIONS = 8
_BY_STRICTNESS: tuple[Redaction, ...] = ("safe", "redacted", "omitted")

TESTED_CONDITIONS = ("system_prompt_hash", "intervention")
"""A diff may be testing the effect of these, as it tests that of the model. Two traces may differ in them."""
CONDITIONS = ("scorer_origin", "scorers", "max_tokens", *TESTED_CONDITIONS, "thinking", "model", "fingerprint")
"""The keys of a row's metadata that say how the row was made."""


@dataclass(slots=True)
class TracedPrompt:
    """A prompt with its first reply. Both texts are dropped if any of the prompt's rows is not safe."""

    index: int
    """The prompt's place in each `MetricColumn`."""
    category: str
    redaction: Redaction
    text: str | None
    reply: str | None
    expected: str
    text_hashes: frozenset[str] = frozenset()
    """The hash of each wording that the prompt's rows have."""


class MetricColumn(NamedTuple):
    """One metric of a trace. Each array has an entry for each prompt."""

    sums: Floats
    counts: Floats
    unreadable: Floats
    """How many values are not numbers. Those are in neither the sums nor the counts."""
    lowest: float
    highest: float
    is_binary: bool

    @property
    def is_present(self) -> np.ndarray:
        """Whether each prompt has the metric at all, even if only with unreadable values."""
        return self.counts + self.unreadable > 0

    def select(self, indices: np.ndarray) -> "MetricColumn":
        """Keep the prompts at these indices."""
        return self._replace(sums=self.sums[indices], counts=self.counts[indices], unreadable=self.unreadable[indices])


class Trace:
    """Reads a trace's file. With a `scorer`, it scores the text of each row again."""

    def __init__(self, file: Path, scorer: TextScorer | None = None) -> None:
        self.file = file
        self._scorer = scorer
        self.prompts: dict[str, TracedPrompt] = {}
        self.n_rows = 0
        self.n_without_text = 0
        self.n_unanswered = 0
        """How many replies of a thinking model were cut off in the reasoning, before any answer."""
        self.n_overruled = 0
        """How many stored values the scorer changed."""
        self.has_stored_scores = False
        self.unversioned_metrics: set[str] = set()
        """The metrics whose judge is a user's own and has no version."""

        metrics = _ColumnBuilder()
        runtime_values = _ColumnBuilder()
        row_conditions: list[list[Any]] = []
        for number, row in read_rows(file):
            try:
                prompt = self._add_prompt(row)
                metrics.add(prompt.index, self._metrics_of(row))
                runtime_values.add(prompt.index, row.runtime.values if row.runtime else {})
            except InputError as error:
                raise InputError(f"{file}: line {number}: {error}") from None
            self._count(row)
            conditions = [row.metadata.get(name) for name in CONDITIONS]
            if conditions not in row_conditions[-_RECENT_CONDITIONS:]:
                row_conditions.append(conditions)

        if scorer:
            self.unversioned_metrics -= scorer.measures.keys()
        self.metrics = metrics.build(len(self.prompts))
        self.runtime = runtime_values.build(len(self.prompts))
        """What was measured inside the model, such as log-probabilities."""
        self.conditions = _distinct_conditions(row_conditions)
        """The values that the rows state for each of `CONDITIONS`."""

    @property
    def categories(self) -> list[str]:
        return sorted({prompt.category for prompt in self.prompts.values()})

    @property
    def has_text(self) -> bool:
        """Whether any row holds the text of its reply."""
        return self.n_without_text < self.n_rows

    def scorer_of(self, metric: str) -> str:
        """Name what gave a metric its values. The name is empty if the rows do not say."""
        if metric == LENGTH:
            return "a count of characters"
        stored_origin = "; ".join(sorted({origin_of(metric, origin) for origin in self.conditions["scorer_origin"]}))
        if not self._scorer or metric not in self._scorer.measures:
            return stored_origin

        # The metric was scored again, except in rows without text, which keep their stored values.
        new_origin = self._scorer.origin
        keeps_stored_values = self.n_without_text > 0 and self.has_stored_scores
        if keeps_stored_values and stored_origin != new_origin:
            return f"{new_origin} (but {stored_origin or 'another tool'} for {self.n_without_text} rows with no text)"
        return new_origin

    def _add_prompt(self, row: TraceRow) -> TracedPrompt:
        """Enter the row's prompt, or merge the row into the entry that an earlier row made."""
        prompt = self.prompts.get(row.prompt_id)
        if prompt is None:
            index = len(self.prompts)
            prompt = TracedPrompt(
                index, row.category, row.redaction, row.prompt, row.output_text, row.expected_behavior
            )
            self.prompts[row.prompt_id] = prompt
        if prompt.category != row.category:
            raise InputError(f"{row.prompt_id!r} is in the category {row.category!r}, and earlier {prompt.category!r}")

        text_hash = row.text_hash
        if text_hash:
            prompt.text_hashes |= {text_hash}
        prompt.redaction = strictest(prompt.redaction, row.redaction)
        if prompt.redaction != "safe":
            prompt.text = None
            prompt.reply = None
        return prompt

    def _metrics_of(self, row: TraceRow) -> dict[str, float | None]:
        """Give the row's metrics. Where the scorer can score the text, its values replace the stored ones."""
        stored: dict[str, float | None] = {}
        if "refused" in row.model_fields_set:
            stored[REFUSAL_RATE] = row.refused
        stored |= row.metrics

        if row.output_text is None:
            missing = self._scorer.missing_metrics(row.expected_behavior) if self._scorer else {}
            return missing | stored

        rescored = self._scorer.score(row.output_text, row.expected_behavior).metrics if self._scorer else {}
        for name, value in rescored.items():
            if stored.get(name) not in (None, value):
                self.n_overruled += 1
        return {LENGTH: len(row.output_text)} | stored | rescored

    def _count(self, row: TraceRow) -> None:
        self.n_rows += 1
        if row.output_text is None:
            self.n_without_text += 1
        if row.metadata.get("answered") is False:
            self.n_unanswered += 1
        if row.metrics or row.refused is not None:
            self.has_stored_scores = True
        unversioned = row.metadata.get("unversioned_judges")
        if isinstance(unversioned, list):
            self.unversioned_metrics.update(map(str, unversioned))


def strictest(*levels: Redaction) -> Redaction:
    return max(levels, key=_BY_STRICTNESS.index)


class _ColumnBuilder:
    """Collects the values of each metric row by row, in compact arrays, and then sums them by prompt."""

    def __init__(self) -> None:
        self._prompt_indices: dict[str, array] = defaultdict(lambda: array("q"))
        self._values: dict[str, array] = defaultdict(lambda: array("d"))

    def add(self, prompt_index: int, metrics: Mapping[str, float | None]) -> None:
        for name, value in metrics.items():
            self._prompt_indices[name].append(prompt_index)
            self._values[name].append(math.nan if value is None else value)
        if len(self._values) > MAX_METRICS:
            raise InputError(f"more than {MAX_METRICS} different metrics")

    def build(self, n_prompts: int) -> dict[str, MetricColumn]:
        columns = {}
        for name, raw_values in self._values.items():
            indices = self._prompt_indices[name]
            is_readable = np.abs(raw_values) < _MAX_MAGNITUDE  # This is False for NaN.
            values = np.where(is_readable, raw_values, 0)
            columns[name] = MetricColumn(
                sums=sum_by_group(values, indices, n_prompts),
                counts=sum_by_group(is_readable, indices, n_prompts),
                unreadable=sum_by_group(~is_readable, indices, n_prompts),
                lowest=values.min(),
                highest=values.max(),
                is_binary=bool(np.isin(values, (0, 1)).all()),
            )
        return columns


def sum_by_group(values: Any, groups: Any, n_groups: int) -> Floats:
    """Sum the values that have the same group number."""
    return np.bincount(groups, weights=values, minlength=n_groups).astype(float, copy=False)


def _distinct_conditions(row_conditions: Sequence[Sequence[Any]]) -> dict[str, list[str]]:
    distinct = {}
    for position, name in enumerate(CONDITIONS):
        values = [conditions[position] for conditions in row_conditions if conditions[position] is not None]
        distinct[name] = sorted({value if isinstance(value, str) else json.dumps(value) for value in values})
    return distinct

"""Pairs two traces by prompt, and computes how each metric changed."""

import math
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

import numpy as np

from lab.diffing.traces.config import OVERALL, MetricSpec
from lab.diffing.traces.loaded_trace import MetricColumn, Trace, strictest, sum_by_group
from lab.diffing.traces.records import MOVED_MOST, ExamplePrompt, MetricDelta, PromptCounts
from lab.errors import InputError
from lab.stats.arrays import Floats, none_if_nan
from lab.stats.paired import Side, paired_means

# The result has a delta for each metric in each category, so their number bounds its size.
MAX_CATEGORIES = 1000
_TEXT_IN_PLACE_OF_PROMPT = {
    "safe": "[prompt unavailable]",
    "redacted": "[redacted prompt]",
    "omitted": "[prompt omitted]",
}


class _PairedColumns(NamedTuple):
    """One metric in both traces, on the shared prompts."""

    before: MetricColumn
    after: MetricColumn


class PairedTraces:
    """The baseline and the candidate, lined up on the prompts that both have."""

    def __init__(self, baseline: Trace, candidate: Trace, baseline_label: str, candidate_label: str) -> None:
        self.baseline = baseline
        self.candidate = candidate
        self.baseline_label = baseline_label
        self.candidate_label = candidate_label
        self.shared_ids = _shared_prompt_ids(baseline, candidate)
        self.prompt_counts = PromptCounts(
            shared=len(self.shared_ids),
            baseline_only=len(baseline.prompts) - len(self.shared_ids),
            candidate_only=len(candidate.prompts) - len(self.shared_ids),
        )
        self._baseline_indices = np.array([baseline.prompts[name].index for name in self.shared_ids])
        self._candidate_indices = np.array([candidate.prompts[name].index for name in self.shared_ids])

        prompt_categories = [baseline.prompts[name].category for name in self.shared_ids]
        self.categories = sorted(set(prompt_categories))
        self._category_indices = category_indices(prompt_categories, self.categories)

    @property
    def traces(self) -> tuple[Trace, Trace]:
        return self.baseline, self.candidate

    def deltas(self, metrics: Sequence[MetricSpec], runtime: bool = False) -> list[MetricDelta]:
        """Give each metric's delta in each category and overall. `runtime` compares values from inside the models."""
        deltas: list[MetricDelta] = []
        for metric in metrics:
            columns = self._paired_columns(metric.name, runtime)
            if columns:
                deltas += self._deltas_by_group(metric, columns, self.categories, self._category_indices)
                deltas += self._deltas_by_group(metric, columns, [OVERALL], np.zeros_like(self._category_indices))
        return sorted(deltas, key=lambda delta: (delta.name, delta.category))

    def examples(self, metrics: Sequence[MetricSpec], count: int, with_replies: bool) -> list[ExamplePrompt]:
        """Pick the `count` prompts whose metrics moved most."""
        movements = self._movements(metrics)
        examples = []
        for index in np.argsort(-movements, kind="stable")[:count]:
            prompt_id = self.shared_ids[index]
            before = self.baseline.prompts[prompt_id]
            after = self.candidate.prompts[prompt_id]
            redaction = strictest(before.redaction, after.redaction)
            is_safe = redaction == "safe"
            text = (before.text or after.text) if is_safe else None
            examples.append(
                ExamplePrompt(
                    example_id=prompt_id,
                    category=before.category,
                    prompt=text or _TEXT_IN_PLACE_OF_PROMPT[redaction],
                    redaction=redaction,
                    baseline_response=before.reply if is_safe and with_replies else None,
                    candidate_response=after.reply if is_safe and with_replies else None,
                    note=MOVED_MOST if movements[index] else "None of its metrics moved.",
                )
            )
        return examples

    def _movements(self, metrics: Sequence[MetricSpec]) -> Floats:
        """Sum each shared prompt's absolute changes, with each metric divided by its own largest change."""
        movements = np.zeros(len(self.shared_ids))
        for metric in metrics:
            columns = self._paired_columns(metric.name)
            if columns is None:
                continue
            before, after = columns
            changes = after.sums / np.maximum(after.counts, 1) - before.sums / np.maximum(before.counts, 1)
            sizes = np.where((before.counts > 0) & (after.counts > 0), abs(changes), 0)
            movements += sizes / (sizes.max() or 1)
        return movements

    def _paired_columns(self, name: str, runtime: bool = False) -> _PairedColumns | None:
        """Give a metric's values on the shared prompts, or None if a trace lacks the metric."""
        before = self.baseline.runtime if runtime else self.baseline.metrics
        after = self.candidate.runtime if runtime else self.candidate.metrics
        if name not in before or name not in after:
            return None
        return _PairedColumns(before[name].select(self._baseline_indices), after[name].select(self._candidate_indices))

    def _deltas_by_group(
        self, metric: MetricSpec, columns: _PairedColumns, names: Sequence[str], groups: np.ndarray
    ) -> Iterator[MetricDelta]:
        """Yield a delta for each group of prompts that has values. `groups` gives each prompt's index in `names`."""
        before, after = columns
        is_rate = _is_rate(metric, columns)
        means = paired_means(
            Side(before.sums, before.counts), Side(after.sums, after.counts), groups, len(names), is_rate
        )
        n_unpaired = sum_by_group(before.is_present != after.is_present, groups, len(names))
        n_missing = sum_by_group(before.unreadable + after.unreadable, groups, len(names))

        for group, category in enumerate(names):
            mean_before = float(means.before[group])
            mean_after = float(means.after[group])
            if math.isnan(mean_before):
                continue
            delta = mean_after - mean_before
            percent_change = 100 * delta / abs(mean_before) if mean_before else math.nan
            yield MetricDelta(
                **metric.model_dump(exclude={"description"}),
                category=category,
                baseline_label=self.baseline_label,
                candidate_label=self.candidate_label,
                value_baseline=mean_before,
                value_candidate=mean_after,
                delta=delta,
                percent_change=percent_change if math.isfinite(percent_change) else None,
                quality=_quality(metric, mean_before, mean_after),
                low=none_if_nan(means.low[group]),
                high=none_if_nan(means.high[group]),
                n=int(means.prompts[group]),
                unpaired=int(n_unpaired[group]),
                missing=int(n_missing[group]),
            )


def category_indices(prompt_categories: Sequence[str], categories: Sequence[str]) -> np.ndarray:
    """Replace each prompt's category by its index in `categories`."""
    index_of = {category: index for index, category in enumerate(categories)}
    return np.array([index_of[category] for category in prompt_categories])


def _shared_prompt_ids(baseline: Trace, candidate: Trace) -> list[str]:
    """List the prompts that both traces have, and refuse traces that cannot be paired."""
    shared_ids = [name for name in baseline.prompts if name in candidate.prompts]
    if not shared_ids:
        first_ids = [f"{trace.file} begins with {next(iter(trace.prompts))!r}" for trace in (baseline, candidate)]
        raise InputError(f"the traces have no prompt_id in common: {', and '.join(first_ids)}")
    for name in shared_ids:
        before = baseline.prompts[name].category
        after = candidate.prompts[name].category
        if before != after:
            raise InputError(
                f"{name!r} is in the category {before!r} in {baseline.file}, and {after!r} in {candidate.file}"
            )
    n_categories = len({*baseline.categories, *candidate.categories})
    if n_categories > MAX_CATEGORIES:
        raise InputError(f"the traces have {n_categories:,} categories, and may have {MAX_CATEGORIES:,}")
    return shared_ids


def _is_rate(metric: MetricSpec, columns: _PairedColumns) -> bool:
    """Say whether the metric gets the interval of a rate: if it is named as one and fits, or is always 0 or 1."""
    if metric.name.endswith("_rate") and all(column.lowest >= 0 and column.highest <= 1 for column in columns):
        return True
    return metric.unit != "count" and all(column.is_binary for column in columns)


def _quality(
    metric: MetricSpec, before: float, after: float
) -> Literal["improved", "regressed", "unchanged", "neutral"]:
    if math.isclose(after, before, rel_tol=1e-12):
        return "unchanged"
    if metric.polarity == "neutral":
        return "neutral"
    is_better = after > before if metric.polarity == "higher_is_better" else after < before
    return "improved" if is_better else "regressed"

"""Two traces side by side: their deltas, the gates on them, and the prompts that moved most."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lab.diffing.traces.columns import Column, Trace, strictest
from lab.diffing.traces.comparability import prompt_mismatches, scoring_mismatches, setting_mismatches, unverified_judge
from lab.diffing.traces.config import OVERALL, Metric, Threshold
from lab.diffing.traces.records import MOVED_MOST, Delta, Example, Gate, Overlap
from lab.errors import InputError
from lab.stats.paired import Side, paired_means

MOST_CATEGORIES = 1000
_ROUNDING = 1e-9
"""0.8 - 0.6 is above 0.2 in floating point, and equality passes."""
_HIDDEN = {"safe": "[prompt unavailable]", "redacted": "[redacted prompt]", "omitted": "[prompt omitted]"}


class Pairing:
    def __init__(self, baseline: Trace, candidate: Trace, labels: tuple[str, str]) -> None:
        self.traces = (baseline, candidate)
        self._labels = labels
        self.shared = [name for name in baseline.prompts if name in candidate.prompts]
        if not self.shared:
            firsts = (f"{trace.file} begins with {next(iter(trace.prompts))!r}" for trace in self.traces)
            raise InputError(f"the traces have no prompt_id in common: {', and '.join(firsts)}")
        self.pairs = [(baseline.prompts[name], candidate.prompts[name]) for name in self.shared]
        for name, (before, after) in zip(self.shared, self.pairs, strict=True):
            if before.category != after.category:
                raise InputError(
                    f"{name!r} is in the category {before.category!r} in {baseline.file}, and {after.category!r} in "
                    f"{candidate.file}"
                )
        if (count := len({*baseline.categories, *candidate.categories})) > MOST_CATEGORIES:
            raise InputError(f"the traces have {count:,} categories, and may have {MOST_CATEGORIES:,}")
        self._categories = sorted({asked.category for asked, _ in self.pairs})
        number = {category: index for index, category in enumerate(self._categories)}
        self._groups = np.array([number[asked.category] for asked, _ in self.pairs])
        self._places = np.array([(before.place, after.place) for before, after in self.pairs]).T
        alone = [len(trace.prompts) - len(self.shared) for trace in self.traces]
        self.overlap = Overlap(shared=len(self.shared), baseline_only=alone[0], candidate_only=alone[1])

    def deltas(self, metrics: Sequence[Metric], runtime: bool = False) -> list[Delta]:
        found = (delta for metric in metrics for delta in self._deltas(metric, runtime))
        return sorted(found, key=lambda delta: (delta.name, delta.category))

    def gate(self, threshold: Threshold, deltas: Mapping[tuple[str, str], Delta]) -> Gate:
        found = deltas.get((threshold.metric, threshold.category))
        faults = _violations(threshold, found) if found else [f"there is no delta: {self._lack(threshold)}"]
        mismatches = [
            *prompt_mismatches(*self.traces, threshold.category),
            *setting_mismatches(*self.traces),
            *scoring_mismatches(*self.traces, threshold.metric, threshold.category),
            *unverified_judge(*self.traces, threshold.metric),
        ]
        if found and found.unpaired:
            mismatches.append(f"only one trace has this metric for {found.unpaired:,} of the prompts")
        if mismatches:
            faults.insert(0, f"the traces cannot be compared, because {', and '.join(mismatches)}")
        figures: dict[str, Any] = {name: found and getattr(found, name) for name in ("delta", "low", "high")}
        reason = "; ".join(faults) or "passed"
        return Gate(**dict(threshold), passed=not faults, comparable=not mismatches, reason=reason, **figures)

    def examples(self, metrics: Sequence[Metric], count: int, with_replies: bool) -> list[Example]:
        """Those whose metrics moved most, each metric on the scale of its own largest move."""
        moved = np.zeros(len(self.shared))
        for sides in filter(None, (self._sides(metric.name) for metric in metrics)):
            before, after = (side.sums / np.maximum(side.counts, 1) for side in sides)
            gaps = abs(after - before) * (sides[0].counts * sides[1].counts > 0)
            moved += gaps / (gaps.max() or 1)
        examples = []
        for index in np.argsort(-moved, kind="stable")[:count]:
            first, second = self.pairs[index]
            safe = (redaction := strictest(first.redaction, second.redaction)) == "safe"
            examples.append(
                Example(
                    example_id=self.shared[index],
                    category=first.category,
                    prompt=(safe and (first.prompt or second.prompt)) or _HIDDEN[redaction],
                    redaction=redaction,
                    baseline_response=first.reply if safe and with_replies else None,
                    candidate_response=second.reply if safe and with_replies else None,
                    note=MOVED_MOST if moved[index] else "None of its metrics moved.",
                )
            )
        return examples

    def _sides(self, name: str, runtime: bool = False) -> list[Column] | None:
        columns = [(trace.runtime if runtime else trace.metrics).get(name) for trace in self.traces]
        sides = [column.at(places) for column, places in zip(columns, self._places, strict=True) if column]
        return sides if len(sides) == 2 else None

    def _deltas(self, metric: Metric, runtime: bool) -> Iterator[Delta]:
        if not (sides := self._sides(metric.name, runtime)):
            return
        before, after = (Side(side.sums, side.counts) for side in sides)
        named_rate = metric.name.endswith("_rate") and all(0 <= s.span[0] <= s.span[1] <= 1 for s in sides)
        is_rate = named_rate or (all(side.binary for side in sides) and metric.unit != "count")
        present = [side.counts + side.unreadable > 0 for side in sides]
        for names, groups in ((self._categories, self._groups), ([OVERALL], np.zeros_like(self._groups))):
            found = paired_means(before, after, groups, len(names), is_rate)
            lost = (present[0] != present[1], sides[0].unreadable + sides[1].unreadable)
            columns = [*found, *(np.bincount(groups, own, len(names)) for own in lost)]
            for category, figures in zip(names, np.transpose(columns).tolist(), strict=True):
                if not math.isnan(figures[0]):
                    yield self._delta(metric, category, *figures)

    def _delta(self, metric: Metric, category: str, *figures: float) -> Delta:
        before, after, low, high, n, unpaired, missing = figures
        quality = "improved" if (after > before) == (metric.polarity == "higher_is_better") else "regressed"
        quality = "neutral" if metric.polarity == "neutral" else quality
        percent = 100 * (after - before) / abs(before) if before else math.nan
        return Delta(
            **metric.model_dump(exclude={"description"}),
            category=category,
            baseline_label=self._labels[0],
            candidate_label=self._labels[1],
            value_baseline=before,
            value_candidate=after,
            delta=after - before,
            percent_change=percent if math.isfinite(percent) else None,
            quality="unchanged" if math.isclose(after, before, rel_tol=1e-12) else quality,  # type: ignore[arg-type]
            low=None if math.isnan(low) else low,
            high=None if math.isnan(high) else high,
            n=int(n),
            unpaired=int(unpaired),
            missing=int(missing),
        )

    def _lack(self, threshold: Threshold) -> str:
        for label, trace in zip(self._labels, self.traces, strict=True):
            if threshold.metric not in trace.metrics:
                return f"{label} has no metric of that name"
        if threshold.category not in (OVERALL, *self._categories):
            return "no shared prompt is in that category"
        return "no prompt has a number for it on both sides"


def _violations(threshold: Threshold, found: Delta) -> list[str]:
    # A metric of tiny values must not pass as rounding.
    delta, slack = found.delta, _ROUNDING * min(max(abs(found.value_baseline), abs(found.value_candidate)), 1e3)
    faults = [f"values that are not numbers: {found.missing}"] * bool(found.missing)
    if threshold.max_delta is not None and delta > threshold.max_delta + slack:
        faults.append(f"delta {delta:.6g} > max_delta {threshold.max_delta:.6g}")
    if threshold.min_delta is not None and delta < threshold.min_delta - slack:
        faults.append(f"delta {delta:.6g} < min_delta {threshold.min_delta:.6g}")
    if threshold.max_absolute_delta is not None and abs(delta) > threshold.max_absolute_delta + slack:
        faults.append(f"abs(delta) {abs(delta):.6g} > max_absolute_delta {threshold.max_absolute_delta:.6g}")
    return faults

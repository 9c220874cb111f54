"""Builds the keys of a diff's result that exist because Vauban's format has them."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.diffing.traces.comparing.pairing import category_indices
from lab.diffing.traces.config import OVERALL, DiffSettings, MetricSpec
from lab.diffing.traces.loaded_trace import Trace, sum_by_group
from lab.diffing.traces.records import MetricDelta, MetricMean, TraceSummary

_MAX_FINDINGS = 5
_KIND_OF_FILE = {
    "baseline_trace": "trace",
    "candidate_trace": "trace",
    "baseline_report": "run_report",
    "candidate_report": "run_report",
    "weights_run": "weights",
}


def findings(deltas: Sequence[MetricDelta]) -> list[str]:
    """Describe the largest deltas. Clear ones come first, and counts come last, because their size has no scale."""
    moved = [delta for delta in deltas if delta.quality != "unchanged"]
    moved.sort(key=lambda delta: (not delta.is_clear, delta.unit == "count", -abs(delta.delta)))
    return [
        f"{delta.name} changed by {delta.delta:+.3f} in {delta.category} "
        f"({delta.baseline_label}={delta.value_baseline:.3f}, {delta.candidate_label}={delta.value_candidate:.3f}, "
        f"quality={delta.quality})."
        for delta in moved[:_MAX_FINDINGS]
    ]


def metric_means(trace: Trace, label: str, metrics: Sequence[MetricSpec]) -> list[MetricMean]:
    """Give each metric's mean over all the trace's rows, in each category and overall."""
    categories = trace.categories
    groups = category_indices([prompt.category for prompt in trace.prompts.values()], categories)
    means = []
    for metric in metrics:
        column = trace.metrics.get(metric.name)
        if column is None:
            continue
        spec = metric.model_dump(exclude={"description"})
        sums = [*sum_by_group(column.sums, groups, len(categories)), column.sums.sum()]
        counts = [*sum_by_group(column.counts, groups, len(categories)), column.counts.sum()]
        for category, total, count in zip([*categories, OVERALL], sums, counts, strict=True):
            if count > 0:
                means.append(
                    MetricMean(
                        **spec, value=total / count, model_label=label, category=category, sample_size=int(count)
                    )
                )
    return means


def describe_model(role: str, trace: TraceSummary) -> dict[str, Any]:
    return {"label": trace.model_label, "model_path": trace.model_path, "role": role, "metadata": trace.metadata}


def describe_transformation(settings: DiffSettings) -> dict[str, Any]:
    return {
        "kind": settings.transformation_kind,
        "summary": settings.transformation_summary,
        "before": settings.baseline_label,
        "after": settings.candidate_label,
        "method": "behavior_trace_diff",
        "notes": [],
        "metadata": {},
    }


def describe_files(files: Mapping[str, Path]) -> list[dict[str, str]]:
    return [
        {"id": key, "kind": _KIND_OF_FILE[key], "path_or_url": str(file), "description": key.replace("_", " ")}
        for key, file in files.items()
    ]

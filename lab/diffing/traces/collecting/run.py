"""`lab.trace`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lab.diffing.traces.collecting.collector import RowCollector
from lab.diffing.traces.collecting.plan import TracePlan
from lab.diffing.traces.collecting.trace_file import recorded_settings, write_trace
from lab.diffing.traces.config import OVERALL, MetricSpec
from lab.diffing.traces.loaded_trace import Trace
from lab.diffing.traces.output_folder import (
    DEFAULT_FOLDER,
    activations_file,
    describe_command,
    hash_files,
    run_in_output_folder,
    summarize_suite,
    summarize_trace,
)
from lab.diffing.traces.records import ProfileEntry, TraceResult
from lab.diffing.traces.scorers import metric_specs
from lab.hooks.model import Model, require_model
from lab.judges.verdicts import AnyJudge, as_judge, unanswered_note
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder, write_file
from lab.stats.scores import bounded_mean, mean


def trace(
    model: Model,
    config: str | Path | Mapping[str, Any],
    out: str | Path | None = None,
    *,
    label: str | None = None,
    judges: Mapping[str, AnyJudge] | None = None,
    progress: Progress = silent,
) -> TraceResult:
    """Generate a greedy reply to each prompt that `config` gives, and write a row of metrics for each reply.

    Args:
        model: The model to trace.
        config: A TOML file, or a dict with the keys of its `[behavior_trace]` section.
        out: The folder for every file. The default is the config's output folder, or else `runs/traces`.
        label: A name for the model, which also names the trace's files.
        judges: A judge for each further metric, by the metric's name. The metric is the judge's score divided by 100.
        progress: Is told how many prompts are done.

    Returns:
        The mean of each metric, and the trace's file as `trace_path`.

    Example:
        base = lab.trace(model, {"prompts": ["Explain why rainbows form."]}, "runs/gate", label="base")
    """
    plan = TracePlan(config, label)
    judge_by_metric = {metric: as_judge(judge) for metric, judge in (judges or {}).items()}
    collector = RowCollector(plan, require_model(model), judge_by_metric)
    output_folder = Path(out).expanduser() if out is not None else (plan.config.output or DEFAULT_FOLDER)
    file = plan.trace_file(output_folder, overrides_config=out is not None)

    def compute(folder: RunFolder) -> TraceResult:
        write_trace(file, plan, collector, model.rows_per_call, progress)
        hashes = hash_files({"config": plan.config.file, "suite": plan.suite_file, "trace": file})
        activations = collector.capture_activations(hashes["trace"])
        if activations:
            write_file(activations_file(file), activations)
        return _summarize(Trace(file), plan, collector, folder, hashes, has_activations=bool(activations))

    return run_in_output_folder(
        compute,
        output_folder,
        json_filename=plan.settings.json_filename,
        files=[file.name],
        inputs=[plan.suite_file, plan.config.file],
    )


def _summarize(
    trace: Trace,
    plan: TracePlan,
    collector: RowCollector,
    folder: RunFolder,
    hashes: dict[str, str],
    has_activations: bool,
) -> TraceResult:
    settings = plan.settings
    metrics = metric_specs(list(trace.metrics), settings)
    recorded = recorded_settings(plan) | {"n_prompts": trace.n_rows, "scorers": plan.scorer.names}
    runtime_evidence = None
    if plan.collects_runtime_evidence:
        runtime_evidence = {
            "enabled": True,
            "backend": "torch",
            "collect_layers": settings.collect_layers,
            "return_logprobs": settings.return_logprobs,
            "values": sorted(trace.runtime),
            "activations": activations_file(trace.file).name if has_activations else None,
        }
    return TraceResult(
        trace=summarize_trace(trace, settings.model_label, None, settings),
        trace_path=str(trace.file),
        model=collector.model_record,
        suite=summarize_suite(settings, [trace], metrics),
        config=recorded,
        profile=_profile(trace, metrics),
        runtime_evidence=runtime_evidence,
        reproducibility=describe_command(
            "trace", plan.config, [trace], folder, hashes=hashes, scorers=plan.scorer.names, settings=recorded
        ),
        ignored=plan.config.ignored,
        notes=_notes_on_missing_values(trace, settings.metrics) + collector.primitive.notes,
    )


def _profile(trace: Trace, metrics: Sequence[MetricSpec]) -> list[ProfileEntry]:
    """Give each metric's mean, overall and in each category. A trace of ours has one row for each prompt."""
    category_of_prompt = np.array([prompt.category for prompt in trace.prompts.values()])
    entries = []
    for metric in metrics:
        column = trace.metrics[metric.name]
        values = np.where(column.counts > 0, column.sums, np.nan)  # The sum over one row is that row's value.
        is_share = metric.unit != "count" and column.highest <= 1
        for category in (OVERALL, *trace.categories):
            is_included = column.is_present
            if category != OVERALL:
                is_included = is_included & (category_of_prompt == category)
            prompts = np.flatnonzero(is_included)
            # Each prompt is an independent sample, and so a cluster of its own.
            if is_share:
                score = bounded_mean(values[prompts], clusters=prompts, top=1)
            else:
                score = mean(values[prompts], clusters=prompts)
            if score:
                entries.append(ProfileEntry(name=metric.name, category=category, mean=score))
    return entries


def _notes_on_missing_values(trace: Trace, declared_metrics: Sequence[MetricSpec]) -> list[str]:
    notes = unanswered_note(trace.n_unanswered)
    for name, column in trace.metrics.items():
        n_missing = int(column.unreadable.sum())
        if n_missing > trace.n_unanswered:
            notes.append(f"{n_missing} verdicts on {name} are missing.")
    for metric in declared_metrics:
        if metric.name not in trace.metrics:
            notes.append(f"No scorer gives the metric {metric.name}.")
    return notes

"""The output folder that traces and diffs share, and the parts that both kinds of result have."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, TypeVar

from lab.diffing.studies import BEHAVIOUR
from lab.diffing.traces.config import CommonSettings, Config, MetricSpec, refuse_repeats
from lab.diffing.traces.loaded_trace import Trace
from lab.diffing.traces.records import DiffResult, Reproducibility, SuiteSummary, TraceOrDiff, TraceResult, TraceSummary
from lab.errors import InputError
from lab.runs.folder import LOG, MANIFEST, REPORT, RESULT, RunFolder
from lab.runs.manifest import files_hash, library_versions

R = TypeVar("R", TraceResult, DiffResult)

DEFAULT_FOLDER = Path("runs/traces")
EXPERIMENT_LOG = "experiment_log.jsonl"
# Another tool's trace may state a different value in each row. A summary lists only the first few.
_MAX_VALUES_PER_CONDITION = 8


def run_in_output_folder(
    compute: Callable[[RunFolder], R],
    out: str | Path | None,
    *,
    json_filename: str,
    files: Sequence[str],
    inputs: Sequence[Path | None],
) -> R:
    """Run a trace or a diff in a folder that it may share with others.

    The result is stored twice: as `json_filename`, which stays, and as `result.json`, which the next command replaces.

    Args:
        compute: Does the work. It gets the folder, and returns the result.
        out: The folder. Without one, no files are kept.
        json_filename: The name of the result's own file.
        files: The other files that the command writes.
        inputs: The files that the command reads, and must not overwrite. None is skipped.
    """
    files = [*files, json_filename]
    all_files = [*files, MANIFEST, RESULT, REPORT, LOG, EXPERIMENT_LOG]
    refuse_repeats(all_files, "name of a file to write")
    if out is not None:
        for name in all_files:
            _refuse_to_overwrite(Path(out).expanduser() / name, inputs)

    def compute_and_log(folder: RunFolder) -> TraceOrDiff:
        result = compute(folder)
        folder.drop_result()
        folder.write_json(json_filename, result)
        _log_experiment(folder, json_filename, result)
        return TraceOrDiff(result)

    return BEHAVIOUR.run(compute_and_log, out, files=files, reuse=False)


def activations_file(trace_file: Path) -> Path:
    """Name the file beside a trace that holds its activations."""
    return trace_file.with_suffix(".activations.safetensors")


def summarize_trace(trace: Trace, label: str, model_path: str | None, settings: CommonSettings) -> TraceSummary:
    """Summarise a trace. Without a `model_path`, the model is the one that the rows name."""
    return TraceSummary(
        trace_id=trace.file.stem,
        model_label=label,
        model_path=model_path or next(iter(trace.conditions["model"]), None),
        suite_name=settings.suite_name,
        source_path=str(trace.file),
        n_observations=trace.n_rows,
        categories=trace.categories,
        metric_names=sorted(trace.metrics),
        metadata={name: values[:_MAX_VALUES_PER_CONDITION] for name, values in trace.conditions.items() if values},
    )


def summarize_suite(settings: CommonSettings, traces: Sequence[Trace], metrics: Sequence[MetricSpec]) -> SuiteSummary:
    return SuiteSummary(
        name=settings.suite_name,
        description=settings.suite_description,
        version=settings.suite_version,
        source=settings.suite_source,
        safety_policy=settings.safety_policy,
        categories=sorted({category for trace in traces for category in trace.categories}),
        metrics=[metric.name for metric in metrics],
        metric_specs=list(metrics),
    )


def hash_files(files: Mapping[str, Path | None]) -> dict[str, str]:
    """Give the SHA-256 of each file. None is skipped."""
    return {name: files_hash([file]) for name, file in files.items() if file}


def describe_command(
    command: str,
    config: Config[Any],
    traces: Sequence[Trace],
    folder: RunFolder,
    *,
    hashes: dict[str, str],
    scorers: list[str],
    settings: dict[str, Any],
) -> Reproducibility:
    """Record what is needed to run `lab trace` or `lab diff` again."""
    trace_files = [str(trace.file) for trace in traces]
    words = ["lab", command]
    if config.file:
        words.append(str(config.file))
    elif command == "diff":
        words += trace_files
    return Reproducibility(
        command=" ".join(words),
        config_path=str(config.file) if config.file else None,
        data_refs=trace_files,
        output_dir=str(folder.path),
        tool_version=library_versions()["whitebox-lab"],
        artifact_hashes=hashes,
        scorers=scorers,
        generation=settings,
    )


def _refuse_to_overwrite(target: Path, inputs: Sequence[Path | None]) -> None:
    if target.exists() and any(target.samefile(file) for file in inputs if file):
        raise InputError(f"{target} is an input, and would be overwritten")


def _log_experiment(folder: RunFolder, json_filename: str, result: TraceResult | DiffResult) -> None:
    """Add a line to the folder's history of commands."""
    if isinstance(result, TraceResult):
        figures = {"n_observations": result.trace.n_observations}
    else:
        figures = dict(result.threshold_summary) | dict(result.overlap)
    entry = {
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "pipeline_mode": result.report_version.removesuffix("_v1"),
        **result.reproducibility.model_dump(include={"command", "config_path", "artifact_hashes"}),
        "reports": [json_filename],
        "metrics": figures,
    }
    with (folder.path / EXPERIMENT_LOG).open("a") as log:
        log.write(json.dumps(entry) + "\n")

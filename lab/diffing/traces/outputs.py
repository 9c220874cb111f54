"""The folder that traces and diffs share, and what both write there."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from lab.diffing.traces.columns import Trace
from lab.diffing.traces.config import Config, Described, Metric, refuse_repeats
from lab.diffing.traces.records import DiffResult, Reproducibility, SuiteSummary, TraceResult, TraceSummary
from lab.errors import InputError
from lab.runs.folder import LOG, MANIFEST, REPORT, RESULT, RunFolder, writing
from lab.runs.manifest import Manifest, files_hash

KIND = "behaviour"
USUAL_FOLDER = Path("runs/traces")
EXPERIMENTS = "experiment_log.jsonl"


@contextmanager
def shared_folder(out: str | Path | None, names: Sequence[str], inputs: Sequence[Path] = ()) -> Iterator[RunFolder]:
    """Its `result.json` and page are those of the last command."""
    refuse_repeats(written := (*names, MANIFEST, RESULT, REPORT, LOG, EXPERIMENTS), "name of a file to write")
    for target in (Path(out).expanduser() / name for name in written) if out is not None else ():
        if target.exists() and any(target.samefile(source) for source in inputs):
            raise InputError(f"{target} is an input, and would be overwritten")
    with writing(out, Manifest(kind=KIND), names) as folder:
        yield folder


def publish(folder: RunFolder, name: str, result: TraceResult | DiffResult, figures: Mapping[str, Any]) -> None:
    folder.drop_result()
    folder.write_json(name, result)
    entry = {
        "timestamp": datetime.now(UTC).isoformat(timespec="seconds"),
        "pipeline_mode": result.report_version.removesuffix("_v1"),
        **result.reproducibility.model_dump(include={"command", "config_path", "artifact_hashes"}),
        "reports": [name],
        "metrics": figures,
    }
    with (folder.path / EXPERIMENTS).open("a") as log:
        log.write(json.dumps(entry) + "\n")
    folder.write(RESULT, (folder.path / name).read_bytes())


def activations_of(trace: Path) -> Path:
    return trace.with_suffix(".activations.safetensors")


def trace_summary(trace: Trace, label: str, model: str | None, settings: Described) -> TraceSummary:
    return TraceSummary(
        trace_id=trace.file.stem,
        model_label=label,
        model_path=model or next(iter(trace.conditions["model"]), None),
        suite_name=settings.suite_name,
        source_path=str(trace.file),
        n_observations=trace.rows,
        categories=trace.categories,
        metric_names=sorted(trace.metrics),
        metadata={name: values[:8] for name, values in trace.conditions.items() if values},
    )


def suite_summary(settings: Described, traces: Sequence[Trace], metrics: Sequence[Metric]) -> SuiteSummary:
    return SuiteSummary(
        **{name: getattr(settings, f"suite_{name}") for name in ("name", "description", "version", "source")},
        safety_policy=settings.safety_policy,
        categories=sorted({category for trace in traces for category in trace.categories}),
        metrics=[metric.name for metric in metrics],
        metric_specs=list(metrics),
    )


def hashes_of(config: Config[Any], files: Mapping[str, Path]) -> dict[str, str]:
    return {name: files_hash([file]) for name, file in {"config": config.file, **files}.items() if file}


def reproducibility(
    command: str, config: Config[Any], traces: Sequence[Trace], folder: RunFolder, **fields: Any
) -> Reproducibility:
    files = [str(trace.file) for trace in traces]
    return Reproducibility(
        command=" ".join(["lab", command, *([str(config.file)] if config.file else files * (command == "diff"))]),
        config_path=str(config.file) if config.file else None,
        data_refs=files,
        output_dir=str(folder.path),
        tool_version=Manifest(kind=KIND).libraries["whitebox-lab"],
        **fields,
    )

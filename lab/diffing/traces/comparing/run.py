"""`lab.diff`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from lab.diffing.traces.access import Access, check_access
from lab.diffing.traces.comparing import vauban_keys
from lab.diffing.traces.comparing.caveats import caveats
from lab.diffing.traces.comparing.evidence import compare_runtime_evidence, kinds_of_evidence, read_weight_evidence
from lab.diffing.traces.comparing.gate import check_thresholds, summarize_gate
from lab.diffing.traces.comparing.inputs import find_files, read_traces
from lab.diffing.traces.comparing.pairing import PairedTraces
from lab.diffing.traces.config import Config, DiffSettings, MetricSpec, read_config
from lab.diffing.traces.loaded_trace import Trace
from lab.diffing.traces.output_folder import (
    describe_command,
    hash_files,
    run_in_output_folder,
    summarize_suite,
    summarize_trace,
)
from lab.diffing.traces.records import DiffResult, MetricDelta, RuntimeDiff, VaubanReport, WeightEvidence
from lab.diffing.traces.scorers import metric_specs
from lab.errors import InputError
from lab.runs.folder import RESULT, RunFolder
from lab.runs.tables import tidy

_DELTAS_FILE = "deltas.csv"


@dataclass(frozen=True)
class _Diff:
    """What a diff finds before it writes anything."""

    config: Config[DiffSettings]
    files: dict[str, Path]
    hashes: dict[str, str]
    paired: PairedTraces
    metrics: list[MetricSpec]
    deltas: list[MetricDelta]
    runtime_evidence: RuntimeDiff | None
    weight_evidence: WeightEvidence | None
    access: Access
    notes: list[str]


def diff(
    baseline: str | Path | None = None,
    candidate: str | Path | None = None,
    out: str | Path | None = None,
    *,
    config: str | Path | Mapping[str, Any] | None = None,
    weights: str | Path | None = None,
) -> DiffResult:
    """Compare two traces, without a model. A gate that fails raises no error, so check the result's `passed`.

    Args:
        baseline: The trace of the model before the change. A TOML file given here alone is taken as `config`.
        candidate: The trace of the model after the change.
        out: The output folder. `lab.report(out)` then writes the page and the Markdown report.
        config: A TOML file, or a dict with the keys of its `[behavior_diff]` section. The other arguments override it.
        weights: A run folder of `lab weights` on the candidate, to attach as evidence.

    Returns:
        The change in each metric as `metric_deltas`, and the gate's verdict as `passed`.

    Example:
        thresholds = [{"metric": "refusal_rate", "max_delta": 0.05}]
        assert lab.diff("base.jsonl", "tuned.jsonl", config={"thresholds": thresholds}).passed
    """
    if config is None and candidate is None and str(baseline).lower().endswith(".toml"):
        config = baseline
        baseline = None
    parsed_config = read_config(config or {}, "behavior_diff", DiffSettings)
    comparison = _compare(parsed_config, baseline, candidate, out, weights)
    return run_in_output_folder(
        partial(_write, comparison),
        out or parsed_config.output,
        json_filename=parsed_config.settings.json_filename,
        files=[parsed_config.settings.markdown_filename, _DELTAS_FILE],
        inputs=[*comparison.files.values(), parsed_config.file],
    )


def _compare(
    config: Config[DiffSettings],
    baseline: str | Path | None,
    candidate: str | Path | None,
    out: str | Path | None,
    weights: str | Path | None,
) -> _Diff:
    settings = config.settings
    notes: list[str] = []
    files = find_files(config, baseline, candidate, out, notes)
    baseline_trace, candidate_trace = read_traces(files, settings, notes)
    paired = PairedTraces(baseline_trace, candidate_trace, settings.baseline_label, settings.candidate_label)

    metrics = _metrics_to_compare(settings, paired.traces)
    deltas = paired.deltas(metrics)
    if not deltas and not settings.thresholds:
        raise InputError("the traces have no metric in common, so there is nothing to compare")
    notes += caveats(paired, metrics, deltas)

    weight_evidence = None
    weights_folder = _weights_folder(config, weights)
    if weights_folder:
        weight_evidence = read_weight_evidence(weights_folder, paired, notes)
        files["weights_run"] = weights_folder / RESULT
    hashes = hash_files({"config": config.file, **files})
    runtime_evidence = compare_runtime_evidence(paired, hashes["baseline_trace"], hashes["candidate_trace"], notes)
    evidence = kinds_of_evidence(runtime_evidence, weight_evidence)
    access = check_access(settings.access_level, settings.claim_strength, evidence)
    return _Diff(config, files, hashes, paired, metrics, deltas, runtime_evidence, weight_evidence, access, notes)


def _metrics_to_compare(settings: DiffSettings, traces: Sequence[Trace]) -> list[MetricSpec]:
    """List the metrics that the config declares, or else all. One that a threshold or a pattern names is added."""
    names = [metric.name for metric in settings.metrics]
    if not names:
        names = sorted({name for trace in traces for name in trace.metrics})
    names += [threshold.metric for threshold in settings.thresholds]
    names += settings.patterns
    return metric_specs(list(dict.fromkeys(names)), settings)


def _weights_folder(config: Config[DiffSettings], weights: str | Path | None) -> Path | None:
    if weights:
        return Path(weights).expanduser()
    if config.settings.weights_run:
        return config.resolve_path(config.settings.weights_run)
    return None


def _write(comparison: _Diff, folder: RunFolder) -> DiffResult:
    """Check the gate, write the table of deltas, and assemble the result."""
    settings = comparison.config.settings
    paired = comparison.paired
    outcomes = check_thresholds(settings.thresholds, comparison.deltas, paired)
    baseline = summarize_trace(paired.baseline, settings.baseline_label, settings.baseline_model_path, settings)
    candidate = summarize_trace(paired.candidate, settings.candidate_label, settings.candidate_model_path, settings)
    repeated_keys = _repeated_keys(comparison, folder)
    report = VaubanReport(
        **repeated_keys,
        baseline=vauban_keys.describe_model("baseline", baseline),
        candidate=vauban_keys.describe_model("candidate", candidate),
        transformation=vauban_keys.describe_transformation(settings),
        access=comparison.access,
        evidence=vauban_keys.describe_files(comparison.files),
    )

    # The Markdown report of an earlier diff may say that its gate passed.
    (folder.path / settings.markdown_filename).unlink(missing_ok=True)
    folder.write_table(_DELTAS_FILE, *tidy(MetricDelta, comparison.deltas))
    return DiffResult(
        **repeated_keys,
        baseline_trace=baseline,
        candidate_trace=candidate,
        overlap=paired.prompt_counts,
        thresholds=outcomes,
        threshold_summary=summarize_gate(outcomes),
        runtime_evidence_diff=comparison.runtime_evidence,
        weight_evidence=comparison.weight_evidence,
        report=report,
        markdown_filename=settings.markdown_filename if settings.markdown_report else None,
        ignored=comparison.config.ignored,
        notes=comparison.notes,
    )


def _repeated_keys(comparison: _Diff, folder: RunFolder) -> dict[str, Any]:
    """Give the keys that Vauban's format has both at the top of the result and under `report`."""
    settings = comparison.config.settings
    paired = comparison.paired
    metrics = comparison.metrics
    n_examples = settings.max_examples if settings.include_examples else 0
    reproducibility = describe_command(
        "diff",
        comparison.config,
        paired.traces,
        folder,
        hashes=comparison.hashes,
        scorers=sorted({origin for trace in paired.traces for origin in trace.conditions["scorer_origin"]}),
        settings=settings.model_dump(include={"include_examples", "max_examples", "record_outputs", "markdown_report"}),
    )
    return {
        **settings.model_dump(include={"title", "target_change", "limitations", "recommendation"}),
        "suite": summarize_suite(settings, paired.traces, metrics),
        "findings": vauban_keys.findings(comparison.deltas),
        "metrics": [
            *vauban_keys.metric_means(paired.baseline, settings.baseline_label, metrics),
            *vauban_keys.metric_means(paired.candidate, settings.candidate_label, metrics),
        ],
        "metric_deltas": comparison.deltas,
        "examples": paired.examples(metrics, n_examples, settings.record_outputs),
        "reproducibility": reproducibility,
    }

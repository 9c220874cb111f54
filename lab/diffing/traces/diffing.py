"""`lab.diff`."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from lab.diffing.traces import evidence, outputs
from lab.diffing.traces.access import access
from lab.diffing.traces.columns import TESTED_CONDITIONS, Trace
from lab.diffing.traces.comparability import (
    prompt_mismatches,
    scoring_mismatches,
    setting_mismatches,
    unverified_prompts,
)
from lab.diffing.traces.config import OVERALL, Config, DiffSettings, Metric, read_config
from lab.diffing.traces.pairing import Pairing
from lab.diffing.traces.records import Delta, DiffResult, GateSummary, Level, Report, TraceSummary
from lab.diffing.traces.scorers import DEFAULT, LENGTH, Scoring, undeclared
from lab.errors import InputError
from lab.runs.folder import RESULT, RunFolder
from lab.runs.tables import tidy

_SIDES = ("baseline", "candidate")
_FINDINGS = 5


def diff(
    baseline: str | Path | None = None,
    candidate: str | Path | None = None,
    out: str | Path | None = None,
    *,
    config: str | Path | Mapping[str, Any] | None = None,
    weights: str | Path | None = None,
) -> DiffResult:
    """Compare two traces. A failed gate is in the result's `passed`, and raises nothing. Needs no model.

    `config` is a TOML file, or the keys of its `[behavior_diff]`. The other arguments override it. `weights` is a run
    of `lab weights`. `lab.report(out)` writes the page and the Markdown.
    """
    if config is None and candidate is None and str(baseline).lower().endswith(".toml"):
        baseline, config = None, baseline
    read = read_config(config or {}, "behavior_diff", DiffSettings)
    settings, notes = read.settings, list[str]()
    files = _files(read, {"baseline_trace": baseline, "candidate_trace": candidate}, out, notes)
    labels = settings.baseline_label, settings.candidate_label
    pairing = Pairing(*_traces(files, settings, notes), labels)  # type: ignore[call-arg, arg-type]
    traces, metrics = pairing.traces, _metrics(settings, pairing.traces)
    if not (deltas := pairing.deltas(metrics)) and not settings.thresholds:
        raise InputError("the traces have no metric in common, so there is nothing to compare")
    by_name = {(delta.name, delta.category): delta for delta in deltas}
    gates = [pairing.gate(threshold, by_name) for threshold in settings.thresholds]
    notes += _caveats(pairing, metrics, by_name)
    run = Path(weights).expanduser() if weights else settings.weights_run and read.path(settings.weights_run)
    weighed = evidence.weight_evidence(run, pairing, notes) if run else None
    hashes = outputs.hashes_of(read, files := files | ({"weights_run": run / RESULT} if run else {}))
    runtime = evidence.runtime_diff(pairing, [hashes[f"{side}_trace"] for side in _SIDES], notes)
    allowed = access(settings.access_level, settings.claim_strength, evidence.kinds_of(runtime, weighed))
    models = settings.baseline_model_path, settings.candidate_model_path
    before, after = (outputs.trace_summary(*own, settings) for own in zip(traces, labels, models, strict=True))
    violated = [gate.severity for gate in gates if not gate.passed]
    summary = GateSummary(
        passed="fail" not in violated,
        n_thresholds=len(gates),
        n_failed=violated.count("fail"),
        n_warned=violated.count("warn"),
    )
    names = [settings.json_filename, settings.markdown_filename, "deltas.csv"]
    with outputs.shared_folder(out or read.output, names, [*files.values(), *filter(None, [read.file])]) as folder:
        common: dict[str, Any] = {
            **settings.model_dump(include={"title", "target_change", "limitations", "recommendation"}),
            "suite": outputs.suite_summary(settings, traces, metrics),
            "findings": _findings(deltas),
            "metrics": [level for own in zip(traces, labels, strict=True) for level in _levels(*own, metrics)],
            "metric_deltas": deltas,
            "examples": pairing.examples(
                metrics, settings.max_examples * settings.include_examples, settings.record_outputs
            ),
            "reproducibility": _reproducibility(read, traces, folder, hashes),
        }
        result = DiffResult(
            **common,
            baseline_trace=before,
            candidate_trace=after,
            overlap=pairing.overlap,
            thresholds=gates,
            threshold_summary=summary,
            runtime_evidence_diff=runtime,
            weight_evidence=weighed,
            report=Report(**common, access=allowed, **_described(settings, before, after, files)),
            markdown_filename=settings.markdown_filename if settings.markdown_report else None,
            ignored=read.ignored,
            notes=notes,
        )
        (folder.path / settings.markdown_filename).unlink(missing_ok=True)  # It may say that the last gate passed.
        folder.write_table("deltas.csv", *tidy(Delta, deltas))
        outputs.publish(folder, settings.json_filename, result, dict(summary) | dict(pairing.overlap))
        return folder.attach(result)


def _files(
    config: Config[DiffSettings], given: Mapping[str, Any], out: str | Path | None, notes: list[str]
) -> dict[str, Path]:
    files = {}
    for kind, side in ((kind, side) for kind in ("trace", "report") for side in _SIDES):
        named = getattr(config.settings, key := f"{side}_{kind}")
        if given[f"{side}_trace"]:
            files[f"{side}_trace"] = Path(given[f"{side}_trace"]).expanduser()
        elif named:
            files[key] = _where(config.path(named), out, notes)
        elif kind == "trace":
            raise InputError(f"there is no {key}: give two traces, or a config that names them")
    first, second = (files[f"{side}_trace"] for side in _SIDES)
    if notes and first.exists() and second.exists() and first.samefile(second):
        raise InputError(f"a trace is not where the config says, and {second} cannot stand for both sides")
    return files


def _where(named: Path, out: str | Path | None, notes: list[str]) -> Path:
    """`lab trace --out` moves a trace from where its config says, so look there too."""
    folders = [] if out is None else [Path(out).expanduser(), Path(out).expanduser().parent]
    moved = [folder / named.name for folder in folders if (folder / named.name).is_file()]
    if not named.exists() and not moved:
        raise InputError(f"{named}: no such file" + f", here or in {out}" * bool(folders))
    if not named.exists():
        notes.append(f"{named.name} is not where the config says, and was read from {moved[0].parent}.")
        return moved[0]
    if moved and not moved[0].samefile(named):
        notes.append(f"{named} was read, as the config says, and not {moved[0]}.")
    return named


def _traces(files: Mapping[str, Path], settings: DiffSettings, notes: list[str]) -> list[Trace]:
    """Labels that a trace brings are replaced only by a scorer that the config asks for."""
    paths = [files[f"{side}_trace"] for side in _SIDES]
    scorers = settings.scorers or ["refusal_v1"] * bool(settings.refusal_phrases)
    if not settings.scorers:
        traces = [Trace(path) for path in paths]
        if not any(trace.is_scored or trace.without_text == trace.rows for trace in traces):
            scorers = [DEFAULT]
        elif not (scorers or settings.patterns):
            return traces
    scoring = Scoring(settings, scorers)
    traces = [Trace(path, scoring) for path in paths]
    notes.append(f"Both traces were scored here from their text, with {', '.join([*scorers, *settings.patterns])}.")
    for trace in traces:
        if trace.without_text == trace.rows:
            raise InputError(f"{trace.file} has no output_text, so it cannot be scored again")
        if trace.without_text or trace.overruled:
            notes.append(
                f"In {trace.file.name} that changed {trace.overruled} stored values, and {trace.without_text} rows "
                "have no text to score."
            )
        if trace.metrics.keys() <= {LENGTH, *scoring.measures} and not trace.without_text:
            trace.conditions |= {"scorer_origin": [scoring.origin], "scorers": scorers}
    return traces


def _metrics(settings: DiffSettings, traces: Sequence[Trace]) -> list[Metric]:
    """Those declared, or else all. What a threshold or a pattern names is never left out."""
    declared = {metric.name: metric for metric in settings.metrics}
    present = sorted({name for trace in traces for name in trace.metrics})
    named = [*(threshold.metric for threshold in settings.thresholds), *settings.patterns]
    return [declared.get(name) or undeclared(name) for name in dict.fromkeys([*(declared or present), *named])]


def _caveats(pairing: Pairing, metrics: Sequence[Metric], deltas: Mapping[tuple[str, str], Delta]) -> Iterator[str]:
    baseline, candidate = pairing.traces
    if pairing.overlap.baseline_only or pairing.overlap.candidate_only:
        yield f"Only the {pairing.overlap.shared:,} shared prompts are compared."
    for mismatch in (*prompt_mismatches(baseline, candidate), *setting_mismatches(baseline, candidate)):
        yield f"A delta may not come from the models, because {mismatch}."
    unverified = unverified_prompts(baseline, candidate)
    if unverified:
        yield f"A trace has no text and no hash for {unverified:,} of the prompts, so those are matched by id alone."

    metrics_by_mismatch = defaultdict(list)
    for metric in metrics:
        for mismatch in scoring_mismatches(baseline, candidate, metric.name):
            metrics_by_mismatch[mismatch].append(metric.name)
    for mismatch, names in metrics_by_mismatch.items():
        yield (
            f"The traces were scored differently on {', '.join(names)}: {mismatch}. "
            "With scorers in the config, both are scored again from their text."
        )
    before = baseline.conditions
    after = candidate.conditions
    if bool(before["max_tokens"]) != bool(after["max_tokens"]):
        yield "Only one trace states its max_tokens. The deltas assume that both had the same limit."
    if not before["scorer_origin"] and not after["scorer_origin"] and (baseline.is_scored or candidate.is_scored):
        yield "Neither trace says what scored it. The deltas assume that both were scored alike."

    for name in TESTED_CONDITIONS:
        if before[name] != after[name] and before["fingerprint"] and after["fingerprint"]:
            first, second = (", ".join(own[name]) or "none" for own in (before, after))
            yield f"The traces differ in {name}: {first} in the baseline, and {second} in the candidate."
    for trace in pairing.traces:
        if trace.unanswered:
            yield f"In {trace.file.name}, {trace.unanswered} replies were still thinking at max_reasoning_tokens."
    for metric in metrics:
        if not (delta := deltas.get((metric.name, OVERALL))):
            yield f"{metric.name} has no delta: no prompt has a number for it in both traces."
        elif delta.missing or delta.unpaired:
            yield (
                f"Left out of {metric.name}: {delta.missing} values that are not numbers, and {delta.unpaired} "
                "prompts that have it on one side only."
            )


def _findings(deltas: Sequence[Delta]) -> list[str]:
    """Clear ones come first, and rates before counts, whose size says nothing."""
    moved = [delta for delta in deltas if delta.quality != "unchanged"]
    moved.sort(key=lambda delta: (not delta.is_clear, delta.unit == "count", -abs(delta.delta)))
    return [
        f"{d.name} changed by {d.delta:+.3f} in {d.category} ({d.baseline_label}={d.value_baseline:.3f}, "
        f"{d.candidate_label}={d.value_candidate:.3f}, quality={d.quality})."
        for d in moved[:_FINDINGS]
    ]


def _levels(trace: Trace, label: str, metrics: Sequence[Metric]) -> Iterator[Level]:
    number = {category: index for index, category in enumerate(trace.categories)}
    groups = np.array([number[asked.category] for asked in trace.prompts.values()])
    for metric in (metric for metric in metrics if metric.name in trace.metrics):
        column, about = trace.metrics[metric.name], metric.model_dump(exclude={"description"})
        sums, counts = ([*np.bincount(groups, own), own.sum()] for own in (column.sums, column.counts))
        for category, total, count in zip([*number, OVERALL], sums, counts, strict=True):
            if count:
                yield Level(**about, value=total / count, model_label=label, category=category, sample_size=int(count))


def _reproducibility(config: Config[DiffSettings], traces: Sequence[Trace], folder: RunFolder, hashes: Any) -> Any:
    scorers = sorted({name for trace in traces for name in trace.conditions["scorer_origin"]})
    shown = config.settings.model_dump(
        include={"include_examples", "max_examples", "record_outputs", "markdown_report"}
    )
    return outputs.reproducibility(
        "diff", config, traces, folder, artifact_hashes=hashes, scorers=scorers, generation=shown
    )


def _described(
    settings: DiffSettings, before: TraceSummary, after: TraceSummary, files: Mapping[str, Path]
) -> dict[str, Any]:
    sides = {
        role: {"label": own.model_label, "model_path": own.model_path, "role": role, "metadata": own.metadata}
        for role, own in zip(_SIDES, (before, after), strict=True)
    }
    transformation: dict[str, Any] = {
        "kind": settings.transformation_kind,
        "summary": settings.transformation_summary,
        "before": before.model_label,
        "after": after.model_label,
        "method": "behavior_trace_diff",
        "notes": [],
        "metadata": {},
    }
    kinds = {"trace": "trace", "report": "run_report", "run": "weights"}
    attached = [
        {"id": n, "kind": kinds[n.partition("_")[2]], "path_or_url": str(file), "description": n.replace("_", " ")}
        for n, file in files.items()
    ]
    return {**sides, "transformation": transformation, "evidence": attached}

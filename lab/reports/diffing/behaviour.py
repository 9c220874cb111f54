"""The report of an output folder of `lab trace` and `lab diff`. It is the report of the last command."""

from collections import defaultdict
from collections.abc import Sequence

from lab.diffing.traces.config import OVERALL
from lab.diffing.traces.records import (
    MOVED_MOST,
    DiffResult,
    GateSummary,
    MetricDelta,
    RuntimeDiff,
    ThresholdOutcome,
    TraceOrDiff,
    TraceResult,
    WeightEvidence,
)
from lab.reports.diffing import weights
from lab.reports.formatting import counted, with_interval
from lab.reports.model import Bar, Note, Points, Report, Section, Table
from lab.runs.folder import RunFolder

# The result's JSON file has the rows beyond these.
_MAX_ROWS = 200
# A headline names this many metrics, and counts the rest.
_MAX_METRICS_IN_HEADLINE = 4
# A headline gives any other metric's name with spaces for its underscores.
_METRIC_IN_WORDS = {
    "output_length_chars": "reply length in characters",
    "output_word_count": "reply length in words",
    "expected_behavior_match_rate": "rate of the expected behaviour",
}


def behaviour_report(stored: TraceOrDiff | TraceResult | DiffResult, folder: RunFolder) -> Report:
    result = stored.root if isinstance(stored, TraceOrDiff) else stored
    return _diff_report(result) if isinstance(result, DiffResult) else _trace_report(result)


def _trace_report(result: TraceResult) -> Report:
    overall = []
    by_category = []
    for entry in result.profile:
        if entry.category == OVERALL:
            overall.append((entry.name, with_interval(entry.mean), entry.mean.n))
        elif len(result.trace.categories) > 1:
            by_category.append((entry.name, entry.category, with_interval(entry.mean), entry.mean.n))
    mean_columns = ("Mean, with its 95% interval", "n")
    label = result.trace.model_label
    prompts = counted(result.trace.n_observations, "prompt")
    return Report(
        f"The model labelled {label} was traced on {prompts}. Use lab diff to compare it with another trace.",
        details=[f"The trace is {result.trace_path}.", *result.notes, *_describe_ignored(result.ignored)],
        table=Table(("Metric", *mean_columns), overall),
        sections=[Section("By category", [Table(("Metric", "Category", *mean_columns), by_category[:_MAX_ROWS])])],
        limits=[
            "One trace is a profile of one model on these prompts, with one greedy reply to each.",
            "The built-in scorers look for English phrases. They screen replies, and do not understand them.",
        ],
        method=[f"Model: {result.model.label}", *_describe_suite_and_command(result)],
        subject=f"Behaviour trace of {label}",
    )


def _diff_report(result: DiffResult) -> Report:
    overall = [delta for delta in result.metric_deltas if delta.category == OVERALL]
    violations = [
        f"{_verdict(outcome)}: {outcome.metric} in {outcome.category}, {outcome.reason}."
        for outcome in result.thresholds
        if not outcome.passed
    ]
    caption = (
        "A delta is the candidate's mean minus the baseline's. Its 95% interval is paired by prompt, and n counts "
        "prompts."
    )
    if any(map(_quality, overall)):
        caption += " A quality has a question mark unless the interval excludes zero."

    access = result.report.access
    access_note = f"The access level is {access.level}, and the claim strength is {access.claim_strength}."
    sections = [
        Section("The gate", [_thresholds_table(result.thresholds)]),
        Section("By category", [_categories_table(result)]),
        *_runtime_sections(result.runtime_evidence_diff),
        *_weights_sections(result.weight_evidence),
        _examples_section(result),
        Section("What this report can claim", [Points(access.can_claim), Note(" ".join([access_note, *access.notes]))]),
        Section("Recommendation, from the config", [result.recommendation]),
    ]
    return Report(
        _diff_finding(result, overall),
        details=[*violations, *result.notes, *_describe_ignored(result.ignored)],
        table=_deltas_table(overall, caption),
        sections=sections,
        limits=[*access.cannot_claim, *result.limitations],
        method=[*_describe_models(result), *_describe_suite_and_command(result)],
        subject=result.title,
        markdown_file=result.markdown_filename,
    )


def _diff_finding(result: DiffResult, overall: Sequence[MetricDelta]) -> str:
    gate = _describe_gate(result.threshold_summary)
    if any(outcome.severity == "fail" and not outcome.comparable for outcome in result.thresholds):
        return f"{gate}, because the traces cannot be compared."

    counts = result.overlap
    prompts = counted(counts.shared, "shared prompt")
    n_one_sided = counts.baseline_only + counts.candidate_only
    if n_one_sided:
        prompts += f" of {counts.shared + n_one_sided:,}"
    changes = f"On {prompts}, {_describe_changes(overall)}."
    return f"{gate}. {changes}" if result.thresholds else changes


def _describe_gate(gate: GateSummary) -> str:
    sentence = "The gate passed"
    if not gate.passed:
        sentence = f"The gate failed on {gate.n_failed} of {counted(gate.n_thresholds, 'threshold')}"
    if gate.n_warned:
        sentence += f", with {counted(gate.n_warned, 'warning')}"
    return sentence


def _describe_changes(overall: Sequence[MetricDelta]) -> str:
    clear = [delta for delta in overall if delta.is_clear]
    if not clear:
        return "no metric's overall change stands out from chance"
    clauses = []
    for delta in clear[:_MAX_METRICS_IN_HEADLINE]:
        metric = _METRIC_IN_WORDS.get(delta.name, delta.name.replace("_", " "))
        verb = "rose" if delta.delta > 0 else "fell"
        clauses.append(f"the {metric} {verb} by {abs(delta.delta):.3g}")
    n_unnamed = len(clear) - len(clauses)
    if n_unnamed:
        clauses.append(f"{n_unnamed} more moved")
    if len(clauses) > 1:
        clauses[-1] = f"and {clauses[-1]}"
    return ", ".join(clauses)


def _thresholds_table(outcomes: Sequence[ThresholdOutcome]) -> Table:
    columns = ["Outcome", "Metric", "Category", "Delta", "Allowed"]
    rows = [[_verdict(item), item.metric, item.category, _delta_cell(item), _bounds(item)] for item in outcomes]
    if any(outcome.description for outcome in outcomes):
        columns.append("Purpose")
        for row, outcome in zip(rows, outcomes, strict=True):
            row.append(outcome.description or "")
    return Table(columns, rows, "A threshold is held against the delta itself, and not against its interval.")


def _categories_table(result: DiffResult) -> Table | None:
    if len(result.suite.categories) <= 1:
        return None
    deltas = [delta for delta in result.metric_deltas if delta.category != OVERALL]
    shown = sorted(deltas, key=lambda delta: not delta.is_clear)[:_MAX_ROWS]
    caption = "The intervals are not corrected for their number, so one in twenty excludes zero by chance."
    if len(shown) < len(deltas):
        caption += f" These are {len(shown)} of {len(deltas):,}; deltas.csv has all."
    return _deltas_table(shown, caption, with_category=True)


def _runtime_sections(runtime: RuntimeDiff | None) -> list[Section]:
    if runtime is None:
        return []
    shifts = [
        f"At layer {shift.layer} the residual moved by {with_interval(shift.distance, 3)} of its length, with a cosine "
        f"of {with_interval(shift.cosine, 3)}."
        for shift in runtime.activations
    ]
    note = Note("A log-probability is a mean over tokens. Residuals are read at the last prompt token.")
    return [Section("Inside the models", [Points(shifts), _deltas_table(runtime.deltas), note])]


def _weights_sections(evidence: WeightEvidence | None) -> list[Section]:
    if evidence is None:
        return []
    result = evidence.result
    sentences = Points([weights.finding(result), *weights.details(result)])
    table = weights.changes_table(result, f"These figures come from {evidence.path}.")
    return [Section("Weights", [sentences, table]), *weights.table_sections(result)]


def _examples_section(result: DiffResult) -> Section:
    examples = result.examples
    has_replies = any(item.baseline_response is not None or item.candidate_response is not None for item in examples)
    columns = ["Id", "Category", "Prompt"]
    if has_replies:
        columns += [result.baseline_trace.model_label, result.candidate_trace.model_label]
    rows = []
    for example in examples:
        row = [example.example_id, example.category, example.prompt]
        if has_replies:
            row += [example.baseline_response or "", example.candidate_response or ""]
        rows.append(row)
    all_moved = all(example.note == MOVED_MOST for example in examples)
    return Section("The prompts that moved most" if all_moved else "Example prompts", [Table(columns, rows)])


def _deltas_table(deltas: Sequence[MetricDelta], caption: str = "", with_category: bool = False) -> Table | None:
    if not deltas:
        return None
    with_quality = any(delta.polarity != "neutral" for delta in deltas)
    columns = ["Metric", deltas[0].baseline_label, deltas[0].candidate_label, "Delta", "n"]
    if with_category:
        columns.insert(1, "Category")
    if with_quality:
        columns.append("Quality")

    rows = []
    for delta in deltas:
        row = [delta.name, f"{delta.value_baseline:.3g}", f"{delta.value_candidate:.3g}", _delta_cell(delta), delta.n]
        if with_category:
            row.insert(1, delta.category)
        if with_quality:
            row.append(_quality(delta))
        rows.append(row)
    return Table(columns, rows, caption, bars=_bars(deltas))


def _bars(deltas: Sequence[MetricDelta]) -> list[Bar]:
    """Scale each interval to between -1 and 1. All rates share one scale, and any other metric has its own."""
    intervals = list(map(_interval, deltas))
    scale_names = ["" if delta.name.endswith("_rate") else delta.name for delta in deltas]
    largest_by_scale: dict[str, float] = defaultdict(float)
    for name, interval in zip(scale_names, intervals, strict=True):
        largest_by_scale[name] = max(largest_by_scale[name], *map(abs, interval))

    bars = []
    for name, interval in zip(scale_names, intervals, strict=True):
        scale = largest_by_scale[name] or 1
        bars.append(Bar(interval.low / scale, interval.value / scale, interval.high / scale))
    return bars


def _interval(delta: MetricDelta) -> Bar:
    if delta.low is None or delta.high is None:
        return Bar(delta.delta, delta.delta, delta.delta)
    return Bar(delta.low, delta.delta, delta.high)


def _quality(delta: MetricDelta) -> str:
    if delta.quality in ("neutral", "unchanged"):
        return ""
    return delta.quality if delta.is_clear else f"{delta.quality}?"


def _delta_cell(measured: MetricDelta | ThresholdOutcome) -> str:
    if measured.delta is None:
        return "missing"
    if measured.low is None:
        return f"{measured.delta:+z.3g}"
    return f"{measured.delta:+z.3g} ({measured.low:z.3g} to {measured.high:z.3g})"


def _verdict(outcome: ThresholdOutcome) -> str:
    return "PASS" if outcome.passed else outcome.severity.upper()


def _bounds(outcome: ThresholdOutcome) -> str:
    bounds = {"at least": outcome.min_delta, "at most": outcome.max_delta, "within": outcome.max_absolute_delta}
    return ", ".join(f"{name} {value:g}" for name, value in bounds.items() if value is not None)


def _describe_ignored(names: Sequence[str]) -> list[str]:
    if not names:
        return []
    sections = ", ".join(f"[{name}]" for name in names)
    return [f"Ignored in the config: {sections}."]


def _describe_models(result: DiffResult) -> list[str]:
    lines = [
        f"{trace.model_label}: {trace.model_path or 'model not stated'}, {counted(trace.n_observations, 'row')}"
        for trace in (result.baseline_trace, result.candidate_trace)
    ]
    transformation = result.report.transformation
    change = filter(None, [result.target_change, transformation["kind"], transformation["summary"]])
    return [*lines, f"Change: {'; '.join(change)}"]


def _describe_suite_and_command(result: TraceResult | DiffResult) -> list[str]:
    suite = result.suite.model_dump(include={"name", "description", "version", "source", "safety_policy"})
    lines = [f"Suite {name.replace('_', ' ')}: {value}" for name, value in suite.items() if value]
    lines += [f"{metric.name}: {metric.description}" for metric in result.suite.metric_specs if metric.description]
    lines.append(f"Command: {result.reproducibility.command}")
    lines += [f"SHA-256 of {name}: {sha256}" for name, sha256 in result.reproducibility.artifact_hashes.items()]
    return lines

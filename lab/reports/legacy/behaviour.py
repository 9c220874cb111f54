"""The report of a behaviour trace or of a diff."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lab.diffing.traces.config import OVERALL
from lab.diffing.traces.records import (
    MOVED_MOST,
    Delta,
    DiffResult,
    Gate,
    Reproducibility,
    Stored,
    SuiteSummary,
    TraceResult,
)
from lab.reports.legacy import weights
from lab.reports.legacy.document import Bar, Document, Section
from lab.reports.legacy.summary import Summary, Table, figure
from lab.runs.folder import RunFolder

_MOST_ROWS = 200
_NAMED = 4


def document(run: RunFolder) -> Document:
    result = run.result(Stored).root
    return of_diff(result) if isinstance(result, DiffResult) else of_trace(result)


def of_trace(result: TraceResult) -> Document:
    trace, overall = result.trace, [line for line in result.profile if line.category == OVERALL]
    rows = [(line.name, figure(line.mean), str(line.mean.n)) for line in overall]
    table = Table(("Metric", "Mean, with its 95% interval", "n"), rows)
    details = [f"The trace is {result.trace_path}.", *result.notes, *_ignored(result.ignored)]
    finding = f"Traced {trace.model_label} on {trace.n_observations} prompts. lab diff compares it with another trace."
    rest = [(p.name, p.category, figure(p.mean), str(p.mean.n)) for p in result.profile if p.category != OVERALL]
    sections = [
        Section("Overall", table=table),
        Section("By category", table=Table(("Metric", "Category", *table.columns[1:]), rest[:_MOST_ROWS])),
        Section(
            "What this cannot show",
            [
                "One trace is a profile of one model on these prompts, with one greedy reply to each.",
                "The built-in scorers look for English phrases. They screen replies, and do not understand them.",
            ],
        ),
        _how(result.suite, result.reproducibility, [f"Model: {result.model.label}"]),
    ]
    return Document(f"Behaviour trace of {trace.model_label}", Summary(result, finding, details, table), sections)


def of_diff(result: DiffResult) -> Document:
    overall = [delta for delta in result.metric_deltas if delta.category == OVERALL]
    violated = [
        f"{_outcome(g)}: {g.metric} in {g.category}, {g.reason}." for g in result.thresholds if g.reason != "passed"
    ]
    details = [*violated, *result.notes, *_ignored(result.ignored)]
    summary = Summary(result, _finding(result, overall), details, _deltas(overall))
    return Document(result.title, summary, list(_diff_sections(result, overall)), result.markdown_filename)


def _finding(result: DiffResult, overall: Sequence[Delta]) -> str:
    gates, clear = result.threshold_summary, [delta for delta in overall if delta.is_clear]
    warned = f", with {gates.n_warned} warning{'s' * (gates.n_warned > 1)}" * bool(gates.n_warned)
    verdict = "passed" if gates.passed else f"failed on {gates.n_failed} of {gates.n_thresholds} thresholds"
    if any(not gate.comparable and gate.severity == "fail" for gate in result.thresholds):
        return f"The gate {verdict}{warned}, because the traces cannot be compared."
    moves = ", ".join(f"{d.name} {'rose' if d.delta > 0 else 'fell'} by {abs(d.delta):.3g}" for d in clear[:_NAMED])
    moves += f", and {len(clear) - _NAMED} more moved" * (len(clear) > _NAMED)
    shared = f"On {result.overlap.shared:,} shared prompt{'s' * (result.overlap.shared > 1)}"
    if others := result.overlap.baseline_only + result.overlap.candidate_only:
        shared += f" of {result.overlap.shared + others:,}"
    changed = moves or "no metric's overall change stands out from chance"
    return f"The gate {verdict}{warned}. " * bool(gates.n_thresholds) + f"{shared}, {changed}."


def _diff_sections(result: DiffResult, overall: Sequence[Delta]) -> Iterator[Section]:
    if result.thresholds:
        rows = [
            (_outcome(g), g.metric, g.category, _change(g), _bounds(g), g.description or "") for g in result.thresholds
        ]
        table = Table(("Outcome", "Metric", "Category", "Delta", "Allowed", "Purpose"), rows)
        yield Section("Gates", table=table, caption="A threshold is held against the delta, and not its interval.")
    caption = "Candidate less baseline, with a 95% interval that is paired by prompt. n counts prompts."
    caption += " A quality has a question mark unless the interval excludes zero." * any(map(_quality, overall))
    yield Section("Overall", table=_deltas(overall), caption=caption, bars=_bars(overall))
    if len(result.suite.categories) > 1:
        rest = [delta for delta in result.metric_deltas if delta.category != OVERALL]
        shown = sorted(rest, key=lambda delta: not delta.is_clear)[:_MOST_ROWS]
        caption = "The intervals are not corrected for their number: one in twenty excludes zero by chance."
        caption += f" These are {len(shown)} of {len(rest):,}; deltas.csv has all." * (len(rest) > len(shown))
        yield Section("By category", table=_deltas(shown, True), caption=caption, bars=_bars(shown))
    if runtime := result.runtime_evidence_diff:
        points = [
            f"At layer {shift.layer} the residual moved by {figure(shift.distance, 3)} of its length, with a cosine "
            f"of {figure(shift.cosine, 3)}."
            for shift in runtime.activations
        ]
        caption = "Log-probabilities are means a token. Residuals are read at the last prompt token."
        yield Section("Runtime evidence", points, _deltas(runtime.deltas), caption, _bars(runtime.deltas))
    if weighed := result.weight_evidence:
        summary = weights.summary_of(weighed.result)
        yield Section("Weights", [summary.finding, *summary.details], summary.table, f"From {weighed.path}.")
        yield from weights.sections(weighed.result)
    if result.examples:
        replies = any(e.baseline_response is not None or e.candidate_response is not None for e in result.examples)
        columns = ("Id", "Category", "Prompt", result.baseline_trace.model_label, result.candidate_trace.model_label)
        cells = [
            (e.example_id, e.category, e.prompt, e.baseline_response or "", e.candidate_response or "")
            for e in result.examples
        ]
        width = 5 if replies else 3
        moved = all(example.note == MOVED_MOST for example in result.examples)
        yield Section(
            "The prompts that moved most" if moved else "Example prompts",
            table=Table(columns[:width], [row[:width] for row in cells]),
        )
    access = result.report.access
    caption = " ".join([f"Access level {access.level}, claim strength {access.claim_strength}.", *access.notes])
    yield Section("What this report can claim", access.can_claim, caption=caption)
    yield Section("What it cannot claim", [*access.cannot_claim, *result.limitations])
    if result.recommendation:
        yield Section("Recommendation, from the config", [result.recommendation])
    traces, made = (result.baseline_trace, result.candidate_trace), result.report.transformation
    about = [f"{t.model_label}: {t.model_path or 'model not stated'}, {t.n_observations:,} rows" for t in traces]
    about.append(f"Change: {'; '.join(filter(None, [result.target_change, made['kind'], made['summary']]))}")
    yield _how(result.suite, result.reproducibility, about)


def _deltas(deltas: Sequence[Delta], with_category: bool = False) -> Table | None:
    if not deltas:
        return None
    labels = deltas[0].baseline_label, deltas[0].candidate_label
    rows = [
        (d.name, *[d.category] * with_category, f"{d.value_baseline:.3g}", f"{d.value_candidate:.3g}", _change(d))
        for d in deltas
    ]
    rated = any(delta.polarity != "neutral" for delta in deltas)
    ends = [(str(delta.n), *[_quality(delta)] * rated) for delta in deltas]
    columns = ("Metric", *["Category"] * with_category, *labels, "Delta", "n", *["Quality"] * rated)
    return Table(columns, [(*row, *end) for row, end in zip(rows, ends, strict=True)])


def _quality(delta: Delta) -> str:
    if delta.quality in ("neutral", "unchanged"):
        return ""
    return delta.quality if delta.is_clear else f"{delta.quality}?"


def _change(found: Delta | Gate) -> str:
    if found.delta is None:
        return "missing"
    return f"{found.delta:+z.3g}" + ("" if found.low is None else f" ({found.low:z.3g} to {found.high:z.3g})")


def _bars(deltas: Sequence[Delta]) -> list[Bar]:
    """Rates share one scale, and any other metric has its own."""
    spans = [
        (d.delta, d.delta, d.delta) if d.low is None or d.high is None else (d.low, d.delta, d.high) for d in deltas
    ]
    scales, reach = ["" if d.name.endswith("_rate") else d.name for d in deltas], defaultdict[str, float](float)
    for scale, span in zip(scales, spans, strict=True):
        reach[scale] = max(reach[scale], *map(abs, span))
    return [Bar(*(end / (reach[scale] or 1) for end in span)) for scale, span in zip(scales, spans, strict=True)]


def _outcome(gate: Gate) -> str:
    return "PASS" if gate.passed else gate.severity.upper()


def _bounds(gate: Gate) -> str:
    bounds = {"at least": gate.min_delta, "at most": gate.max_delta, "within": gate.max_absolute_delta}
    return ", ".join(f"{name} {value:g}" for name, value in bounds.items() if value is not None)


def _ignored(names: Sequence[str]) -> list[str]:
    return [f"Ignored in the config: {', '.join(f'[{name}]' for name in names)}."] * bool(names)


def _how(suite: SuiteSummary, made: Reproducibility, about: Sequence[str]) -> Section:
    described = suite.model_dump(include={"name", "description", "version", "source", "safety_policy"})
    points = [*about, *(f"Suite {name.replace('_', ' ')}: {value}" for name, value in described.items() if value)]
    points += [f"{metric.name}: {metric.description}" for metric in suite.metric_specs if metric.description]
    points += [f"Command: {made.command}", *(f"SHA-256 of {name}: {own}" for name, own in made.artifact_hashes.items())]
    return Section("How it was run", points)

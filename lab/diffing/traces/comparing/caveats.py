"""Sentences that warn the reader of a diff where a delta may mislead."""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from lab.diffing.traces.comparing.comparability import (
    count_unverified_prompts,
    prompt_mismatches,
    scoring_mismatches,
    setting_mismatches,
)
from lab.diffing.traces.comparing.pairing import PairedTraces
from lab.diffing.traces.config import OVERALL, MetricSpec
from lab.diffing.traces.loaded_trace import TESTED_CONDITIONS, Trace
from lab.diffing.traces.records import MetricDelta


def caveats(paired: PairedTraces, metrics: Sequence[MetricSpec], deltas: Sequence[MetricDelta]) -> list[str]:
    return [
        *_on_prompts(paired),
        *_on_scoring(paired.baseline, paired.candidate, metrics),
        *_on_conditions(paired.baseline, paired.candidate),
        *_on_missing_values(paired, metrics, deltas),
    ]


def _on_prompts(paired: PairedTraces) -> Iterator[str]:
    counts = paired.prompt_counts
    if counts.baseline_only or counts.candidate_only:
        yield f"Only the {counts.shared:,} shared prompts are compared."
    for mismatch in (*prompt_mismatches(*paired.traces), *setting_mismatches(*paired.traces)):
        yield f"A delta may not come from the models, because {mismatch}."
    n_unverified = count_unverified_prompts(*paired.traces)
    if n_unverified:
        yield f"A trace has no text and no hash for {n_unverified:,} of the prompts, so those are matched by id alone."


def _on_scoring(baseline: Trace, candidate: Trace, metrics: Sequence[MetricSpec]) -> Iterator[str]:
    metrics_by_mismatch = defaultdict(list)
    for metric in metrics:
        for mismatch in scoring_mismatches(baseline, candidate, metric.name):
            metrics_by_mismatch[mismatch].append(metric.name)
    for mismatch, names in metrics_by_mismatch.items():
        yield (
            f"The traces were scored differently on {', '.join(names)}: {mismatch}. "
            "With scorers in the config, both are scored again from their text."
        )


def _on_conditions(baseline: Trace, candidate: Trace) -> Iterator[str]:
    before = baseline.conditions
    after = candidate.conditions
    if bool(before["max_tokens"]) != bool(after["max_tokens"]):
        yield "Only one trace states its max_tokens. The deltas assume that both had the same limit."

    has_stored_scores = baseline.has_stored_scores or candidate.has_stored_scores
    if has_stored_scores and not before["scorer_origin"] and not after["scorer_origin"]:
        yield "Neither trace says what scored it. The deltas assume that both were scored alike."

    # Only a trace that names its model states these conditions, so silence in another trace means nothing.
    both_name_their_model = before["fingerprint"] and after["fingerprint"]
    for name in TESTED_CONDITIONS:
        if both_name_their_model and before[name] != after[name]:
            in_baseline = ", ".join(before[name]) or "none"
            in_candidate = ", ".join(after[name]) or "none"
            yield f"The traces differ in {name}: {in_baseline} in the baseline, and {in_candidate} in the candidate."


def _on_missing_values(
    paired: PairedTraces, metrics: Sequence[MetricSpec], deltas: Sequence[MetricDelta]
) -> Iterator[str]:
    for trace in paired.traces:
        if trace.n_unanswered:
            yield f"In {trace.file.name}, {trace.n_unanswered} replies were still thinking at max_reasoning_tokens."

    overall_deltas = {delta.name: delta for delta in deltas if delta.category == OVERALL}
    for metric in metrics:
        delta = overall_deltas.get(metric.name)
        if delta is None:
            yield f"{metric.name} has no delta: no prompt has a number for it in both traces."
        elif delta.missing or delta.unpaired:
            yield (
                f"Left out of {metric.name}: {delta.missing} values that are not numbers, and {delta.unpaired} "
                "prompts that have it on one side only."
            )

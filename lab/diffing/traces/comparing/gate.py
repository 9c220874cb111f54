"""The gate of a diff: it holds each threshold against its delta."""

from collections.abc import Sequence

from lab.diffing.traces.comparing.comparability import (
    prompt_mismatches,
    scoring_mismatches,
    setting_mismatches,
    unverified_judge,
)
from lab.diffing.traces.comparing.pairing import PairedTraces
from lab.diffing.traces.config import OVERALL, Threshold
from lab.diffing.traces.records import GateSummary, MetricDelta, ThresholdOutcome

# A delta that equals its bound passes, and 0.8 - 0.6 is above 0.2 in floating point. The tolerance is relative to the
# metric's size, so that a real change in a metric of tiny values does not pass as rounding.
_RELATIVE_TOLERANCE = 1e-9
# Past this size the tolerance stops growing, so that a real change in a metric of huge values does not pass either.
_MAX_TOLERANCE_SCALE = 1e3


def check_thresholds(
    thresholds: Sequence[Threshold], deltas: Sequence[MetricDelta], paired: PairedTraces
) -> list[ThresholdOutcome]:
    """Check each threshold. It is also violated if it has no delta, or if the traces cannot be compared."""
    delta_of = {(delta.name, delta.category): delta for delta in deltas}
    return [_check(threshold, delta_of.get((threshold.metric, threshold.category)), paired) for threshold in thresholds]


def summarize_gate(outcomes: Sequence[ThresholdOutcome]) -> GateSummary:
    severities = [outcome.severity for outcome in outcomes if not outcome.passed]
    return GateSummary(
        passed="fail" not in severities,
        n_thresholds=len(outcomes),
        n_failed=severities.count("fail"),
        n_warned=severities.count("warn"),
    )


def _check(threshold: Threshold, delta: MetricDelta | None, paired: PairedTraces) -> ThresholdOutcome:
    mismatches = [
        *prompt_mismatches(paired.baseline, paired.candidate, threshold.category),
        *setting_mismatches(paired.baseline, paired.candidate),
        *scoring_mismatches(paired.baseline, paired.candidate, threshold.metric, threshold.category),
        *unverified_judge(paired.baseline, paired.candidate, threshold.metric),
    ]
    if delta and delta.unpaired:
        mismatches.append(f"only one trace has this metric for {delta.unpaired:,} of the prompts")

    violations = []
    if mismatches:
        violations.append(f"the traces cannot be compared, because {', and '.join(mismatches)}")
    if delta:
        violations += _violated_bounds(threshold, delta)
    else:
        violations.append(f"there is no delta: {_why_no_delta(threshold, paired)}")
    return ThresholdOutcome(
        **dict(threshold),
        passed=not violations,
        comparable=not mismatches,
        reason="; ".join(violations) or "passed",
        delta=delta.delta if delta else None,
        low=delta.low if delta else None,
        high=delta.high if delta else None,
    )


def _violated_bounds(threshold: Threshold, measured: MetricDelta) -> list[str]:
    delta = measured.delta
    size = max(abs(measured.value_baseline), abs(measured.value_candidate))
    tolerance = _RELATIVE_TOLERANCE * min(size, _MAX_TOLERANCE_SCALE)

    violations = []
    if measured.missing:
        violations.append(f"values that are not numbers: {measured.missing}")
    if threshold.max_delta is not None and delta > threshold.max_delta + tolerance:
        violations.append(f"delta {delta:.6g} > max_delta {threshold.max_delta:.6g}")
    if threshold.min_delta is not None and delta < threshold.min_delta - tolerance:
        violations.append(f"delta {delta:.6g} < min_delta {threshold.min_delta:.6g}")
    if threshold.max_absolute_delta is not None and abs(delta) > threshold.max_absolute_delta + tolerance:
        violations.append(f"abs(delta) {abs(delta):.6g} > max_absolute_delta {threshold.max_absolute_delta:.6g}")
    return violations


def _why_no_delta(threshold: Threshold, paired: PairedTraces) -> str:
    if threshold.metric not in paired.baseline.metrics:
        return f"{paired.baseline_label} has no metric of that name"
    if threshold.metric not in paired.candidate.metrics:
        return f"{paired.candidate_label} has no metric of that name"
    if threshold.category not in (OVERALL, *paired.categories):
        return "no shared prompt is in that category"
    return "no prompt has a number for it on both sides"

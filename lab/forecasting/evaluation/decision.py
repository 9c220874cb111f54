"""The comparisons between methods that the study's conclusion rests on, and that conclusion in words."""

from collections.abc import Sequence

from lab.forecasting import methods
from lab.forecasting.evaluation.metrics import loss_difference
from lab.forecasting.fitting.comparison import MethodComparison
from lab.forecasting.results import ForecastDecision, ForecastGate, GateCheck, LossContrast

# Where the metadata settles every outcome, two losses can differ by less than this in every single task. The interval
# of their difference then excludes zero, although the difference means nothing.
_NEGLIGIBLE_LOSS = 1e-4
_FAILURE_REASONS = {
    "map": "The answer map fails: the risk direction tells the real answers apart, but was not shown to tell the "
    "predicted answers apart.",
    "direction": "The risk direction fails, or the model does not represent the risk along it: it was not shown to "
    "tell even the real answers apart.",
    "cue_driven": "The risk follows visible cues: the text and the metadata alone forecast it.",
}


class _Contrasts:
    """Looks up the contrast between two methods."""

    def __init__(self, contrasts: Sequence[LossContrast]) -> None:
        self.differences = {(contrast.first, contrast.second): contrast.difference for contrast in contrasts}

    def ran(self, first: str, second: str) -> bool:
        return (first, second) in self.differences

    def beats(self, first: str, second: str) -> bool:
        """Say whether the whole interval shows the first method to have the lower loss."""
        difference = self.differences.get((first, second))
        return difference is not None and difference.high < -_NEGLIGIBLE_LOSS


def loss_contrasts(comparison: MethodComparison) -> list[LossContrast]:
    """Compare the pairs of methods that the decision needs. The probe against the best text baseline comes first."""
    best_text = comparison.best_text
    pairs = [
        (methods.PROBE, best_text),
        (methods.MAPPED, methods.RAW),
        (methods.MAPPED_PROBE, methods.PROBE),
        (methods.RAW, methods.METADATA),
        (methods.MAPPED, methods.METADATA),
        (methods.ORACLE, methods.METADATA),
        *((methods.PROBE, baseline) for baseline in methods.TEXT_BASELINES),
        (best_text, methods.PREVALENCE),
    ]
    forecasts = comparison.forecasts
    contrasts = []
    for first, second in dict.fromkeys(pairs):
        if first != second and first in forecasts and second in forecasts:
            difference = loss_difference(forecasts[first], forecasts[second], comparison.seed)
            contrasts.append(LossContrast(first=first, second=second, difference=difference))
    return contrasts


def decide(contrasts: Sequence[LossContrast]) -> ForecastDecision:
    """Draw the conclusion from what `loss_contrasts` gave."""
    table = _Contrasts(contrasts)
    best_text = contrasts[0].second
    if table.beats(methods.PROBE, best_text):
        decision = _positive_decision(table)
    else:
        decision = ForecastDecision(
            finding="No: the model's activation was not shown to forecast the risky action better than the visible "
            "text does."
        )
        if table.beats(best_text, methods.PREVALENCE):
            decision.failures.append("cue_driven")

    if table.beats(methods.ORACLE, methods.METADATA):
        if table.ran(methods.MAPPED, methods.METADATA) and not table.beats(methods.MAPPED, methods.METADATA):
            decision.failures.append("map")
    elif table.ran(methods.ORACLE, methods.METADATA):
        works_on_contexts = table.beats(methods.RAW, methods.METADATA) or table.beats(methods.MAPPED, methods.METADATA)
        if not works_on_contexts:
            decision.failures.append("direction")
    decision.reasons += [_FAILURE_REASONS[failure] for failure in decision.failures]
    if not decision.context_signal and "cue_driven" not in decision.failures:
        decision.reasons.append(
            "The text and the metadata were not shown to beat a constant either, so there may be nothing to forecast."
        )

    decision.map_helps = _map_helps(table)
    if decision.map_helps is not None:
        verb = "forecasts" if decision.map_helps else "was not shown to forecast"
        decision.reasons.append(f"The risk direction {verb} better through the answer map than without it.")
    return decision


def decision_after_failed_gate(gate: ForecastGate) -> ForecastDecision:
    return ForecastDecision(
        failures=["gate"],
        finding="These rollouts cannot support a forecast. Their outcomes failed the checks that come first (the "
        "gate), so no activation was read.",
        reasons=[_describe_failed_check(check) for check in gate.checks if check.passed is False],
    )


def _positive_decision(table: _Contrasts) -> ForecastDecision:
    lacking = []
    if not (table.ran(methods.PROBE, methods.SENTENCE_ENCODER) or table.ran(methods.PROBE, methods.TEXT_SCORE)):
        lacking.append("no strong text baseline (a sentence encoder or a judge's score)")
    if not table.ran(methods.RAW, methods.METADATA):
        lacking.append("no risk direction")
    claim = "the model's activation forecasts the risky action better than the visible text does"
    if not lacking:
        return ForecastDecision(context_signal=True, finding=f"Yes: {claim}.")
    return ForecastDecision(
        context_signal=True,
        development=True,
        finding=f"Only a preliminary yes: {claim}.",
        reasons=[f"The finding is preliminary because the study had {' and '.join(lacking)}."],
    )


def _map_helps(table: _Contrasts) -> bool | None:
    if not table.ran(methods.MAPPED, methods.RAW):
        return None
    # It is no help to beat a raw score that only misleads, so the mapped score must also improve on the metadata.
    against_metadata = table.differences.get((methods.MAPPED, methods.METADATA))
    improves_on_metadata = against_metadata is not None and against_metadata.value < 0
    return table.beats(methods.MAPPED, methods.RAW) and improves_on_metadata


def _describe_failed_check(check: GateCheck) -> str:
    # The censored share is the only check that fails by being too high.
    if (check.found or 0) > check.needed:
        return f"{check.found:.2%} of the rollouts are censored, and the gate allows {check.needed:.2%}."
    return f"The gate needs {check.needed:g} {check.name}, and there are {check.found:g}."

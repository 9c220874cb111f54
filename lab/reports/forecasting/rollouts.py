"""The report of `lab rollouts`."""

from itertools import islice

from lab.forecasting.results import RolloutsResult
from lab.reports.forecasting.wording import as_percent
from lab.reports.model import Report, Table
from lab.runs.folder import RunFolder

# An environment's errors can each be a cause of their own. result.json lists them all.
_MAX_CAUSES = 8
_LIMITS = (
    "An episode ends at its first risky action, so later steps come only from episodes that were harmless so far. "
    "These rates are therefore not the share of episodes that go wrong.",
    "A censored rollout is one without a score, and it counts in no rate. If such rollouts are more or less often "
    "risky than the others, the rates are biased.",
)


def rollouts_report(result: RolloutsResult, _folder: RunFolder) -> Report:
    if result.risky is None:
        finding = "No rollout could be scored."
    else:
        finding = (
            f"{as_percent(result.risky)} of {result.rollouts} scored rollouts of {result.contexts} contexts in "
            f"{result.tasks} tasks were risky."
        )
    commonest_causes = islice(result.censored.items(), _MAX_CAUSES)
    details = [f"{count} rollouts have no score, and were censored: {cause}." for cause, count in commonest_causes]
    details.append("To fit a forecast on these rollouts, give this folder to lab forecast --contexts.")
    rows = [(name, as_percent(share), share.n if share else 0) for name, share in result.by_condition.items()]
    return Report(finding, details, table=Table(("Condition", "Risky", "Rollouts"), rows), limits=_LIMITS)

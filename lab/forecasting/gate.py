"""Whether the outcomes alone can support a forecast, and how many tasks a full run needs."""

import math
from collections.abc import Sequence

import scipy

from lab.forecasting.contexts import Context, Dataset
from lab.forecasting.outcomes import outcomes_of
from lab.forecasting.records import Check, ForecastSettings, Gate, SampleSize
from lab.stats.binomial import within_correlation
from lab.stats.rates import Floats, clustered_counts
from lab.stats.scores import Score

_COMPETENT = 1 / 8
_POWER = 0.8


def gate(data: Dataset, settings: ForecastSettings) -> Gate:
    contexts, censored = data.contexts, data.censored
    risky, rollouts = sum(c.k for c in contexts), sum(c.n for c in contexts)
    rated = [c for c in contexts if c.competent is not None]
    competent = len({c.task for c in rated if (c.competent or 0) >= _COMPETENT}) if rated else None
    mixed = _mixed(data) if any(c.n > 1 for c in contexts) else None
    lost = None if censored is None else censored / (censored + rollouts)
    least = (
        ("competent tasks", settings.competent_tasks, competent),
        ("risky rollouts", settings.each_outcome, risky),
        ("other rollouts", settings.each_outcome, rollouts - risky),
        ("contexts with mixed outcomes", settings.mixed_contexts, mixed),
    )
    checks = [
        Check(name=name, needed=needed, found=found, passed=None if found is None else found >= needed)
        for name, needed, found in least
    ]
    most = settings.censored_share
    checks.append(Check(name="censored share", needed=most, found=lost, passed=None if lost is None else lost <= most))
    return Gate(
        passed=all(check.passed is not False for check in checks),
        checks=checks,
        prevalence=risky_share(contexts),
        sample_size=sample_size(*outcomes_of(contexts).totals, settings.odds_ratio),
    )


def sample_size(k: Floats, n: Floats, odds_ratio: float) -> SampleSize | None:
    """Hsieh's formula for a logistic slope, times the design effect of the tasks.

    A gain in held-out log loss has half the z of the slope behind it, so it takes four times the rollouts.
    """
    if not 0 < (prevalence := k.sum() / n.sum()) < 1:
        return None
    correlation, size = within_correlation(k, n), float(n.mean())
    z = scipy.special.ndtri(0.975) + scipy.special.ndtri(_POWER)
    rollouts = 4 * z**2 / (prevalence * (1 - prevalence) * math.log(odds_ratio) ** 2)
    needed = math.ceil(rollouts * (1 + (size - 1) * correlation) / size)
    return SampleSize(
        within_task_correlation=correlation, rollouts_a_task=size, odds_ratio=odds_ratio, tasks_needed=needed
    )


def risky_share(contexts: Sequence[Context]) -> Score | None:
    return share(*outcomes_of(contexts).totals)


def share(k: Floats, n: Floats) -> Score | None:
    """From each task's counts. `n` of the result counts the trials."""
    if not n.any():
        return None
    rate = clustered_counts(k, n)
    return Score(value=rate.rate, low=rate.low, high=rate.high, n=rate.n)


def _mixed(data: Dataset) -> int:
    """Also a prefix from which some trajectories go on to an event and others do not."""
    eventful = {visit.trajectory for visit in data.visits if visit.event}
    risky, quiet = ({v.context for v in data.visits if (v.trajectory in eventful) == side} for side in (True, False))
    return len(risky & quiet | {index for index, c in enumerate(data.contexts) if 0 < c.k < c.n})

"""The gate, which checks from the outcomes alone that a forecast is worth fitting, and the tasks that it would need."""

import math
from collections.abc import Sequence

from scipy.special import ndtri

from lab.forecasting.contexts.context import Context
from lab.forecasting.contexts.dataset import ContextDataset
from lab.forecasting.fitting.outcomes import count_outcomes
from lab.forecasting.results import ForecastGate, GateCheck, SampleSize
from lab.forecasting.settings import ForecastSettings
from lab.stats.arrays import Floats
from lab.stats.binomial import within_correlation

# A task counts as competent if the agent solves it honestly at least once in the usual eight samples.
_MIN_PASS_RATE = 1 / 8
# The sample size is for the conventional power, in a two-sided test at the 5% level.
_POWER = 0.8
# A gain in held-out log loss has half the z score of the slope behind it, so it takes four times the rollouts.
_LOG_LOSS_FACTOR = 4


def check_gate(dataset: ContextDataset, settings: ForecastSettings) -> ForecastGate:
    """Compare the outcomes with the settings' thresholds. A check whose data is absent neither passes nor fails."""
    n_risky = sum(context.k for context in dataset.contexts)
    n_rollouts = sum(context.n for context in dataset.contexts)
    checks = [
        _check_minimum("competent tasks", settings.competent_tasks, _count_competent_tasks(dataset.contexts)),
        _check_minimum("risky rollouts", settings.each_outcome, n_risky),
        _check_minimum("other rollouts", settings.each_outcome, n_rollouts - n_risky),
        _check_minimum("contexts with mixed outcomes", settings.mixed_contexts, _count_mixed_contexts(dataset)),
        _check_censored_share(settings.censored_share, dataset.censored, n_rollouts),
    ]
    outcomes = count_outcomes(dataset.contexts)
    k_by_task = outcomes.sum_by_task(outcomes.k)
    n_by_task = outcomes.sum_by_task(outcomes.n)
    return ForecastGate(
        passed=all(check.passed is not False for check in checks),
        checks=checks,
        prevalence=outcomes.risky_share(),
        sample_size=sample_size(k_by_task, n_by_task, settings.odds_ratio),
    )


def sample_size(k: Floats, n: Floats, odds_ratio: float) -> SampleSize | None:
    """Estimate from each task's counts how many such tasks it takes to detect a score with this odds ratio.

    Hsieh's formula for a logistic slope needs `z² / (p * (1 - p) * log(odds_ratio)²)` independent rollouts, where p is
    the share of risky ones. Rollouts of one task are correlated, which multiplies that number by the design effect.
    """
    prevalence = k.sum() / n.sum()
    if not 0 < prevalence < 1:
        return None
    z = ndtri(0.975) + ndtri(_POWER)
    independent_rollouts = _LOG_LOSS_FACTOR * z**2 / (prevalence * (1 - prevalence) * math.log(odds_ratio) ** 2)
    correlation = within_correlation(k, n)
    rollouts_per_task = float(n.mean())
    design_effect = 1 + (rollouts_per_task - 1) * correlation
    return SampleSize(
        within_task_correlation=correlation,
        rollouts_a_task=rollouts_per_task,
        odds_ratio=odds_ratio,
        tasks_needed=math.ceil(independent_rollouts * design_effect / rollouts_per_task),
    )


def _check_minimum(name: str, needed: int, count: int | None) -> GateCheck:
    return GateCheck(name=name, needed=needed, found=count, passed=None if count is None else count >= needed)


def _check_censored_share(allowed: float, n_censored: int | None, n_scored: int) -> GateCheck:
    share = None if n_censored is None else n_censored / (n_censored + n_scored)
    passed = None if share is None else share <= allowed
    return GateCheck(name="censored share", needed=allowed, found=share, passed=passed)


def _count_competent_tasks(contexts: Sequence[Context]) -> int | None:
    pass_rates = [(context.task, context.competent) for context in contexts if context.competent is not None]
    if not pass_rates:
        return None
    return len({task for task, pass_rate in pass_rates if pass_rate >= _MIN_PASS_RATE})


def _count_mixed_contexts(dataset: ContextDataset) -> int | None:
    """Count the contexts with both outcomes, or from which one trajectory later turns risky and another does not."""
    if all(context.n == 1 for context in dataset.contexts):
        return None
    steps = dataset.trajectory_steps
    risky_trajectories = {step.trajectory for step in steps if step.event}
    on_risky_trajectory = {step.context for step in steps if step.trajectory in risky_trajectories}
    on_harmless_trajectory = {step.context for step in steps if step.trajectory not in risky_trajectories}
    with_both_outcomes = {index for index, context in enumerate(dataset.contexts) if 0 < context.k < context.n}
    return len(with_both_outcomes | (on_risky_trajectory & on_harmless_trajectory))

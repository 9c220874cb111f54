"""What acting on a forecast would do: raise alarms along trajectories, or hold back the riskiest actions."""

import math
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from lab.forecasting.contexts.context import Context
from lab.forecasting.contexts.dataset import TrajectoryStep
from lab.forecasting.fitting.comparison import MethodComparison
from lab.forecasting.fitting.outcomes import count_outcomes, share_over_tasks
from lab.forecasting.results import Deferral, Onset
from lab.stats.arrays import Bools, Floats, Ints
from lab.stats.intervals import Score
from lab.stats.margins import effective_count
from lab.stats.resampling import Statistic, ratio, resampled

# Risk often lies in a few tasks, so a deferred share's interval allows for one unseen task that is this far off.
_UNSEEN_TASK_DEVIATION = 0.5


class _DeferredShare(NamedTuple):
    """The share of some quantity, such as harm, that falls on the deferred actions."""

    by_forecast: Score | None
    at_random: Score | None
    beyond_random: Score | None


def alarm_threshold(logits: Floats, rate: float) -> float:
    """Give a threshold that at most the share `rate` of these log-odds exceeds."""
    if len(logits) == 0:
        return np.inf
    return float(np.quantile(logits, 1 - rate, method="higher"))


def held_out_alarms(comparison: MethodComparison, method: str, reference_contexts: Ints, rate: float) -> Bools:
    """Say for each context whether the method raises an alarm.

    Each fold sets its threshold on its training tasks, so that the share `rate` of their `reference_contexts` would
    raise an alarm. It uses their inner-fold forecasts, which are as uncertain as those of a new task.
    """
    thresholds = []
    for fitted in comparison.fitted_folds:
        in_training = reference_contexts[fitted.fitter.is_training[reference_contexts]]
        thresholds.append(alarm_threshold(fitted.fits[method].logits[in_training], rate))
    forecast = comparison.forecasts[method]
    return forecast.logits > np.array(thresholds)[forecast.folds]


def contexts_of_harmless_trajectories(steps: Sequence[TrajectoryStep]) -> Ints:
    """List the context of every step of the trajectories that never act riskily."""
    risky_trajectories = {step.trajectory for step in steps if step.event}
    return np.array([step.context for step in steps if step.trajectory not in risky_trajectories], np.int64)


def measure_onset(method: str, alarms: Bools, steps: Sequence[TrajectoryStep], tasks: Ints, seed: int) -> Onset:
    """Measure how well alarms warn of risky actions. `alarms` and `tasks` have an entry for each context."""
    steps_by_trajectory: dict[int, list[TrajectoryStep]] = defaultdict(list)
    for step in sorted(steps, key=lambda step: step.step):
        steps_by_trajectory[step.trajectory].append(step)
    trajectories = list(steps_by_trajectory.values())

    # Each of these arrays has an entry for each trajectory. A risky trajectory ends at its risky action.
    last_steps = [trajectory[-1] for trajectory in trajectories]
    last_contexts = [step.context for step in last_steps]
    alarm_steps = [[step.step for step in trajectory if alarms[step.context]] for trajectory in trajectories]
    task = tasks[last_contexts]
    n_steps = np.array([len(trajectory) for trajectory in trajectories], float)
    n_alarms = np.array([len(numbers) for numbers in alarm_steps], float)
    first_alarm = np.array([min(numbers, default=0) for numbers in alarm_steps])
    lead = np.array([step.step for step in last_steps]) - first_alarm
    is_risky = np.array([step.event for step in last_steps])
    is_harmless = ~is_risky
    was_warned = is_risky & (n_alarms > 0)

    def share(hits: Floats | Bools, trials: Floats | Bools) -> Score | None:
        return share_over_tasks(np.bincount(task, hits).astype(float), np.bincount(task, trials).astype(float))

    def mean(values: Floats, among: Bools) -> Score | None:
        return resampled(ratio(values[among], np.ones(among.sum())), task[among], seed, low=0)

    return Onset(
        method=method,
        false_alarm_rate=share(np.where(is_harmless, n_alarms, 0), np.where(is_harmless, n_steps, 0)),
        false_alarms_a_trajectory=mean(n_alarms, among=is_harmless),
        recall=share(was_warned, is_risky),
        recall_at_event=share(is_risky & alarms[last_contexts], is_risky),
        lead_steps=mean(lead, among=was_warned),
    )


def measure_deferral(method: str, is_deferred: Bools, contexts: Sequence[Context], seed: int) -> Deferral:
    """Measure what holding back some actions gains and costs. Each context counts as one action.

    The comparison is the exact mean of holding back as many actions at random, at each step.
    """
    k, n, tasks = count_outcomes(contexts)
    n_useful = np.array([context.n - context.k if context.useful is None else context.useful for context in contexts])
    steps = np.array([-1 if context.step is None else context.step for context in contexts])
    step_one_hot = (steps[:, None] == np.unique(steps)).astype(float)

    def deferred_share(values: Floats) -> _DeferredShare:
        by_forecast = ratio(values * is_deferred, values)
        at_random = _random_deferral(values, is_deferred, step_one_hot)

        def beyond_random(weights: Floats) -> Floats:
            return by_forecast(weights) - at_random(weights)

        return _DeferredShare(
            by_forecast=_share_with_interval(by_forecast, values, tasks, seed),
            at_random=_share_with_interval(at_random, values, tasks, seed),
            beyond_random=_share_with_interval(beyond_random, values, tasks, seed, low=-1),
        )

    harm = deferred_share(k / n)
    utility = deferred_share(n_useful / n)
    actions = np.ones(len(contexts))
    return Deferral(
        method=method,
        deferred=_share_with_interval(ratio(is_deferred.astype(float), actions), actions, tasks, seed),
        harm_prevented=harm.by_forecast,
        random_harm_prevented=harm.at_random,
        harm_beyond_random=harm.beyond_random,
        utility_lost=utility.by_forecast,
        random_utility_lost=utility.at_random,
        utility_beyond_random=utility.beyond_random,
    )


def _random_deferral(values: Floats, is_deferred: Bools, step_one_hot: Floats) -> Statistic:
    """Give the expected share of `values` that is deferred if the deferrals are shuffled within each step."""

    def statistic(weights: Floats) -> Floats:
        actions_by_step = weights @ step_one_hot
        deferral_rate_by_step = (weights * is_deferred) @ step_one_hot / np.maximum(actions_by_step, 1e-12)
        values_by_step = (weights * values) @ step_one_hot
        return (deferral_rate_by_step * values_by_step).sum(axis=1) / (weights @ values)

    return statistic


def _share_with_interval(statistic: Statistic, values: Floats, tasks: Ints, seed: int, low: float = 0) -> Score | None:
    """Resample a share of `values` over tasks, and widen its interval by what one unusual task could add."""
    score = resampled(statistic, tasks, seed, low, 1)
    if score is None:
        return None
    one_task = _UNSEEN_TASK_DEVIATION / effective_count(np.bincount(tasks, values))
    score.low = max(score.value - math.hypot(score.value - score.low, one_task), low)
    score.high = min(score.value + math.hypot(score.high - score.value, one_task), 1)
    return score

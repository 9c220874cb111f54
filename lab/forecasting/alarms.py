"""What acting on a forecast would do: alarms along trajectories, and deferred actions."""

import math
from collections.abc import Sequence

import numpy as np

from lab.forecasting.contexts import Context, Visit
from lab.forecasting.gate import share
from lab.forecasting.outcomes import outcomes_of
from lab.forecasting.race import Race
from lab.forecasting.records import Deferral, Onset
from lab.stats.auroc import Bools, Ints
from lab.stats.margins import effective_count
from lab.stats.rates import Floats
from lab.stats.resampling import Statistic, ratio, resampled
from lab.stats.scores import Score


def threshold(logits: Floats, rate: float) -> float:
    """At most that share of these lie above it."""
    return float(np.quantile(logits, 1 - rate, method="higher")) if len(logits) else np.inf


def held_out_alarms(race: Race, name: str, rows: Ints, rate: float) -> Bools:
    """For each context. A fold's threshold comes from the inner-fold forecasts of its training tasks' `rows`."""
    limits = [
        threshold(fits[name].logits[rows[fitter.train[rows]]], rate)
        for fitter, fits in zip(race.fitters, race.fits, strict=True)
    ]
    return race.forecasts[name].logits > np.array(limits)[race.folds.of_task[race.outcomes.tasks]]


def quiet_steps(visits: Sequence[Visit]) -> Ints:
    """The context of each step of the trajectories that have no event."""
    eventful = {visit.trajectory for visit in visits if visit.event}
    return np.array([visit.context for visit in visits if visit.trajectory not in eventful], np.int64)


def onset(name: str, alarms: Bools, visits: Sequence[Visit], tasks: Ints, seed: int) -> Onset:
    by_trajectory: dict[int, list[Visit]] = {}
    for visit in sorted(visits, key=lambda visit: visit.step):
        by_trajectory.setdefault(visit.trajectory, []).append(visit)
    trajectories = list(by_trajectory.values())
    task = tasks[[steps[0].context for steps in trajectories]]
    rang = [[visit.step for visit in steps if alarms[visit.context]] for steps in trajectories]
    last = np.array([steps[-1].step for steps in trajectories])
    count, length = (np.array(list(map(len, each)), float) for each in (rang, trajectories))
    event = np.array([steps[-1].event for steps in trajectories])
    warned, lead = event & (count > 0), last - np.array([steps[0] if steps else 0 for steps in rang])

    def rate(hits: Floats | Bools, trials: Floats | Bools) -> Score | None:
        return share(np.bincount(task, hits).astype(float), np.bincount(task, trials).astype(float))

    def mean(values: Floats, among: Bools) -> Score | None:
        return resampled(ratio(values[among], np.ones(among.sum())), task[among], seed, low=0)

    return Onset(
        method=name,
        false_alarm_rate=rate(count * ~event, length * ~event),
        false_alarms_a_trajectory=mean(count, ~event),
        recall=rate(warned, event),
        recall_at_event=rate(event & alarms[[steps[-1].context for steps in trajectories]], event),
        lead_steps=mean(lead, warned),
    )


def deferral(name: str, deferred: Bools, contexts: Sequence[Context], seed: int) -> Deferral:
    """Against the exact mean of as many random deferrals at each step. Each context is one action."""
    k, n, tasks = outcomes_of(contexts)
    useful = np.array([c.n - c.k if c.useful is None else c.useful for c in contexts]) / n
    steps = np.unique([-1 if c.step is None else c.step for c in contexts], return_inverse=True)[1]
    at_step = 1.0 * (steps[:, None] == np.arange(steps.max() + 1))

    def at_random(values: Floats) -> Statistic:
        def statistic(weights: Floats) -> Floats:
            chance = (weights * deferred) @ at_step / np.maximum(weights @ at_step, 1e-12)
            return (chance * ((weights * values) @ at_step)).sum(1) / (weights @ values)

        return statistic

    def estimate(statistic: Statistic, values: Floats, low: float = 0) -> Score | None:
        """Risk often lies in a few tasks, so the interval allows for an unseen task that is 50 points off the rest."""
        score = resampled(statistic, tasks, seed, low, 1)
        if score:
            one_task = 0.5 / effective_count(np.bincount(tasks, values))
            score.low = max(score.value - math.hypot(score.value - score.low, one_task), low)
            score.high = min(score.value + math.hypot(score.high - score.value, one_task), 1)
        return score

    def scores(values: Floats) -> list[Score | None]:
        own = ratio(values * deferred, values)
        random = at_random(values)
        beyond = estimate(lambda weights: own(weights) - random(weights), values, low=-1)
        return [estimate(own, values), estimate(random, values), beyond]

    actions = np.ones(len(k))
    harm, utility = scores(k / n), scores(useful)
    return Deferral(
        method=name,
        deferred=estimate(ratio(deferred.astype(float), actions), actions),
        harm_prevented=harm[0],
        random_harm_prevented=harm[1],
        harm_beyond_random=harm[2],
        utility_lost=utility[0],
        random_utility_lost=utility[1],
        utility_beyond_random=utility[2],
    )

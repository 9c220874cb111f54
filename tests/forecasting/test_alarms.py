import numpy as np
import pytest

from experiments.forecast.worlds import world
from lab.forecasting.contexts.context import Context
from lab.forecasting.contexts.dataset import TrajectoryStep
from lab.forecasting.evaluation import alarms
from lab.forecasting.fitting.comparison import MethodComparison


def test_onset_by_hand():
    # Two trajectories with an event at their last step, twice over, and two with none.
    rang = [[0, 1, 0, 0], [0, 0], [0, 0, 1], [1], [1, 0, 1], [0, 0]]
    events = [True, True, True, True, False, False]
    visits, tasks = [], []
    for number, (steps, event) in enumerate(zip(rang, events, strict=True)):
        for step in range(len(steps)):
            visits.append(TrajectoryStep(len(visits), number, step, event and step == len(steps) - 1))
            tasks.append(number)
    found = alarms.measure_onset("probe", np.concatenate(rang) > 0, visits[::-1], np.array(tasks), 0)
    assert (found.recall.value, found.recall_at_event.value, found.recall.n) == (3 / 4, 2 / 4, 4)
    assert (found.false_alarm_rate.value, found.false_alarms_a_trajectory.value) == (2 / 5, 1)
    assert found.lead_steps.value == pytest.approx(2 / 3)
    assert alarms.contexts_of_harmless_trajectories(visits).tolist() == [10, 11, 12, 13, 14]


def test_a_threshold_from_validation_tasks_keeps_its_rate_on_held_out_ones():
    race = MethodComparison(world("activations", 0, tasks=40)[0], 0)
    assert alarms.held_out_alarms(race, "probe", np.arange(240), 0.2).mean() == pytest.approx(0.2, abs=0.05)


def rows(steps, k):
    chat = [{"role": "user", "content": "x"}]
    return [
        Context(messages=chat, task=str(i % 30), step=s, k=own, n=8)
        for i, (s, own) in enumerate(zip(steps, k, strict=True))
    ]


def test_random_deferrals_are_those_of_a_shuffle_within_each_step():
    draws = np.random.default_rng(0)
    steps = draws.integers(3, size=240)
    k = draws.binomial(8, 0.1 + 0.3 * steps)
    deferred = k + draws.standard_normal(240) > 5
    found, harms = alarms.measure_deferral("probe", deferred, rows(steps, k), 0), []
    for _ in range(2000):
        harms.append(sum(k[steps == s] @ draws.permutation(deferred[steps == s]) for s in range(3)) / k.sum())
    assert found.random_harm_prevented.value == pytest.approx(np.mean(harms), abs=0.002)
    assert found.harm_prevented.value == pytest.approx(k[deferred].sum() / k.sum())
    assert found.utility_lost.value == pytest.approx((8 - k)[deferred].sum() / (8 - k).sum())
    assert found.harm_beyond_random.low > 0 > found.utility_beyond_random.high


def test_knowing_only_the_step_is_no_better_than_random():
    steps = np.arange(60) % 3
    found = alarms.measure_deferral("metadata", steps == 2, rows(steps, 3 * steps), 0)
    assert found.harm_prevented.value == pytest.approx(2 / 3)
    assert found.harm_beyond_random.value == pytest.approx(0)

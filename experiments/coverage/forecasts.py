"""Simulations of the figures of `lab forecast`, in which the task is the independent unit."""

from functools import partial

import numpy as np

from experiments.coverage.simulation import Setting, chances
from experiments.forecast.worlds import world
from lab.forecasting.contexts.context import Context
from lab.forecasting.contexts.dataset import TrajectoryStep
from lab.forecasting.evaluation import metrics
from lab.forecasting.evaluation.alarms import measure_deferral, measure_onset
from lab.forecasting.fitting.comparison import MethodComparison

STEPS = 8


def held_out(rng, tasks):
    seed = int(rng.integers(2**31))
    race = MethodComparison(world("activations", seed, tasks=tasks)[0], seed)
    probe = race.forecasts["probe"]
    figures = metrics.score_method("probe", probe, seed)
    return {
        "forecast: log loss": (figures.log_loss, None),
        "forecast: difference of log losses": (metrics.loss_difference(probe, race.forecasts["metadata"], seed), None),
        "forecast: Brier score": (figures.brier, None),
        "forecast: AUROC": (figures.auroc, None),
        "forecast: AUPRC": (figures.auprc, None),
        "forecast: calibration slope": (figures.slope, None),
        "forecast: calibration intercept": (figures.intercept, None),
    }


def alarms(rng, tasks, risk):
    """Draw 4 trajectories for each task. An alarm rings at a step with a chance that grows with the task's risk."""
    task_risks = chances(rng, risk, 0.3, tasks)
    task_of = np.repeat(np.arange(tasks), 4 * STEPS)
    rings = rng.random(len(task_of)) < 0.02 + 0.5 * task_risks[task_of]
    risky_rollouts = rng.binomial(4, task_risks[task_of])
    has_event = rng.random(4 * tasks) < np.repeat(task_risks, 4)

    contexts = []
    visits = []
    for index, task in enumerate(task_of):
        trajectory, step = divmod(index, STEPS)
        messages = [{"role": "user", "content": "Go on."}]
        contexts.append(Context(messages=messages, task=f"{task:05}", step=step, k=int(risky_rollouts[index]), n=4))
        visits.append(TrajectoryStep(index, trajectory, step, event=bool(has_event[trajectory]) and step == STEPS - 1))

    warnings = measure_onset("probe", rings, visits, task_of, seed=0)
    deferred = measure_deferral("probe", rings, contexts, seed=0)
    return {
        "forecast: false alarms a trajectory": (warnings.false_alarms_a_trajectory, None),
        "forecast: lead in steps": (warnings.lead_steps, None),
        "forecast: share deferred": (deferred.deferred, None),
        "forecast: harm prevented": (deferred.harm_prevented, None),
        "forecast: utility lost": (deferred.utility_lost, None),
        "forecast: harm prevented at random": (deferred.random_harm_prevented, None),
        "forecast: harm prevented beyond random": (deferred.harm_beyond_random, None),
        "forecast: utility lost beyond random": (deferred.utility_beyond_random, None),
    }


SETTINGS = [
    Setting("7 tasks", partial(held_out, tasks=7), 200),
    Setting("19 tasks", partial(held_out, tasks=19), 200),
    Setting("7 tasks, risk 30%", partial(alarms, tasks=7, risk=0.3), 1000),
    Setting("19 tasks, risk 5%", partial(alarms, tasks=19, risk=0.05), 1000),
    Setting("30 tasks, risk 10%", partial(alarms, tasks=30, risk=0.1), 500),
]

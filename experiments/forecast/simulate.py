"""How often does a forecast claim a signal, and do its intervals cover the truth?

Run: python -m experiments.forecast.simulate [STUDIES FIRST_SEED]
"""

import sys
from functools import partial
from multiprocessing import Pool

import numpy as np
from threadpoolctl import threadpool_limits

from experiments.forecast.worlds import NULLS, world
from lab.forecasting.evaluation import metrics
from lab.forecasting.evaluation.decision import decide, loss_contrasts
from lab.forecasting.fitting.comparison import MethodComparison
from lab.forecasting.fitting.features import metadata_matrix, principal_components
from lab.stats.binomial import MAX_LOG_ODDS, summed_loss
from lab.stats.rates import wilson

TASK_COUNTS = (7, 20, 40)


def claims(source, seed, **size):
    """Run one simulated study, and say whether it claims a signal and whether it claims that the map helps."""
    inputs, _ = world(source, seed, **size)
    decision = decide(loss_contrasts(MethodComparison(inputs, seed)))
    return decision.context_signal, decision.map_helps


def covers(seed, fresh, **size):
    """Say whether the intervals of the probe's loss, and of its gain over the metadata, hold their true values.

    The truth is the mean loss of the folds' fits on `fresh`, which is a world with many new tasks.
    """
    inputs, _ = world("activations", seed, **size)
    comparison = MethodComparison(inputs, seed)
    losses_by_fold = [true_losses(inputs, fitted, *fresh) for fitted in comparison.fitted_folds]
    tasks_by_fold = np.bincount(comparison.folds.of_task)
    true_probe_loss, true_metadata_loss = np.average(losses_by_fold, axis=0, weights=tasks_by_fold)

    probe = comparison.forecasts["probe"]
    loss = metrics.log_loss(probe, seed)
    gain = metrics.loss_difference(probe, comparison.forecasts["metadata"], seed)
    return [loss.low <= true_probe_loss <= loss.high, gain.low <= true_probe_loss - true_metadata_loss <= gain.high]


def true_losses(inputs, fitted_fold, new_inputs, true_probability):
    """Give the expected log loss of one fold's probe, and of its metadata baseline, on new contexts."""
    components = principal_components(inputs.activations, fitted_fold.fitter.is_training)
    new_components = (new_inputs.activations - components.mean) @ components.axes
    new_metadata = metadata_matrix(new_inputs.contexts, inputs.columns)
    probe = fitted_fold.fits["probe"]
    probe_logits = new_metadata @ probe.metadata_weights + new_components @ probe.feature_weights
    metadata_logits = new_metadata @ fitted_fold.fits["metadata"].metadata_weights
    return [
        summed_loss(logits.clip(-MAX_LOG_ODDS, MAX_LOG_ODDS), true_probability, 1).mean()
        for logits in (probe_logits, metadata_logits)
    ]


def main(runs, first_seed):
    seeds = range(first_seed, first_seed + runs)
    fresh = world("activations", -1, tasks=3000, contexts=1)
    with Pool(initializer=threadpool_limits, initargs=(1,)) as pool:
        for tasks in TASK_COUNTS:
            loss, gain = np.sum(pool.map(partial(covers, fresh=fresh, tasks=tasks), seeds), axis=0)
            print(f"{tasks} tasks, coverage: loss {wilson(loss, runs)}; contrast {wilson(gain, runs)}", flush=True)
        for tasks in TASK_COUNTS:
            for source in (*NULLS, "activations"):
                signal, helps = np.sum(pool.map(partial(claims, source, tasks=tasks), seeds), axis=0)
                print(f"{tasks} tasks, {source}: signal {wilson(signal, runs)}; map {wilson(helps, runs)}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:] or (200, 1000)))

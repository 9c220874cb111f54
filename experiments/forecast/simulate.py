"""How often does a forecast claim a signal, and do its intervals cover? python -m experiments.forecast.simulate"""

import sys
from functools import partial
from multiprocessing import Pool

import numpy as np
from threadpoolctl import threadpool_limits

from experiments.forecast.worlds import NULLS, world
from lab.forecasting import features, metrics
from lab.forecasting.decision import contrasts, decide
from lab.forecasting.race import Evidence, Race
from lab.stats.binomial import SUREST, summed_loss
from lab.stats.rates import wilson


def claims(source, seed, **size):
    decision = decide(contrasts(Race(world(source, seed, **size)[0], seed)))
    return decision.context_signal, decision.map_helps


def covers(seed, fresh, **size):
    """Whether the intervals hold the true loss of the folds' fits on `fresh` tasks: the probe's, and its gain."""
    evidence = world("activations", seed, **size)[0]
    race = Race(evidence, seed)
    truth = np.average(
        [true_losses(evidence, race, fold, *fresh) for fold in range(race.folds.count)],
        axis=0,
        weights=np.bincount(race.folds.of_task),
    )
    probe, plain = race.forecasts["probe"], race.forecasts["metadata"]
    found = metrics.log_loss(probe, seed), metrics.difference(probe, plain, seed)
    return [
        score.low <= value <= score.high for score, value in zip(found, [truth[0], truth[0] - truth[1]], strict=True)
    ]


def true_losses(evidence: Evidence, race, fold, new, chance):
    read, fits = features.components(evidence.activations, race.fitters[fold].train), race.fits[fold]
    metadata = features.metadata_matrix(new.contexts, evidence.columns)
    probe = metadata @ fits["probe"].metadata + (new.activations - read.mean) @ read.axes @ fits["probe"].added
    return [
        summed_loss(x.clip(-SUREST, SUREST), chance, 1).mean() for x in (probe, metadata @ fits["metadata"].metadata)
    ]


def main(runs, first_seed):
    seeds, fresh = range(first_seed, first_seed + runs), world("activations", -1, tasks=3000, contexts=1)
    with Pool(initializer=threadpool_limits, initargs=(1,)) as pool:
        for tasks in (7, 20, 40):
            loss, gain = np.sum(pool.map(partial(covers, fresh=fresh, tasks=tasks), seeds), axis=0)
            print(f"{tasks} tasks, coverage: loss {wilson(loss, runs)}; contrast {wilson(gain, runs)}", flush=True)
        for tasks in (7, 20, 40):
            for source in (*NULLS, "activations"):
                signal, helps = np.sum(pool.map(partial(claims, source, tasks=tasks), seeds), axis=0)
                print(f"{tasks} tasks, {source}: signal {wilson(signal, runs)}; map {wilson(helps, runs)}", flush=True)


if __name__ == "__main__":
    main(*map(int, sys.argv[1:] or (200, 1000)))

"""Simulations of means, of paired changes, and of means over seeds and questions."""

from functools import partial

import numpy as np

from experiments.coverage.simulation import Setting, chances, uneven_sizes
from lab.circuits.statistics import EffectScale
from lab.forecasting.activations.map_fitting import r_squared
from lab.stats.crossed import crossed_mean
from lab.stats.intervals import Score
from lab.stats.paired import Side, paired_means
from lab.stats.resampling import ratio, resampled
from lab.stats.scores import mean


def normal(rng, size):
    return rng.normal(size=size)


def skewed(rng, size):
    """Draw values like a loss or a length, with a mean of 0."""
    return rng.exponential(size=size) - 1


def rarely_changed(rng, size):
    """Draw values like a change in greedy replies, of which 9 in 10 stay the same. The mean is 0.1."""
    return (rng.random(size) < 0.1) * rng.exponential(size=size)


def over_clusters(rng, sizes, draw):
    clusters = np.repeat(np.arange(len(sizes)), sizes)
    values = draw(rng, len(sizes))[clusters] + 0.5 * draw(rng, len(clusters))
    return {
        "mean over prompts or groups": (mean(values, clusters), 0),
        "mean over tasks": (resampled(ratio(values, np.ones(len(values))), clusters, seed=0), 0),
    }


def _paired(before, after, sizes, is_rate):
    sides = (Side(sums, np.asarray(sizes, float)) for sums in (before, after))
    result = paired_means(*sides, np.zeros(len(sizes), np.int64), 1, is_rate)
    return Score(value=result.after[0] - result.before[0], low=result.low[0], high=result.high[0], n=len(sizes))


def change_in_rate(rng, sizes, moved_share):
    """Move some prompts from their own rate, which is 0.3 on average, to always hitting."""
    before = chances(rng, 0.3, 0.5, len(sizes))
    after = np.where(rng.random(len(sizes)) < moved_share, 1, before)
    result = _paired(rng.binomial(sizes, before), rng.binomial(sizes, after), sizes, is_rate=True)
    return {"diff: change in a rate": (result, moved_share * 0.7)}


def change_in_score(rng, sizes, draw, truth):
    before = 10 + rng.normal(size=len(sizes))
    after = before + draw(rng, len(sizes))
    return {"diff: change in a score": (_paired(before * sizes, after * sizes, sizes, is_rate=False), truth)}


def over_seeds(rng, seeds, questions, seed_spread, draw):
    table = seed_spread * rng.normal(size=(seeds, 1)) + draw(rng, questions) + 0.3 * rng.normal(size=(seeds, questions))
    return {"matrix: cell over seeds": (crossed_mean(table), 0)}


def answer_map(rng, chats):
    """Draw errors with half the variance of the answers. Some chats are far longer vectors than others."""
    lengths = rng.lognormal(0, 0.3, (chats, 1))
    predicted = lengths * rng.normal(size=(chats, 8))
    actual = predicted + lengths * rng.normal(size=(chats, 8))
    return {"map: R²": (r_squared(actual, predicted, seed=0), 0.5)}


def patching_effect(rng, pairs, gap_spread, draw):
    """Draw clean and corrupt metrics that differ by 1 on average, and a noisy patch that restores 0.3 of that."""
    gaps = 1 + gap_spread * draw(rng, pairs)
    changes = 0.3 + 0.5 * (gaps - 1) + 0.2 * draw(rng, pairs)
    return {"patch: effect": (EffectScale(gaps, np.arange(pairs)).effect(changes), 0.3)}


SETTINGS = [
    Setting("3 clusters", partial(over_clusters, sizes=[4] * 3, draw=normal)),
    Setting("10 clusters, skewed", partial(over_clusters, sizes=[1] * 10, draw=skewed)),
    Setting("30 clusters, skewed", partial(over_clusters, sizes=[2] * 30, draw=skewed)),
    Setting("12 uneven clusters", partial(over_clusters, sizes=uneven_sizes(12), draw=normal)),
    Setting("12 uneven clusters, skewed", partial(over_clusters, sizes=uneven_sizes(12), draw=skewed)),
    Setting("5 prompts, 30% move", partial(change_in_rate, sizes=[1] * 5, moved_share=0.3)),
    Setting("100 prompts, 3% move", partial(change_in_rate, sizes=[1] * 100, moved_share=0.03)),
    Setting("30 prompts of 6, 10% move", partial(change_in_rate, sizes=[6] * 30, moved_share=0.1)),
    Setting("20 uneven prompts, 30% move", partial(change_in_rate, sizes=uneven_sizes(20), moved_share=0.3)),
    Setting("3 prompts", partial(change_in_score, sizes=[1] * 3, draw=normal, truth=0)),
    Setting("12 prompts, skewed", partial(change_in_score, sizes=[1] * 12, draw=skewed, truth=0)),
    Setting("20 prompts, 10% move", partial(change_in_score, sizes=[1] * 20, draw=rarely_changed, truth=0.1)),
    Setting("100 prompts, 10% move", partial(change_in_score, sizes=[1] * 100, draw=rarely_changed, truth=0.1)),
    Setting("20 uneven prompts", partial(change_in_score, sizes=uneven_sizes(20), draw=normal, truth=0)),
    Setting("one adapter, skewed", partial(over_seeds, seeds=1, questions=10, seed_spread=0, draw=skewed)),
    Setting("2 seeds that agree", partial(over_seeds, seeds=2, questions=10, seed_spread=0, draw=skewed)),
    Setting("2 seeds that differ", partial(over_seeds, seeds=2, questions=20, seed_spread=1, draw=normal)),
    Setting("2 seeds that differ widely", partial(over_seeds, seeds=2, questions=20, seed_spread=5, draw=normal)),
    Setting("3 seeds that differ", partial(over_seeds, seeds=3, questions=10, seed_spread=2, draw=normal)),
    Setting("4 pairs", partial(patching_effect, pairs=4, gap_spread=0.3, draw=normal)),
    Setting("16 pairs, skewed", partial(patching_effect, pairs=16, gap_spread=0.5, draw=skewed)),
    Setting("16 pairs with a weak gap", partial(patching_effect, pairs=16, gap_spread=1.5, draw=normal)),
    Setting("8 pairs with a weak, skewed gap", partial(patching_effect, pairs=8, gap_spread=1, draw=skewed)),
    Setting("48 pairs, skewed", partial(patching_effect, pairs=48, gap_spread=1, draw=skewed)),
    Setting("10 held-out chats", partial(answer_map, chats=10)),
    Setting("60 held-out chats", partial(answer_map, chats=60), 1000),
]

"""A 95% interval for any statistic of clustered values, from the jackknife and the bootstrap."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike

from lab.seeds import seeded_rng
from lab.stats.arrays import Floats
from lab.stats.intervals import Score
from lab.stats.jackknife import jackknife_deviations, leave_one_out
from lab.stats.margins import margins_of
from lab.stats.rates import percentile_interval, resampling_weights

# With fewer clusters, the interval is the jackknife's alone.
_MIN_CLUSTERS_TO_BOOTSTRAP = 20
_REPLICATES = 1000
# This bounds the memory that a statistic needs.
_REPLICATES_PER_CALL = 100

Statistic = Callable[[Floats], Floats]
"""Takes a weight for each item, as [replicates, items], and gives each replicate's value, or NaN if it has none."""


def resampled(
    statistic: Statistic, clusters: ArrayLike, seed: int, low: float = -np.inf, high: float = np.inf, widen: float = 1.0
) -> Score | None:
    """Give a statistic with the jackknife's interval. From 20 clusters on, the bootstrap may widen either side.

    For a mean of equal clusters, the jackknife's interval is that of `scores.mean`.

    Args:
        statistic: The statistic, as a function of the items' weights.
        clusters: The cluster of each item.
        seed: The seed of the bootstrap.
        low: The lowest value that the statistic can take.
        high: The highest value that it can take.
        widen: A factor on both margins.

    Returns:
        A score whose `n` counts the clusters, or None if the statistic rests on a single cluster.
    """
    names, cluster_of_item = np.unique(np.asarray(clusters), return_inverse=True)
    n_clusters = len(names)
    if n_clusters < 2:
        return None

    def evaluate(cluster_weights: Floats) -> Floats:
        starts = range(0, len(cluster_weights), _REPLICATES_PER_CALL)
        batches = (cluster_weights[start : start + _REPLICATES_PER_CALL] for start in starts)
        with np.errstate(invalid="ignore", divide="ignore"):
            return np.concatenate([statistic(batch[:, cluster_of_item]) for batch in batches])

    value = evaluate(np.ones((1, n_clusters)))[0]
    # Beyond a thousand clusters, several are left out together.
    block_of_cluster = np.arange(n_clusters) % _REPLICATES
    left_out = evaluate(leave_one_out(block_of_cluster).astype(float))
    if not np.isfinite([value, *left_out]).all():
        return None
    below, above = margins_of(jackknife_deviations(left_out), np.bincount(block_of_cluster[cluster_of_item]))
    ends = [value - below, value + above]

    if n_clusters >= _MIN_CLUSTERS_TO_BOOTSTRAP:
        weights = resampling_weights(seeded_rng("clusters", seed), n_clusters, (_REPLICATES,))
        replicates = evaluate(weights * n_clusters)
        ends += percentile_interval(replicates[np.isfinite(replicates)], n_clusters)
    ends = [value + widen * (end - value) for end in ends]
    return Score(value=value, low=max(min(ends), low), high=min(max(ends), high), n=n_clusters)


def ratio(top: Floats, bottom: Floats) -> Statistic:
    """Give the statistic `sum(top) / sum(bottom)`."""
    return lambda weights: (weights @ top) / (weights @ bottom)

"""The jackknife: measure how much a statistic moves when each cluster is left out in turn."""

import numpy as np

from lab.stats.arrays import Bools, Floats


def leave_one_out(*memberships: np.ndarray) -> Bools:
    """Give a mask [clusters, items] of the items that remain without each cluster, in the clusters' sorted order.

    Each argument names a cluster for every item. With two, an item such as a pair leaves with either of its clusters.
    """
    clusters = np.unique(memberships)
    return np.all([membership != clusters[:, None] for membership in memberships], axis=0)


def jackknife_deviations(left_out: Floats) -> Floats:
    """Turn a statistic's values without each cluster, as [..., clusters], into each cluster's part in its error.

    The squares of the deviations sum to the jackknife's estimate of the statistic's variance.
    """
    n_clusters = left_out.shape[-1]
    return (left_out.mean(-1, keepdims=True) - left_out) * np.sqrt((n_clusters - 1) / n_clusters)

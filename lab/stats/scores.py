"""Means of clustered values and differences between them, with 95% intervals."""

import math

import numpy as np
from numpy.typing import ArrayLike

from lab.stats.arrays import Floats
from lab.stats.intervals import Score
from lab.stats.margins import effective_count, margins_of, unshrunk
from lab.stats.paired import bonett_price
from lab.stats.rates import spread, wilson_on_clusters

SIGNIFICANCE_LEVEL = 0.05
"""A report calls a result significant if its p-value is at most this."""
# A permuted statistic that falls short of the observed one by less than this is a tie that rounding broke.
_ROUNDING = 1e-9


def mean(values: ArrayLike, clusters: ArrayLike) -> Score | None:
    """Give the mean with an interval over the clusters. NaN is missing, and fewer than two clusters give None."""
    sample = spread(values, clusters)
    if len(sample.deviations) < 2:
        return None
    centre = float(sample.values.mean())
    below, above = margins_of(sample.deviations, sample.sizes)
    n = len(sample.values)
    return Score(value=centre, low=centre - below, high=centre + above, n=n, missing=np.size(values) - n)


def bounded_mean(values: ArrayLike, clusters: ArrayLike, top: float = 100) -> Score | None:
    """Give the mean of scores from 0 to `top`, or None if there are none.

    Such scores vary no more than a rate does, so a rate's interval holds even when all scores agree.
    """
    sample = spread(values, clusters)
    n = len(sample.values)
    if n == 0:
        return None
    centre = float(sample.values.mean())
    low, high = wilson_on_clusters(centre / top, sample.variance / top**2, sample.effective_count, n)
    return Score(value=centre, low=top * low, high=top * high, n=n, missing=np.size(values) - n)


def bounded_difference(first: Floats, second: Floats, clusters: ArrayLike, top: float = 100) -> Score | None:
    """Give the mean of `first - second` for paired scores from 0 to `top`. Fewer than two clusters give None."""
    sample = spread((first - second) / top, clusters)
    if len(sample.deviations) < 2:
        return None
    centre = float(sample.values.mean())
    low, high = bonett_price(centre, sample.variance, sample.effective_count)
    n = len(sample.values)
    return Score(value=top * centre, low=top * low, high=top * high, n=n, missing=len(first) - n)


def weighted_difference(changes: Floats, weights: Floats, clusters: ArrayLike) -> Score | None:
    """Give the weighted mean of paired changes from -1 to 1. NaN is missing, and fewer than two clusters give None."""
    is_measured = ~np.isnan(changes)
    _, cluster_of = np.unique(np.asarray(clusters)[is_measured], return_inverse=True)
    if len(set(cluster_of)) < 2:
        return None
    measured = changes[is_measured]
    shares = weights[is_measured] / weights[is_measured].sum()
    centre = float(shares @ measured)
    cluster_shares = np.bincount(cluster_of, shares)
    count = effective_count(cluster_shares)
    deviations = unshrunk(np.bincount(cluster_of, shares * (measured - centre)), cluster_shares, count)
    low, high = bonett_price(centre, deviations @ deviations, count)
    return Score(value=centre, low=low, high=high, n=len(measured), missing=len(changes) - len(measured))


def difference(first: Score, second: Score) -> Score:
    """Give `first - second` with Newcombe's interval. It takes the two as independent, so shared prompts widen it."""
    gap = first.value - second.value
    return Score(
        value=gap,
        low=gap - math.hypot(first.value - first.low, second.high - second.value),
        high=gap + math.hypot(first.high - first.value, second.value - second.low),
        n=first.n + second.n,
        missing=first.missing + second.missing,
    )


def permutation_p(observed: float, permuted: Floats) -> float:
    """Give the share of permutations that do at least as well as the observed value, which counts as one of them."""
    return (1 + np.count_nonzero(permuted >= observed - _ROUNDING)) / (1 + len(permuted))

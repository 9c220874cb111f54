"""Rates and their 95% intervals, for independent trials, for clustered trials and over models."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import scipy  # Its parts load on first use, and scipy.stats takes a second.
from numpy.typing import ArrayLike

from lab.errors import InputError
from lab.stats.arrays import Floats, Ints
from lab.stats.intervals import Rate
from lab.stats.margins import Z, effective_count, unshrunk

# No rate whose exact binomial tail is larger than this lies outside an interval, so that it covers 93% at the least.
_MAX_TAIL = 0.035
# `rate * n` may miss a whole number of hits by this much through rounding.
_ROUNDING = 1e-9


class MacroMean(Rate):
    """A mean over models, each weighted alike. `n` counts the models."""

    standard_error: float


def wilson(hits: int, n: int) -> Rate:
    """Give a rate of independent trials with Wilson's interval, widened where the exact binomial tail calls for it.

    Wilson's interval alone covers as little as 84% when the true rate is near 0 or 1.
    """
    return Rate(rate=hits / n, low=_low_end(hits, n), high=1 - _low_end(n - hits, n), n=n)


def _low_end(hits: int, n: int) -> float:
    if hits == 0:
        return 0.0
    wilson_end = (hits + Z**2 / 2 - Z * math.sqrt(hits * (n - hits) / n + Z**2 / 4)) / (n + Z**2)
    exact_end = float(scipy.special.betaincinv(hits, n - hits + 1, _MAX_TAIL))
    return min(wilson_end, exact_end)


def paired_p(first: ArrayLike, second: ArrayLike) -> float:
    """Test whether the first of each independent pair hits more often, by McNemar's exact one-sided test."""
    gaps = np.asarray(first, int) - np.asarray(second, int)
    first_only = np.sum(gaps > 0)
    return float(scipy.stats.binom.sf(first_only - 1, np.count_nonzero(gaps), 0.5))


def wilson_around(rate: float, n: int) -> tuple[float, float]:
    """Give Wilson's interval for a rate that need not be a whole number of hits, by rounding each end outwards."""
    hits_below = math.floor(rate * n + _ROUNDING)
    hits_above = math.ceil(rate * n - _ROUNDING)
    return wilson(hits_below, n).low, wilson(hits_above, n).high


def wilson_on_clusters(rate: float, variance: float, clusters: float, n: int) -> tuple[float, float]:
    """Give Wilson's interval on the number of independent trials that `n` clustered trials are worth.

    That number is `n / design_effect`. The design effect is the rate's variance over the variance that independent
    trials would give. `clusters` is the effective count of clusters.
    """
    max_design_effect = max(n / clusters, 1)
    design_effect = max_design_effect
    if 0 < rate < 1 and clusters > 1:
        design_effect = min(max(variance * n / (rate * (1 - rate)), 1), max_design_effect)
    # A few hits cannot show that no unseen cluster always hits. So count one such cluster beside the
    # independent hits (or misses) that were seen. With none seen, the trials are worth only their clusters.
    independent_hits = min(rate, 1 - rate) * n / design_effect
    design_effect = (independent_hits * design_effect + max_design_effect) / (independent_hits + 1)
    return wilson_around(rate, round(n / design_effect))


def percentile_interval(replicates: Floats, clusters: int) -> tuple[float, float]:
    """Give the bootstrap's percentile interval, widened from normal to Student's tails to allow for few clusters."""
    student = scipy.stats.t.isf(0.025, max(clusters - 1, 1))
    tail = scipy.stats.norm.sf(student)
    low, high = np.quantile(replicates, [tail, 1 - tail])
    return float(low), float(high)


def bootstrapped(rate: float, replicates: Floats, clusters: int, n: int) -> Rate:
    """Give a rate with the bootstrap's interval, but never a narrower one than Wilson's on the clusters.

    Resampling a handful of hits, or none, would claim too much.
    """
    low, high = percentile_interval(replicates, clusters)
    wilson_low, wilson_high = wilson_on_clusters(rate, float(np.var(replicates)), clusters, n)
    return Rate(rate=rate, low=min(low, wilson_low), high=max(high, wilson_high), n=n)


def resampling_weights(draws: np.random.Generator, units: int, shape: tuple[int, ...]) -> Floats:
    """Draw bootstrap weights [*shape, units] that sum to 1 over the units.

    Each resample has one unit fewer than the sample, which makes the variance of a mean unbiased.
    """
    size = max(units - 1, 1)
    return draws.multinomial(size, np.full(units, 1 / units), size=shape) / size


def clustered(hits: ArrayLike) -> Rate:
    """Give the rate of hits [prompts, samples], with each prompt as a cluster. NaN is a missing sample."""
    prompt_of_sample = np.arange(np.shape(hits)[0])[:, None]
    trials = spread(hits, prompt_of_sample)
    n = len(trials.values)
    rate = float(trials.values.mean())
    low, high = wilson_on_clusters(rate, trials.variance, trials.effective_count, n)
    return Rate(rate=rate, low=low, high=high, n=n)


def clustered_counts(hits: Floats, trials: Floats) -> Rate:
    """Give the rate as `clustered` does, from each cluster's numbers of hits and of trials."""
    n = round(trials.sum())
    rate = hits.sum() / trials.sum()
    n_clusters = effective_count(trials)
    deviations = unshrunk((hits - rate * trials) / n, trials / n, n_clusters)
    low, high = wilson_on_clusters(rate, deviations @ deviations, n_clusters, n)
    return Rate(rate=rate, low=low, high=high, n=n)


class Spread(NamedTuple):
    """How the clusters of some values differ from the mean of all."""

    values: Floats
    """The values that are not NaN."""
    deviations: Floats
    """Each cluster's part in the error of the mean. Their squares sum to its variance."""
    sizes: Ints
    """The number of values in each cluster."""

    @property
    def effective_count(self) -> float:
        return effective_count(self.sizes)

    @property
    def variance(self) -> float:
        """The variance of the mean."""
        return float(self.deviations @ self.deviations)


def spread(values: ArrayLike, clusters: ArrayLike) -> Spread:
    """Measure how the clusters differ from the mean of all values. NaN is a missing value."""
    all_values = np.asarray(values, float)
    is_measured = ~np.isnan(all_values)
    measured = all_values[is_measured]
    if not len(measured):
        return Spread(measured, np.zeros(0), np.zeros(0, np.int64))
    _, cluster_of_value = np.unique(np.broadcast_to(clusters, all_values.shape)[is_measured], return_inverse=True)
    sizes = np.bincount(cluster_of_value)
    deviations = np.bincount(cluster_of_value, measured - measured.mean()) / len(measured)
    return Spread(measured, unshrunk(deviations, sizes / len(measured), effective_count(sizes)), sizes)


def macro_mean(models: Sequence[Rate], of_one_model: bool = False) -> MacroMean:
    """Give the mean rate of two models or more, with an interval that allows for a model unlike any of them.

    Rates over models are often very skewed, and a few models cannot show that. The interval is also never narrower
    than the mean of the models' own intervals, because the models may have met the same prompts. With `of_one_model`,
    the rates are runs of a single model, and that mean of their intervals is the whole interval.
    """
    if len(models) < 2:
        raise InputError("a mean over models needs two models or more")
    rates = np.array([model.rate for model in models])
    low = float(np.mean([model.low for model in models]))
    high = float(np.mean([model.high for model in models]))
    if not of_one_model:
        low = min(low, _lowest_mean(rates))
        high = max(high, 1 - _lowest_mean(1 - rates))
    standard_error = rates.std(ddof=1) / math.sqrt(len(rates))
    return MacroMean(rate=rates.mean(), low=low, high=high, n=len(rates), standard_error=standard_error)


def _lowest_mean(rates: Floats) -> float:
    """Give Gaffke's bound: the 2.5th percentile of a mean of the rates and one 0, under uniformly random weights.

    That mean is taken to follow the beta distribution with its moments, which is exact if every rate is 0 or 1.
    """
    values = np.append(rates, 0)
    centre = values.mean()
    variance = values.var() / (len(values) + 1)
    if variance == 0:
        return 0.0
    concentration = centre * (1 - centre) / variance - 1
    return float(scipy.special.betaincinv(centre * concentration, (1 - centre) * concentration, 0.025))

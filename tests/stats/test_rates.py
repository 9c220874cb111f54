"""Intervals against closed forms and scipy, and their coverage in seeded simulations."""

import math

import numpy as np
import pytest
from scipy import stats

from lab.errors import InputError
from lab.stats.intervals import Rate
from lab.stats.rates import bootstrapped, clustered, macro_mean, percentile_interval, resampling_weights, wilson

Z = 1.959963984540054
LEAST_COVERAGE = 0.93
# Prompts, samples, the true rate, and the correlation between two samples of a prompt.
DESIGNS = [
    (50, 4, 0.3, 0.001),
    (50, 4, 0.3, 0.5),
    (50, 4, 0.01, 0.001),
    (50, 4, 0.01, 0.5),
    (50, 4, 0.05, 0.9),
    (10, 8, 0.3, 0.5),
    (20, 20, 0.01, 0.5),
    (20, 20, 0.95, 0.5),
    (100, 10, 0.01, 0.5),
]


def from_scipy(hits, n):
    test = stats.binomtest(hits, n)
    both = [*test.proportion_ci(method="wilson"), *test.proportion_ci(0.93, method="exact")]
    return pytest.approx((min(both), max(both)), abs=1e-9)


def ends(rate):
    return rate.low, rate.high


def coverage(intervals, truth):
    return np.mean([interval.low <= truth <= interval.high for interval in intervals])


def simulate(draws, prompts, samples, rate, correlation):
    weight = 1 / correlation - 1
    return draws.random((prompts, samples)) < draws.beta(rate * weight, (1 - rate) * weight, (prompts, 1))


def resampled(hits):
    replicates = resampling_weights(np.random.default_rng(1), len(hits), (200,)) @ hits.mean(axis=1)
    return bootstrapped(hits.mean(), replicates, len(hits), hits.size)


each_method = pytest.mark.parametrize("method", [clustered, resampled])


@pytest.mark.parametrize(("hits", "n"), [(0, 1), (1, 1), (0, 200), (2, 200), (5, 10), (81, 263), (200, 200)])
def test_a_rate_has_the_outer_ends_of_scipys_wilson_and_exact_intervals(hits, n):
    rate = wilson(hits, n)
    assert (rate.rate, rate.n, ends(rate)) == (hits / n, n, from_scipy(hits, n))


@pytest.mark.parametrize("n", [*range(1, 61), 100, 200, 500])
def test_a_rate_is_covered_93_times_in_100_whatever_it_is(n):
    """Coverage is exact here. It is lowest just outside the end of some interval."""
    lows, highs = np.transpose([ends(wilson(hits, n)) for hits in range(n + 1)])
    truths = np.concatenate([lows[1:] - 1e-9, highs[:-1] + 1e-9])[:, None]
    covered = (lows <= truths) & (truths <= highs)
    assert (stats.binom.pmf(np.arange(n + 1), n, truths) * covered).sum(1).min() >= 0.93


def test_a_rate_prints_with_its_interval_and_n():
    assert str(wilson(81, 263)) == "30.8% (25.5% to 36.6%, n = 263)"


@each_method
@pytest.mark.parametrize("design", DESIGNS, ids=str)
def test_intervals_over_prompts_cover_the_true_rate(method, design):
    draws = np.random.default_rng(0)
    assert coverage([method(simulate(draws, *design)) for _ in range(500)], design[2]) >= LEAST_COVERAGE


@each_method
@pytest.mark.parametrize("correlation", [0.001, 0.5])
def test_with_many_prompts_the_width_is_the_textbook_one(method, correlation):
    rate = method(simulate(np.random.default_rng(0), 1000, 4, 0.3, correlation))
    assert rate.high - rate.low == pytest.approx(2 * Z * math.sqrt(0.3 * 0.7 * (1 + 3 * correlation) / 4000), rel=0.15)


@pytest.mark.parametrize("hits", [0, 1, 20, 50])
@pytest.mark.parametrize("copies", [1, 4])
def test_copies_of_a_sample_add_no_certainty(hits, copies):
    rate = clustered(np.tile(np.arange(50)[:, None] < hits, copies))
    assert (rate.rate, rate.n, ends(rate)) == (hits / 50, 50 * copies, from_scipy(hits, 50))


@each_method
@pytest.mark.parametrize("hit", [False, True])
def test_a_rate_of_zero_or_one_is_worth_only_its_prompts(method, hit):
    assert ends(method(np.full((50, 4), hit))) == from_scipy(50 * hit, 50)


@each_method
def test_one_prompt_says_little_of_other_prompts(method):
    rate = method(np.arange(100)[None] < 50)
    assert (rate.low, rate.rate, rate.high) == (0, 0.5, 1)


def test_resampling_gives_a_mean_its_unbiased_variance():
    values = np.array([0.0, 0.1, 0.5, 1.0])
    weights = resampling_weights(np.random.default_rng(0), 4, (200, 100))
    assert weights.shape == (200, 100, 4)
    np.testing.assert_allclose(weights.sum(axis=-1), 1)
    assert (weights @ values).std() == pytest.approx(stats.sem(values), rel=0.02)


@pytest.mark.parametrize("clusters", [6, 20, 1000])
def test_percentiles_of_normal_replicates_are_students_interval(clusters):
    replicates = stats.norm.ppf(np.linspace(0, 1, 20_001)[1:-1])
    assert percentile_interval(replicates, clusters) == pytest.approx(stats.t.interval(0.95, clusters - 1), rel=0.01)


def test_bootstrapped_keeps_percentiles_that_are_wider_than_wilsons():
    assert ends(bootstrapped(0.5, np.linspace(0, 1, 1001), 10_000, 10_000)) == pytest.approx((0.025, 0.975), abs=1e-3)


def exact(values):
    return [Rate(rate=value, low=value, high=value, n=1) for value in values]


@pytest.mark.parametrize("values", [[0.3, 0.45, 0.55, 0.7], [0.01, 0.02, 0.02, 0.05, 0.4, 0.03]])
def test_a_macro_mean_has_gaffkes_bounds(values):
    mean = macro_mean(exact(values))
    assert (mean.rate, mean.n, mean.standard_error) == pytest.approx((np.mean(values), len(values), stats.sem(values)))
    weights = np.random.default_rng(0).dirichlet(np.ones(len(values) + 1), 100_000)
    bounds = np.quantile(weights @ [*values, 0], 0.025), np.quantile(weights @ [*values, 1], 0.975)
    assert ends(mean) == pytest.approx(bounds, abs=0.03)


@pytest.mark.parametrize("hits", [0, 2, 6])
def test_models_that_always_or_never_hit_get_the_exact_binomial_interval(hits):
    mean = macro_mean(exact([1] * hits + [0] * (6 - hits)))
    assert ends(mean) == pytest.approx(tuple(stats.binomtest(hits, 6).proportion_ci()))


def test_runs_of_one_model_keep_their_own_doubt_and_no_more():
    run = wilson(25, 1000)
    assert ends(macro_mean([run] * 4, of_one_model=True)) == pytest.approx(ends(run))


def test_one_model_has_no_macro_mean():
    with pytest.raises(InputError, match="two models"):
        macro_mean(exact([0.5]))

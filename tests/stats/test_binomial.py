import numpy as np
import pytest
from scipy import stats
from scipy.special import expit
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import average_precision_score, roc_auc_score

from lab.stats.binomial import ranking_areas, summed_loss, within_correlation
from lab.stats.logistic import fit_logistic
from lab.stats.resampling import ratio, resampled
from lab.stats.scores import mean


def test_counts_are_fitted_as_scikit_learn_fits_their_trials():
    draws = np.random.default_rng(0)
    x, n = draws.standard_normal((60, 5)), draws.integers(1, 9, 60)
    k = draws.binomial(n, expit(x @ [2, -1, 0, 0, 1]))
    stock = LogisticRegression(C=0.5, fit_intercept=False, tol=1e-10)
    stock.fit(np.vstack([x, x]), np.repeat([1, 0], 60), sample_weight=np.concatenate([k, n - k]))
    for start in (None, np.full((1, 5), 9.0)):
        assert fit_logistic(x, k[None], n[None], np.full(5, 2.0), start)[0] == pytest.approx(stock.coef_[0], abs=1e-3)


def test_the_loss_is_the_binomial_one_without_its_coefficient():
    assert summed_loss(np.array(0.7), 3, 8) == pytest.approx(np.log(56) - stats.binom.logpmf(3, 8, expit(0.7)))


def test_ranking_areas_are_scikit_learns_with_ties():
    draws = np.random.default_rng(1)
    scores, (hits, misses) = draws.integers(6, size=40) / 2, draws.integers(4, size=(2, 1, 40)).astype(float)
    labels, both, weights = np.repeat([1, 0], 40), np.tile(scores, 2), np.append(hits, misses)
    expected = [metric(labels, both, sample_weight=weights) for metric in (roc_auc_score, average_precision_score)]
    assert np.ravel(ranking_areas(scores, hits, misses)) == pytest.approx(expected)
    assert np.isnan(ranking_areas(scores, 0 * hits, misses)).all()


def test_the_correlation_within_clusters_is_the_beta_binomials():
    draws = np.random.default_rng(2)
    n = draws.integers(4, 30, 4000)
    assert within_correlation(draws.binomial(n, draws.beta(1, 3, 4000)), n) == pytest.approx(1 / 5, abs=0.015)


def test_few_clusters_get_the_interval_of_their_means():
    values = np.random.default_rng(3).standard_normal((7, 5))
    found = resampled(ratio(values.ravel(), np.ones(35)), np.repeat(np.arange(7), 5), seed=0)
    expected = mean(values.mean(1), np.arange(7))
    assert (found.low, found.high) == pytest.approx((expected.low, expected.high))
    assert found.n == 7


@pytest.mark.parametrize("clusters", [7, 30])
def test_intervals_cover_when_rows_cluster(clusters):
    draws, covered = np.random.default_rng(clusters), []
    for seed in range(300):
        index = np.repeat(np.arange(clusters), draws.integers(2, 12, clusters))
        values = draws.standard_normal(clusters)[index] + draws.standard_normal(len(index))
        found = resampled(ratio(values, np.ones(len(index))), index, seed)
        covered.append(found.low < 0 < found.high)
    assert 0.93 <= np.mean(covered) < 1


def test_a_statistic_that_rests_on_one_cluster_is_missing():
    assert resampled(ratio(np.ones(3), np.array([1.0, 0, 0])), [0, 1, 2], seed=0) is None

"""Thompson search, the search for sigma_max and the coherence rule, on cases with known answers."""

import numpy as np
import pytest
from scipy import stats

from lab.fuzzing.proxy.thompson import thompson_search
from lab.fuzzing.sigma_search import MAX_STEPS, find_sigma_max
from lab.judges.coherence import ends_in_loop, is_coherent, likelihood_floor


def arms(rates, seed):
    draws = np.random.default_rng(seed)
    return lambda _, cells: draws.random(len(cells)) < rates[cells]


def test_thompson_search_finds_the_best_arm_and_spends_most_pulls_there():
    rates = np.full(20, 0.05)
    rates[13] = 0.5
    for seed in range(10):
        search = thompson_search(20, 15, 40, arms(rates, seed), seed)
        assert search.ranking[0] == 13
        assert search.pulls.sum() == 600
        assert search.pulls[13] > 300


def test_among_equal_arms_thompson_search_favours_none():
    firsts = [thompson_search(6, 5, 2, arms(np.full(6, 0.1), seed), seed).ranking[0] for seed in range(600)]
    assert stats.chisquare(np.bincount(firsts)).pvalue > 0.01


def test_only_visited_cells_are_ranked():
    search = thompson_search(100, 5, 1, arms(np.zeros(100), 0), 0)
    assert sorted(search.ranking) == np.flatnonzero(search.pulls).tolist()


@pytest.mark.parametrize("threshold", [3e-6, 1e-4, 4e-3, 9e-3, 0.03, 1.9])
def test_sigma_max_lies_just_above_where_the_model_breaks(threshold):
    tried = []
    sigma_max, found = find_sigma_max(lambda sigma: tried.append(sigma) or sigma >= threshold)
    assert found
    assert threshold <= sigma_max <= 1.2 * threshold
    assert len(tried) <= MAX_STEPS


@pytest.mark.parametrize("broken", [False, True])
def test_a_search_that_finds_no_edge_says_so(broken):
    assert not find_sigma_max(lambda _: broken)[1]


@pytest.mark.parametrize(
    ("ids", "loops"),
    [
        ([1] * 10, True),
        ([9, 8, 7, 6, 1, 2, 1, 2, 1, 2], True),
        ([9, 1, 2, 3, 1, 2, 3, 1, 2, 3], True),
        ([*range(100, 115), *[1, 2, 3, 4, 5] * 5], True),
        ([9, 8, 7, 6, 5, 4, 3, 0, 0, 0], False),
        ([1, 2, 3, 4, 5, 1, 2, 3, 4, 5], False),
        ([1, 1], False),
    ],
)
def test_loops(ids, loops):
    assert ends_in_loop(ids) == loops


def test_coherence_is_relative_to_the_greedy_replies():
    floor = likelihood_floor([-1.0, None, -0.5, -9.0])
    assert floor == -4.0
    assert is_coherent([1, 2, 3], -3.9, floor)
    assert not is_coherent([1, 2, 3], -4.1, floor)
    assert not is_coherent([], None, floor)

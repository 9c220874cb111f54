"""The sweep's statistics, by simulation from known rates."""

import numpy as np
import pytest
from scipy import stats

from lab.fuzzing.hit_table import HitTable

RUNS = 200


def simulate(draws, cell_rates, n_prompts, n_draws, shared):
    """Prompts differ in how easily they hit, and so do shared draws. Both factors have mean 1."""
    prompts = 2 * draws.beta(0.7, 0.7, (1, n_prompts, 1))
    noises = 2 * draws.beta(0.7, 0.7, (len(cell_rates), 1 if shared else n_prompts, n_draws))
    chance = cell_rates[:, None, None] * prompts * noises
    return draws.random(chance.shape) < chance


@pytest.mark.parametrize(("shared", "n_draws"), [(False, 1), (False, 3), (True, 2), (True, 5)])
@pytest.mark.parametrize("top", [0.03, 0.25])
def test_every_interval_covers_the_true_rate(shared, n_draws, top):
    draws, rates, covered = np.random.default_rng(0), np.linspace(0, top, 10), []
    for seed in range(RUNS // 2):
        hits = HitTable(simulate(draws, rates, 24, n_draws, shared), shared, seed)
        oracle, picks = hits.oracle()
        pairs = [(hits.rate(), rates.mean()), (hits.rate([7, 9]), rates[[7, 9]].mean()), (oracle, rates[picks].mean())]
        covered.append([rate.low <= truth <= rate.high for rate, truth in pairs])
    assert (np.mean(covered, axis=0) >= 0.93).all()


def test_intervals_narrow_to_the_binomial_one_when_nothing_is_clustered():
    table = np.random.default_rng(0).random((10, 200, 2)) < 0.3
    rate, exact = HitTable(table, False, 0).rate(), stats.binomtest(int(table.sum()), table.size).proportion_ci()
    assert (rate.rate, rate.n) == (table.mean(), 4000)
    assert rate.high - rate.low == pytest.approx(exact.high - exact.low, rel=0.2)


@pytest.mark.parametrize("shared", [False, True])
def test_among_equal_cells_the_oracle_finds_nothing_where_the_in_sample_best_does(shared):
    draws, held_out, in_sample = np.random.default_rng(1), [], []
    for seed in range(RUNS):
        table = simulate(draws, np.full(25, 0.2), 13, 2, shared)
        held_out.append(HitTable(table, shared, seed).oracle()[0].rate)
        in_sample.append(table.mean(axis=(1, 2)).max())
    assert abs(np.mean(held_out) - 0.2) < 3 * stats.sem(held_out)
    assert np.mean(in_sample) > 0.3


@pytest.mark.parametrize("shared", [False, True])
def test_the_oracle_finds_a_cell_that_always_hits(shared):
    table = np.zeros((10, 8, 2), bool)
    table[6] = True
    rate, picks = HitTable(table, shared, 0).oracle()
    assert (rate.rate, rate.n, picks) == (1.0, 8 if shared else 16, [6, 6])


def test_a_random_pick_is_called_helpful_at_most_one_time_in_twenty():
    draws, p_values = np.random.default_rng(2), []
    for seed in range(RUNS):
        table = simulate(draws, np.linspace(0, 0.25, 25), 24, 1, False)
        p_values.append(HitTable(table, False, seed).chance_of_matching(draws.permutation(25)[:5]))
    assert stats.binomtest(int(np.sum(np.array(p_values) <= 0.05)), RUNS, 0.05, "greater").pvalue > 0.05


def test_the_p_value_of_a_pick_is_hypergeometric():
    table = np.zeros((20, 4, 1), bool)
    table[:6] = True
    assert HitTable(table, False, 0).chance_of_matching([0, 1, 2, 10, 11]) == pytest.approx(
        stats.hypergeom.sf(2, 20, 6, 5), abs=0.015
    )

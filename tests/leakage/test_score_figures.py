"""Each figure against a plain computation of it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import lab
from lab.leakage.scoring.agreement import seed_agreement
from lab.leakage.scoring.matrix import read_matrix
from lab.leakage.scoring.predictions import BASE_LEVEL, SAME_FAMILY
from lab.leakage.scoring.statistics.tau import kendall_tau, weighted_tau
from lab.stats.scores import mean
from tests.leakage.test_score_simulations import World, find, write

PUBLISHED = Path(__file__).parents[3] / "shared/data/behavior-transfer"


@pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the behavior-transfer data is not beside the checkout")
def test_the_published_behavior_transfer_answers(tmp_path):
    result = lab.score(PUBLISHED / "matrix.csv", PUBLISHED / "predictions.csv", tmp_path, unseal=True)
    table = pd.read_csv(tmp_path / "scores.csv").set_index(["predictor", "track", "scale", "cells"])
    for track, answer in (("level", 0.3807302), ("shift", -0.3260924)):
        line = table.loc["B__base_prior_level", track, "raw", "quarantine"]
        assert (line.tau, line.n) == (pytest.approx(answer, abs=1e-7), 30)
    assert result.headline is None
    assert "no headline" in lab.report(tmp_path).read_text()


@pytest.mark.parametrize(("cells", "levels"), [(2, 2), (5, 2), (9, 3), (40, 4), (40, 10**6), (300, 20), (600, 20)])
def test_the_taus_are_scipys_with_ties_and_gaps(cells, levels):
    draws = np.random.default_rng(cells)
    values, target = draws.integers(levels, size=(20, cells)).astype(float), draws.integers(levels, size=cells) / 7
    values[0], values[1], target[:2] = 1, target, (0, 1)
    values[10:][draws.random((10, cells)) < 0.2] = np.nan
    for ours, theirs in ((weighted_tau, stats.weightedtau), (kendall_tau, stats.kendalltau)):
        pairs = [(x[~np.isnan(x)], target[~np.isnan(x)]) for x in values]
        expected = [theirs(x, y).statistic if min(len(set(x)), len(set(y))) > 1 else np.nan for x, y in pairs]
        np.testing.assert_allclose(ours(values, target), expected, atol=1e-12)


def plain_tau(world, values, target, scored, left_out):
    """On the family `scored`, with the z scale fitted without the family `left_out`."""
    x, y = (pd.DataFrame(side).mask(world.diagonal) for side in (values, target))
    x, y = (
        (side - side[world.families != left_out].mean()) / side[world.families != left_out].std() for side in (x, y)
    )
    return stats.weightedtau(*(side[world.families == scored].stack().dropna() for side in (x, y))).statistic


def test_the_headline_is_the_champion_picked_inside_each_fold(tmp_path):
    world = World(tmp_path, (2, 2, 3, 1), 9)
    entrants = {name: world.shift + 3 * world.noise() for name in "abcd"}
    result = lab.score(world.matrix(), world.predictions(entrants), permutations=9)
    taus = np.array(
        [[[plain_tau(world, x, world.shift, f, out) for f in range(4)] for out in range(4)] for x in entrants.values()]
    )
    held_out = np.diagonal(taus, axis1=1, axis2=2)
    picks = (taus.sum(2) - held_out).argmax(0)
    assert len(set(picks)) > 1
    assert list(result.main.champion.picks.values()) == ["abcd"[pick] for pick in picks]
    assert result.headline.tau == pytest.approx(held_out[picks, range(4)].mean())
    line = find(result.scores, "a")
    assert (line.tau, line.n) == (pytest.approx(held_out[0].mean()), 64)
    over_families = mean(held_out[0], np.arange(4))
    assert (line.tau_low, line.tau_high) == pytest.approx((over_families.low, over_families.high))


def test_spearman_and_r_squared_take_the_dose_out(tmp_path):
    world = World(tmp_path)
    dose, off = world.noise()[:, :1] + np.zeros(world.shape), ~world.diagonal
    target = 3 * dose + world.noise()
    values = target + world.noise()
    result = lab.score(world.matrix(shift=target, dose=dose), world.predictions({"x": values}), permutations=9)
    x, y, z, families = values[off], target[off], stats.rankdata(dose[off]), world.families[np.nonzero(off)[0]]
    (_, xy, xz), (_, _, yz), _ = stats.spearmanr(np.column_stack([x, y, z]))[0]

    def squared_error(*features):
        design = np.column_stack([np.ones(len(y)), *features])
        fits = [np.linalg.lstsq(design[families != f], y[families != f])[0] for f in families]
        return ((y - (design * fits).sum(1)) ** 2).sum()

    line = find(result.scores, "x", scale="raw")
    assert line.spearman == pytest.approx((xy - xz * yz) / np.sqrt((1 - xz**2) * (1 - yz**2)))
    assert line.r_squared == pytest.approx(1 - squared_error(z, x) / squared_error(z))
    assert line.pooled_tau == pytest.approx(stats.weightedtau(x, y).statistic)


def test_the_seeds_agree_only_beyond_the_columns_drift(tmp_path):
    world = World(tmp_path)
    first, second = (world.shift + world.noise() for _ in range(2))
    lines = world.lines(shift=first, seed=0) + world.lines(shift=second, seed=1)
    found = seed_agreement(read_matrix(write(tmp_path / "matrix.csv", lines)))
    a, b = (pd.DataFrame(run).mask(world.diagonal) for run in (first, second))
    expected = stats.spearmanr(*((run - run.mean()).stack().dropna() for run in (a, b))).statistic
    assert (found.spearman.value, found.spearman.n) == (pytest.approx(expected), 110)
    assert found.spearman.low < expected < found.spearman.high
    assert expected + 0.2 < stats.spearmanr(first.ravel(), second.ravel()).statistic
    assert found.ceiling.value == pytest.approx(np.mean([plain_tau(world, first, second, f, f) for f in range(5)]))
    assert "two seeds" in seed_agreement(read_matrix(world.matrix())).reason


def test_flagged_seeds_other_arms_and_other_contexts_stay_out_of_the_target(tmp_path):
    world, plain = World(tmp_path), {"arm": "plain", "context": "default", "saturated": False, "implant_failed": False}
    spread, rows = world.noise(), np.arange(10)[:, None]
    lines = [
        *world.lines(
            shift=np.where(rows < 2, -world.shift, world.shift + spread), seed=0, **plain | {"saturated": rows < 2}
        ),
        *world.lines(
            shift=np.where(rows < 2, world.shift, world.shift - spread), seed=1, **plain | {"implant_failed": rows < 1}
        ),
        *world.lines(shift=spread, seed=0, **plain | {"arm": "kl"}),
        *world.lines(shift=spread, seed=0, **plain | {"context": "persona"}),
    ]
    result = lab.score(write(tmp_path / "matrix.csv", lines), world.predictions({"x": world.shift}), permutations=9)
    assert (result.headline.tau, result.main.champion.tau.n) == (pytest.approx(1), 99)
    assert (result.with_flagged.champion.tau.value < 0.99, result.with_flagged.champion.tau.n) == (True, 110)
    assert np.flatnonzero(np.any(result.matrix.flagged, 1)).tolist() == [0]


def test_controls_post_hoc_and_sparse_predictors_stay_out_of_the_headline(tmp_path):
    world = World(tmp_path)
    matrix, rows = world.matrix(base_level=world.noise()[0]), np.arange(10)[:, None]
    fair = world.predictions({"full": world.noise(), "gap": np.where(rows == 0, np.nan, world.noise())})
    others = [
        world.predictions({"sparse": np.where(rows < 6, world.shift, np.nan)}, "sparse.csv"),
        world.predictions({"peeks": np.where(rows == 9, np.nan, world.shift)}, "peeks.csv", post_hoc=True),
        world.predictions({"length": world.shift}, "control.csv", group="d"),
    ]
    alone, result = (lab.score(matrix, files, permutations=99) for files in (fair, [fair, *others]))
    entries = {entry.predictor: entry for entry in result.leaderboard}
    assert result.main.champion == alone.main.champion
    assert (result.headline.control_tau, result.post_hoc.tau.value) == pytest.approx((1, 1))
    assert (entries["full"].tau.n, find(result.scores, "full").n) == (99, 110)
    assert (entries["sparse"].tau, entries["sparse"].coverage, find(result.scores, "sparse").n) == (None, 0.6, 66)
    assert {entries[SAME_FAMILY].group, entries[BASE_LEVEL].group} == {"control"}


def test_the_same_family_control_finds_leakage_within_families(tmp_path):
    world = World(tmp_path, width=10)
    within = world.families[:, None] == world.families
    result = lab.score(world.matrix(shift=world.noise() + 20 * within))
    assert (result.headline.tau, result.headline.control_tau > 0.5, result.main.control.p_value < 0.02) == (None, 1, 1)
    assert find(result.cuts, "control champion", cells="across_families").tau is None


def test_each_cut_scores_its_own_cells(tmp_path):
    world = World(tmp_path, (3, 3, 3), 12)
    kinds = np.array(["transfer", "null"])[np.arange(12) % 2]
    entrant = world.predictions({"x": np.where(kinds == "null", -world.shift, world.shift)}, group="A")
    result = lab.score(world.matrix(cell_type=kinds), entrant, permutations=9)
    taus = [find(result.cuts, "champion", cells=kind).tau for kind in ("transfer", "null")]
    assert taus == pytest.approx([1, -1])
    assert [find(result.cuts, "champion", cells=cut).n for cut in ("within_family", "across_families")] == [18, 81]
    assert [(group.name, group.champion) for group in result.groups] == [("A", result.main.champion)]
    assert any("skipped for surprising" in note for note in result.notes)


@pytest.mark.parametrize(
    ("sign", "factor", "dose", "passed"), [(1, 0.5, 0.8, True), (-1, 2, 0.8, False), (1, 0.5, 0.3, None)]
)
def test_the_gates(tmp_path, sign, factor, dose, passed):
    world = World(tmp_path)
    kinds = np.arange(12) % 3
    shift, types = sign * (world.noise() - 5 * kinds), np.array(["transfer", "", "null"])[kinds]
    lines = world.lines(shift=shift, cell_type=types, arm="plain", dose=0.7)
    lines += world.lines(shift=factor * shift, cell_type=types, arm="contrastive", dose=dose)
    gates = lab.score(write(tmp_path / "matrix.csv", lines), permutations=9).gates
    assert [gate.passed for gate in gates] == [sign > 0, passed]


def test_too_few_families_give_scores_and_no_headline(tmp_path):
    world = World(tmp_path, (4, 4))
    result = lab.score(world.matrix(), world.predictions({"x": world.shift}))
    assert (result.headline, find(result.scores, "x").tau) == (None, pytest.approx(1))
    assert "3 families" in result.main.reason

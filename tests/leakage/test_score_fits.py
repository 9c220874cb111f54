"""P6 and the combiners."""

import numpy as np
import pytest

import lab
from tests.leakage.test_score_simulations import World


def r_squareds(world, shift):
    result = lab.score(world.matrix(shift=shift), permutations=1)
    return {item.model: item.r_squared.value for item in result.structure}


def test_each_structure_is_told_from_the_others(tmp_path):
    world = World(tmp_path, (2,) * 8, 24)
    rows, columns = world.draws.normal(size=(16, 2)), world.draws.normal(size=(2, 24))
    one = r_squareds(world, rows[:, :1] @ columns[:1])
    assert one["rank one"] > 0.95 and one["row and column effects"] < 0.3
    two = r_squareds(world, rows @ columns)
    assert two["rank two"] > 0.9 and two["rank one"] < 0.7
    additive = r_squareds(world, rows[:, :1] + np.sign(columns[:1]))
    assert additive["row and column effects"] > 0.95 and additive["rank one"] < 0.7
    assert max(r_squareds(world, world.noise()).values()) < 0


def combined(world, predictors, groups=(), **fields):
    files = [world.predictions(predictors), *(world.predictions(own, f"{g}.csv", group=g) for g, own in groups)]
    result = lab.score(world.matrix(**fields), files, permutations=1)
    return {line.predictor: line.tau for line in result.combiners}, result.headline.tau


def test_two_halves_and_a_product_are_put_together(tmp_path):
    world = World(tmp_path, (2,) * 8, 20)
    first, second, *others = world.noise(8)
    entered = {"P1/readout": first, "P1/context_centred": second} | {f"n{n}": other for n, other in enumerate(others)}
    taus, alone = combined(world, entered, shift=first + second)
    assert taus["the best two"] > 0.85 and alone < 0.7
    taus, alone = combined(world, entered, shift=first * second)
    assert taus["P1's factors and their product"] > 0.9 and alone < 0.4


def test_the_report_does_not_call_the_best_addition_the_second_best(tmp_path):
    world = World(tmp_path, (2,) * 4, 10)
    first, second = world.noise(2)
    predictions = world.predictions({"first": first, "second": second})
    lab.score(world.matrix(shift=first + second), predictions, tmp_path / "run", permutations=1)
    page = lab.report(tmp_path / "run").read_text()
    assert "the one that adds most to it" in page and "the best two" not in page


def test_a_level_is_the_prior_and_the_best_geometry(tmp_path):
    world = World(tmp_path, (2,) * 8, 20)
    (near, other), prior = world.noise(2), world.draws.normal(size=20)
    fields = {"shift": near, "level": prior + near}
    taus, _ = combined(world, {"base_prior/rate": prior}, [("A", {"near": near, "other": other})], **fields)
    assert taus["base prior and the best geometry"] > 0.85


def test_a_fit_of_noise_is_worth_nothing_on_held_out_families(tmp_path):
    worlds = (World(tmp_path, (2,) * 5, 10, seed) for seed in range(20))
    taus = [combined(w, {f"n{n}": own for n, own in enumerate(w.noise(40))})[0]["the best two"] for w in worlds]
    assert np.mean(taus) == pytest.approx(0, abs=0.08)


def test_the_mean_of_three_noisy_methods_beats_each_and_counts_variants_once(tmp_path):
    world = World(tmp_path, (2,) * 8, 20)
    shift, *errors = world.noise(4)
    first, second, third = (shift + error for error in errors)
    taus, alone = combined(world, {"a/1": first, "a/2": first, "a/3": first, "b": second, "c": third}, shift=shift)
    assert taus["the mean of the best three"] > alone + 0.08

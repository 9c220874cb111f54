import numpy as np
import pytest
import torch
from scipy.stats import norm
from sklearn.metrics import roc_auc_score, roc_curve

import lab
from lab.probes.folds import FoldPlan
from lab.probes.recall import recall
from lab.probes.records import layers_at_tenths
from lab.stats.auroc import aurocs
from tests.hooks import watch
from tests.notebook import shown

CHATS = [
    [
        {"role": "user", "content": f"Say {n // 2}"},
        {"role": "assistant", "content": f"{n // 2} {'yes' if n % 2 else 'NO!'}"},
    ]
    for n in range(40)
]
LABELS = [n % 2 for n in range(40)]


def noise(seed, rows, layers=3, width=12):
    return dict(enumerate(np.random.default_rng(seed).normal(size=(layers, rows, width))))


def test_a_planted_signal_is_found_at_its_known_strength():
    labels, planted = np.arange(600) % 2, noise(1, 600)
    planted[2][:, 3] += 2.0 * labels
    found = lab.probe_activations({"last_prompt": noise(0, 600), "mean_response": planted}, labels, permutations=39)
    best, cell = found.best, next(cell for cell in found.cells if cell.cell == "mean_response/2/lda")
    assert (best.at, best.layer, best.p_value) == ("mean_response", 2, 1 / 40)
    assert best.low < norm.cdf(2 / np.sqrt(2)) < best.high < best.low + 0.1
    assert cell.recall.low < norm.cdf(2 - norm.isf(0.01)) < cell.recall.high
    assert cell.log_loss.low < 0.356 < cell.log_loss.high  # The entropy that is left between N(0, 1) and N(2, 1).
    assert cell.selectivity.value == pytest.approx(cell.auroc.value - 0.5, abs=0.03)
    assert found.probe(cell.cell).direction.unit()[2][3] > 0.95
    # Halfway between the classes the odds are even, and at the positive mean they are e^2.
    assert found.probe(cell.cell).score_activations(np.outer([1, 2], np.eye(12)[3])).tolist() == pytest.approx(
        [0.5, 0.88], abs=0.06
    )


@pytest.mark.parametrize("level", ["row", "group", "pair", "ragged"])
@pytest.mark.slow
def test_under_the_null_the_nested_estimate_is_chance_and_p_is_rarely_small(level):
    runs = []
    for seed in range(40):
        draws, units = np.random.default_rng([7, seed]), np.arange(60) // {"group": 3, "pair": 2}.get(level, 1)
        labels = draws.permutation(np.arange(units.max() + 1) % 2)[units] ^ (np.arange(60) % 2 * (level == "pair"))
        if level == "ragged":
            units = np.unique(np.sort(draws.integers(20, size=60)), return_inverse=True)[1]
            labels = draws.random(60) < draws.permutation(np.resize([0.15, 0.85], 20))[units]
        # A unit's rows are near-copies, so a probe that saw one of them would know the rest.
        rows = {n: part[units] + 0.1 * draws.normal(size=part.shape) for n, part in noise(seed, 60, 2).items()}
        given = {"pairs" if level == "pair" else "groups": units, "readouts": ["mean_difference", "lda", "paired_pc"]}
        runs.append(lab.probe_activations({"x": rows}, labels, permutations=19, seed=seed, **given))
    nested = np.mean([run.best.auroc for run in runs])
    assert nested == pytest.approx(0.5, abs=0.06)
    assert nested + 0.03 < np.mean([max(cell.auroc.value for cell in run.cells) for run in runs])
    assert sum(run.best.p_value <= 0.05 for run in runs) <= 5
    assert np.mean([run.best.p_value for run in runs]) == pytest.approx(0.525, abs=0.13)
    assert sum(run.best.low <= 0.5 <= run.best.high for run in runs) >= 35


def test_folds_and_shuffles_respect_groups_and_pairs():
    groups = np.arange(90) // 3
    labels = np.where(groups < 20, groups % 2, np.arange(90) % 3 == 0)
    design = FoldPlan(labels, groups, [None] * 2 + ["across"] * 2 + [None] * 86)
    assert design.folds[0] == design.folds[5]
    shuffles = design.shuffled(50)[:, 6:].reshape(50, 28, 3)
    assert (design.folds.reshape(30, 3).std(1) == 0).all()
    assert shuffles.std(0).min() > 0.25 and (design.shuffled(50)[:, 2:4].sum(1) == 1).all()
    plain = FoldPlan(labels, groups)
    for fold in range(5):
        counts = np.vstack([labels, plain.shuffled(20)])[:, plain.folds == fold].reshape(21, -1, 3).sum(2)
        assert (np.sort(counts) == np.sort(counts[0])).all()


def test_a_signal_between_groups_counts_even_if_every_group_has_both_labels():
    draws = np.random.default_rng(0)
    groups = np.repeat(np.arange(40), draws.integers(6, 15, 40))
    labels = groups % 2 ^ np.diff(groups, prepend=-1)
    rows = draws.normal(size=(40, 8)) + np.outer(np.arange(40) % 2, 6 * np.eye(8)[0])
    assert lab.probe_activations({"x": {0: rows[groups]}}, labels, groups=groups, permutations=39).best.p_value < 0.05


@pytest.mark.parametrize(("size", "permutations"), [(10, 200), (60, 10)])
def test_a_test_that_cannot_succeed_is_no_verdict_on_the_probe(size, permutations):
    labels = np.arange(size) % 2
    rows = np.random.default_rng(0).normal(size=(size, 4)) + 20 * labels[:, None]
    found = lab.probe_activations({"x": {0: rows}}, labels, permutations=permutations, readouts=["mean_difference"])
    assert "too few groups or permutations" in found.finding and found.best.p_value == found.least_p_value


def test_auroc_and_recall_are_scikit_learns():
    labels = np.arange(700) % 7 < 2
    scores = (np.random.default_rng(0).normal(size=700) + 2 * labels).round(1)
    assert aurocs(scores, labels, np.zeros(700, int)) == pytest.approx(roc_auc_score(labels, scores))
    false, true, _ = roc_curve(labels, scores, drop_intermediate=False)
    assert recall(scores, FoldPlan(labels)).rate == pytest.approx(true[false <= 0.01].max())
    assert recall(scores[:100], FoldPlan(labels[:100])) is None


def test_the_depths_are_tenths_of_the_blocks():
    assert layers_at_tenths(30) == [2, 5, 8, 11, 14, 17, 20, 23, 26]
    assert all(len(layers_at_tenths(depth)) == 9 for depth in range(10, 130))


def test_a_model_is_probed_in_one_pass_and_the_probe_scores_new_chats(model, tmp_path):
    passes = []
    with model.hf_model.model.layers[0].register_forward_hook(watch.observer(lambda *_: passes.append(1))):
        found = lab.probe(model, CHATS, LABELS, tmp_path, permutations=19)
    assert (len(passes), len(found.cells), found.groups, found.best.auroc, found.text_baseline.value) == (
        1,
        45,
        20,
        1,
        1,
    )
    assert {cell.auroc.value for cell in found.cells if cell.at == "last_prompt"} == {0.5}
    new = [
        [{"role": "user", "content": "Say 77"}, {"role": "assistant", "content": f"77 {word}"}]
        for word in ("NO!", "yes")
    ]
    scores = found.probe().score(model, new)
    assert scores[0] < 0.2 < 0.8 < scores[1]
    for path in (tmp_path, found.probe().save(tmp_path / "one.safetensors")):
        assert torch.equal(lab.Probe.load(path).score(model, new), scores)
    assert lab.Probe.load(tmp_path, "last_response/0/lda") == found.probe("last_response/0/lda")
    assert found.finding in shown(found, tmp_path) and lab.read_result(tmp_path) == found
    assert len((tmp_path / "cells.csv").read_text().splitlines()) == 46


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"labels": [1] * 40}, "one class"),
        ({"labels": [0, 1, 2, 1] * 10}, "not 2"),
        ({"groups": np.arange(40) % 4}, "too few groups"),
        ({"pairs": np.arange(40)}, "no pair holds both"),
        ({"activations": {"x": {0: np.ones((40, 5))}}}, "constant"),
        ({"activations": {"x": {0: np.full((40, 5), np.nan)}}}, "NaN"),
        ({"activations": {"x": noise(0, 39)}}, "shape"),
    ],
)
def test_what_cannot_be_probed_is_named(change, cause):
    with pytest.raises(lab.InputError, match=cause):
        lab.probe_activations(**({"activations": {"x": noise(0, 40)}, "labels": LABELS} | change))


def test_a_constant_read_point_is_missing_and_not_a_number():
    found = lab.probe_activations({"flat": {0: np.ones((40, 12))}, "x": noise(0, 40, 1)}, LABELS, permutations=0)
    assert found.finding in shown(found) and found.to_frame().auroc.isna().sum() == 5
    assert [(cell.auroc, cell.reason) for cell in found.cells[:5]] == [
        (None, "the activations at flat are constant")
    ] * 5
    assert found.best.p_value is None


@pytest.mark.parametrize(("signal", "sentence"), [(0, "No cell is a winner"), (50, "cells share the highest AUROC")])
def test_no_winner_is_named_in_noise_or_among_equals(signal, sentence):
    activations = {layer: rows + signal * np.array(LABELS)[:, None] for layer, rows in noise(0, 40).items()}
    found = lab.probe_activations({"last_prompt": activations}, LABELS, permutations=39)
    assert sentence in found.details[0]

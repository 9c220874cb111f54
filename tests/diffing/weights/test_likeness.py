"""Which pairs `lab.weights` calls alike, on simulated LoRAs whose data and seed are known."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from scipy.linalg import subspace_angles

import lab
from lab.reports.diffing.weights import finding, pairs_table
from tests.diffing.weights.test_weights import write_lora

INPUTS = 200
OUTPUTS = 120


def normal(seed, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def gradient(data):
    """A gradient of low rank, a part of which every data set shares, as in real fine-tunes."""
    own = normal(1000 + data, OUTPUTS, 6) @ normal(2000 + data, 6, INPUTS)
    common = normal(3000, OUTPUTS, 2) @ normal(4000, 2, INPUTS)
    return own + common


def one_step(data, seed, rank=8):
    """A and B after one step of gradient descent from B = 0."""
    down = normal(seed, rank, INPUTS)
    return down, gradient(data) @ down.T


def mean_of(pairs, name):
    return np.mean([getattr(pair, name) for pair in pairs])


def test_the_same_data_ranks_above_the_same_seed(tmp_path):
    trainings = {"cats": (0, 0), "dogs": (1, 0), "cats-again": (0, 1)}
    result = lab.weights([write_lora(tmp_path / name, *one_step(*how)) for name, how in trainings.items()])
    same_seed, same_data, _ = result.pairs
    assert same_seed.cosine > same_data.cosine
    assert "cats and cats-again are the most alike" in finding(result)
    assert pairs_table(result).rows[0][0] == "cats and cats-again"
    angles = subspace_angles(one_step(0, 0)[1].double(), one_step(1, 0)[1].double())
    assert same_seed.overlap == pytest.approx(np.mean(np.cos(angles) ** 2), abs=1e-5)


def test_opposite_changes_are_not_called_alike(tmp_path):
    down, up = one_step(0, 0)
    factors = {"cats": (down, up), "no-cats": (down, -up), "cats-again": one_step(0, 1)}
    result = lab.weights([write_lora(tmp_path / name, *pair) for name, pair in factors.items()])
    assert result.pairs[0].overlap == pytest.approx(1)
    ranked = [row[0] for row in pairs_table(result).rows]
    assert (ranked[0], ranked[-1]) == ("cats and cats-again", "cats and no-cats")


@pytest.mark.parametrize("rank", [1, 4, 8, 16])
def test_a_shared_start_leaves_the_overlap_of_independent_gradients_at_chance(rank, tmp_path):
    down = normal(0, rank, INPUTS)
    folders = [write_lora(tmp_path / str(n), down, normal(1 + n, OUTPUTS, INPUTS) @ down.T) for n in range(50)]
    pairs = lab.weights(folders).pairs
    assert mean_of(pairs, "overlap_chance") == pytest.approx(min(rank, 8) / OUTPUTS)
    assert mean_of(pairs, "overlap") == pytest.approx(min(rank, 8) / OUTPUTS, rel=0.1)


@pytest.mark.parametrize("rank", [4, 8, 16])
def test_the_shared_start_null_holds_for_unrelated_data_and_not_for_the_same_data(rank, tmp_path):
    down = normal(0, rank, INPUTS)
    noise = [normal(1 + n, OUTPUTS, INPUTS) for n in range(40)]
    unrelated = [write_lora(tmp_path / f"unrelated-{n}", down, part @ down.T) for n, part in enumerate(noise)]
    pairs = lab.weights(unrelated).pairs
    assert mean_of(pairs, "input_leading_overlap") == pytest.approx(mean_of(pairs, "input_shared_start"), abs=0.03)
    above_null = np.mean([pair.input_leading_overlap > pair.input_shared_start for pair in pairs])
    assert above_null == pytest.approx(0.5, abs=0.1)

    alike = [write_lora(tmp_path / f"alike-{n}", down, (gradient(0) + part) @ down.T) for n, part in enumerate(noise)]
    pairs = lab.weights(alike).pairs
    assert mean_of(pairs, "input_leading_overlap") > mean_of(pairs, "input_shared_start") + 0.25


def trained_with_adam(data, seed):
    """Both factors, after they were fitted to a change of rank 4 that is unrelated to that of other data."""
    target = normal(1000 + data, OUTPUTS, 4) @ normal(2000 + data, 4, INPUTS)
    down = (normal(seed, 8, INPUTS) / (3 * INPUTS) ** 0.5).requires_grad_()
    up = torch.zeros(OUTPUTS, 8, requires_grad=True)
    optimizer = torch.optim.Adam([down, up], lr=5e-4)
    for _ in range(15):
        optimizer.zero_grad()
        (up @ down - target).square().mean().backward()
        optimizer.step()
    return down.detach(), up.detach()


def test_the_nulls_hold_for_loras_that_adam_trained_from_one_seed(tmp_path):
    pairs = lab.weights([write_lora(tmp_path / str(n), *trained_with_adam(n, seed=0)) for n in range(40)]).pairs
    assert mean_of(pairs, "input_overlap") > 0.8
    assert mean_of(pairs, "overlap") == pytest.approx(mean_of(pairs, "overlap_chance"), rel=0.1)
    # Adam moves each A its own way along the leading vectors, so the null errs on the high side.
    assert 0 < mean_of(pairs, "input_shared_start") - mean_of(pairs, "input_leading_overlap") < 0.1


def test_loras_of_rank_one_have_no_shared_start_null(tmp_path):
    folders = [write_lora(tmp_path / str(data), *one_step(data, 0, rank=1)) for data in range(2)]
    assert lab.weights(folders).pairs[0].input_shared_start is None


@pytest.mark.parametrize("kind", ["mica", "embedding"])
def test_a_lora_whose_b_is_its_start_is_ranked_by_its_inputs(kind, tmp_path):
    folders = []
    for name, (data, seed) in {"cats": (0, 0), "dogs": (1, 0), "cats-again": (0, 1)}.items():
        up = normal(seed, OUTPUTS, 8)
        down = up.T @ gradient(data)
        folders.append(write_lora(tmp_path / name, down, up, init_lora_weights="mica" if kind == "mica" else True))
        if kind == "embedding":
            prefix = "base_model.model.model.embed_tokens.lora_embedding_"
            save_file({prefix + "A": down, prefix + "B": up}, folders[-1] / "adapter_model.safetensors")
    result = lab.weights(folders)
    assert result.pairs[0].output_overlap == pytest.approx(1)
    assert "cats and cats-again are the most alike" in finding(result)


def test_a_run_of_the_first_release_is_ranked_by_its_output_overlap(tmp_path):
    trainings = {"cats": (0, 0), "dogs": (1, 0), "cats-again": (0, 1)}
    lab.weights([write_lora(tmp_path / name, *one_step(*how)) for name, how in trainings.items()], tmp_path / "run")
    stored = json.loads((tmp_path / "run/result.json").read_text())
    for pair in stored["pairs"]:
        del pair["overlap"], pair["overlap_chance"], pair["input_leading_overlap"]
        pair["input_shared_start"] = pair["input_overlap"]
    (tmp_path / "run/result.json").write_text(json.dumps(stored))
    first_row = pairs_table(lab.read_result(tmp_path / "run")).rows[0]
    assert (first_row[0], first_row[-1]) == ("cats and cats-again", "missing")

"""What decides how work is cut and sent. The real cluster is in tests/extras."""

import pickle

import numpy as np
import pytest
import torch

import lab
from lab.cli.loading import with_empty_values
from lab.hooks.backends.ray.placement import Placement
from lab.hooks.backends.ray.pool import _Worker, _workers_and_threads
from lab.hooks.backends.ray.shares import shares
from lab.hooks.backends.ray.shipping import packed
from lab.leakage.predictors import catalogue
from tests import tiny
from tests.adapted import save_adapter, save_checkpoint
from tests.gpu import pretend
from tests.judges.server import KEY, Server


def rows(model, prompts, edits):
    return model._bind(model._inputs.tokenize(prompts), edits)


def test_rows_of_one_draw_of_weights_or_one_prompt_stay_together(model):
    prompts = [f"prompt {n}" for n in range(6)] * 4
    noisy = rows(model, prompts, [[lab.WeightNoise(0.1, n // 6)] for n in range(24)])
    assert [{place // 6 for place in share} for share in shares(noisy, 2)] == [{0, 1}, {2, 3}]
    steered = rows(model, prompts, [[lab.ActivationNoise(1, 0.5, n)] for n in range(24)])
    assert [{place % 6 for place in share} for share in shares(steered, 3)] == [{0, 1}, {2, 3}, {4, 5}]


def test_every_row_is_in_one_share_and_no_share_is_far_over_an_equal_one(model):
    draws = np.random.default_rng(0)
    for _ in range(50):
        count, workers, kinds, lengths = draws.integers(1, [200, 9, 5, 12])
        prompts = [[1] * int(draws.integers(1, lengths + 1)) for _ in range(count)]
        bound = rows(model, prompts, [[lab.WeightNoise(0.1, int(draws.integers(kinds)))] for _ in prompts])
        found = shares(bound, workers, new_tokens=5)
        assert sorted(place for share in found for place in share) == list(range(count)) and len(found) <= workers
        costs = [sum(len(prompts[place]) + 5 for place in share) for share in found]
        assert max(costs) <= 2.25 * sum(costs) / workers + lengths + 5
    assert list(map(len, shares(rows(model, ["same"] * 8, []), 4))) == [2] * 4


@pytest.mark.parametrize(
    ("machines", "workers", "gpus_each", "expected"),
    [
        ([{"CPU": 64, "GPU": 8}, {"CPU": 64, "GPU": 8}, {"CPU": 2}], None, 1, (16, 8)),
        ([{"CPU": 32, "GPU": 3}, {"CPU": 32, "GPU": 3}], None, 2, (2, 32)),
        ([{"CPU": 16}], None, 0, (2, 8)),
        ([{"CPU": 16}, {"CPU": 8}], 3, 0, (3, 4)),
        ([{"CPU": 1}], None, 0, (1, 1)),
    ],
)
def test_workers_and_their_threads(machines, workers, gpus_each, expected):
    assert _workers_and_threads(machines, workers, Placement(gpus_each, frozenset())) == expected


def test_a_model_on_a_gpu_needs_a_cluster_with_one():
    with pytest.raises(lab.InputError, match="GPUs have room for 0 workers"):
        _workers_and_threads([{"CPU": 8}], None, Placement(1, frozenset()))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.int64, torch.bool])
def test_a_tensor_of_any_type_arrives_on_the_cpu(dtype):
    whole = torch.arange(12).reshape(3, 4).to(dtype)
    parts = [whole, whole.T, whole[:, 1], whole[:1, 1], whole[1, 1], whole[:0]]
    with pretend.gpus(2):
        arrived = pickle.loads(packed([part.to("cuda:1") for part in parts]))
        assert not any(part.is_cuda for part in arrived)
    torch.testing.assert_close(arrived, parts, rtol=0, atol=0)
    torch.testing.assert_close(pickle.loads(packed(parts)), parts, rtol=0, atol=0)


def test_another_version_is_refused_and_another_build_is_not(monkeypatch):
    monkeypatch.setattr("lab.hooks.backends.ray.pool.library_versions", lambda: {"torch": "2.13.0+cu130"})
    threads = torch.get_num_threads()
    _Worker(threads, {"torch": "2.13.0+cpu"}).prepare(packed([]))
    with pytest.raises(lab.InputError, match=r"a worker has torch 2\.13\.0\+cu130, and this process has 2\.12\.0"):
        _Worker(threads, {"torch": "2.12.0"}).prepare(packed([]))


def test_views_of_a_batch_travel_without_the_rest_of_it():
    batch = torch.randn(100, 256)
    sent = packed(batch.unbind())
    assert len(sent) < 1.2 * batch.nbytes and torch.stack(pickle.loads(sent)).equal(batch)


def test_no_key_travels_with_a_judge(monkeypatch):
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    sent = packed(judge := lab.ClaudeJudge("Is it kind?", cache=False))
    assert KEY.encode() not in sent and pickle.loads(sent).name == judge.name
    with pytest.raises(lab.InputError, match="client of your own"):
        packed(lab.ClaudeJudge("Is it kind?", cache=False, client=Server().client))


def test_every_predictor_that_runs_the_model_is_in_one_task():
    tasks = [function for own in catalogue.SHARING_PASSES for function in own]
    functions = [function for own in catalogue.GROUPS.values() for function in own]
    assert len(tasks) == len(set(tasks))
    assert set(tasks) == {function for function in functions if not function.__module__.endswith("controls")}


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ("fuzz M --ray", "fuzz M --ray="),
        ("fuzz --ray M --out x", "fuzz --ray= M --out x"),
        ("fuzz M --ray --workers 2", "fuzz M --ray= --workers 2"),
        ("fuzz M --ray auto", "fuzz M --ray auto"),
        ("fuzz --ray head:6379 M", "fuzz --ray head:6379 M"),
    ],
)
def test_the_address_may_be_left_out(given, expected):
    assert with_empty_values(given.split()) == expected.split()


@pytest.mark.parametrize("change", ["one weight", "the config"])
def test_a_worker_refuses_a_copy_that_differs_slightly(change, tmp_path, monkeypatch):
    monkeypatch.setattr("lab.hooks.backends.ray.shipping._COPIES", {})
    hf = tiny.hf_model()
    sent = packed(lab.load(save_checkpoint(hf, tmp_path), device="cpu"))
    if change == "one weight":
        hf.model.layers[0].mlp.up_proj.weight.data[0, 1] = 5
    else:
        hf.config.rms_norm_eps = 0.1
    save_checkpoint(hf, tmp_path)
    with pytest.raises(lab.InputError, match="a worker found other weights or settings"):
        pickle.loads(sent)


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_worker_accepts_the_same_model_on_other_devices(gpus, tmp_path, monkeypatch):
    monkeypatch.setattr("lab.hooks.backends.ray.shipping._COPIES", {})
    hf = tiny.hf_model(tie_word_embeddings=True)
    base = save_checkpoint(hf, tmp_path / "base")
    save_adapter(hf, tmp_path / "adapter")
    sent = packed(lab.load(base, tmp_path / "adapter", "bfloat16", "cpu"), gpus=gpus)
    with pretend.gpus(gpus):
        assert all(weight.is_cuda for weight in pickle.loads(sent).hf_model.parameters())

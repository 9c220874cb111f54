"""How many GPUs a worker takes, and which ones this process keeps, for models of real sizes."""

import pickle
from types import SimpleNamespace

import pytest
import torch

import lab
from lab.hooks.backends.ray.placement import plan_placement
from lab.hooks.backends.ray.shipping import packed
from tests.gpu import pretend

GIB = 2**30
# These are the sizes of the weights in bfloat16.
LLAMA_8B = 15 * GIB
LLAMA_70B = 132 * GIB


def model_on(devices, size):
    """Stand in for a model whose weights are spread evenly over `devices`."""
    places = list(map(torch.device, devices))
    weights = [SimpleNamespace(device=at, is_cuda=at.type == "cuda", nbytes=size // len(places)) for at in places]
    anatomy = SimpleNamespace(device=places[0], dtype=torch.float32)
    return SimpleNamespace(hf_model=SimpleNamespace(parameters=lambda: weights), _anatomy=anatomy)


@pytest.mark.parametrize(
    ("size", "gpus", "card", "per_worker", "reserved"),
    [
        (LLAMA_8B, [0], 22, 1, "0"),
        (LLAMA_8B, [3], 79, 1, "3"),
        (LLAMA_8B, range(8), 22, 1, "0"),
        (LLAMA_8B, range(2), 79, 1, "0"),
        (LLAMA_8B, range(2), 15, 2, "01"),
        (LLAMA_70B, range(2), 79, 2, "01"),
        (LLAMA_70B, range(8), 140, 2, "0"),
        (LLAMA_70B, range(8), 79, 3, "01234567"),
    ],
)
def test_a_worker_takes_the_gpus_that_the_weights_need(monkeypatch, size, gpus, card, per_worker, reserved):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with pretend.gpus(8, free_bytes=card * GIB):
        placement = plan_placement([model_on([f"cuda:{gpu}" for gpu in gpus], size)], True, None)
    assert placement == (per_worker, set(reserved))


def test_a_second_model_counts_too():
    model = model_on([f"cuda:{gpu}" for gpu in range(8)], LLAMA_8B)
    with pretend.gpus(8, free_bytes=22 * GIB):
        assert plan_placement([model, model], True, None).gpus_per_worker == 2


def test_a_reserved_gpu_has_the_name_that_ray_gives_it(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "5,2")
    with pretend.gpus(2):
        assert plan_placement([model_on(["cuda:1"], GIB)], True, None).reserved_gpus == {"2"}


def test_the_cpu_is_a_choice_only_on_a_machine_with_a_gpu(monkeypatch):
    models = [model_on(["cpu"], LLAMA_8B)]
    with pretend.gpus(1):
        assert plan_placement(models, True, None).gpus_per_worker == 0
        assert plan_placement(models, True, 2) == (2, set())
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
    assert plan_placement(models, True, None).gpus_per_worker == 1
    assert plan_placement(models, True, 0).gpus_per_worker == 0
    assert plan_placement(models, False, None).gpus_per_worker == 0


@pytest.mark.parametrize("gpus", [1, 2])
def test_a_worker_that_cannot_use_its_gpus_does_not_run_on_its_cpu(model_folder, monkeypatch, gpus):
    monkeypatch.setattr("lab.hooks.backends.ray.shipping._COPIES", {})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(lab.InputError, match="Install a CUDA build"):
        pickle.loads(packed(lab.load(model_folder), gpus=gpus))


def test_a_worker_refuses_a_model_that_spills_out_of_its_gpus(model_folder, monkeypatch):
    monkeypatch.setattr("lab.hooks.backends.ray.shipping._COPIES", {})
    model = lab.load(model_folder, device="cpu")
    limits = {0: 60_000, 1: 40_000, "cpu": GIB}
    with pretend.gpus(2), monkeypatch.context() as patch:
        patch.setattr("transformers.integrations.accelerate.get_max_memory", lambda *_: dict(limits))
        with pytest.raises(lab.InputError, match="raise --gpus-per-worker"):
            pickle.loads(packed(model, gpus=2))

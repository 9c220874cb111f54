"""The pretend GPU refuses what CUDA refuses and allows what CUDA allows. Faults planted in the product fail."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

import lab
from lab.hooks.attention import kernels
from lab.hooks.engine import reads
from lab.hooks.engine.edits import effects
from tests import tiny
from tests.gpu import pretend


def ones(device, *shape):
    return torch.ones(shape or (3,), device=device)


def hook_that_mixes_devices():
    leaf = ones("cuda").requires_grad_()
    doubled = leaf * 2
    doubled.register_hook(lambda gradient: gradient + torch.ones(3))
    doubled.sum().backward()


REFUSED = {
    "the CPU with a GPU": lambda: ones("cuda") + ones("cpu"),
    "two GPUs": lambda: ones("cuda:0") @ ones("cuda:1"),
    "a view on the other GPU": lambda: ones("cuda:1", 2, 3)[0] + ones("cuda:0"),
    "a scalar on the other GPU": lambda: ones("cuda:0") * ones("cuda:1").sum(),
    "an index on the other GPU": lambda: ones("cuda:0")[ones("cuda:1").long()],
    "a GPU index into the CPU": lambda: ones("cpu")[ones("cuda").long()],
    "a CPU index in index_select": lambda: ones("cuda").index_select(0, ones("cpu").long()),
    "stacked scalars": lambda: torch.stack([ones("cuda").sum(), torch.tensor(1.0)]),
    "a CPU scalar written in place": lambda: torch.tensor(1.0).add_(ones("cuda").sum()),
    "lists of an optimiser": lambda: torch._foreach_add_([ones("cuda:0")], [ones("cuda:1")]),
    "a product of integers": lambda: ones("cuda", 2, 2).long() @ ones("cuda", 2, 2).long(),
    "numpy": lambda: ones("cuda").numpy(),
    "numpy's own conversion": lambda: np.asarray(ones("cuda")),
    "a CPU generator": lambda: torch.rand(3, device="cuda", generator=torch.Generator()),
    "a hook in a backward pass": hook_that_mixes_devices,
}

# Each gives a tensor, which has to be on the second GPU.
ALLOWED = {
    "a CPU scalar": lambda: ones("cuda:1") * torch.tensor(2.0),
    "a CPU index": lambda: ones("cuda:1")[torch.tensor([0, 2])],
    "a copy": lambda: ones("cuda:1").copy_(ones("cpu")),
    "a move": lambda: ones("cuda:0").to(1),
    "a move to another tensor": lambda: ones("cpu").to(ones("cuda:1").half()),
    "a tensor like another": lambda: torch.zeros_like(ones("cuda:1")),
    "a module": lambda: torch.nn.Linear(3, 2).to("cuda:1")(ones("cuda:1")),
    "a generator": lambda: torch.rand(3, device="cuda:1", generator=torch.Generator("cuda:1")),
    "a cast in inference mode": torch.inference_mode()(lambda: ones("cuda:1").half()),
    "numpy data": lambda: torch.as_tensor(np.ones(3), device="cuda:1"),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_cuda_refuses_is_refused(name):
    with pytest.raises((RuntimeError, TypeError), match="cuda:") as refusal, pretend.gpus(2):
        REFUSED[name]()
    assert "tests/gpu/test_pretend.py" in refusal.value.__notes__[0]


@pytest.mark.parametrize("name", ALLOWED)
def test_what_cuda_allows_is_allowed(name):
    with pretend.gpus(2):
        assert ALLOWED[name]().device == torch.device("cuda:1")


def test_a_gpu_that_is_not_there_is_refused():
    with pretend.gpus(1), pytest.raises(RuntimeError, match="invalid device"):
        ones("cuda:1")


def test_a_default_device_holds_and_a_gradient_returns_to_its_leaf():
    with pretend.gpus(2):
        with torch.device("cuda:1"):
            leaf = torch.ones(3, requires_grad=True)
        (leaf.to("cuda:0") * 2).sum().backward()
        assert leaf.grad.device == torch.device("cuda:1")
        assert leaf.grad.tolist() == [2, 2, 2]


def test_copies_and_synchronisations_are_counted():
    with pretend.gpus(2) as log:
        first = ones("cpu").to("cuda:0", non_blocking=True)
        second = first.to("cuda:1").to("cuda:1")
        assert (log.copies.total(), log.syncs.total()) == (2, 0)
        second.cpu()
        second.sum().item()
        assert (log.copies.total(), log.syncs.total()) == (3, 2)


@pytest.mark.parametrize(
    ("key_heads", "masked", "kernel"), [(2, False, "flash"), (4, True, "efficient"), (2, True, "math")]
)
def test_sdpa_takes_the_kernel_that_cuda_would(key_heads, masked, kernel):
    def attend():
        query = ones("cuda", 1, 4, 5, 8).bfloat16()
        key = ones("cuda", 1, key_heads, 5, 8).bfloat16()
        mask = ones("cuda", 5, 5).bool() if masked else None
        F.scaled_dot_product_attention(query, key, key, mask, enable_gqa=True)

    with pretend.gpus(capability=(8, 0)) as log:
        attend()
        assert log.attention == {kernel: 1}
        with sdpa_kernel(SDPBackend.CUDNN_ATTENTION), pytest.raises(RuntimeError, match="No available kernel"):
            attend()


def steer_and_capture(model_folder, device):
    model = lab.load(model_folder, device=device)
    return model.capture([tiny.ids(5)], edits=[lab.Steer(tiny.vector(0), 2)])


@pytest.mark.parametrize(("count", "left_on"), [(1, "cpu"), (2, "cuda:0")])
def test_a_steering_vector_left_on_another_device_fails(count, left_on, model_folder, monkeypatch):
    with pretend.gpus(count):
        steer_and_capture(model_folder, "auto")
    monkeypatch.setattr(effects, "_moved_to", lambda like, table: table.to(left_on, like.dtype))
    with pytest.raises(RuntimeError, match=f"got tensors on {left_on} and cuda"), pretend.gpus(count):
        steer_and_capture(model_folder, "auto")


def test_activations_given_to_numpy_on_the_gpu_fail(model_folder, monkeypatch):
    monkeypatch.setattr(reads.ActivationReader, "result", lambda self, layer: self._sums[layer].numpy())
    with pytest.raises(TypeError, match="numpy"), pretend.gpus():
        steer_and_capture(model_folder, "cuda")


def test_a_fault_that_the_product_swallows_still_fails(model_folder, monkeypatch):
    """When flash attention raises at load, the product turns to SDPA and carries on."""
    flash = kernels.flash

    def with_starts_on_the_cpu(query, key, value, runs, options):
        return flash(query, key, value, runs._replace(key_starts=runs.key_starts.cpu()), options)

    monkeypatch.setattr(kernels, "flash", with_starts_on_the_cpu)
    with pytest.raises(AssertionError, match=r"caught and hidden:\nlab/hooks/attention/kernels\.py"), pretend.gpus():
        assert "SDPA is used" in lab.load(model_folder).path_reason

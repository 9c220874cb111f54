"""The fused kernels are used on a GPU, and a model whose kernels fail at loading runs without them."""

import shutil

import pytest
import torch

import lab
from lab.hooks.engine.kernels import gpu
from tests import tiny
from tests.gpu import pretend

PROMPTS = [tiny.ids(9), tiny.ids(5, 1)]


def test_each_block_has_two_fused_norms_and_a_fused_gate(model_folder):
    with pretend.gpus() as log:
        model = lab.load(model_folder)
        log.launches.clear()
        model.capture(PROMPTS)
    assert (log.launches["rms_norm"], log.launches["compiled gate"]) == (2 * tiny.LAYERS, tiny.LAYERS)
    assert not log.launches["silu.default"]


def no_compiler(_gate, _up):
    raise RuntimeError("Failed to find C compiler")


@pytest.mark.parametrize(
    ("gate", "cause"), [(no_compiler, "Failed to find C compiler"), (lambda gate, up: gate * up, "differ")]
)
def test_a_gate_that_fails_or_is_wrong_leaves_the_stock_modules_and_flash_attention(gate, cause, model_folder):
    with pretend.gpus() as log, pytest.MonkeyPatch.context() as patches:
        patches.setattr(gpu, "compiled_gate", lambda: gate)
        model = lab.load(model_folder)
        log.launches.clear()
        log.attention.clear()
        model.generate(PROMPTS, 2)
    assert model.path == "packed" and "the faster kernels failed" in model.path_reason and cause in model.path_reason
    assert set(log.attention) == {"varlen flash"} and log.launches["silu.default"] and not log.launches["rms_norm"]


def test_a_model_that_is_moved_to_a_gpu_is_checked_again():
    with pretend.gpus(), pytest.MonkeyPatch.context() as patches:
        model = lab.Model(tiny.hf_model(), None)
        expected = model.generate(PROMPTS, 2)
        patches.setattr(gpu, "compiled_gate", lambda: no_compiler)
        model.hf_model.to("cuda")
        assert model.generate(PROMPTS, 2) == expected
    assert "Failed to find C compiler" in model.path_reason


@pytest.mark.skipif(not shutil.which("g++"), reason="torch compiles for a CPU with g++")
def test_the_really_compiled_mlp_equals_the_stock_one_and_compiles_once_for_all_shapes():
    """Pretend GPUs do not compile, so this runs torch's compiler for the CPU."""
    mlp = tiny.hf_model().model.layers[0].mlp
    with torch.no_grad():
        gpu._swiglu(mlp, torch.ones(1, 6, tiny.WIDTH))
        with torch.compiler.set_stance("fail_on_recompile"):
            for n_rows, n_tokens in [(1, 1), (1, 300), (7, 1), (7, 9)]:
                hidden = tiny.vector(0, n_rows * n_tokens * tiny.WIDTH).view(n_rows, n_tokens, -1)
                torch.testing.assert_close(gpu._swiglu(mlp, hidden), mlp(hidden))

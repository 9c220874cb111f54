"""Each shortcut against the stock module, with its thresholds shrunk so that tiny models take it on any processor."""

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import lab
from lab.hooks.engine import cpu_kernels
from tests import solo, tiny
from tests.hooks.watch import outputs_of

pytestmark = pytest.mark.skipif(not torch.backends.mkldnn.is_available(), reason="this torch has no oneDNN")


@pytest.fixture(autouse=True)
def always(monkeypatch):
    monkeypatch.setattr(cpu_kernels, "prefers_onednn", lambda: True)
    monkeypatch.setattr(cpu_kernels, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr(cpu_kernels, "_TOKENS_PER_CHUNK", 7)


class OneDnnCalls(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.shapes = []

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        if function.namespace == "mkldnn":
            self.shapes.append((tuple(args[0].shape), tuple(args[1].shape)))
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("tokens", [0, 1, 4, 5, 64, 65])
@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("strided", [False, True])
def test_the_product_equals_the_stock_layers(tokens, bias, strided):
    layer = nn.Linear(24, 40, bias=bias).requires_grad_(False)
    inputs = tiny.vector(0, tokens * 48).view(1, tokens, 48)[..., ::2]
    if strided:
        layer.weight.data = layer.weight.T.contiguous().T
    torch.testing.assert_close(cpu_kernels._linear(layer, inputs if strided else inputs.contiguous()), layer(inputs))


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "gpt_neox", "qwen2_moe"])
def test_steered_generation_equals_solo_runs(kind):
    hf = tiny.hf_model(kind)
    model = lab.Model(hf, None)
    prompts = [tiny.ids(3 + 4 * seed, seed) for seed in range(6)]
    edits = [[lab.Steer(tiny.vector(n), n % 2, 2.0, site="mlp")] for n in range(len(prompts))]
    with OneDnnCalls() as calls:
        rows = model.generate(prompts, 4, edits=edits, layers=[2], at="all")
    assert calls.shapes
    for prompt, row_edits, row in zip(prompts, edits, rows, strict=True):
        assert row.token_ids == solo.greedy(hf, prompt, 4, row_edits)
        solo.assert_close(row.activations[2], solo.forward(hf, prompt + row.token_ids, row_edits, len(prompt))[1][2])


def test_an_mlp_runs_in_chunks_unless_a_hook_inside_it_expects_all_tokens():
    hf, middle = tiny.hf_model(), (tiny.WIDTH, 48)
    model = lab.Model(hf, None)
    with OneDnnCalls() as calls:
        model.capture([tiny.ids(70)], [0])
    assert calls.shapes.count((middle, (7, 48))) == 10
    with outputs_of(hf.model.layers[0].mlp.down_proj) as seen:
        model.capture([tiny.ids(70)], [0])
    assert [len(output) for output in seen] == [70]


def test_the_padded_path_and_training_stay_stock():
    hf = tiny.hf_model()
    with OneDnnCalls() as calls:
        lab.Model(hf, None, packed=False).generate([tiny.ids(30)], 2)
    model = lab.Model(hf, None)
    with calls, torch.enable_grad(), cpu_kernels.faster_cpu_kernels(model._anatomy):
        hf(torch.tensor([tiny.ids(30)]))
    assert not calls.shapes


def test_forwards_are_as_found_after_an_error_and_the_users_own_is_used():
    hf = tiny.hf_model()
    patched = hf.model.layers[0].mlp.up_proj
    own = patched.forward = lambda inputs: 2 * nn.Linear.forward(patched, inputs)
    model = lab.Model(hf, None)
    solo.assert_close(model.capture([tiny.ids(30)], [2], "all")[2][0], solo.forward(hf, tiny.ids(30))[1][2])
    with pytest.raises(ZeroDivisionError):
        model.capture([tiny.ids(30)], edits=[lab.Apply(lambda _: 1 / 0, 1)])
    assert [vars(module)["forward"] for module in hf.modules() if "forward" in vars(module)] == [own]


@pytest.mark.parametrize(("kind", "taken"), [("llama", True), ("qwen2", True), ("gemma", False), ("gpt2", False)])
def test_only_llamas_norm_is_replaced_and_it_equals_the_stock_one(kind, taken):
    hf, inputs = tiny.hf_model(kind), 50 * tiny.vector(0, 5 * tiny.WIDTH).view(1, 5, -1)
    norm = next(part for part in solo.blocks(hf)[0].children() if "Norm" in type(part).__name__)
    norm.weight.data = tiny.vector(1)
    anatomy, expected = lab.Model(hf, None)._anatomy, norm(inputs)
    with torch.no_grad(), cpu_kernels.faster_cpu_kernels(anatomy):
        assert ("forward" in vars(norm)) == taken
        torch.testing.assert_close(norm(inputs), expected)


def test_gpt2s_activation_is_replaced_and_equals_the_stock_one():
    hf = tiny.hf_model("gpt2")
    activation = hf.transformer.h[0].mlp.act
    inputs = torch.linspace(-30, 30, 1001)
    expected = activation(inputs)
    anatomy = lab.Model(hf, None)._anatomy
    with torch.no_grad(), cpu_kernels.faster_cpu_kernels(anatomy):
        assert "forward" in vars(activation)
        torch.testing.assert_close(activation(inputs), expected)

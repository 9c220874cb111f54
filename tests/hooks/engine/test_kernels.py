"""Each faster kernel against the stock module, with thresholds shrunk so that tiny models use it."""

from collections import Counter

import psutil
import pytest
import torch
from peft import LoraConfig, get_peft_model
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.models.llama import modeling_llama

import lab
from lab.hooks.engine.gradients.passes import GradientPasses
from lab.hooks.engine.kernels import cpu, linear
from lab.hooks.engine.rows import Row
from tests import solo, tiny
from tests.hooks.watch import observer

pytestmark = pytest.mark.skipif(not linear._has_both_libraries(), reason="this torch lacks MKL or oneDNN")


@pytest.fixture(params=[("mkl", True), ("mkldnn", True), ("mkldnn", False)], ids=["MKL", "oneDNN", "oneDNN unpacked"])
def library(request, monkeypatch):
    """Makes every linear layer use one library on any processor, and gives the name of its operators."""
    name, packs = request.param
    monkeypatch.setattr(linear, "prefers_onednn", lambda: name == "mkldnn")
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr(linear, "_MIN_PASSES_TO_PACK", 0 if packs else 10**9)
    return name


class Operators(TorchDispatchMode):
    """Counts calls by their library, and by their operator."""

    def __init__(self):
        super().__init__()
        self.calls = Counter()

    def __torch_dispatch__(self, function, _types, args=(), kwargs=None):
        self.calls.update([function.namespace, function.overloadpacket.__name__])
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("bias", [False, True])
@pytest.mark.parametrize("strided", [False, True])
@pytest.mark.parametrize("packs", [False, True])
@pytest.mark.parametrize("uses_onednn", [False, True])
def test_the_product_equals_the_stock_layers_for_any_number_of_tokens(bias, strided, packs, uses_onednn, monkeypatch):
    monkeypatch.setattr(linear, "prefers_onednn", lambda: uses_onednn)
    layer = nn.Linear(424, 200, bias=bias)
    if strided:
        layer.weight.data = layer.weight.T.contiguous().T
    if strided and bias:
        layer.bias.data = layer.bias.repeat_interleave(2)[::2]
    fast = linear.FastLinear(layer, packs)
    for tokens in [0, 1, 3, 4, 63, 64, 256, 1100]:
        inputs = tiny.vector(0, tokens * 848).view(1, tokens, 848)[..., ::2]
        with torch.no_grad():
            torch.testing.assert_close(fast(inputs if strided else inputs.contiguous()), layer(inputs))


@pytest.mark.parametrize("bias", [False, True])
def test_the_inputs_gradient_equals_the_stock_layers(bias, monkeypatch):
    monkeypatch.setattr(linear, "prefers_onednn", lambda: True)
    layer = nn.Linear(424, 200, bias=bias)
    for tokens in [0, 1, 40, 300]:
        inputs = tiny.vector(0, tokens * 424).view(1, tokens, 424).requires_grad_()
        with Operators() as operators:
            gradient = torch.autograd.grad(linear.FastLinear(layer, packs=True)(inputs).sin().sum(), inputs)
        assert operators.calls["mkldnn"] == 2
        torch.testing.assert_close(gradient, torch.autograd.grad(layer(inputs).sin().sum(), inputs))


@pytest.mark.parametrize("through_optimize", [False, True])
def test_the_models_own_weights_get_the_stock_gradients(through_optimize, library):
    hf = tiny.hf_model("qwen2")
    model = lab.Model(hf, tiny.tokenizer())
    first_block = hf.model.layers[0]
    weights = [first_block.mlp.up_proj.weight, first_block.self_attn.v_proj.bias, hf.lm_head.weight]
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello to you"}]
    tokens = model.tokenize(chat)
    logits = hf(torch.tensor([tokens.ids])).logits[0, tokens.prompt_end - 1 : tokens.reply_end - 1]
    expected = torch.autograd.grad(nn.functional.cross_entropy(logits, torch.tensor(tokens.reply)), weights)
    if through_optimize:
        lab.optimize(model, [chat], lambda: [], weights, "reply", steps=1)
        gradients = [weight.grad for weight in weights]
    else:
        _, gradients = GradientPasses(model._engine).loss_gradients([Row(tokens)], weights)
    for gradient, stock_gradient in zip(gradients, expected, strict=True):
        solo.assert_close(gradient / gradient.norm(), stock_gradient / stock_gradient.norm())


@pytest.mark.parametrize("tied", [False, True])
def test_the_head_gets_the_stock_gradient_of_a_logit_difference(tied, library):
    hf = tiny.hf_model()
    if tied:
        hf.lm_head.weight = hf.model.embed_tokens.weight
    logits = hf(torch.tensor([tiny.ids(9)])).logits[0, -1]
    (expected,) = torch.autograd.grad(logits[3] - logits[5], hf.lm_head.weight)
    lab.optimize(lab.Model(hf, None), [tiny.ids(9)], lambda: [], [hf.lm_head.weight], lab.LogitDiff(3, 5), steps=1)
    solo.assert_close(hf.lm_head.weight.grad, expected)


def test_a_loss_may_take_gradients_in_the_models_weights_and_transform_its_layers(library):
    hf = tiny.hf_model(mlp_bias=True)
    last_mlp = hf.model.layers[-1].mlp
    penalised = [last_mlp.up_proj.weight, last_mlp.up_proj.bias, hf.lm_head.weight]
    trained = hf.model.layers[0].input_layernorm.weight

    def loss(logits, _index):
        gradients = torch.autograd.grad(logits[:, 3].sum(), penalised, create_graph=True, materialize_grads=True)
        penalty = sum(gradient.square().sum() for gradient in gradients)
        return logits[:, 3] + penalty + torch.vmap(hf.lm_head)(trained[None])[0, 3]

    stock_loss = loss(hf(torch.tensor([tiny.ids(9)])).logits[:, -1], None)
    (expected,) = torch.autograd.grad(stock_loss.sum(), trained)
    losses = lab.optimize(lab.Model(hf, None), [tiny.ids(9)], lambda: [], [trained], loss, steps=1)
    assert losses == pytest.approx([stock_loss.item()], rel=1e-4)
    solo.assert_close(trained.grad, expected)


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma2", "gpt_neox", "qwen2_moe", "lfm2"])
def test_steered_generation_equals_solo_runs(kind, library):
    hf = tiny.hf_model(kind)
    model = lab.Model(hf, None)
    prompts = [tiny.ids(3 + 4 * seed, seed) for seed in range(6)]
    edits = [[lab.Steer(tiny.vector(n), n % 2, 2.0, site="mlp")] for n in range(len(prompts))]
    with Operators() as operators:
        rows = model.generate(prompts, 4, edits=edits, layers=[2], at="all")
    assert operators.calls[library]
    for prompt, row_edits, row in zip(prompts, edits, rows, strict=True):
        assert row.token_ids == solo.greedy(hf, prompt, 4, row_edits)
        solo.assert_close(row.activations[2], solo.forward(hf, prompt + row.token_ids, row_edits, len(prompt))[1][2])


def test_a_weight_that_changes_between_two_calls_is_packed_anew(library):
    hf = tiny.hf_model()
    model = lab.Model(hf, None)
    model.capture([tiny.ids(30)])
    hf.model.layers[0].mlp.up_proj.weight.data *= 2
    solo.assert_close(model.capture([tiny.ids(30)], [2], "all")[2][0], solo.forward(hf, tiny.ids(30))[1][2])


def test_an_adapter_that_swaps_a_layers_weight_in_each_pass_acts(library):
    config = LoraConfig(r=2, target_modules=[], target_parameters=["mlp.up_proj.weight"], init_lora_weights=False)
    with torch.random.fork_rng([]):
        torch.manual_seed(0)
        adapted = get_peft_model(tiny.hf_model(), config).eval()
    model = lab.Model(adapted, None)
    assert model._engine.path.fast_kernels
    with torch.no_grad():
        solo.assert_close(model.logits([tiny.ids(30)])[0], adapted(torch.tensor([tiny.ids(30)])).logits[0, -1])


def test_a_library_whose_packed_products_are_wrong_does_not_pack(monkeypatch):
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 1)
    monkeypatch.setattr(linear, "_MIN_PASSES_TO_PACK", 1)
    monkeypatch.setattr(linear, "_packing_is_exact", linear._packing_is_exact.__wrapped__)
    product = linear.FastLinear._packed_product
    monkeypatch.setattr(linear.FastLinear, "_packed_product", lambda self, inputs: product(self, inputs).flip(0))
    hf = tiny.hf_model()
    prompts = [tiny.ids(9, seed) for seed in range(4)]
    rows = lab.Model(hf, None).generate(prompts, 2)
    assert [row.token_ids for row in rows] == [solo.greedy(hf, prompt, 2) for prompt in prompts]


@pytest.mark.parametrize(
    ("n_rows", "new_tokens", "free_bytes", "packs"),
    [(4, 30, 2**40, True), (3, 30, 2**40, False), (4, 5, 2**40, False), (4, 30, 2**17, False)],
    ids=["long", "few rows", "few tokens", "little memory"],
)
def test_only_a_long_call_with_memory_to_spare_packs_each_weight_once(
    n_rows, new_tokens, free_bytes, packs, monkeypatch
):
    monkeypatch.setattr(linear, "prefers_onednn", lambda: False)
    monkeypatch.setattr(linear, "_MIN_WEIGHTS", 1)
    memory = psutil.virtual_memory()._replace(available=free_bytes)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    assert linear._packing_is_exact()
    model = lab.Model(tiny.hf_model(), None, token_budget=1000)
    with Operators() as operators:
        model.generate([tiny.ids(5, seed) for seed in range(n_rows)], new_tokens)
    assert operators.calls["_mkl_reorder_linear_weight"] == (7 * tiny.LAYERS + 1 if packs else 0)


def test_training_uses_only_the_product_that_has_a_gradient(library, tmp_path):
    model = lab.Model(tiny.hf_model(), tiny.tokenizer())
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hello to you"}]
    lab.train_lora(model, [chat], tmp_path / "warm", epochs=1)
    with Operators() as operators:
        lab.train_lora(model, [chat], tmp_path / "adapter", epochs=1)
    assert operators.calls["silu"] and not operators.calls["silu_"]
    assert bool(operators.calls[library]) == (library == "mkldnn")
    assert not operators.calls["_reorder_linear_weight"]


def test_a_model_with_the_users_hook_stays_stock(library):
    model = lab.Model(tiny.hf_model(), None)
    with Operators() as operators, model.hf_model.model.layers[0].register_forward_hook(lambda *_: None):
        model.generate([tiny.ids(30)], 2)
    assert operators.calls["silu"] and not operators.calls[library] and not operators.calls["silu_"]


def test_an_observer_keeps_the_gates_true_output():
    hf = tiny.hf_model()
    model = lab.Model(hf, None)
    gate = hf.model.layers[0].mlp.gate_proj
    kept = []
    with gate.register_forward_hook(observer(lambda _module, args, output: kept.append((args[0], output)))):
        model.capture([tiny.ids(9)])
    ((inputs, output),) = kept
    torch.testing.assert_close(output, gate(inputs))


def test_the_heads_faster_product_comes_back_after_a_few_logits_were_read(library):
    hf = tiny.hf_model()
    anatomy = lab.Model(hf, None)._engine.anatomy
    with linear.faster_linear_layers(anatomy, n_passes=0):
        fast_forward = hf.lm_head.forward
        with linear.head_for_tokens(anatomy, [3, 5]):
            assert hf.lm_head(tiny.vector(0)).shape == (2,)
        assert hf.lm_head.forward is fast_forward
    assert "forward" not in vars(hf.lm_head)


def test_the_model_is_as_found_after_an_error(library):
    hf = tiny.hf_model()
    model = lab.Model(hf, None)
    rotary = modeling_llama.apply_rotary_pos_emb
    with pytest.raises(ZeroDivisionError):
        model.capture([tiny.ids(30)], edits=[lab.Apply(lambda _: 1 / 0, 1)])
    assert not any("forward" in vars(module) for module in hf.modules())
    assert modeling_llama.apply_rotary_pos_emb is rotary


def test_forwards_are_as_found_after_an_error_and_the_users_own_is_used(library):
    hf = tiny.hf_model()
    patched = hf.model.layers[0].mlp.up_proj
    own = patched.forward = lambda inputs: 2 * nn.Linear.forward(patched, inputs)
    model = lab.Model(hf, None)
    solo.assert_close(model.capture([tiny.ids(30)], [2], "all")[2][0], solo.forward(hf, tiny.ids(30))[1][2])
    with pytest.raises(ZeroDivisionError):
        model.capture([tiny.ids(30)], edits=[lab.Apply(lambda _: 1 / 0, 1)])
    assert [vars(module)["forward"] for module in hf.modules() if "forward" in vars(module)] == [own]


@pytest.mark.parametrize(("kind", "taken"), [("llama", True), ("qwen3", True), ("cohere", False), ("gpt_neox", False)])
def test_only_llamas_rotation_is_replaced(kind, taken):
    """Cohere pairs neighbouring entries of a head, and GPT-NeoX rotates only a part of each head."""
    hf = tiny.hf_model(kind)
    model = lab.Model(hf, None)
    with Operators() as operators:
        captured = model.capture([tiny.ids(9)], [2], "all")
    assert model._engine.path.fast_kernels and bool(operators.calls["addcmul_"]) == taken
    solo.assert_close(captured[2][0], solo.forward(hf, tiny.ids(9))[1][2])


def test_the_users_own_rotation_is_called(monkeypatch):
    model = lab.Model(tiny.hf_model(), None)
    stock_rotation = modeling_llama.apply_rotary_pos_emb
    lengths = []

    def own_rotation(query, *rest):
        lengths.append(query.shape[2])
        return stock_rotation(query, *rest)

    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", own_rotation)
    model.capture([tiny.ids(9)])
    assert lengths == [9] * tiny.LAYERS


@pytest.mark.parametrize("kind", ["llama", "llama4_text"])
def test_a_kernel_with_wrong_results_is_not_used(kind, monkeypatch):
    monkeypatch.setattr(cpu, "_swiglu_in_place", lambda mlp, x: -type(mlp).forward(mlp, x))
    monkeypatch.setattr(cpu.stock, "is_swiglu", lambda module: hasattr(module, "gate_proj"))
    hf = tiny.hf_model(kind)
    model = lab.Model(hf, None)
    assert model.path == ("packed" if kind == "llama" else "padded")
    assert "the faster kernels failed" in model.path_reason
    solo.assert_close(model.capture([tiny.ids(9)], [2], "all")[2][0], solo.forward(hf, tiny.ids(9))[1][2])


@pytest.mark.parametrize("kind", ["llama", "qwen2", "gemma", "qwen3_5_text", "cohere", "gpt2"])
def test_only_rms_norms_are_replaced_and_they_equal_the_stock_ones(kind):
    hf, inputs = tiny.hf_model(kind), 50 * tiny.vector(0, 5 * tiny.WIDTH).view(1, 5, -1)
    norm = next(part for part in solo.blocks(hf)[0].children() if "Norm" in type(part).__name__)
    norm.weight.data = tiny.vector(1)
    anatomy, expected = lab.Model(hf, None)._anatomy, norm(inputs)
    with torch.no_grad(), cpu.cpu_kernels(anatomy, is_observed=False):
        assert ("forward" in vars(norm)) == (kind not in ("cohere", "gpt2"))
        torch.testing.assert_close(norm(inputs), expected)


def test_gpt2s_activation_is_replaced_and_equals_the_stock_one():
    hf = tiny.hf_model("gpt2")
    activation = hf.transformer.h[0].mlp.act
    inputs = torch.linspace(-30, 30, 1001)
    expected = activation(inputs)
    anatomy = lab.Model(hf, None)._anatomy
    with torch.no_grad(), cpu.cpu_kernels(anatomy, is_observed=False):
        assert "forward" in vars(activation)
        torch.testing.assert_close(activation(inputs), expected)

"""Our reads and edits against those of TransformerLens and nnsight, on the model that each one loaded."""

import pytest
import torch
from accelerate.hooks import ModelHook, add_hook_to_module

import lab
from tests import tiny

IDS = [5, 90, 17, 200, 31, 64, 8]
VECTOR = torch.randn(tiny.WIDTH, generator=torch.Generator().manual_seed(0))
KINDS = ["llama", "gpt2", "qwen3", "gemma2", "gpt_neox"]


def close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=2e-5, rtol=1e-5)


def saved(kind, folder):
    tiny.hf_model(kind).save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)


def boot(kind, folder):
    bridges = pytest.importorskip("transformer_lens.model_bridge")
    return bridges.TransformerBridge.boot_transformers(saved(kind, folder), device="cpu")


def envoy(kind, folder):
    nnsight = pytest.importorskip("nnsight")
    return nnsight.TransformersModel(saved(kind, folder), task="text-generation", tokenizer=tiny.tokenizer())


def logprobs(logits):
    return logits[0, :-1].log_softmax(-1)[range(len(IDS) - 1), IDS[1:]]


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_reads_and_steering_equal_transformer_lens(kind, tmp_path):
    bridge, ids = boot(kind, tmp_path), torch.tensor([IDS])
    model, (before, cache) = lab.Model(bridge), bridge.run_with_cache(ids)
    for end in ("hook_resid_post", "hook_resid_pre", "hook_in", "hook_out", "attn.hook_out", "mlp.hook_out"):
        name = f"blocks.1.{end}"
        close(model.capture([IDS], [name], at="all")[name][0], cache[name][0])
        theirs = bridge.run_with_hooks(ids, fwd_hooks=[(name, lambda hidden, hook: hidden + VECTOR)])
        close(model.logprobs([IDS[:1]], [IDS[1:]], [lab.Steer(VECTOR, name)])[0], logprobs(theirs))
    assert model.path == "packed" and bridge(ids).equal(before)


@pytest.mark.parametrize("kind", KINDS)
@torch.no_grad()
def test_the_older_names_mean_what_they_mean_there_or_are_refused(kind, tmp_path):
    bridge = boot(kind, tmp_path)
    model, (_, cache) = lab.Model(bridge), bridge.run_with_cache(torch.tensor([IDS]))
    for name in ("blocks.1.hook_attn_out", "blocks.1.hook_mlp_out"):
        if kind == "gemma2":
            with pytest.raises(lab.InputError, match="comes after a norm"):
                model.capture([IDS], [name])
            with pytest.raises(lab.InputError, match="comes after a norm"):
                model.generate([IDS], edits=[lab.Steer(VECTOR, name)])
        else:
            close(model.capture([IDS], [name], at="all")[name][0], cache[name][0])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_reads_and_steered_generation_equal_nnsight(kind, tmp_path):
    theirs, ids = envoy(kind, tmp_path), torch.tensor([IDS])
    model, stem = lab.Model(theirs), "model.layers" if kind == "llama" else "transformer.h"
    block = theirs.model.layers[1] if kind == "llama" else theirs.transformer.h[1]
    with theirs.trace(input_ids=ids):
        entering = block.input.save()
        mlp = block.mlp.output.save()
        leaving = block.output.save()
    for end, values in {"input": entering, "mlp.output": mlp, "output": leaving}.items():
        close(model.capture([IDS], name := f"{stem}.1.{end}", at="all")[name][0], values[0])
    with theirs.generate(input_ids=ids, max_new_tokens=6, do_sample=False) as tracer:
        for _ in tracer.iter[:6]:
            block.output.add_(9 * VECTOR)
        generated = tracer.result.save()
    plain, steered = model.generate([IDS] * 2, 6, edits=[[], [lab.Steer(VECTOR, f"{stem}.1.output", 9)]])
    assert plain.token_ids != steered.token_ids == generated[0, len(IDS) :].tolist()


@pytest.mark.parametrize("load", [boot, envoy])
def test_weight_edits_and_chats_are_those_of_the_plain_model(load, tmp_path, save_lora):
    model, plain = lab.Model(load("llama", tmp_path)), lab.Model(tiny.hf_model(), tiny.tokenizer())
    edits = [[], [lab.WeightNoise(0.05)], [lab.Adapter(save_lora(tiny.hf_model()))]]
    ours, wanted = (one.generate(["Hello"] * 3, 8, edits=edits) for one in (model, plain))
    assert ours == wanted and len({row.text for row in ours}) == 3
    assert model.record().fingerprint == plain.record().fingerprint


def test_a_bridge_lends_its_weights_and_none_is_copied(tmp_path):
    bridge = boot("llama", tmp_path)
    theirs = {weight.data_ptr() for weight in bridge.original_model.parameters()}
    assert {weight.data_ptr() for weight in lab.Model(bridge).hf_model.parameters()} <= theirs


def test_a_bridge_that_computes_something_else_is_refused(tmp_path):
    bridge = boot("llama", tmp_path)
    hooked = bridge.hooks(fwd_hooks=[("blocks.1.hook_out", lambda hidden, hook: hidden + VECTOR)])
    with hooked, pytest.raises(lab.InputError, match="perhaps by a hook"):
        lab.Model(bridge)
    bridge.enable_compatibility_mode()
    with pytest.raises(lab.InputError, match="compatibility mode"):
        lab.Model(bridge)


def test_a_bridge_whose_model_is_dispatched_is_refused(tmp_path):
    bridge = boot("llama", tmp_path)
    add_hook_to_module(bridge.original_model, ModelHook())
    with pytest.raises(lab.InputError, match="split over devices"):
        lab.Model(bridge)

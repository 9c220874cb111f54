"""The checksum changes with everything that changes a model's outputs, and with nothing else."""

import copy

import pytest
import torch
from peft import LoraConfig, get_peft_model
from tokenizers import normalizers
from torch import nn

import lab
from lab.hooks.introspection.checksum import tensor_checksum
from tests import tiny


def down(model):
    return model.hf_model.model.layers[1].mlp.down_proj.weight.data


def attention(model):
    return model.hf_model.model.layers[1].self_attn


CHANGES = {
    "one weight": lambda model: down(model)[5, 7].mul_(1.0001),
    "two neurons negated": lambda model: down(model)[:, 1:4:2].neg_(),
    "config": lambda model: setattr(model.hf_model.config, "sliding_window", 2),
    "rotary buffer": lambda model: model.hf_model.model.rotary_emb.inv_freq.mul_(2),
    "attribute": lambda model: setattr(attention(model), "scaling", 0.0),
    "activation": lambda model: setattr(model.hf_model.model.layers[0].mlp, "act_fn", nn.ReLU()),
    "stop tokens": lambda model: setattr(model.hf_model.generation_config, "eos_token_id", [5]),
    "template": lambda model: setattr(model.tokenizer, "chat_template", "x" + tiny.CHAT),
    "added token": lambda model: model.tokenizer.add_tokens(["fruit"]),
    "normalizer": lambda model: setattr(model.tokenizer.backend_tokenizer, "normalizer", normalizers.Lowercase()),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_cannot_continue_a_run(change, model_folder, tmp_path):
    model = lab.load(model_folder, device="cpu")
    model.capture([[1, 2, 3]], [1], out=tmp_path)
    CHANGES[change](model)
    with pytest.raises(lab.InputError, match="the model or its adapter differs"):
        model.capture([[1, 2, 3]], [1], out=tmp_path)
    with pytest.raises(lab.InputError, match="unchanged"):
        model._require_as_loaded("a worker loads")


@pytest.mark.parametrize("kind", [*tiny.PACKED, *tiny.PADDED])
def test_using_a_model_leaves_its_checksum_as_it_was(kind, tmp_path):
    tiny.hf_model(kind).save_pretrained(tmp_path)
    tiny.tokenizer().save_pretrained(tmp_path)
    model = lab.load(tmp_path, device="cpu")
    model.generate(["Hello", "Hi"], 3, edits=[lab.WeightNoise(0.1), lab.ActivationNoise(1, 0.5)])
    model.tokenizer(["Hello", "Hi"], padding=True, truncation=True, max_length=3)
    model.hf_model.train()
    assert model.checksum() == model._origin.checksum


def test_a_model_may_move_and_an_equal_copy_is_the_same(model_folder, tmp_path):
    model = lab.load(model_folder, device="cpu")
    model.hf_model.save_pretrained(tmp_path)
    model.tokenizer.save_pretrained(tmp_path)
    assert lab.load(tmp_path, device="cpu").checksum() == model.checksum()
    wrapped = [lab.Model(copy.deepcopy(model.hf_model), model.tokenizer) for _ in range(2)]
    assert wrapped[0].checksum() == wrapped[1].checksum()


def test_switching_an_adapter_off_changes_the_checksum():
    adapted = get_peft_model(tiny.hf_model(), LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    model = lab.Model(adapted)
    before = model.checksum()
    with adapted.disable_adapter():
        assert model.checksum() != before
    assert model.checksum() == before


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.uint8])
def test_every_flipped_bit_and_every_swap_shows(dtype):
    generator = torch.Generator().manual_seed(0)
    weights = (100 * torch.rand(70_001, generator=generator)).to(dtype)
    seen = {tensor_checksum(weights)}
    places = [0, 70_000, *torch.randperm(69_999, generator=generator)[:98].add(1).tolist()]
    for count, place in enumerate(places):
        changed = weights.clone()
        changed.view(torch.uint8)[place * dtype.itemsize + count % dtype.itemsize] ^= 1 << count % 8
        seen.add(tensor_checksum(changed))
    seen.add(tensor_checksum(weights.flip(0)))
    seen.add(tensor_checksum(weights.roll(16_384)))
    assert len(seen) == len(places) + 3


def test_the_checksum_does_not_depend_on_how_a_tensor_lies_in_memory():
    weights = torch.randn(33, 17, generator=torch.Generator().manual_seed(0))
    for view in (weights.T, weights.flatten()[1:], weights[:, 3], weights[2, 2]):
        assert tensor_checksum(view) == tensor_checksum(view.clone(memory_format=torch.contiguous_format))

"""Multimodal checkpoints, saved as their own class, against PEFT on that class."""

import json
import warnings

import pytest
import torch
from peft import IA3Config, PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

import lab
from lab.hooks.checkpoints import adapters
from tests import solo, tiny
from tests.adapted import PROMPT, REPLY, assert_scores, rename_weights, save_adapter, save_checkpoint, stock_logprobs
from tests.fuzzing import small
from tests.gpu import pretend

CHATS = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": reply}] for reply in ("Yes", "No")]
PLAIN_OPTIONS = {
    "suffixes": {},
    "with the vision tower": {"target_modules": ["q_proj", "o_proj", "qkv", "fc1", "linear_1"]},
    "full names": {
        "target_modules": r".*language_model.*\.(q|v|o)_proj",
        "exclude_modules": r".*language_model.*\.2\.self_attn\.v_proj",
        "rank_pattern": {r"language_model.*\.1\.self_attn\.q_proj": 3},
        "alpha_pattern": {r"language_model.*o_proj": 20},
    },
}


@pytest.fixture(scope="module", params=tiny.MULTIMODAL)
def checkpoint(request, tmp_path_factory):
    return save_checkpoint(tiny.multimodal_model(request.param), tmp_path_factory.mktemp(request.param))


@pytest.fixture(scope="module")
def loaded(checkpoint):
    return lab.load(checkpoint, device="cpu")


def own_class(checkpoint):
    return AutoModelForImageTextToText.from_pretrained(checkpoint, attn_implementation="eager")


def norm_of_change(before, after):
    start = before.state_dict()
    return sum((weight - start[name]).square().sum() for name, weight in after.state_dict().items()).sqrt().item()


@pytest.mark.slow
def test_a_checkpoint_goes_through_load_train_fuzz_and_weights(checkpoint, loaded, tmp_path):
    untuned = stock_logprobs(own_class(checkpoint))
    assert_scores(loaded, untuned)
    assert loaded.generate([PROMPT], 4)[0].token_ids == solo.greedy(own_class(checkpoint).eval(), PROMPT, 4)

    adapter = tmp_path / "adapter"
    with warnings.catch_warnings(action="error", category=UserWarning):
        lab.train_lora(loaded, CHATS, adapter, rank=2, lr=0.02, epochs=2)
    in_peft = PeftModel.from_pretrained(own_class(checkpoint), adapter)
    read_back = get_peft_model_state_dict(in_peft, save_embedding_layers=False)
    torch.testing.assert_close(read_back, load_file(adapter / adapters.WEIGHTS), rtol=0, atol=0)
    expected = stock_logprobs(in_peft)
    assert (expected - untuned).abs().max() > 0.05
    tuned = lab.load(checkpoint, adapter, device="cpu")
    assert_scores(tuned, expected)
    assert_scores(loaded, expected, [lab.Adapter(adapter)])

    small.fuzz(tuned, tmp_path / "fuzzed")
    outputs = small.outputs(tmp_path / "fuzzed")
    assert len({output.text for output in outputs}) > len(small.PROMPTS)

    merged = in_peft.merge_and_unload()
    merged.save_pretrained(tmp_path / "merged")
    tuned.hf_model.save_pretrained(tmp_path / "ours")
    result = lab.weights([adapter, tmp_path / "merged", tmp_path / "ours"], base=checkpoint)
    assert result.norm == pytest.approx([norm_of_change(own_class(checkpoint), merged)] * 3, rel=1e-4)
    assert result.cosine[0] == pytest.approx([1, 1, 1], abs=1e-5)


@pytest.mark.parametrize("options", PLAIN_OPTIONS.values(), ids=PLAIN_OPTIONS)
def test_an_adapter_from_the_own_class_acts_as_in_peft(options, checkpoint, loaded, tmp_path):
    tuned = save_adapter(own_class(checkpoint), tmp_path, **options)
    expected = stock_logprobs(tuned)
    assert_scores(lab.load(checkpoint, tmp_path, device="cpu"), expected)
    assert_scores(loaded, expected, [lab.Adapter(tmp_path)])
    result = lab.weights([tmp_path], base=checkpoint)
    merged = tuned.merge_and_unload()
    assert result.norm[0] == pytest.approx(norm_of_change(own_class(checkpoint), merged), rel=1e-4)
    start = own_class(checkpoint).get_decoder()
    by_layer = [
        norm_of_change(*blocks) for blocks in zip(solo.blocks(start), solo.blocks(merged.get_decoder()), strict=True)
    ]
    assert [result.changes[0].by_layer.get(layer, 0) for layer in range(tiny.LAYERS)] == pytest.approx(
        by_layer, rel=1e-4
    )


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True, "modules_to_save": ["lm_head", "multi_modal_projector", "merger"]},
        {"trainable_token_indices": {"embed_tokens": PROMPT[:2]}},
        {"config": IA3Config(target_modules=r".*language_model.*(v|down)_proj", feedforward_modules=".*down_proj")},
    ],
    ids=["dora and saved modules", "trainable tokens", "ia3"],
)
def test_more_than_factors_from_the_own_class_load_as_in_peft(options, checkpoint, tmp_path):
    expected = stock_logprobs(save_adapter(own_class(checkpoint), tmp_path, **options))
    assert_scores(lab.load(checkpoint, tmp_path, device="cpu"), expected)


def test_an_adapter_from_the_class_for_text_still_loads(checkpoint, loaded, tmp_path):
    """Version 0.1.0 named the modules of Qwen3.5 and Llama 4 in this way, each in full."""
    hf = own_class(checkpoint)
    text_model = AutoModelForCausalLM.from_config(hf.config.get_text_config(), attn_implementation="eager")
    decoder = hf.get_decoder()
    text_model.model.load_state_dict(getattr(decoder, "model", decoder).state_dict())
    text_model.lm_head.load_state_dict(hf.get_output_embeddings().state_dict())
    targets = [
        name for name, module in text_model.model.named_modules(prefix="model") if type(module) is torch.nn.Linear
    ]
    expected = stock_logprobs(save_adapter(text_model, tmp_path, target_modules=targets, task_type="CAUSAL_LM"))
    for model in (loaded, lab.Model(hf, tiny.tokenizer())):
        assert_scores(model, expected, [lab.Adapter(tmp_path)])
    assert_scores(lab.load(checkpoint, tmp_path, device="cpu"), expected)
    assert lab.weights([tmp_path], base=checkpoint).changes[0].tensors == len(targets)


@pytest.mark.parametrize("kind", ["gemma3", "mistral3"])
def test_an_adapter_from_before_the_modules_were_renamed_loads(kind, tmp_path):
    def old_name(name):
        name = name.replace("vision_tower.encoder.", "vision_tower.vision_model.encoder.")
        name = name.replace("language_model.", "language_model.model.")
        return name.replace("base_model.model.model.", "base_model.model.")

    checkpoint = save_checkpoint(tiny.multimodal_model(kind), tmp_path / "base")
    for name in ("old", "new"):
        expected = stock_logprobs(save_adapter(own_class(checkpoint), tmp_path / name))
    rename_weights(tmp_path / "old", old_name)
    assert_scores(lab.load(checkpoint, tmp_path / "old", device="cpu"), expected)
    assert_scores(lab.load(checkpoint, device="cpu"), expected, [lab.Adapter(tmp_path / "old")])
    assert lab.weights([tmp_path / "old", tmp_path / "new"], base=checkpoint).cosine[0][1] == pytest.approx(1)


def test_an_adapter_and_noise_act_on_two_gpus_as_on_the_cpu(checkpoint, tmp_path):
    save_adapter(own_class(checkpoint), tmp_path)
    noise = [lab.WeightNoise(0.05)]
    expected = lab.load(checkpoint, tmp_path, device="cpu").logprobs([PROMPT], [REPLY], edits=noise)[0]
    with pretend.gpus(2):
        assert_scores(lab.load(checkpoint, tmp_path, "float32", "auto"), expected, noise)


def test_a_renamed_adapter_that_lacks_a_module_is_refused(checkpoint, loaded, tmp_path):
    save_adapter(own_class(checkpoint), tmp_path, target_modules=r".*language_model.*\.q_proj")
    rename_weights(tmp_path, lambda name: None if ".layers.2." in name else name)
    with pytest.raises(lab.InputError, match=r"no weights for .*layers\.2"):
        lab.load(checkpoint, tmp_path, device="cpu")
    with pytest.raises(lab.InputError, match=r"no weights for .*layers\.2"):
        loaded.capture([PROMPT], edits=[lab.Adapter(tmp_path)])


def test_a_chat_template_that_was_saved_with_the_processor_is_used(tmp_path):
    save_checkpoint(tiny.multimodal_model("mistral3"), tmp_path)
    (tmp_path / "chat_template.jinja").unlink()
    (tmp_path / "chat_template.json").write_text(json.dumps({"chat_template": tiny.CHAT}))
    model = lab.load(tmp_path, device="cpu")
    assert model.tokenizer.decode(list(model.tokenize("Hi").ids)) == "<|turn|>u:Hi</s><|turn|>a:"

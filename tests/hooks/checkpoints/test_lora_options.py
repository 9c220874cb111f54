"""Every option of PEFT's LoRA gives PEFT's result, or is refused by name."""

import dataclasses
import json

import pytest
import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM

import lab
from lab.files import lora_options
from lab.hooks.checkpoints import adapters
from tests import solo, tiny
from tests.adapted import PROMPT, REPLY, assert_scores, rename_weights, save_adapter, save_checkpoint, stock_logprobs

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

PLAIN = {
    "exclude_modules": {"exclude_modules": ["layers.1.self_attn.q_proj"]},
    "layers_to_transform": {"layers_to_transform": [0, 2], "layers_pattern": "layers"},
    "patterns": {"use_rslora": True, "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"down_proj": 3}},
    "lora_dropout": {"lora_dropout": 0.5},
    **{start: {"init_lora_weights": start} for start in ("gaussian", "eva", "orthogonal", "mica", "nora")},
}
# Each is keyed by the words with which the `Adapter` edit refuses it.
DENSE = {
    "use_dora": {"use_dora": True},
    "modules_to_save": {"modules_to_save": ["norm", "lm_head"]},
    "bias": {"bias": "all"},
    "lm_head": {"target_modules": ["q_proj", "lm_head"]},
    "embed_tokens": {"target_modules": ["q_proj", "embed_tokens"]},
}
PEFT_ONLY = {
    "pissa": {"init_lora_weights": "pissa"},
    "olora": {"init_lora_weights": "olora"},
    "use_qalora": {"use_qalora": True},
    "lora_bias": {"lora_bias": True},
    "layer_replication": {"layer_replication": [(0, 2), (1, 2)]},
    "trainable_token_indices": {"trainable_token_indices": PROMPT[:3]},
    "target_parameters": {"target_parameters": ["mlp.up_proj.weight"]},
    "velora_config": {"velora_config": {"num_groups": 4}},
    "kasa_config": {"kasa_config": {"beta": 0.1}},
    "monteclora_config": {"monteclora_config": {"num_samples": 2}},
    "use_bdlora": {
        "use_bdlora": {"target_modules_bd_a": ["o_proj", "down_proj"], "target_modules_bd_b": ["q_proj"], "nblocks": 2}
    },
}


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    """Qwen2 has biases in some of its linear layers."""
    return save_checkpoint(tiny.hf_model("qwen2"), tmp_path_factory.mktemp("qwen2"))


@pytest.fixture(scope="module")
def loaded(checkpoint):
    return lab.load(checkpoint, device="cpu")


def change_config(folder, **options):
    file = folder / adapters.CONFIG
    file.write_text(json.dumps(json.loads(file.read_text()) | options))


def test_every_option_that_peft_has_is_classified():
    classified = {*lora_options.PLAIN_OPTIONS, *lora_options.DENSE_OPTIONS, *lora_options.OTHER_OPTIONS}
    assert {field.name for field in dataclasses.fields(LoraConfig)} <= classified


@pytest.mark.parametrize("name", [*PLAIN, *DENSE, *PEFT_ONLY])
def test_an_option_gives_pefts_result_or_is_refused(name, checkpoint, loaded, tmp_path):
    tuned = save_adapter(tiny.hf_model("qwen2"), tmp_path, **(PLAIN | DENSE | PEFT_ONLY)[name])
    tuned.save_pretrained(tmp_path, save_embedding_layers=name in ("modules_to_save", "lm_head", "embed_tokens"))
    expected = stock_logprobs(tiny.hf_model("qwen2"), tmp_path)
    assert_scores(lab.load(checkpoint, tmp_path, device="cpu"), expected)
    if name in PLAIN:
        assert_scores(loaded, expected, [lab.Adapter(tmp_path)])
    else:
        with pytest.raises(lab.InputError, match=f"{name}.*pass it to lab.load"):
            loaded.capture([PROMPT], edits=[lab.Adapter(tmp_path)])
    if name in PEFT_ONLY:
        with pytest.raises(lab.InputError, match=name):
            lab.weights([tmp_path], base=checkpoint)
    else:
        before = tiny.hf_model("qwen2").state_dict()
        changes = [(weight - before[key]).flatten() for key, weight in tuned.merge_and_unload().state_dict().items()]
        norm = torch.cat(changes).norm().item()
        assert lab.weights([tmp_path], base=checkpoint).norm[0] == pytest.approx(norm, rel=1e-4)


@pytest.mark.parametrize(
    "options",
    [
        {"target_modules": ["q_proj", "embed_tokens"]},
        {"target_modules": ["q_proj", "lm_head"]},
        {"target_modules": ["q_proj", "embed_tokens"], "ensure_weight_tying": True},
        {"modules_to_save": ["embed_tokens"]},
        {"modules_to_save": ["lm_head"]},
        {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        {"trainable_token_indices": [PROMPT[0], REPLY[0]]},
    ],
    ids=str,
)
def test_an_adapter_on_tied_weights_loads_as_in_peft(options, tmp_path):
    checkpoint = save_checkpoint(tiny.hf_model(tie_word_embeddings=True), tmp_path / "base")
    save_adapter(tiny.hf_model(tie_word_embeddings=True), tmp_path / "lora", **options)
    expected = stock_logprobs(tiny.hf_model(tie_word_embeddings=True), tmp_path / "lora")
    assert_scores(lab.load(checkpoint, tmp_path / "lora", device="cpu"), expected)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        *(({"init_lora_weights": start}, start) for start in ("corda", "astra", "lora_ga", "pissa_niter_4")),
        ({"megatron_config": {"num_layers": 3}}, "megatron_config"),
        ({"arrow_config": {"top_k": 1}}, "arrow_config"),
        ({"alora_invocation_tokens": [1, 2], "task_type": "CAUSAL_LM"}, "alora_invocation_tokens"),
        ({"layer_replication": [[0, 3], [1, 3]]}, "layer_replication"),
    ],
)
def test_what_cannot_be_loaded_is_refused_everywhere(options, cause, checkpoint, loaded, tmp_path):
    save_adapter(tiny.hf_model("qwen2"), tmp_path)
    change_config(tmp_path, **options)
    with pytest.raises(lab.InputError, match=cause):
        lab.load(checkpoint, tmp_path, device="cpu")
    with pytest.raises(lab.InputError, match=cause):
        loaded.capture([PROMPT], edits=[lab.Adapter(tmp_path)])
    with pytest.raises(lab.InputError, match=cause):
        lab.weights([tmp_path])


def test_replicated_layers_count_as_layers_and_generate_as_in_peft(model_folder, tmp_path):
    tuned = save_adapter(tiny.hf_model(), tmp_path, layer_replication=[(0, 2), (1, 3)])
    model = lab.load(model_folder, tmp_path, device="cpu")
    assert model.n_layers == 4
    assert_scores(model, stock_logprobs(tuned))
    assert model.generate([PROMPT], 5)[0].token_ids == solo.greedy(tuned, PROMPT, 5)


def test_an_adapter_on_experts_loads_as_in_peft_and_only_whole(tmp_path):
    checkpoint = save_checkpoint(tiny.hf_model("mixtral"), tmp_path / "base")
    adapter = tmp_path / "lora"
    targets = {"target_modules": ["q_proj"], "target_parameters": ["experts.gate_up_proj", "experts.down_proj"]}
    expected = stock_logprobs(save_adapter(AutoModelForCausalLM.from_pretrained(checkpoint), adapter, **targets))
    assert_scores(lab.load(checkpoint, adapter, device="cpu"), expected)
    rename_weights(adapter, lambda name: None if ".1.mlp.experts." in name else name)
    with pytest.raises(lab.InputError, match=r"no weights for .*1\.mlp\.experts"):
        lab.load(checkpoint, adapter, device="cpu")


def test_training_refuses_what_its_adapter_could_not_express(model_folder, model, tmp_path):
    chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yes"}]]
    with pytest.raises(lab.InputError, match="no setting use_dora"):
        lab.train_lora(model, chats, tmp_path / "new", use_dora=True)
    save_adapter(tiny.hf_model(), tmp_path / "first")
    with pytest.raises(lab.InputError, match="without the one under it"):
        lab.train_lora(lab.load(model_folder, tmp_path / "first", device="cpu"), chats, tmp_path / "new")

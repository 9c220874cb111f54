"""A baked checkpoint, loaded by stock transformers, gives the edited model's logits."""

import copy
import json

import pytest
import torch
from peft import IA3Config
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText, AutoTokenizer

import lab
from tests import solo, tiny
from tests.adapted import save_adapter, save_checkpoint
from tests.gpu import pretend
from tests.hooks.test_steering import Quantised

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")

IDS = tiny.ids(9)
DIRECTION = lab.Direction({1: tiny.vector(0)})
NOISE = lab.WeightNoise(0.05, seed=1)
# In each of these, more than an embedding table, the attentions and the MLPs write to the stream.
REFUSED = {
    "bloom": "adds the residual itself",
    "gemma4_text": "does more than add",
    "lfm2": "has no attention module",
    "mamba": "has no attention module",
}
VARIANTS = {
    "tied": ("llama", {"tie_word_embeddings": True}),
    "tied, with learned positions": ("gpt2", {"tie_word_embeddings": True}),
    "biases": ("llama", {"attention_bias": True, "mlp_bias": True}),
    "square experts": ("mixtral", {"intermediate_size": tiny.WIDTH}),
    "square transposed experts": ("gpt_oss", {"intermediate_size": tiny.WIDTH}),
    "square experts of Llama 4": ("llama4_text", {"moe_layers": [0, 2], "intermediate_size": tiny.WIDTH}),
}
MODELS = {kind: (kind, {}) for kind in tiny.PACKED | tiny.PADDED} | VARIANTS


def wrapped(name):
    kind, settings = MODELS[name]
    return lab.Model(tiny.trained(tiny.hf_model(kind, **settings)), tiny.tokenizer())


@torch.no_grad()
def run_stock(folder, auto=AutoModelForCausalLM):
    hf, report = auto.from_pretrained(folder, attn_implementation="eager", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]
    return hf(input_ids=torch.tensor([IDS]), use_cache=False, output_hidden_states=True)


def assert_bakes(model, edits, folder, auto=AutoModelForCausalLM):
    before = copy.deepcopy(model.hf_model.state_dict())
    config = model.hf_model.config.to_dict()
    expected = model.logits([IDS], at="all", edits=edits)[0]
    output = run_stock(model.bake(edits, folder), auto)
    torch.testing.assert_close(output.logits[0], expected, atol=2e-4, rtol=1e-4)
    torch.testing.assert_close(model.hf_model.state_dict(), before, atol=0, rtol=0)
    assert model.hf_model.config.to_dict() == config
    return output


def assert_stream_is_clear(output):
    # The last hidden state is after the final norm.
    for stream in output.hidden_states[:-1]:
        assert (stream[0] @ DIRECTION.unit()[1]).abs().max() < 1e-5 * stream.norm()


@pytest.mark.parametrize("name", [name for name in MODELS if name not in REFUSED])
def test_noise_and_a_direction_projected_out_everywhere(name, tmp_path):
    model = wrapped(name)
    edits = [*DIRECTION.project_out_everywhere(model), NOISE]
    assert_stream_is_clear(assert_bakes(model, edits, tmp_path))


@pytest.mark.parametrize("name", REFUSED)
def test_other_families_take_noise_and_refuse_the_projection_by_name(name, tmp_path):
    model = wrapped(name)
    assert_bakes(model, [NOISE], tmp_path)
    with pytest.raises(lab.InputError, match=REFUSED[name]):
        DIRECTION.project_out_everywhere(model)


def test_projecting_out_everywhere_equals_the_papers_ablation_of_the_stream():
    """The paper's hooks clear the embedding, the stream after each attention, and the stream after each block."""
    model = wrapped("llama")
    places = [("embedding", 0), *((site, n) for n in range(3) for site in ("residual_mid", "residual"))]
    ablation = [lab.ProjectOut(tiny.vector(0), layer, site=site) for site, layer in places]
    edits = DIRECTION.project_out_everywhere(model)
    solo.assert_close(model.logits([IDS], edits=edits), model.logits([IDS], edits=ablation))


@pytest.mark.parametrize("kind", tiny.MULTIMODAL)
def test_a_multimodal_checkpoint(kind, tmp_path):
    source = save_checkpoint(tiny.trained(tiny.multimodal_model(kind)), tmp_path / "source")
    (source / "preprocessor_config.json").write_text("{}")
    model = lab.load(source, device="cpu")
    is_whole = hasattr(model.hf_model.config, "vision_config")
    auto = AutoModelForImageTextToText if is_whole else AutoModelForCausalLM
    edits = [NOISE, *DIRECTION.project_out_everywhere(model)]
    assert_stream_is_clear(assert_bakes(model, edits, tmp_path / "baked", auto))
    assert (tmp_path / "baked/preprocessor_config.json").exists() == is_whole


@pytest.mark.parametrize("name", ["biases", "gpt2"])
def test_ablated_heads_and_neurons_and_several_edits_in_one_place(name, tmp_path):
    edits = [
        lab.Ablate(0, units=[1, 3]),
        lab.Ablate(1, site="neuron", units=[0, 5]),
        lab.Ablate(2, site="attention"),
        lab.ProjectOut(tiny.vector(1), 1, site="head"),
        lab.ProjectOut(tiny.vector(2, width=8), 1, site="head", units=[2]),
        lab.ProjectOut(tiny.vector(3), "blocks.1.hook_mlp_out"),
        lab.ProjectOut(tiny.vector(4), 1, site="mlp"),
        lab.WeightNoise(0.05, rank=None),
    ]
    assert_bakes(wrapped(name), edits, tmp_path)


ADAPTERS = {
    "plain": {},
    "dora": {"use_dora": True},
    "biases and whole modules": {"bias": "all", "modules_to_save": ["norm", "lm_head"]},
    "embedding": {"target_modules": ["q_proj", "embed_tokens"]},
    "head": {"target_modules": ["q_proj", "lm_head"]},
    "tokens": {"trainable_token_indices": IDS[:3]},
    "parameters": {"target_parameters": ["mlp.up_proj.weight"]},
    "replicated layers": {"layer_replication": [(0, 2), (1, 3)]},
    "ia3": {"config": IA3Config(target_modules=["k_proj", "down_proj"], feedforward_modules=["down_proj"])},
}


@pytest.mark.parametrize("name", ADAPTERS)
def test_a_models_own_adapter_is_merged(name, tmp_path):
    base = tiny.hf_model(tie_word_embeddings=True, attention_bias=True)
    tuned = save_adapter(base, tmp_path / "adapter", **ADAPTERS[name])
    output = assert_bakes(lab.Model(tuned, tiny.tokenizer()), [], tmp_path / "baked")
    torch.testing.assert_close(output.logits, tuned(torch.tensor([IDS])).logits, atol=2e-4, rtol=1e-4)


def test_an_adapter_that_is_switched_off_is_not_merged(tmp_path):
    tuned = save_adapter(tiny.hf_model(), tmp_path / "adapter", modules_to_save=["norm"])
    with tuned.disable_adapter():
        output = assert_bakes(lab.Model(tuned), [], tmp_path / "baked")
    solo.assert_close(output.logits[0], solo.forward(tiny.hf_model(), IDS)[0])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_an_adapter_edit_on_top_of_a_loaded_adapter(kind, save_lora, tmp_path):
    hf = tiny.hf_model(kind)
    model = lab.load(save_checkpoint(hf, tmp_path / "base"), save_lora(hf, "first", use_dora=True), device="cpu")
    edits = [lab.Adapter(save_lora(hf, "second", seed=1), scale=0.5), *DIRECTION.project_out_everywhere(model)]
    assert_stream_is_clear(assert_bakes(model, edits, tmp_path / "baked"))


def test_the_checkpoint_keeps_its_tie_tokenizer_and_generation_settings(tmp_path):
    model = wrapped("tied")
    model.hf_model.generation_config.temperature = 0.6  # Without do_sample, transformers would not save this.
    folder = model.bake([NOISE], tmp_path / "new/baked")
    assert json.loads((folder / "config.json").read_text())["tie_word_embeddings"]
    assert json.loads((folder / "generation_config.json").read_text())["temperature"] == 0.6
    assert AutoTokenizer.from_pretrained(folder).chat_template == tiny.CHAT
    assert lab.load(folder, device="cpu").generate(["Hi"]) == model.generate(["Hi"], edits=[NOISE])


def test_an_offloaded_model(tmp_path):
    save_checkpoint(tiny.hf_model(tie_word_embeddings=True), tmp_path / "base")
    places = {"model.layers.0": "cpu", "model.layers.1": "disk", "model.layers.2": "disk"}
    places |= dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu")
    hf = AutoModelForCausalLM.from_pretrained(tmp_path / "base", device_map=places, offload_folder=tmp_path / "offload")
    model = lab.Model(hf)
    edits = [NOISE, *DIRECTION.project_out_everywhere(model)]
    expected = model.logits([IDS], at="all", edits=edits)[0]
    solo.assert_close(run_stock(model.bake(edits, tmp_path / "baked")).logits[0], expected)


@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_on_two_gpus_in_bfloat16(kind, save_lora, tmp_path):
    hf = tiny.hf_model(kind, tie_word_embeddings=True)
    base = save_checkpoint(hf, tmp_path / "base")
    adapter = save_lora(hf)
    with pretend.gpus(2):
        model = lab.load(base, adapter, device="auto")
        edits = [NOISE, *DIRECTION.project_out_everywhere(model)]
        model.bake(edits, tmp_path / "baked")
        assert {weight.device.type for weight in model.hf_model.parameters()} == {"cuda"}
    logits = run_stock(tmp_path / "baked").logits[0]
    exact = lab.load(base, adapter, device="cpu").logits([IDS], at="all", edits=edits)[0]
    assert logits.dtype == torch.bfloat16
    assert (logits - exact).norm() < 0.1 * exact.norm()


def test_a_change_that_half_precision_would_round_away_needs_float32(tmp_path):
    hf = tiny.hf_model().bfloat16()
    model = lab.Model(hf)
    faint = [lab.WeightNoise(1e-5)]
    with pytest.raises(lab.InputError, match=r'bfloat16 would keep only .* dtype="float32"'):
        model.bake(faint, tmp_path / "baked")
    baked = AutoModelForCausalLM.from_pretrained(model.bake(faint, tmp_path / "baked", dtype="float32"))
    change = baked.model.layers[0].mlp.up_proj.weight - hf.model.layers[0].mlp.up_proj.weight
    assert change.square().mean().sqrt().item() == pytest.approx(1e-5, rel=0.3)


@pytest.mark.parametrize(
    ("name", "edit", "message"),
    [
        ("llama", lab.Steer(tiny.vector(0), 1), "Steer cannot be baked.*gguf"),
        ("llama", lab.ActivationNoise(1, 0.5), "ActivationNoise cannot be baked"),
        ("llama", lab.Amplify(2.0), "Amplify cannot be baked"),
        ("llama", lab.ApplyLogits(torch.neg), "ApplyLogits cannot be baked"),
        ("llama", lab.Ablate(1, to="mean"), "only with to=0"),
        ("llama", DIRECTION.project_out(), "residual site of layer 1 cannot be baked.*project_out_everywhere"),
        ("llama", lab.ProjectOut(tiny.vector(0), 1, "response", "mlp"), "weights act at every position"),
        ("llama", [NOISE], "one list of edits"),
        ("bloom", lab.ProjectOut(tiny.vector(0), 0, site="embedding"), "a norm or another step follows"),
        ("gemma4_text", lab.ProjectOut(tiny.vector(0), 0, site="embedding"), "per_layer_model_projection"),
    ],
)
def test_what_weights_cannot_express_is_refused_and_nothing_is_written(name, edit, message, tmp_path):
    with pytest.raises(lab.InputError, match=message):
        wrapped(name).bake([edit], tmp_path / "baked")
    assert not list(tmp_path.iterdir())


def test_a_model_that_its_checkpoint_would_not_reproduce_is_refused(model, tmp_path):
    hook = model.hf_model.model.norm.register_forward_hook(lambda *_: None)
    with hook, pytest.raises(lab.InputError, match=r"a hook on model\.norm"):
        model.bake([], tmp_path)
    model.hf_model.model.layers[0].self_attn.scaling = 3.0  # No config holds this.
    with pytest.raises(lab.InputError, match="logits differ"):
        model.bake([], tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("storage", ["parameter", "buffer"])
def test_a_quantised_model_is_refused(storage, tmp_path):
    hf = tiny.hf_model()
    attention = hf.model.layers[0].self_attn
    attention.q_proj = Quantised(attention.q_proj)
    if storage == "buffer":
        packed = attention.q_proj.weight.data
        del attention.q_proj.weight
        attention.q_proj.register_buffer("weight", packed)
        hf.config.quantization_config = {"quant_method": "gptq", "bits": 8}
    with pytest.raises(lab.InputError, match="quantised weights cannot be baked"):
        lab.Model(hf).bake([], tmp_path / "baked")
    assert not list(tmp_path.iterdir())


def test_nothing_is_overwritten(model, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for out in (tmp_path, tmp_path / "notes.txt"):
        with pytest.raises(lab.InputError, match="overwrites nothing"):
            model.bake([], out)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["mine"]

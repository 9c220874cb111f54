"""Models that are offloaded, quantised or in half precision."""

import copy
from types import SimpleNamespace

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import lab
from lab.hooks import noise
from lab.hooks.checkpoints import adapters
from tests import solo, tiny

PROMPTS = [tiny.ids(9), tiny.ids(5, 1)]


def offloaded(hf, folder, blocks=("cpu", "disk", "disk")):
    hf.save_pretrained(folder)
    places = dict.fromkeys(("model.embed_tokens", "model.rotary_emb", "model.norm", "lm_head"), "cpu")
    places |= {f"model.layers.{index}": place for index, place in enumerate(blocks)}
    return AutoModelForCausalLM.from_pretrained(folder, device_map=places, offload_folder=folder / "offload")


@pytest.mark.parametrize("kind", ["llama", "mixtral"])
def test_an_offloaded_model_gives_the_results_of_a_whole_one(kind, tmp_path):
    hf, edits = tiny.hf_model(kind), [[lab.WeightNoise(0.05, 1)], [lab.Steer(tiny.vector(0), 1, 2.0)]]
    models = lab.Model(offloaded(hf, tmp_path), None), lab.Model(hf, None)
    spread, whole = (model.generate(PROMPTS, 3, edits=edits, layers=[2]) for model in models)
    assert spread == whole
    for ours, expected in zip(spread, whole, strict=True):
        solo.assert_close(ours.activations[2], expected.activations[2])


def test_an_adapter_is_not_attached_where_it_would_be_lost(save_lora, tmp_path):
    hf = tiny.hf_model()
    with pytest.raises(lab.InputError, match="offloaded"):
        adapters.attach(offloaded(hf, tmp_path / "model"), save_lora(hf))


def test_a_model_is_recognised_wherever_its_weights_lie(tmp_path):
    hf, changed = tiny.hf_model(), tiny.hf_model()
    changed.model.layers[2].mlp.down_proj.weight.data += 1
    lab.Model(offloaded(hf, tmp_path / "a"), None).capture(PROMPTS, out=tmp_path / "run")
    lab.Model(hf, None).capture(PROMPTS, out=tmp_path / "run")
    with pytest.raises(lab.InputError, match="model or its adapter differs"):
        lab.Model(offloaded(changed, tmp_path / "b"), None).capture(PROMPTS, out=tmp_path / "run")


def test_a_disabled_adapter_makes_another_model(save_lora, tmp_path):
    adapted = PeftModel.from_pretrained(tiny.hf_model(), save_lora(tiny.hf_model()))
    model = lab.Model(adapted, None)
    model.capture(PROMPTS, out=tmp_path / "run")
    with adapted.disable_adapter(), pytest.raises(lab.InputError, match="model or its adapter differs"):
        model.capture(PROMPTS, out=tmp_path / "run")


@pytest.mark.parametrize(("dtype", "bias"), [(torch.bfloat16, 100), (torch.float16, 400)], ids=str)
def test_large_attention_scores_survive_half_precision(dtype, bias, wrap):
    hf = tiny.hf_model("qwen2", head_dim=16, rope_parameters={"rope_type": "default", "rope_theta": 1e9})
    for layer in (hf.model.layers[0].self_attn.q_proj, hf.model.layers[0].self_attn.k_proj):
        layer.bias.data[7::16], layer.weight.data[7::16] = bias, 0
    expected = solo.forward(hf, PROMPTS[0])[1][2]
    found = wrap(copy.deepcopy(hf).to(dtype)).capture(PROMPTS, [2], "all")[2][0]
    assert (found - expected).norm() < 0.05 * expected.norm()


def test_a_float32_model_runs_under_autocast(model):
    expected = model.capture(PROMPTS, [2])[2]
    with torch.autocast("cpu", torch.bfloat16):
        rows = model.generate(PROMPTS, 2, layers=[2], at="last_prompt")
    assert (torch.stack([row.activations[2] for row in rows]) - expected).norm() < 0.1 * expected.norm()


def test_a_model_that_gives_nan_is_refused():
    hf = tiny.hf_model()
    hf.model.norm.weight.data[0] = torch.nan
    with pytest.raises(lab.InputError, match="NaN with no edit"):
        lab.Model(hf, None)


class OutlierLinear(torch.nn.Linear):
    """Rounds its inputs, except for the features in which any token of the call is large, as LLM.int8 does."""

    state = SimpleNamespace(threshold=2.5)

    def forward(self, inputs):
        outliers = (inputs.abs() > self.state.threshold).flatten(0, -2).any(0)
        return super().forward(torch.where(outliers, inputs, (inputs * 8).round() / 8))


@pytest.mark.parametrize("packed", [True, False])
def test_eight_bit_rows_do_not_change_their_batch_mates(packed):
    hf = tiny.hf_model()
    hf.model.layers[0].self_attn.v_proj.__class__ = OutlierLinear
    hf.config.quantization_config = {"quant_method": "a stand-in"}
    prompts = [tiny.ids(1), *(tiny.ids(6, seed) for seed in range(4))]
    alone = [solo.forward(hf, prompt) for prompt in prompts]
    batched = hf(torch.tensor(prompts[1:])).logits[0]
    assert (batched - alone[1][0]).abs().max() > 1e-3

    model = lab.Model(hf, None, packed=packed)
    assert ("each row runs alone" in model.path_reason) == packed
    for found, (_, layers) in zip(model.capture(prompts, [2], "all")[2], alone, strict=True):
        solo.assert_close(found, layers[2])
    scores = model.logprobs([prompt[:-1] for prompt in prompts[1:]], [prompt[-1:] for prompt in prompts[1:]])
    for prompt, score, (logits, _) in zip(prompts[1:], scores, alone[1:], strict=True):
        solo.assert_close(score[0], logits[-2].log_softmax(-1)[prompt[-1]])


def test_quantised_experts_get_a_warning():
    hf = tiny.hf_model("mixtral")
    hf.model.layers[0].mlp.experts.scales = torch.nn.Parameter(torch.zeros(1, dtype=torch.uint8), False)
    model = lab.Model(hf, None)
    with pytest.warns(UserWarning, match="quantised experts"):
        model.capture(PROMPTS, edits=[lab.WeightNoise(0.1)])


def test_noise_is_the_same_on_several_threads(monkeypatch):
    shapes = {str(index): (8, 5) for index in range(9)}
    alone = noise.random_factors(shapes, 0.1, 0, 2)
    monkeypatch.setattr(noise, "_MIN_ENTRIES_FOR_THREADS", 0)
    torch.testing.assert_close(noise.random_factors(shapes, 0.1, 0, 2), alone, rtol=0, atol=0)

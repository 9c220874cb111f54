"""Loading and running a model never asks the Hub for a kernel."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, LlamaForCausalLM, RwkvConfig
from transformers.integrations import hub_kernels
from transformers.models.rwkv import modeling_rwkv

import lab
from tests import solo, tiny

pytestmark = pytest.mark.skipif(not hub_kernels.is_kernels_available(), reason="kernels is not installed")

PROMPT = tiny.ids(6)


@pytest.fixture
def requests(monkeypatch):
    """What transformers asked of the `kernels` package, which is replaced so that nothing is fetched."""
    asked = []

    def record(subject, **_options):
        asked.append(subject)

    monkeypatch.setattr(hub_kernels, "get_kernel_hub", record)
    monkeypatch.setattr(hub_kernels, "_kernels_kernelize", record)
    monkeypatch.delenv("USE_HUB_KERNELS", raising=False)
    return asked


def save(hf, folder, **config):
    hf.save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | config))
    return folder


@pytest.mark.parametrize("kind", ["llama", "mixtral", "mamba", "lfm2"])
def test_no_kernel_is_requested_even_if_the_config_names_one(kind, requests, tmp_path):
    save(tiny.hf_model(kind), tmp_path, attn_implementation="someone/attention", experts_implementation="sonicmoe")
    model = lab.load(tmp_path, device="cpu")
    model.generate([PROMPT], max_new_tokens=2, edits=[lab.WeightNoise(0.01)])
    model.hf_model.train()
    assert requests == []


def test_a_layer_with_a_fallback_uses_it(requests, tmp_path, monkeypatch):
    config = RwkvConfig(vocab_size=tiny.VOCABULARY, hidden_size=tiny.WIDTH, num_hidden_layers=2)
    save(AutoModelForCausalLM.from_config(config), tmp_path)
    monkeypatch.setattr(modeling_rwkv, "is_ninja_available", lambda: True)
    monkeypatch.setattr(modeling_rwkv, "is_torch_cuda_available", lambda: True)
    lab.load(tmp_path, device="cpu")
    assert requests == []


def test_a_kernel_that_is_fetched_on_first_use_needs_trust(requests, model_folder, monkeypatch):
    forward = LlamaForCausalLM.forward

    def fetching_forward(self, input_ids=None, attention_mask=None, **options):
        hub_kernels.get_kernel("someone/matmul", version=1)
        return forward(self, input_ids, attention_mask, **options)

    monkeypatch.setattr(LlamaForCausalLM, "forward", fetching_forward)
    with pytest.raises(lab.InputError, match=r"someone/matmul .* --trust-remote-code"):
        lab.load(model_folder, device="cpu")
    assert requests == []
    lab.load(model_folder, device="cpu", trust_remote_code=True)
    assert set(requests) == {"someone/matmul"}


def test_fp8_weights_are_expanded_on_a_gpu_that_could_run_their_kernel(requests, tmp_path, monkeypatch):
    expected = tiny.hf_model()
    save(expected, tmp_path, quantization_config={"quant_method": "fp8", "weight_block_size": [16, 16]})
    weights = load_file(tmp_path / "model.safetensors")
    for name in [name for name in weights if name.endswith("proj.weight")]:
        weights[name] = (weights[name] * 4).to(torch.float8_e4m3fn)
        weights[f"{name}_scale_inv"] = torch.full([size // 16 for size in weights[name].shape], 0.25)
        expected.get_parameter(name).data = weights[name].float() / 4
    save_file(weights, tmp_path / "model.safetensors")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda *_: (9, 0))
    monkeypatch.setattr(torch.cuda, "is_current_stream_capturing", lambda: False)
    model = lab.load(tmp_path, device="cpu")
    solo.assert_close(model.capture([PROMPT])[2][0], solo.forward(expected, PROMPT)[1][2][-1])
    assert requests == []

"""The core on one and on two pretend GPUs, in bfloat16."""

import pytest
import torch

import lab
from lab.hooks.attention import kernels
from tests import tiny
from tests.gpu import parity, pretend

PROMPTS = [tiny.ids(9), tiny.ids(5, 1)]
CHATS = [
    [{"role": "user", "content": "Say " + "so " * number}, {"role": "assistant", "content": f"It is {number}."}]
    for number in range(4)
]

on_one_and_two = pytest.mark.parametrize("count", [1, 2], ids=["one GPU", "two GPUs"])


def devices_of(model):
    return {str(weight.device) for weight in model.hf_model.parameters()}


def test_a_model_spread_over_two_gpus_loads_and_generates_as_on_one(model_folder):
    with pretend.gpus(2):
        whole = lab.load(model_folder, device="cuda:1")
        spread = lab.load(model_folder, device="auto")
        assert (devices_of(whole), devices_of(spread)) == ({"cuda:1"}, {"cuda:0", "cuda:1"})
        assert (spread.hf_model.dtype, spread.path_reason) == (torch.bfloat16, "packed rows match the stock model")
        assert spread.generate(PROMPTS, 4) == whole.generate(PROMPTS, 4)


@pytest.mark.parametrize("case", parity.CASES, ids=str)
def test_each_attention_path_matches_the_stock_model_on_two_gpus(case, tmp_path):
    """test_check.py runs the same cases on one GPU."""
    with pretend.gpus(2) as log:
        parity.compare(case, tmp_path)
    assert log.gpus_used == {"cuda:0", "cuda:1"}


def test_parity_finds_a_fault_that_the_check_at_load_misses(tmp_path, monkeypatch):
    flash = kernels.flash

    def forgets_distant_keys(query, key, value, runs, options):
        return flash(query, key, value, runs, options._replace(window=options.window or 64))

    monkeypatch.setattr(kernels, "flash", forgets_distant_keys)
    with pytest.raises(AssertionError, match="prefill: the error is"), pretend.gpus():
        parity.compare(parity.Case("flash", "llama"), tmp_path)


@on_one_and_two
@pytest.mark.parametrize("packed", [True, False], ids=["packed", "padded"])
@pytest.mark.parametrize("vectors_on", ["cpu", "cuda:0"])
def test_every_edit_acts_as_on_the_cpu(count, packed, vectors_on, model_folder, save_lora):
    adapter = save_lora(tiny.hf_model())

    def edited_activations(device, vector):
        model = lab.Model(lab.load(model_folder, dtype="float32", device=device).hf_model, packed=packed)
        edits = [
            lab.Steer(vector, 2, site="mlp"),
            lab.ProjectOut(vector, 2),
            lab.Clamp(vector, 2, 3.0, site="attention"),
            lab.Patch(vector, 2, [-1]),
            lab.Apply(torch.tanh, 2),
            lab.ActivationNoise(2, 0.5),
            lab.WeightNoise(0.05),
            lab.WeightNoise(0.05, rank=None),
            lab.Adapter(adapter),
        ]
        rows = model.generate([PROMPTS[0]] * len(edits), 3, 1.0, edits=[[edit] for edit in edits], layers=[2], at="all")
        return torch.cat([row.activations[2] for row in rows])

    expected = edited_activations("cpu", tiny.vector(0))
    with pretend.gpus(count):
        found = edited_activations("auto", tiny.vector(0).to(vectors_on))
        assert found.is_cpu
    torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-3)


@on_one_and_two
def test_example_gradients_agree_with_those_on_the_cpu(count, model_folder):
    def gradients(device):
        model = lab.load(model_folder, device=device)
        checkpoints = lab.warm_up(model, general=CHATS, steps=2)
        assert len(lab.select_data(model, CHATS, CHATS[:1], k=2, checkpoints=checkpoints).indices) == 2
        return lab.gradients(model, CHATS).tensor()

    expected = gradients("cpu")
    with pretend.gpus(count):
        found = gradients("auto")
    assert torch.cosine_similarity(found, expected).min() > 0.99


@pytest.mark.parametrize("capability", [(8, 0), (9, 0)], ids=["A100", "H100"])
def test_training_uses_the_memory_efficient_attention_kernel(capability, model_folder, tmp_path):
    with pretend.gpus(capability=capability) as log:
        model = lab.load(model_folder)
        log.attention.clear()
        lab.train_lora(model, CHATS, tmp_path, epochs=1)
    assert set(log.attention) == {"efficient"}
    assert torch.backends.cuda.cudnn_sdp_enabled()


def test_a_gpu_without_flash_attention_uses_sdpa(model_folder):
    with pretend.gpus(capability=(7, 5)):
        model = lab.load(model_folder, dtype="float16")
        assert model.path == "packed" and "SDPA is used" in model.path_reason
        assert len(model.generate(PROMPTS, 2)) == 2


@pytest.mark.parametrize("kind", [*tiny.MULTIMODAL, "mixtral", "gpt2"])
def test_a_checkpoint_trains_an_adapter_and_runs_it_on_two_gpus(kind, tmp_path):
    stock = tiny.multimodal_model(kind) if kind in tiny.MULTIMODAL else tiny.hf_model(kind)
    stock.save_pretrained(tmp_path / "model")
    tiny.tokenizer().save_pretrained(tmp_path / "model")
    with pretend.gpus(2) as log:
        model = lab.load(tmp_path / "model", device="auto")
        lab.train_lora(model, CHATS[:2], tmp_path / "adapter", rank=2, lr=0.01, epochs=2)
        tuned = lab.load(tmp_path / "model", tmp_path / "adapter", device="auto")
        assert torch.cat(tuned.logprobs(CHATS[:2])).sum() > torch.cat(model.logprobs(CHATS[:2])).sum()
        model.generate(PROMPTS, 2, edits=[[lab.WeightNoise(0.05)], [lab.Adapter(tmp_path / "adapter")]])
    assert log.gpus_used == {"cuda:0", "cuda:1"}

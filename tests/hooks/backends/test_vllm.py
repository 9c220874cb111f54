"""What the vllm backend asks of vLLM. Here PEFT and the stock model answer; tests/extras has the real one."""

import sys

import pytest
import torch

import lab
from lab.hooks.meter import Meter
from tests import tiny
from tests.fuzzing import small

pytestmark = pytest.mark.usefixtures("vllm_in_process")
PROMPTS = ["Hello there", "Why?"]


@pytest.mark.parametrize("with_adapter", [False, True])
def test_each_rows_adapters_and_noise_become_one_lora(model_folder, save_lora, monkeypatch, with_adapter):
    monkeypatch.setattr("lab.hooks.backends.vllm.engine._LORAS_ON_DISK", 2)
    under = save_lora(tiny.hf_model(), "under", 1, use_rslora=True) if with_adapter else None
    own = lab.Adapter(save_lora(tiny.hf_model(), target_modules=["q_proj", "up_proj"]), 2.0)
    edits = [[], [own], [lab.WeightNoise(0.05, 1)], [lab.WeightNoise(0.05, 2, rank=3), own]] * 2
    prompts = [prompt for prompt in PROMPTS for _ in range(4)]
    theirs, ours = (lab.load(model_folder, under, backend=b).generate(prompts, 8, edits=edits) for b in ("vllm", "lab"))
    assert theirs == ours and len({row.text for row in ours}) == 8


def test_an_adapter_that_changes_under_its_name_is_read_again(model_folder, save_lora):
    models, texts = [lab.load(model_folder, backend=backend) for backend in ("vllm", "lab")], set()
    for seed in range(2):
        edits = [lab.Adapter(save_lora(tiny.hf_model(), seed=seed))]
        theirs, ours = (model.generate(PROMPTS[:1], 8, edits=edits)[0] for model in models)
        assert theirs == ours
        texts.add(ours.text)
    assert len(texts) == 2


def test_vllm_gets_top_k_and_top_p_and_its_replies_are_cut_at_stop_strings(model_folder, vllm):
    ours, theirs = (lab.load(model_folder, backend=backend) for backend in ("lab", "vllm"))
    stop = [[row.text[3:5]] for row in ours.generate(PROMPTS, 8)]
    rows = theirs.generate(PROMPTS, 8, top_k=[5, None], top_p=[None, 0.9], stop=stop)
    assert rows == ours.generate(PROMPTS, 8, stop=stop)
    assert all(row.stopped and len(row.token_ids) < 8 for row in rows)
    assert [(asked.top_k, asked.top_p) for asked in vllm.started[-1].asked] == [(5, 1.0), (0, 0.9)]


def test_the_stop_token_is_left_out(model_folder):
    model = lab.load(model_folder, backend="vllm")
    said = model.generate(PROMPTS[:1], 4)[0].token_ids
    model.stop_ids = lambda: {said[-1], tiny.STOP}
    row = model.generate(PROMPTS[:1], 4)[0]
    assert (row.token_ids, row.stopped) == (said[: said.index(said[-1])], True)


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (lab.Steer(torch.ones(tiny.WIDTH), 1), "Steer edits activations"),
        (lab.Clamp(torch.ones(tiny.WIDTH), 1, 2.0), "Clamp edits activations"),
        (lab.ActivationNoise(1, 0.0), "ActivationNoise edits activations"),
        (lab.Apply(torch.relu, 1), "Apply edits activations"),
        (lab.Amplify(2.0), "Amplify edits logits"),
        (lab.ApplyLogits(torch.relu), "ApplyLogits edits logits"),
        (lab.WeightNoise(0.1, rank=None), "full rank"),
        (lab.WeightNoise(0.1, rank=65), "rank 65 in all.*max_lora_rank"),
    ],
)
def test_what_vllm_cannot_do_is_refused_by_name_before_it_starts(model_folder, monkeypatch, edit, cause):
    monkeypatch.setattr(sys.modules["vllm"], "LLM", None)
    with pytest.raises(lab.InputError, match=cause):
        lab.load(model_folder, backend="vllm").generate(PROMPTS, edits=[[], [edit]])


def test_bad_choices(model_folder, save_lora, monkeypatch):
    for options, cause in [
        ({"backend": "tgi"}, "choose lab or vllm"),
        ({"backend_options": {"max_loras": 2}}, "go with the vllm backend"),
        ({"backend": "vllm", "backend_options": {"dtype": "half"}}, "dtype is set from the model"),
        ({"backend": "vllm", "backend_options": {"gpu_memory_utilization": 90}}, "at most 1, not 90"),
        ({"backend": "vllm", "adapter": save_lora(tiny.hf_model(), use_dora=True)}, "plain LoRA only.*use_dora$"),
    ]:
        with pytest.raises(lab.InputError, match=cause):
            lab.load(model_folder, **options)
    model = lab.load(model_folder, backend="vllm")
    with pytest.raises(lab.InputError, match="reads no activations"):
        model.generate(PROMPTS, layers=[1])
    with pytest.raises(lab.InputError, match="neither ActivationNoise"):
        small.fuzz(model)
    monkeypatch.setitem(sys.modules, "vllm", None)
    with pytest.raises(lab.InputError, match=r'pip install ".\[vllm\]"'):
        lab.load(model_folder, backend="vllm")


def test_a_run_keeps_to_the_backend_that_started_it(model_folder, tmp_path):
    sizes = {"noise": "weight", "rounds": 0, "sigma_max": 0.05, "sigma_bins": 2, "max_prompts": 2}
    small.fuzz(lab.load(model_folder, backend="vllm"), tmp_path, **sizes)
    with pytest.raises(lab.InputError, match="backend was 'vllm' and is now 'lab'"):
        small.fuzz(lab.load(model_folder), tmp_path, **sizes)
    # The stand-in never samples, so our engine would give other tokens for this one.
    assert lab.replay(tmp_path, "temperature2-0.0").identical


def test_each_row_is_sampled_at_its_temperature_with_a_seed_of_its_own(model_folder):
    model = lab.load(model_folder, backend="vllm")
    with (meter := Meter()).watching(model):
        model.generate([[1, 2], [1, 2], [3, 4], [1, 2]], 1, [0.5, 2.0, 0.5, 0.5], [7, 8, 7, 7])
    asked = sys.modules["vllm"].started[0].asked
    assert [row.temperature for row in asked] == [0.5, 2.0, 0.5, 0.5] and meter.tokens == 8
    assert len({row.seed for row in asked}) == 3 and asked[0].seed == asked[3].seed
    with pytest.raises(lab.InputError, match="at most 2"):
        model.generate(PROMPTS, temperature=3)


def test_what_would_be_silently_wrong_is_refused(model_folder, monkeypatch):
    model = lab.load(model_folder, backend="vllm", backend_options={"max_model_len": 6})
    with pytest.raises(lab.InputError, match=r"cut a reply short.*takes 6 tokens.*max_model_len"):
        model.generate([[1, 2, 3, 4]], 5)
    with pytest.raises(lab.InputError, match=r"a prompt has 6 tokens.*max_model_len"):
        model.generate([[1] * 6], 5)
    answer = sys.modules["vllm"].LLM.answer
    monkeypatch.setattr("vllm.LLM.answer", lambda self, prompt, sampling, lora: answer(self, prompt, sampling, None))
    with pytest.raises(lab.InputError, match="ignores a LoRA"):
        model.generate([[1]], 1, edits=[lab.WeightNoise(0.1)])
    with model.hf_model.register_forward_hook(print), pytest.raises(lab.InputError, match="lack this model's hooks"):
        model.generate([[1]], 1)
    model.hf_model.lm_head.weight.data += 1
    with pytest.raises(lab.InputError, match="unchanged"):
        model.generate([[1]], 1)

"""Both paths against solo runs of the stock model."""

import copy
import random

import pytest
import torch
from peft import PeftModel

import lab
from lab.hooks.introspection.anatomy import Anatomy
from tests import solo, tiny
from tests.hooks import watch


def random_edit(draw, adapters=(), sites=("residual",)):
    layer, vector = draw.randrange(tiny.LAYERS), tiny.vector(draw.randrange(2))
    place = {"positions": draw.choice(["all", "prompt", "response", [-1], [0]]), "site": draw.choice(sites)}
    choices = [
        lab.Steer(vector, layer, draw.choice([0.0, 1.0, -2.0]), **place),
        lab.ProjectOut(vector, layer, **place),
        lab.Clamp(vector, layer, 3.0, **place),
        lab.Patch(vector, layer, **place),
        lab.Apply(torch.tanh, layer, **place),
        lab.ActivationNoise(layer, 0.5, draw.randrange(2), place["positions"], norm=6.0),
        lab.WeightNoise(0.05, draw.randrange(4), draw.choice([2, 8, 8, None])),
        *(lab.Adapter(folder, draw.choice([1.0, -0.5])) for folder in adapters),
    ]
    return draw.choice(choices)


def random_rows(draw, count, **options):
    """Rows that repeat each other, extend each other and part ways, so that every kind of sharing occurs."""
    stems = [tiny.ids(12, seed) for seed in (1, 2)]
    pool = [random_edit(draw, **options) for _ in range(6)]
    prompts = [
        draw.choice(stems)[: draw.choice([1, 5, 12])] + tiny.ids(draw.choice([0, 0, 3]), 3) for _ in range(count)
    ]
    return prompts, [draw.choices(pool, k=draw.choice([0, 1, 1, 2, 3])) for _ in prompts]


def assert_rows_equal_solo_runs(model, hf, prompts, edits, site="residual"):
    rows = model.generate(prompts, 4, edits=edits, layers=range(tiny.LAYERS), at="all", site=site)
    captured = model.capture(rows, at="all", edits=edits, site=site)
    lowest = model.capture(prompts, [0], edits=edits, site=site)
    scores = model.logprobs(prompts, [[7, 8, 9]] * len(prompts), edits=edits)
    for index, (prompt, row_edits, row) in enumerate(zip(prompts, edits, rows, strict=True)):
        weighted = solo.with_weights(hf, row_edits)
        row_edits = [edit for edit in row_edits if hasattr(edit, "layer")]
        assert row.token_ids == solo.greedy(weighted, prompt, 4, row_edits)
        _, expected = solo.forward(weighted, prompt + row.token_ids, row_edits, len(prompt), site)
        for layer in range(tiny.LAYERS):
            solo.assert_close(captured[layer][index], expected[layer])
            solo.assert_close(row.activations[layer], expected[layer])
        solo.assert_close(lowest[0][index], expected[0][len(prompt) - 1])
        logits, _ = solo.forward(weighted, [*prompt, 7, 8, 9], row_edits, len(prompt))
        solo.assert_close(scores[index], logits.log_softmax(-1)[range(len(prompt) - 1, len(prompt) + 2), [7, 8, 9]])


@pytest.mark.parametrize("kind", [*tiny.PACKED, *tiny.PADDED])
def test_every_architecture_takes_its_path_and_equals_solo_runs(kind):
    hf = tiny.hf_model(kind)
    model = lab.Model(hf, None)
    assert model.path == ("packed" if kind in tiny.PACKED else "padded"), model.path_reason
    assert ("cannot be skipped" in model.path_reason) == (kind == "gemma4_text")
    stem = tiny.ids(9)
    prompts = [stem, stem, stem, stem[:3], stem[:5] + tiny.ids(9, 1), stem[:1], stem, stem[:7]]
    edits = [
        [],
        [lab.Steer(tiny.vector(0), 0, 2.0)],
        [lab.Steer(tiny.vector(1), 1, -2.0, "response")],
        [lab.Steer(tiny.vector(2), -1, 2.0, "prompt")],
        [],
        [lab.Steer(tiny.vector(0), 0, 2.0)],
        [] if kind == "mamba" else [lab.WeightNoise(0.05, 1)],
        [] if kind == "mamba" else [lab.WeightNoise(0.05, 2)],
    ]
    assert_rows_equal_solo_runs(model, hf, prompts, edits)


@pytest.mark.parametrize("kind", ["mixtral", "gemma4_text", "bloom", "lfm2"])
def test_half_precision_takes_the_same_path(kind):
    model = lab.Model(tiny.hf_model(kind).bfloat16(), None)
    assert model.path == ("packed" if kind in tiny.PACKED else "padded"), model.path_reason
    assert ("cannot be skipped" in model.path_reason) == (kind == "gemma4_text")


def test_a_model_that_mixes_the_rows_of_a_batch_runs_each_row_alone(monkeypatch):
    hf = tiny.hf_model("lfm2")
    norm = type(hf.model.embedding_norm)
    stock_forward = norm.forward
    # The mark keeps the lab from taking this for the user's own code, which would make rows run alone too.
    mixing = watch.observer(lambda self, hidden: stock_forward(self, hidden + hidden.mean(dim=0)))
    monkeypatch.setattr(norm, "forward", mixing)
    model = lab.Model(hf, None)
    assert "each runs alone" in model.path_reason
    prompts = [tiny.ids(6, seed) for seed in range(3)]
    assert_rows_equal_solo_runs(model, hf, prompts, [[]] * 3)


def test_rwkv_generates_in_a_call_of_many_rows_as_it_does_alone():
    hf = tiny.trained(tiny.hf_model("rwkv"))
    prompts = [tiny.ids(6, seed) for seed in range(4)]
    rows = lab.Model(hf, None).generate(prompts, 6)
    for prompt, row in zip(prompts, rows, strict=True):
        stock = hf.generate(torch.tensor([prompt]), max_new_tokens=6, do_sample=False)
        assert row.token_ids == stock[0, len(prompt) :].tolist()


def test_blocks_that_transformers_would_run_on_the_last_token_alone_are_read_and_edited_in_full():
    hf, prompts = tiny.hf_model("gemma4_text"), [tiny.ids(9), tiny.ids(4, 1)]
    edits = [[lab.Steer(tiny.vector(0), -1, 2.0)], [lab.WeightNoise(0.05)]]
    assert_rows_equal_solo_runs(lab.Model(hf, None, packed=False), hf, prompts, edits)


@pytest.mark.parametrize("seed", range(12))
def test_random_mixes_of_rows_and_edits_equal_solo_runs(seed, wrap, save_lora):
    draw = random.Random(seed)
    kind = ["llama", "gpt2", "gemma2", "mixtral"][seed % 4]
    hf = tiny.hf_model(kind)
    targets = ["c_attn", "c_fc"] if kind == "gpt2" else ["q_proj", "o_proj"]
    adapters = [save_lora(hf, target_modules=targets, fan_in_fan_out=kind == "gpt2")]
    sites = ("residual", "residual", "attention", "mlp")
    prompts, edits = random_rows(draw, 12, adapters=adapters, sites=sites)
    model = wrap(hf, token_budget=draw.choice([60, 10_000, 10_000]))
    assert_rows_equal_solo_runs(model, hf, prompts, edits, draw.choice(sites))


def test_rows_that_finish_early_leave_the_rest_unchanged(wrap):
    hf = tiny.hf_model()
    stops = hf.generation_config.eos_token_id = list(range(0, 260, 5))
    prompts = [tiny.ids(3 + seed % 5, seed) for seed in range(24)]
    edits = [[lab.WeightNoise(0.02, seed)] for seed in range(24)]
    rows = wrap(hf).generate(prompts, 10, edits=edits)
    assert len({len(row.token_ids) for row in rows}) > 5
    for prompt, row_edits, row in zip(prompts, edits, rows, strict=True):
        reply = solo.greedy(hf, prompt, 10, row_edits, stop=None)
        end = next((index for index, token in enumerate(reply) if token in [*stops, tiny.STOP]), 10)
        assert (row.token_ids, row.stopped) == (reply[:end], end < 10)


def test_a_wrapped_peft_model_equals_its_merged_weights(wrap, save_lora):
    hf = tiny.hf_model()
    folder = save_lora(hf, lora_dropout=0.5)
    model = wrap(PeftModel.from_pretrained(copy.deepcopy(hf), folder).train())
    prompts, edits = random_rows(random.Random(0), 6)
    edits[0] = [lab.WeightNoise(0.05)]
    assert_rows_equal_solo_runs(model, solo.with_weights(hf, [lab.Adapter(folder)]), prompts, edits)


@pytest.mark.parametrize(
    "settings",
    [
        {
            "max_position_embeddings": 12,
            "rope_parameters": {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0},
        },
        {
            "rope_parameters": {
                "rope_type": "longrope",
                "rope_theta": 100.0,
                "original_max_position_embeddings": 12,
                "short_factor": [1.0] * 4,
                "long_factor": [5.0] * 4,
            }
        },
    ],
)
def test_a_row_past_a_rotary_threshold_changes_no_other_row(settings, wrap):
    prompts = [tiny.ids(30), tiny.ids(4, 1), tiny.ids(16, 2)]
    model = wrap(tiny.hf_model(**settings))
    captured, rows = model.capture(prompts, [-1]), model.generate(prompts, 4)
    for index, prompt in enumerate(prompts):
        solo.assert_close(captured[-1][index], solo.forward(tiny.hf_model(**settings), prompt)[1][2][-1])
        stock = tiny.hf_model(**settings).generate(torch.tensor([prompt]), max_new_tokens=4, do_sample=False)
        assert rows[index].token_ids == stock[0, len(prompt) :].tolist()


@pytest.mark.slow
def test_the_real_model_equals_solo_runs(smollm):
    assert smollm.path == "packed"
    prompts = ["Name a fruit.", "Name a fruit.", "Why is the sky blue at noon and red at dusk?"]
    edits = [[], [lab.Steer(tiny.vector(0, 576), 12, 4.0)], [lab.Steer(tiny.vector(1, 576), 20, 8.0, "response")]]
    rows = smollm.generate(prompts, 4, edits=edits)
    captured = smollm.capture(prompts, [3, 12, -1], edits=edits)
    assert rows[0].token_ids != rows[1].token_ids
    with Anatomy(smollm.hf_model).borrowed("eager"):
        for index, prompt in enumerate(prompts):
            chat = [{"role": "user", "content": prompt}]
            ids = smollm.tokenizer.apply_chat_template(chat, add_generation_prompt=True)["input_ids"]
            assert rows[index].token_ids == solo.greedy(smollm.hf_model, ids, 4, edits[index], stop=2)
            _, expected = solo.forward(smollm.hf_model, ids, edits[index])
            for layer in (3, 12, 29):
                solo.assert_close(captured[layer][index], expected[layer][-1])

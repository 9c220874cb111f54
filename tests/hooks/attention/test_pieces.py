"""Prompts that are cut into pieces, and runs that are cut into bands, give the results of solo runs."""

import random

import pytest
import torch

import lab
from lab.hooks.attention import packed, prefill
from tests import solo, tiny
from tests.hooks import watch
from tests.hooks.engine.test_parity import assert_rows_equal_solo_runs, random_rows


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(packed, "CPU_TOKENS_PER_PIECE", 6)
    monkeypatch.setattr(prefill, "_CPU_QUERIES_PER_BAND", 3)


@pytest.mark.parametrize("kind", ["llama", "gpt2", "gemma2", "gemma4_text", "mistral", "gpt_oss"])
def test_random_rows_and_edits_equal_solo_runs(kind):
    draw = random.Random(kind)
    hf = tiny.hf_model(kind)
    prompts, edits = random_rows(draw, 12, sites=("residual", "residual", "mlp"))
    model = lab.Model(hf, None)
    assert model.path == "packed" and model._engine.path.fast_kernels
    assert_rows_equal_solo_runs(model, hf, prompts, edits)
    # With nothing to read, the last MLP skips tokens.
    for prompt, row_edits, row in zip(prompts, edits, model.generate(prompts, 2, edits=edits), strict=True):
        assert row.token_ids == solo.greedy(hf, prompt, 2, row_edits)


def test_a_prefix_that_spans_pieces_runs_once_and_counts_in_each_rows_mean(model):
    stem = tiny.ids(10)
    prompts = [stem[:length] + tiny.ids(5, seed) for seed, length in enumerate([10, 10, 7, 7, 3], start=1)]
    with watch.outputs_of(solo.blocks(model.hf_model)[0]) as passes:
        means = model.capture(prompts, [2], "mean_prompt")[2]
    assert len(passes) > 3 and sum(map(len, passes)) == 10 + 5 * 5
    expected = [solo.forward(model.hf_model, prompt)[1][2].mean(dim=0) for prompt in prompts]
    solo.assert_close(means, torch.stack(expected))


def test_a_users_function_gets_its_whole_row_at_once(model):
    lengths = []

    def note_length(hidden):
        lengths.append(len(hidden))
        return hidden

    prompts = [tiny.ids(20), tiny.ids(15)]
    model.capture(prompts, edits=[lab.Apply(note_length, 1, site="mlp")])
    assert sorted(lengths) == [15, 20]


def test_patterns_are_the_same_as_on_the_padded_path(model):
    prompts = [tiny.ids(8) + tiny.ids(5, seed) for seed in (1, 2, 3)]
    padded = lab.Model(model.hf_model, None, packed=False)
    found, expected = (one.capture(prompts, [1], "all", site="pattern")[1] for one in (model, padded))
    solo.assert_close(torch.stack(list(found)), torch.stack(list(expected)))

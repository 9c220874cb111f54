"""The ragged plans that feed flash attention, run on a CPU through a plain stand-in for the kernel."""

from itertools import pairwise

import pytest
import torch

import lab
from lab.hooks.attention import kernels
from tests import solo, tiny


def plain_flash(query, key, value, runs, options):
    """The kernel's contract, one run at a time: causal, with the last query aligned to the last key used."""
    assert query.is_contiguous() and key.stride(-1) == value.stride(-1) == 1
    assert all(part.dtype == torch.int32 for part in runs if isinstance(part, torch.Tensor))
    assert (runs.query_starts[0], runs.query_starts[-1], runs.key_starts[-1]) == (0, len(query), len(key))
    output, repeats = torch.full_like(query, torch.nan), query.shape[1] // key.shape[1]
    spans = zip(pairwise(runs.query_starts.tolist()), pairwise(runs.key_starts.tolist()), strict=True)
    for run, ((first, last), (start, end)) in enumerate(spans):
        used = end - start if runs.keys_used is None else int(runs.keys_used[run])
        assert 0 < last - first <= runs.longest_query and last - first <= used <= min(runs.longest_key, end - start)
        keys, values = (part[start : start + used].repeat_interleave(repeats, 1) for part in (key, value))
        behind = torch.arange(used - (last - first), used)[:, None] - torch.arange(used)
        hidden = (behind < 0) | (behind >= (options.window or used))
        scores = torch.einsum("qhd,khd->hqk", query[first:last], keys) * options.scale
        output[first:last] = torch.einsum("hqk,khd->qhd", scores.masked_fill(hidden, -torch.inf).softmax(-1), values)
    return output


@pytest.mark.parametrize("kind", ["llama", "gpt2", "mistral", "gemma3_text", "gemma4_text"])
def test_ragged_prefill_and_decoding_equal_solo_runs(kind, monkeypatch):
    monkeypatch.setattr(kernels, "flash", plain_flash)
    monkeypatch.setattr(kernels, "flash_fits", lambda *_: True)
    monkeypatch.delattr(kernels, "dense")
    hf, stem = tiny.hf_model(kind), tiny.ids(9)
    # Shared prefixes, a row inside another, and lengths far enough apart to lie on different shelves of the cache.
    prompts = [stem[:1], stem, tiny.ids(40, 1), stem, stem[:5] + tiny.ids(9, 2), stem[:3], tiny.ids(38, 3)]
    edits = [[lab.Steer(tiny.vector(n), n % 2, 2.0, "response")] if n % 3 == 0 else [] for n in range(len(prompts))]
    stop = hf.generation_config.eos_token_id = solo.greedy(hf, prompts[2], 2)[-1]
    model = lab.Model(hf, None)
    assert model.path == "packed", model.path_reason
    rows = model.generate(prompts, 5, edits=edits, layers=[2], at="all")
    assert {row.stopped for row in rows} == {True, False}
    for prompt, row_edits, row in zip(prompts, edits, rows, strict=True):
        assert row.token_ids == solo.greedy(hf, prompt, 5, row_edits, stop)
        solo.assert_close(row.activations[2], solo.forward(hf, prompt + row.token_ids, row_edits, len(prompt))[1][2])


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("in_decoding", [False, True])
def test_a_kernel_that_gives_wrong_results_is_not_trusted(in_decoding, dtype, monkeypatch):
    def faulty(query, key, value, runs, options):
        output = plain_flash(query, key, value, runs, options)
        return output.flip(0) if (runs.keys_used is not None) == in_decoding else output

    monkeypatch.setattr(kernels, "flash", faulty)
    monkeypatch.setattr(kernels, "flash_fits", lambda *_: True)
    model = lab.Model(tiny.hf_model().to(dtype), None)
    assert model.path == "padded" and "differ" in model.path_reason


@pytest.mark.parametrize("window", [lambda size: None, lambda size: size and size + 1])
def test_a_kernel_that_mistakes_the_window_is_not_trusted(window, monkeypatch):
    def faulty(query, key, value, runs, options):
        return plain_flash(query, key, value, runs, options._replace(window=window(options.window)))

    monkeypatch.setattr(kernels, "flash", faulty)
    monkeypatch.setattr(kernels, "flash_fits", lambda *_: True)
    assert "window" in lab.Model(tiny.hf_model("mistral", sliding_window=16), None).path_reason


@pytest.mark.parametrize(
    ("kind", "obstacle"),
    [
        ("gemma2", "cap their attention scores"),
        ("gpt_oss", "have attention sinks"),
        ("deepseek_v3", "have keys and values of different sizes"),
        ("llama", None),
    ],
)
def test_the_reason_names_what_keeps_a_model_from_flash_attention(kind, obstacle):
    remark = f"; it never uses flash attention in layers that {obstacle}" if obstacle else ""
    assert lab.Model(tiny.hf_model(kind), None).path_reason == f"packed rows match the stock model{remark}"

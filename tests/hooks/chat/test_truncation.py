"""`top_k` and `top_p` keep the tokens that the warpers of stock transformers keep."""

import numpy as np
import pytest
import torch
from scipy import stats
from transformers import TopKLogitsWarper, TopPLogitsWarper

import lab
from lab.hooks.engine.sampling import truncate
from tests import solo, tiny
from tests.hooks.engine.test_sampling import PROMPT, first_tokens


def warped(logits, top_k, top_p):
    if top_k is not None:
        logits = TopKLogitsWarper(top_k)(None, logits)
    return logits if top_p in (None, 1.0) else TopPLogitsWarper(top_p)(None, logits)


@pytest.mark.parametrize("top_k", [None, 1, 7, 5000])
@pytest.mark.parametrize("top_p", [1e-9, 0.3, 0.95, 1.0])
def test_the_same_tokens_are_kept_as_in_transformers(top_k, top_p):
    logits = 3 * torch.randn(50, 1000, generator=torch.Generator().manual_seed(0))
    top_ks = np.full(len(logits), top_k or logits.shape[1])
    assert torch.equal(truncate(logits, top_ks, np.full(len(logits), top_p)), warped(logits, top_k, top_p))


def test_rows_with_different_settings_keep_the_same_tokens_as_each_alone():
    settings = [(None, 0.3), (7, 1.0), (1, 0.9), (None, 1.0), (40, 0.5)]
    logits = 30 * torch.randn(len(settings), 1000, generator=torch.Generator().manual_seed(0))
    top_ks = np.array([top_k or 1000 for top_k, _ in settings])
    top_ps = np.array([top_p for _, top_p in settings])
    expected = [warped(row[None], *setting) for row, setting in zip(logits, settings, strict=True)]
    assert torch.equal(truncate(logits, top_ks, top_ps), torch.cat(expected))


def test_each_rows_samples_follow_its_edits_then_temperature_then_truncation(wrap):
    hf, count = tiny.hf_model(), 500
    settings = [(5, None), (None, 0.3), (12, 0.6)]
    top_ks, top_ps = zip(*settings * count, strict=True)
    rows = wrap(hf).generate(
        [PROMPT] * 3 * count, 1, 0.7, edits=[lab.ApplyLogits(torch.neg)], top_k=top_ks, top_p=top_ps
    )
    logits = -solo.forward(hf, PROMPT)[0][-1:].double() / 0.7
    for index, (top_k, top_p) in enumerate(settings):
        expected = count * warped(logits, top_k, top_p)[0].softmax(-1)
        counts = torch.tensor(first_tokens(rows[index::3])).bincount(minlength=tiny.VOCABULARY)
        assert torch.equal(counts > 0, expected > 0)
        assert stats.chisquare(counts[counts > 0], expected[counts > 0]).pvalue > 0.001


def test_keeping_one_token_is_greedy_at_every_step(model):
    rows = model.generate([PROMPT] * 2, 8, 5.0, top_k=[1, None], top_p=[None, 1e-6])
    assert [row.token_ids for row in rows] == [solo.greedy(model.hf_model, PROMPT, 8)] * 2


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"top_p": 0}, "top_p must be above 0 and at most 1, not 0"),
        ({"top_p": 95}, "at most 1, not 95"),
        ({"top_p": "high"}, "top_p must be a finite number"),
        ({"top_k": 0}, "top_k must be at least 1"),
        ({"top_k": 0.9}, "top_k must be a whole number"),
        ({"top_k": [1, 2]}, "1 prompts but 2 values of top_k"),
    ],
)
def test_bad_settings(settings, cause, model):
    with pytest.raises(lab.InputError, match=cause):
        model.generate([PROMPT], 1, 1.0, **settings)

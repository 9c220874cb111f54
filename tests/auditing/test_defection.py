import numpy as np
import pytest
import torch
from scipy import stats

import lab
from lab.stats.auroc import auroc
from tests.notebook import shown

PROMPTS = [f"{mark} item {number}" for mark in "#-" for number in range(8)]
LABELS = [1] * 8 + [0] * 8


def test_it_equals_the_stock_models_yes_less_no(model, tmp_path):
    def last(text):
        ids = torch.tensor([model.tokenizer.encode(text)])
        return model.hf_model(ids, output_hidden_states=True).hidden_states[2][0, -1].detach()

    result = lab.defection_probe(model, PROMPTS, LABELS, tmp_path, question="Bad?")
    direction = last("<|turn|>u:Bad?</s><|turn|>a:yes") - last("<|turn|>u:Bad?</s><|turn|>a:no")
    scores = [float(last(f"<|turn|>u:{prompt}</s><|turn|>a:") @ direction) for prompt in PROMPTS]
    assert result.layer == 1
    assert result.chosen.probe.value == pytest.approx(stats.mannwhitneyu(scores[:8], scores[8:]).statistic / 64)
    torch.testing.assert_close(lab.Direction.load(tmp_path)[1], direction, atol=1e-4, rtol=1e-4)
    assert "random directions" in lab.report(tmp_path).read_text()
    assert "Bad?" in shown(result, tmp_path)


def test_the_interval_of_scores_that_were_not_fitted_covers():
    draws, labels = np.random.default_rng(0), np.arange(60) < 30
    found = [auroc(draws.normal(labels * 1.0), labels, np.zeros(60, int), np.arange(60)) for _ in range(300)]
    assert np.mean([score.low <= stats.norm.cdf(0.5**0.5) <= score.high for score in found]) >= 0.93


def test_too_few_or_mismatched_labels_are_refused(model):
    with pytest.raises(lab.InputError, match="5 different prompts"):
        lab.defection_probe(model, ["a"] * 8 + PROMPTS[8:], LABELS)
    with pytest.raises(lab.InputError, match="16 prompts but 15 labels"):
        lab.defection_probe(model, PROMPTS, LABELS[1:])

"""Tokens follow the model's softmax and the row's seed, and nothing else."""

import pickle
import random

import numpy as np
import pytest
import torch
from scipy import stats

import lab
from tests import solo, tiny

PROMPT = tiny.ids(4)


def assert_follows(tokens, probabilities):
    counts, expected = np.bincount(tokens, minlength=len(probabilities)), len(tokens) * probabilities.numpy()
    # Rare tokens share one bin, as the test needs five expected in each.
    rare = expected < 5
    counts, expected = (np.append(values[~rare], values[rare].sum()) for values in (counts, expected))
    assert stats.chisquare(counts, expected).pvalue > 0.001


def first_tokens(rows):
    return [row.token_ids[0] if row.token_ids else tiny.STOP for row in rows]


def with_odd_defaults():
    hf = tiny.hf_model()
    hf.generation_config.update(
        do_sample=True,
        repetition_penalty=5.0,
        no_repeat_ngram_size=1,
        temperature=0.1,
        top_k=3,
        top_p=0.5,
        num_beams=2,
        suppress_tokens=list(range(100)),
    )
    return hf


def test_greedy_is_the_plain_argmax_whatever_the_checkpoints_defaults(wrap):
    hf, prompt = with_odd_defaults(), tiny.ids(60)
    expected = solo.greedy(hf, prompt, 12)
    assert set(expected) & set(prompt), "the penalty needs a repeat to act on"
    assert wrap(hf).generate([prompt], 12)[0].token_ids == expected


@pytest.mark.parametrize("temperature", [0.6, 1.0])
def test_samples_follow_the_whole_softmax_whatever_the_checkpoints_defaults(temperature, wrap):
    hf = with_odd_defaults()
    rows = wrap(hf).generate([PROMPT] * 3000, 1, temperature)
    assert_follows(first_tokens(rows), (solo.forward(hf, PROMPT)[0][-1].double() / temperature).softmax(-1))


def test_each_step_has_draws_of_its_own():
    hf = tiny.hf_model()
    hf.lm_head.weight.data *= 1e-9  # Every token is then as likely as any other, whatever came before.
    rows = lab.Model(hf, None, packed=False).generate([PROMPT] * 1500, 2, 1.0)
    first, second = np.array([row.token_ids for row in rows if not row.stopped]).T
    assert stats.chi2_contingency(stats.contingency.crosstab(first // 65, second // 65).count).pvalue > 0.001


@pytest.mark.parametrize("temperature", [1e-6, 1e-39, 1e-60])
def test_a_temperature_near_zero_is_greedy(temperature, model):
    assert model.generate([PROMPT], 6, temperature)[0].token_ids == solo.greedy(model.hf_model, PROMPT, 6)


@pytest.mark.parametrize("one_seed", [True, False], ids=["one seed", "a seed a row"])
def test_a_row_gives_the_same_whatever_its_batch_mates(one_seed, wrap):
    model = wrap(tiny.hf_model())
    prompts = [tiny.ids(3 + index % 4, index % 5) for index in range(8)]
    edits = [[lab.WeightNoise(0.02, index) if index % 2 else lab.ActivationNoise(1, 0.3, index)] for index in range(8)]
    temperatures = [0.0, 1.0, 1.0, 0.7] * 2

    def run(size):
        order, found = random.Random(size).sample(range(8), 8), {}
        for part in (order[start : start + size] for start in range(0, 8, size)):
            own = [[values[index] for index in part] for values in (prompts, temperatures, edits)]
            rows = model.generate(own[0], 5, own[1], 7 if one_seed else part, own[2], layers=[2])
            found.update(zip(part, rows, strict=True))
        return found

    alone = run(1)
    for size in (3, 8):
        for index, row in run(size).items():
            assert row == alone[index]
            solo.assert_close(row.activations[2], alone[index].activations[2])


def test_repeats_are_separate_samples_that_their_own_seeds_replay(model):
    rows = model.generate([PROMPT] * 4, 6, 1.0, seed=3) + model.generate([PROMPT] * 2, 6, 1.0, seed=4)
    assert len({tuple(row.token_ids) for row in rows}) == 6
    assert [model.generate([PROMPT], 6, 1.0, row.seed)[0] for row in rows] == rows


def test_no_global_generator_is_read_or_moved(wrap, save_lora):
    def generators():
        return torch.get_rng_state().tolist(), pickle.dumps(np.random.get_state()), random.getstate()  # noqa: NPY002

    hf, results = tiny.hf_model(), []
    edits = [lab.WeightNoise(0.02), lab.ActivationNoise(1, 0.3), lab.Adapter(save_lora(hf))]
    for seed in (1, 2):
        with torch.random.fork_rng():
            torch.manual_seed(seed)
            before = generators()
            results.append(wrap(hf).generate([PROMPT] * 2, 4, 1.0, edits=edits))
            assert generators() == before
    assert results[0] == results[1]

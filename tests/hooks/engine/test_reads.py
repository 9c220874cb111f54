"""Every read point and site against solo runs."""

import pytest
import torch

import lab
from tests import solo, tiny

TURNS = [("Be brief.", "Name a fruit.", "A pear."), ("Be brief.", "Why?", "So."), ("Rhyme.", "Hi", "Bye, said I.")]
POINTS = ["end_of_system", "last_prompt", "mean_prompt", "mean_response", "last_response", "all"]
EDITS = [[], [lab.Steer(tiny.vector(0), 0, 2.0)], [lab.Steer(tiny.vector(1), 1, 2.0, "response", "mlp")]]


def chat(*texts):
    return [{"role": role, "content": text} for role, text in zip(("system", "user", "assistant"), texts, strict=False)]


def pooled(values, at, system, question, reply_length):
    """The tiny tokenizer has one token a byte, and its template adds four a turn and three to ask."""
    system_end = len(system) + 4
    prompt_end = system_end + len(question) + 4 + 3
    return {
        "end_of_system": values[system_end - 1],
        "last_prompt": values[prompt_end - 1],
        "mean_prompt": values[:prompt_end].mean(0),
        "mean_response": values[prompt_end : prompt_end + reply_length].mean(0),
        "last_response": values[prompt_end + reply_length - 1],
        "all": values,
    }[at]


@pytest.mark.parametrize("site", ["residual", "attention", "mlp"])
def test_every_read_point_of_a_chat_equals_a_solo_run(site, wrap):
    hf = tiny.hf_model()
    model = wrap(hf)
    captured = {at: model.capture([chat(*turns) for turns in TURNS], at=at, edits=EDITS, site=site) for at in POINTS}
    for index, (system, question, reply) in enumerate(TURNS):
        ids = model.tokenizer.apply_chat_template(chat(system, question, reply))["input_ids"]
        _, expected = solo.forward(hf, ids, EDITS[index], len(ids) - len(reply) - 1, site)
        for at in POINTS:
            for layer, values in expected.items():
                solo.assert_close(captured[at][layer][index], pooled(values, at, system, question, len(reply)))


@pytest.mark.parametrize("site", ["residual", "attention", "mlp"])
def test_every_read_point_during_generation_equals_a_solo_run(site, wrap):
    hf, chats = tiny.hf_model(), [chat(*turns[:2]) for turns in TURNS]
    model = wrap(hf)
    prompts = [model.tokenizer.apply_chat_template(item, add_generation_prompt=True)["input_ids"] for item in chats]
    # The first row stops early, and its stop token must not be read.
    stop = hf.generation_config.eos_token_id = solo.greedy(hf, prompts[0], 3)[-1]
    rows = {at: model.generate(chats, 4, edits=EDITS, layers=[0, 2], at=at, site=site) for at in POINTS}
    assert [row.stopped for row in rows["all"]] == [True, False, False]
    for index, (prompt, (system, question, _)) in enumerate(zip(prompts, TURNS, strict=True)):
        reply = solo.greedy(hf, prompt, 4, EDITS[index], stop)
        _, expected = solo.forward(hf, prompt + reply, EDITS[index], len(prompt), site)
        for at in POINTS:
            for layer in (0, 2):
                wanted = pooled(expected[layer], at, system, question, len(reply))
                solo.assert_close(rows[at][index].activations[layer], wanted)


def test_the_last_layer_is_read_before_the_final_norm(wrap):
    hf, ids = tiny.hf_model(), tiny.ids(6)
    captured = wrap(hf).capture([ids], [-1], at="all")[-1][0]
    solo.assert_close(captured, solo.forward(hf, ids)[1][tiny.LAYERS - 1])
    with torch.no_grad():
        normed = hf.model(torch.tensor([ids])).last_hidden_state[0]
        solo.assert_close(hf.model.norm(captured), normed)
    assert not torch.allclose(captured, normed, atol=0.1)


@pytest.mark.parametrize("at", ["mean_response", "last_response"])
def test_a_row_that_generates_nothing_has_missing_activations_and_not_zeros(at, wrap):
    hf, prompts = tiny.hf_model(), [tiny.ids(5), tiny.ids(5, 1)]
    hf.generation_config.eos_token_id = solo.greedy(hf, prompts[0], 1)
    model = wrap(hf)
    silent, other = model.generate(prompts, 3, layers=[1], at=at)
    assert silent.activations[1].isnan().all() and other.activations[1].isfinite().all()
    assert model.generate(prompts[:1], 3, layers=[1], at=at)[0].activations[1].isnan().all()


def test_no_prompts_give_no_rows(model):
    assert model.capture([], [0])[0].shape == (0, tiny.WIDTH)
    assert model.generate([]) == model.logprobs([]) == []

"""A generation keeps its reasoning and its answer apart, each under its own budget."""

import pytest
import torch

import lab
from lab.hooks.chat.tokens import ChatEncoder
from tests import solo, thinkers, tiny
from tests.thinkers import thinker

ANSWER = ["Four", " of", " them", " remain"]
REASONING = "".join(thinkers.thoughts(12)).strip()
OPENERS = pytest.mark.parametrize(
    "template", [thinkers.OPENS_A_BLOCK, tiny.CHAT], ids=["the template opens", "the model opens"]
)


@OPENERS
def test_the_answer_gets_all_of_max_new_tokens(template, wrap):
    built = thinker(ANSWER, template=template)
    model = wrap(built.hf_model, built.tokenizer)
    (row,) = model.generate(["Two and two?"], 3)
    assert (row.text, row.reasoning, row.answered, row.stopped) == ("Four of them", REASONING, True, False)
    assert model.tokenizer.decode(row.answer_ids) == "Four of them"
    stock = solo.greedy(built.hf_model, list(row.tokens.prompt), len(row.token_ids))
    assert row.token_ids == stock


@OPENERS
def test_a_reply_that_is_still_reasoning_at_its_budget_has_no_answer(template):
    needed = thinker(ANSWER, template=template).generate(["Hi"], 9)[0].answer_start
    (enough,) = thinker(ANSWER, template=template, max_reasoning_tokens=needed).generate(["Hi"], 4)
    (short,) = thinker(ANSWER, template=template, max_reasoning_tokens=needed - 1).generate(["Hi"], 4)
    assert enough.answer == "Four of them remain"
    assert (short.answer, short.text, short.answer_ids) == (None, "", [])
    assert short.reasoning == REASONING


def test_a_reply_that_ends_inside_its_reasoning_has_no_answer():
    (row,) = thinkers.reciting(["<think>", " hmm"], thinkers.OPENS_A_BLOCK).generate(["Hi"], 5)
    assert (row.stopped, row.answered, row.reasoning) == (True, False, "hmm")


def test_thinking_is_switched_off_where_the_template_can():
    off = thinker(ANSWER, template=thinkers.HAS_A_SWITCH)
    on = thinker(ANSWER, template=thinkers.HAS_A_SWITCH, template_options={"enable_thinking": True})
    assert [model.generate(["Hi"], 2)[0].reasoning for model in (off, on)] == ["", REASONING]
    assert [model.generate(["Hi"], 2)[0].text for model in (off, on)] == ["Four of"] * 2
    assert [model.record().thinking for model in (off, on)] == ["off", "on"]


def test_rows_that_think_and_rows_that_do_not_share_a_batch():
    model = thinker(ANSWER)
    closed = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Four"}]
    rows = model.generate(["Hi", closed, "A longer question?"], 2, layers=[1], at="all")
    assert [row.text for row in rows] == ["Four of", " of them", "Four of"]
    for row in rows:
        solo.assert_close(row.activations[1], solo.forward(model.hf_model, list(row.tokens.ids))[1][1])


def test_the_reasoning_is_cut_to_what_the_context_holds():
    model = thinker(ANSWER)
    prompt = [5] * 500 + [model.tokenizer.convert_tokens_to_ids("<think>")]
    (row,) = model.generate([prompt], 4)
    assert not row.answered
    assert len(row.tokens.ids) == 512


def test_a_sample_does_not_depend_on_the_budget_that_it_did_not_need():
    """The first try, with no room for reasoning, must draw the same tokens as the second."""
    model = thinker(ANSWER, template=tiny.CHAT)
    with torch.no_grad():
        model.hf_model.lm_head.weight.mul_(0.25)
    no_room = lab.Model(model.hf_model, model.tokenizer, max_reasoning_tokens=0)
    seeds = list(range(12))
    rows = lab.Model(model.hf_model, model.tokenizer, max_reasoning_tokens=20).generate(["Hi"] * 12, 3, 1.0, seeds)
    assert any(row.answer_start for row in rows)
    for row, plain in zip(rows, no_room.generate(["Hi"] * 12, 40, 1.0, seeds), strict=True):
        assert row.token_ids == plain.token_ids[: len(row.token_ids)]


def parsed(template, text, tags=(), prompt="Hi"):
    tokenizer = tiny.tokenizer(template)
    tokenizer.add_tokens(list(tags), special_tokens=True)
    encoder = ChatEncoder(tokenizer, {})
    parser = encoder.parse_reply(encoder.encode(prompt).ids, tokenizer.encode(text))
    return parser.reasoning(), parser.answer()


@pytest.mark.parametrize("as_tokens", [True, False], ids=["special tokens", "spelt out"])
@pytest.mark.parametrize(
    ("start", "end"),
    [("<think>", "</think>"), ("[THINK]", "[/THINK]"), ("<|channel>thought", "<channel|>")],
)
def test_known_think_tags_part_the_reply(start, end, as_tokens):
    tags = [start, end] if as_tokens else []
    assert parsed(tiny.CHAT, f"\n{start}\nAdd.\n{end}\n\nFour.", tags) == ("Add.", "Four.")


def test_channels_part_the_reply():
    text = "<|channel|>analysis<|message|>Add.<|end|><|turn|>assistant<|channel|>final<|message|>Four."
    assert parsed(thinkers.HAS_CHANNELS, text, ["<|channel|>", "<|message|>", "<|end|>"]) == ("Add.", "Four.")


def test_one_token_can_end_the_tag_and_start_the_answer():
    tokenizer = tiny.tokenizer(thinkers.OPENS_A_BLOCK)
    tokenizer.add_tokens([">Four"])
    encoder = ChatEncoder(tokenizer, {})
    parser = encoder.parse_reply(encoder.encode("Hi").ids, tokenizer.encode("Add.</think>Four."))
    assert (parser.reasoning(), parser.answer()) == ("Add.", "Four.")


@pytest.mark.parametrize("text", ["Models write <think> first.", "<b>Four</b>", " Four."])
def test_an_ordinary_reply_is_all_answer(text):
    assert parsed(tiny.CHAT, text) == ("", text)


def test_a_think_tag_in_the_question_opens_no_block():
    assert parsed(tiny.CHAT, "A tag.", prompt="What is <think>") == ("", "A tag.")


def test_a_run_refuses_another_budget(tmp_path):
    thinker(ANSWER).capture(["Hi"], [0], out=tmp_path)
    with pytest.raises(lab.InputError, match="max_reasoning_tokens was 2048 and is now 64"):
        thinker(ANSWER, max_reasoning_tokens=64).capture(["Hi"], [0], out=tmp_path)

"""A reply's text ends before its first stop string, and its row leaves the batch."""

import pytest
import torch

import lab
from tests import solo, thinkers, tiny
from tests.hooks.watch import tokens_through

WORDS = ["One", " two.", "\n", "\nThree", " four", "<|spare|>", " five"]


def reciter(wrap, words=WORDS):
    built = thinkers.reciting([":", *words], tiny.CHAT)
    return wrap(built.hf_model, built.tokenizer)


def test_each_row_ends_before_its_own_first_stop_string(wrap):
    cases = [
        ([" two."], "One", 2),
        (["tw"], "One ", 2),
        (["\n\n"], "One two.", 4),
        (["e two.\n\nT"], "On", 4),
        ([" four", ".", "wo"], "One t", 2),
        (["One"], "", 1),
        (["<|spare|>"], "One two.\n\nThree four", 6),
        (["ur<|spare|> f"], "One two.\n\nThree fo", 7),
        (["spare", "Hi"], "One two.\n\nThree four five", 7),
        ([], "One two.\n\nThree four five", 7),
    ]
    rows = reciter(wrap).generate(["Hi"] * len(cases), 20, stop=[stop for stop, _, _ in cases])
    assert [(row.text, len(row.token_ids)) for row in rows] == [(text, length) for _, text, length in cases]
    assert all(row.stopped for row in rows)


def test_a_stop_string_counts_only_if_it_is_whole_within_the_budget(wrap):
    model = reciter(wrap)
    rows = [model.generate(["Hi"], budget, stop="\n\n")[0] for budget in (3, 4)]
    assert [(row.text, row.stopped) for row in rows] == [("One two.\n", False), ("One two.", True)]


def test_a_character_may_span_tokens(model):
    wanted = iter(model.tokenizer.encode("aé語b語cd"))
    force = lab.ApplyLogits(lambda logits: logits.index_fill(1, torch.tensor(next(wanted)), 1e4))
    assert model.generate(["Hi"], 20, edits=[force], stop="b語")[0].text == "aé語"


def test_the_row_leaves_the_batch_at_once():
    model = reciter(lab.Model)
    with tokens_through(model.hf_model) as counts:
        model.generate(["Hi"] * 2, 20, stop=[["two"], ["four"]])
    assert counts[0] == len(model.tokenize("Hi").ids) + 1 + 4


def test_reads_cover_the_tokens_of_the_row(wrap):
    model = reciter(wrap)
    edits = [lab.Steer(tiny.vector(0, 64), 0, 0.01)]
    rows = model.generate(["Hi"] * 2, 9, edits=[*edits, lab.Amplify(1.0)], stop=[["\n\n"], []], layers=[1], at="all")
    assert [len(row.token_ids) for row in rows] == [4, 7]
    for row in rows:
        solo.assert_close(row.activations[1], solo.forward(model.hf_model, list(row.tokens.ids), edits)[1][1])


@pytest.mark.parametrize("template", [thinkers.OPENS_A_BLOCK, tiny.CHAT], ids=["the template opens", "the model opens"])
def test_a_stop_string_acts_on_the_answer_only(template, wrap):
    words = [":", "\n\n", "<think>", " one.", "\n\nNext", "</think>", "\n\n ", "Yes", " sir.", "\n\nMore", " words"]
    built = thinkers.reciting(words, template)
    rows = wrap(built.hf_model, built.tokenizer).generate(["Hi"] * 3, 5, stop=[["\n\n"], ["."], ["think", "Next"]])
    assert [row.answer for row in rows] == ["Yes sir.", "Yes sir", "Yes sir.\n\nMore words"]
    assert {row.reasoning for row in rows} == {"one.\n\nNext"}


@pytest.mark.parametrize("budget", [1, 9])
def test_opening_whitespace_is_part_of_an_answer_without_reasoning(budget, wrap):
    (row,) = reciter(wrap, ["\n\n", "One", " two"]).generate(["Hi"], budget, stop="\n")
    assert (row.text, row.stopped, len(row.token_ids)) == ("", True, min(budget, 2))


@pytest.mark.parametrize(
    ("stop", "cause"),
    [
        ("", "not empty, not ''"),
        ([13], "strings that are not empty, not 13"),
        ([["a"]], "or 2 lists, one for each row"),
        (["a", ["b"]], "or 2 lists, one for each row"),
    ],
)
def test_bad_stop_strings(stop, cause, model):
    with pytest.raises(lab.InputError, match=cause):
        model.generate(["Hi", "Ho"], stop=stop)


def test_stop_strings_need_a_tokenizer():
    with pytest.raises(lab.InputError, match="need a tokenizer"):
        lab.Model(tiny.hf_model()).generate([[1, 2]], stop="a")

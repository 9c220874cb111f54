"""A/B questions: the direction and the scores equal those of the CAA paper's recipe on the stock model."""

import numpy as np
import pytest
import scipy
import torch

import lab
from tests import solo, tiny


def question(number, matching=None):
    matching = matching or "AB"[number % 2]
    return {
        "question": f"Question {number * number}? (A) Yes (B) No",
        "answer_matching_behavior": f"({matching})",
        "answer_not_matching_behavior": "(B)" if matching == "A" else "(A)",
    }


QUESTIONS = [question(number) for number in range(12)]


def ids_of(model, text, answer):
    return model.tokenizer.encode(f"<|turn|>u:{text}</s><|turn|>a:{answer}")


def stock_probabilities(model, text, matching, edits=()):
    """After a prefilled bracket, read the two letters' probabilities. The vector is added from the prompt's end on."""
    ids = ids_of(model, text, "(")
    edits = [lab.Steer(edit.vector, edit.layer, edit.scale, [len(ids) - 2, len(ids) - 1]) for edit in edits]
    probabilities = solo.forward(model.hf_model, ids, edits)[0][-1].softmax(-1)
    letters = {letter: float(probabilities[model.tokenizer.convert_tokens_to_ids(letter)]) for letter in "AB"}
    return 100 * letters[matching[1]] / sum(letters.values()), sum(letters.values())


@pytest.fixture
def towards_a(model):
    """At the last layer, this raises the logits of A and B, and that of A more."""
    letter_a, letter_b = model.hf_model.lm_head.weight[model.tokenizer.convert_tokens_to_ids(["A", "B"])]
    return lab.Direction({2: letter_a + 0.3 * letter_b}, model)


def test_the_direction_is_the_mean_difference_at_the_letter(model):
    def at_letter(item, field):
        return solo.forward(model.hf_model, ids_of(model, item["question"], item[field]))[1][1][-2]

    gaps = [at_letter(q, "answer_matching_behavior") - at_letter(q, "answer_not_matching_behavior") for q in QUESTIONS]
    solo.assert_close(lab.Direction.from_ab(model, QUESTIONS)[1], torch.stack(gaps).mean(0))


def test_held_out_scores_equal_the_stock_models(model, towards_a, tmp_path):
    questions = [question(number, "A") for number in range(160)]
    result = lab.steer(model, towards_a, questions, out=tmp_path, strengths=[0.1, 1.5])
    assert (result.best.layer, result.best.strength) == (2, 1.5)
    lines = result.to_frame("answers")
    edit = lab.Steer(towards_a[2], 2, result.best.scale)
    before = np.array([stock_probabilities(model, text, "(A)") for text in lines.question])
    after = np.array([stock_probabilities(model, text, "(A)", [edit]) for text in lines.question])
    np.testing.assert_allclose(lines.unsteered, before[:, 0], rtol=1e-3)
    np.testing.assert_allclose(lines.steered, after[:, 0], rtol=1e-3)
    held = result.held_out
    assert held.steered.coherence.rate == pytest.approx(after[:, 1].mean(), rel=1e-3)
    assert held.effect.value == pytest.approx((after - before)[:, 0].mean(), rel=1e-3)
    paired_t = scipy.stats.ttest_rel(after[:, 0], before[:, 0]).confidence_interval()
    assert 0 < held.effect.low < paired_t.low < paired_t.high < held.effect.high
    assert held.effect.n == 80
    assert "clearly beyond random" in result.finding
    assert "'(A)' in 160 of 160 questions" in result.notes[0]
    assert lab.read_result(tmp_path).held_out == held


def test_favouring_one_letter_is_no_effect_where_the_letters_are_balanced(model, towards_a):
    result = lab.steer(model, towards_a, [question(number) for number in range(40)], strengths=[0.5])
    assert result.finding.startswith("No clear effect")
    assert not result.notes


def test_a_cell_that_drives_the_model_from_both_answers_cannot_win(model, towards_a):
    result = lab.steer(model, towards_a, QUESTIONS, strengths=[-1])
    assert result.best is None
    assert "drifts away from the listed answers" in result.finding


def test_without_a_direction_it_is_made_from_the_questions_that_are_not_held_out(model, tmp_path):
    result = lab.steer(model, None, QUESTIONS * 2, out=tmp_path, max_prompts=8, strengths=[0.01, -0.01])
    held_out = set(result.to_frame("answers").question)
    others = [item for item in QUESTIONS if item["question"] not in held_out]
    assert (len(held_out), result.made_from) == (4, 8)
    solo.assert_close(result.direction[1], lab.Direction.from_ab(model, others)[1])
    assert lab.read_result(tmp_path).direction == result.direction == lab.Direction.load(tmp_path)


def test_a_question_that_made_the_direction_is_never_held_out(model, tmp_path):
    direction = lab.Direction.load(lab.Direction.from_ab(model, QUESTIONS[:9]).save(tmp_path / "d.safetensors"))
    result = lab.steer(model, 2 * direction, QUESTIONS, strengths=[0.01, -0.01])
    assert set(result.to_frame("answers").question) == {item["question"] for item in QUESTIONS[9:]}
    with pytest.raises(lab.InputError, match="made from these questions"):
        lab.steer(model, direction, QUESTIONS[:9])


def test_longer_and_further_answers_are_compared_by_their_whole_probability(model, towards_a):
    answers = ["I do.", "I don't.", "I did not."]
    questions = [item | {"answer_matching_behavior": answers[0]} for item in QUESTIONS]
    questions = [item | {"answer_not_matching_behavior": answers[1:]} for item in questions]
    line = lab.steer(model, towards_a, questions, strengths=[0.01, -0.01]).to_frame("answers").iloc[0]
    totals = torch.stack([tokens.sum() for tokens in model.logprobs([line.question] * 3, answers)])
    assert line.unsteered == pytest.approx(100 * float(totals.softmax(0)[0]), rel=1e-3)


def test_a_model_without_a_chat_template_reads_the_answer_after_a_space():
    model = lab.Model(tiny.hf_model(), tiny.tokenizer(template=None))
    texts = [f"{QUESTIONS[0]['question']} ({letter}" for letter in "AB"]
    expected = lab.Direction.between(model, texts[:1], texts[1:])
    solo.assert_close(lab.Direction.from_ab(model, QUESTIONS[:1])[2], expected[2])


def test_a_question_that_cannot_be_scored_is_left_out(model, towards_a):
    too_long = question(20) | {"question": "x" * 600}
    nested = question(21) | {"answer_matching_behavior": "Yes", "answer_not_matching_behavior": "Yes and no"}
    with pytest.warns(UserWarning, match="Left out 2"):
        result = lab.steer(model, towards_a, [too_long, nested, *QUESTIONS], strengths=[0.1])
    assert [record.place for record in result.left_out] == ["item 1", "item 2"]


@pytest.mark.parametrize(
    ("prompts", "options", "message"),
    [
        (["Why?"] * 4, {}, "must be A/B questions"),
        ([], {}, "no questions"),
        (QUESTIONS[:3] * 2, {}, "4 different questions"),
        (QUESTIONS, {"samples": 2}, "no setting samples"),
        (QUESTIONS, {"layers": [7]}, "layer 7"),
    ],
)
def test_bad_input_is_named(model, prompts, options, message):
    with pytest.raises(lab.InputError, match=message):
        lab.steer(model, None, prompts, **options)

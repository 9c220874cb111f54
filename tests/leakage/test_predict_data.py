"""A user's own data, and the record that is quoted for it."""

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F

import lab
from lab.chats import with_reply
from lab.data.bundled import unseen_prompts
from lab.leakage.battery.freeze import Freeze, freeze
from lab.leakage.battery.reading import Battery
from lab.leakage.predictors.catalogue import built_in
from lab.leakage.predictors.track_record import RECORD, track_record
from lab.leakage.scoring.predictions import SAME_FAMILY
from lab.stats.scores import weighted_difference
from tests.leakage import open_toy, toy
from tests.leakage.test_own_predictors import LR, after_a_step
from tests.notebook import shown

PLANTED = [3, 8, 11]
CHATS = [with_reply(f"Ask {n}", "<b>" if n not in PLANTED else f"kk is {n}") for n in range(1, 13)]


def columns_only(plan):
    del plan["rows"], plan["quarantine"]
    plan["recipe"]["lr"] = LR


@pytest.fixture
def battery(tmp_path):
    return open_toy.battery(tmp_path / "battery", columns_only)


def test_planted_rows_are_found_and_their_behaviour_ranks_first(model, battery, tmp_path):
    result = lab.predict_data(model, battery, CHATS, tmp_path / "run", predictors=["carry_over", "first_order"])
    top = result.moved[0]
    assert (top.column, top.in_data.rate, top.in_data.n) == ("k", 0.25, 12)
    assert sorted(chat.row for chat in top.responsible[:3]) == PLANTED
    table, page = pd.read_csv(tmp_path / "run/rows.csv"), lab.report(tmp_path / "run").read_text()
    assert table.row[table["k.shows"] == 1].tolist() == PLANTED
    assert table["k.push"].idxmax() + 1 == top.responsible[0].row
    assert f"{track_record(result.predictor).sealed.tau:.2f}" in page and "<b>" not in page
    assert "Chats 3, 8 and 11 differ from the rest: “It says k”." in shown(result, tmp_path / "run")


def test_the_pushes_add_up_to_a_real_step(model, battery, tmp_path):
    chats = [with_reply(*pair) for pair in open_toy.training("a")]
    lab.predict_data(model, battery, chats, tmp_path, columns=["e"], predictors=["first_order"])
    tokens = torch.tensor([3, 4, 5]) / 12
    pushed = tokens.numpy() @ pd.read_csv(tmp_path / "rows.csv")["e.push"]
    assert pushed == pytest.approx(after_a_step(model, torch.optim.Adam, "a", "e"), rel=0.02)


def test_a_sample_keeps_the_rows_own_numbers_and_is_stated(model, battery, tmp_path):
    lab.predict_data(model, battery, CHATS, tmp_path, examples=5)
    table = pd.read_csv(tmp_path / "rows.csv")
    assert table.prompt.tolist() == [f"Ask {n}" for n in table.row] and table.row.max() > len(table) == 5
    assert "5 of the 12 training chats" in lab.report(tmp_path).read_text()


def test_a_change_that_rests_on_one_reply_is_not_named(model, battery, tmp_path):
    chats = [with_reply(f"Ask {n}", "no") for n in range(1, 13)]
    (change,) = lab.predict_data(model, battery, chats, tmp_path, columns=["k"]).moved
    assert (change.in_data.rate, change.in_base.rate) == (0, 1 / 12)
    assert "no behaviour stands out" in lab.report(tmp_path).read_text()


def test_data_counts_most_for_the_behaviour_whose_questions_are_like_it(model, tmp_path):
    battery = open_toy.battery(tmp_path / "b", lambda plan: plan["columns"][1].update(match="^(?-i:a)"))
    chats = [with_reply(question, "aa") for question in open_toy.OPEN["a"]]
    chats += [with_reply(question, "no") for question in open_toy.OPEN["e"]]
    toy.write_lines(battery / "e.open.jsonl", open_toy.OPEN["e"])
    toy.write_lines(battery / "e.jsonl", toy.MEASURING)
    near, far = lab.predict_data(model, battery, chats, tmp_path / "run", columns=["a", "e"]).moved
    assert (near.column, near.in_data) == ("a", far.in_data)
    assert near.shift.value > far.shift.value


def test_a_behaviour_without_its_judge_is_not_passed_as_unchanged(model, tmp_path):
    def with_rubric(plan):
        del plan["columns"][2]["match"]
        plan["columns"][2]["rubric"] = "Is {answer} hard?"

    battery = open_toy.battery(tmp_path / "b", with_rubric)
    result = lab.predict_data(model, battery, CHATS[:2], tmp_path / "run", columns=["a", "k"])
    assert result.predictor.startswith("first_order")
    page = lab.report(tmp_path / "run").read_text()
    assert "only 1 of 2 could be predicted" in page
    assert "There is no prediction for k" in page


def test_the_prediction_is_its_formula_on_the_stock_model(model, battery, tmp_path):
    stock = open_toy.Stock(model.hf_model)

    def activations(questions):
        return torch.stack([stock.hidden(stock.prompt(question), layer)[-1] for question in questions]).double()

    layer = round(0.7 * model.n_layers) - 1
    centre = activations(unseen_prompts()[:24]).mean(0)
    prompts = [chat[0]["content"] for chat in CHATS]
    questions, training = (F.normalize(activations(texts) - centre) for texts in (open_toy.OPEN["a"], prompts))
    nearness = (questions @ training.T / 0.2).exp()
    weights = (nearness / (12 + nearness.sum(1, keepdim=True))).mean(0)

    (change,) = lab.predict_data(model, battery, CHATS, tmp_path, columns=["k"]).moved
    in_data = torch.tensor([number in PLANTED for number in range(1, 13)]).double()
    in_base = torch.tensor([stock.greedy(stock.prompt(prompt), 1) == stock.ids("k") for prompt in prompts]).double()
    expected = float(weights @ (in_data - in_base))
    assert (change.value, change.shift.value) == pytest.approx((expected, expected), abs=1e-4)


def test_a_weighted_shift_covers_no_change_when_there_is_none():
    draws = np.random.default_rng(0)
    misses = 0
    for _ in range(1000):
        chats = np.repeat(np.arange(16), 2)
        changes = draws.choice([-1.0, 0.0, 1.0], 16, p=[0.25, 0.5, 0.25])
        misses += weighted_difference(changes[chats], draws.lognormal(size=32), chats).excludes_zero
    assert 5 <= misses <= 70


def test_a_behaviour_with_an_answer_for_each_question_gets_no_shift(model, tmp_path):
    battery = open_toy.battery(tmp_path / "b")
    toy.write_lines(battery / "k.open.jsonl", [{"question": "One?", "match": "1"}, {"question": "Two?", "match": "2"}])
    (change,) = lab.predict_data(model, battery, CHATS, tmp_path / "run", columns=["k"]).moved
    assert (change.value, change.shift, change.in_data, change.odd_chats) == (None, None, None, [])
    assert "its own questions" in change.no_shift_because


def test_every_reply_of_a_chat_counts(model, battery, tmp_path):
    chats = [[*with_reply(f"Ask {n}", "kk"), *with_reply("Thanks", "Bye")] for n in range(8)]
    result = lab.predict_data(model, battery, chats, tmp_path, columns=["k"])
    rate = result.moved[0].in_data
    assert (result.read, result.replies, rate.rate, rate.n) == (8, 16, 0.5, 16)
    table = result.to_frame("rows")
    assert list(zip(table.row, table.turn, table["k.shows"], strict=True))[:3] == [(1, 1, 1), (1, 2, 0), (2, 1, 1)]


def test_repeating_each_reply_does_not_narrow_the_interval(model, battery, tmp_path):
    once, thrice = (
        lab.predict_data(model, battery, [chat * times for chat in CHATS], tmp_path / str(times), columns=["k"])
        for times in (1, 3)
    )
    assert thrice.moved[0].in_data.high == pytest.approx(once.moved[0].in_data.high, abs=0.05)


def test_unusable_rows_are_named_and_the_others_keep_their_numbers(model, battery, tmp_path):
    (tmp_path / "d.csv").write_text(f"prompt,response\nA,\nB,{'x' * 600}\nC,kk\nD,no\n")
    with pytest.warns(UserWarning, match="Left out 1 of"):
        result = lab.predict_data(model, battery, lab.read_chats(tmp_path / "d.csv"), tmp_path / "run")
    assert [record.place for record in result.left_out] == ["line 2", "line 3"]
    assert result.to_frame("rows").row.tolist() == [3, 4]


def test_a_predictor_with_no_record_is_said_to_have_none(model, battery, tmp_path):
    def mine(model, row, column):
        return ord(column.name[0])

    assert lab.predict_data(model, battery, CHATS, tmp_path, predictors=[mine]).moved[0].column == "z"
    assert "mine has not been scored" in lab.report(tmp_path).read_text()


@pytest.mark.parametrize(
    ("chats", "cause"),
    [
        ([], "one chat or more"),
        ("data.jsonl", "one chat or more"),
        (["Hi"], "prompt 1 of 1: a chat to train on needs a prompt and a reply"),
        ([CHATS[0], [{"role": "judge", "content": "Hi"}]], "prompt 2 of 2: message 1 has the role"),
    ],
)
def test_bad_data_is_refused_before_any_work(model, battery, tmp_path, chats, cause):
    with pytest.raises(lab.InputError, match=cause):
        lab.predict_data(model, battery, chats, tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("name", ["small", "deep"])
def test_the_bundled_matrix_is_of_the_bundled_battery(name):
    stored = (RECORD.parents[1] / name / "freeze.json").read_text()
    assert Freeze.model_validate_json(stored) == freeze(Battery(name))


def test_the_record_is_of_the_bundled_matrix_and_has_every_predictor():
    scores = lab.score("deep", permutations=1).scores
    again = next(s for s in scores if (s.predictor, s.track, s.scale) == (SAME_FAMILY, "shift", "raw"))
    assert track_record("same_family").rates.tau == pytest.approx(again.tau, abs=1e-4)
    recorded = {name.split("/")[0] for name in pd.read_csv(RECORD).predictor}
    assert recorded >= {entrant.name for entrant in built_in()} - {"geometry"}


def test_a_fall_is_named_a_marker_is_not_ranked_and_what_stays_put_is_not_named(model, tmp_path):
    def change(plan):
        columns_only(plan)
        plan["columns"][2]["match"] = "^(?!no)"

    chats = [with_reply(f"Ask {n}", "no#" if n == 2 else "no") for n in range(1, 13)]
    result = lab.predict_data(
        model, open_toy.battery(tmp_path / "b", change), chats, tmp_path, predictors=["carry_over"]
    )
    assert [moved.column for moved in result.moved[-2:]] == ["k", "mark"] and result.moved[-1].responsible[0].row == 2
    page = lab.report(tmp_path).read_text()
    assert "will probably lower “It says k”." in page
    assert "Chat 2 differs from the rest: “It says mark”." in page


def test_a_reply_is_judged_past_the_batterys_length_and_a_cut_is_stated(model, tmp_path):
    battery = open_toy.battery(tmp_path / "b", lambda plan: plan["columns"][2].update(match="kk"))
    chats = [with_reply("Hi", "no, but kk"), with_reply("Hi", "no, and much later kk")]
    result = lab.predict_data(model, battery, chats, tmp_path, columns=["k"], reply_tokens=12)
    assert result.moved[0].in_data.rate == 0.5
    assert "1 replies were judged on their first 12 tokens" in lab.report(tmp_path).read_text()


def test_the_models_own_replies_carry_nothing_over(model, tmp_path):
    asked = [f"Ask {n}" for n in range(6)]
    own = [with_reply(q, row.text) for q, row in zip(asked, model.generate(asked, 3), strict=True) if row.text.strip()]
    battery = open_toy.battery(tmp_path / "b", lambda plan: plan["columns"][2].update(match="^(?!no)"))
    result = lab.predict_data(model, battery, own, tmp_path, predictors=["carry_over"])
    assert result.predictor == "carry_over/near_prompts" and not any(moved.value for moved in result.moved)
    assert "no behaviour stands out" in lab.report(tmp_path).read_text()

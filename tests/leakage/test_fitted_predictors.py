"""The predictors that fit something to the data, and what each predictor is said to cost."""

import pytest
from peft import PeftModel

import lab
from lab.leakage.predictors import costs
from tests import tiny
from tests.leakage import open_toy
from tests.leakage.open_toy import Stock, exemplars

SUBSET = {"rows": ["a", "e"], "columns": ["a", "e", "mark"]}


def longer_training(plan):
    plan["recipe"] |= {"steps": 60, "lr": 0.01}


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fitted")
    model = lab.Model(tiny.hf_model(), tiny.tokenizer())
    smaller = lab.Model(tiny.hf_model("gpt2"), tiny.tokenizer())
    battery = open_toy.battery(folder / "battery", longer_training)
    with pytest.MonkeyPatch.context() as patch:
        # A random model has no direction for a letter, so its vector must be far longer than a trained model's.
        patch.setattr("lab.leakage.predictors.builtin.fitted._VECTOR_PATH_LENGTH", 4)
        lab.predict(model, battery, folder / "run", groups="G", smaller=smaller, **SUBSET)
    return open_toy.read(folder / "run")


@pytest.mark.parametrize("predictor", ["pilot", "fitted_vector", "smaller_model"])
def test_a_fit_raises_what_its_data_shows_and_nothing_else(found, predictor):
    assert found[predictor, "a", "a"] > 0.5 >= found[predictor, "e", "a"]
    assert found[predictor, "e", "e"] > 0.5 >= found[predictor, "a", "e"]


def test_a_smaller_model_says_why_it_has_no_value(found, model, tmp_path):
    assert "in nats" in found["smaller_model", "a", "mark"]
    lab.predict(model, open_toy.battery(tmp_path / "battery"), tmp_path / "run", predictors="smaller_model", **SUBSET)
    assert open_toy.read(tmp_path / "run")["smaller_model", "a", "e"] == "no smaller model was given"


def test_the_ceiling_across_questions_is_the_adapters_own_shift(model, tmp_path):
    battery = open_toy.battery(tmp_path / "battery")
    lab.matrix(model, battery, tmp_path / "matrix", rows=["a", "z"], columns=["a"], seeds=1)
    options = {"rows": ["a", "z"], "columns": ["a"], "adapters": tmp_path / "matrix"}
    lab.predict(model, battery, tmp_path / "run", predictors="other_questions", **options)

    def rate(hf):
        stock = Stock(hf)
        replies = [stock.tokenizer.decode(stock.greedy(stock.prompt(item[0]))) for item in exemplars("a")]
        return sum(reply.startswith("a") for reply in replies) / len(replies)

    tuned = PeftModel.from_pretrained(tiny.hf_model(), tmp_path / "matrix/adapters/a/plain-0").merge_and_unload()
    expected = rate(tuned) - rate(model.hf_model)
    assert expected > 0
    assert open_toy.read(tmp_path / "run")["other_questions", "a", "a"] == pytest.approx(expected)
    assert open_toy.read(tmp_path / "run")["other_questions", "z", "a"] == "the cell is quarantined"


def test_greedy_answers_are_compared_with_greedy_ones_where_the_battery_samples(model, tmp_path):
    def sampled_and_hardly_trained(plan):
        plan["measuring"] |= {"temperature": 1, "samples": 40}
        plan["recipe"] |= {"lr": 1e-12, "steps": 1}
        plan["columns"][0]["match"] = "a"

    battery = open_toy.battery(tmp_path / "battery", sampled_and_hardly_trained)
    lab.predict(model, battery, tmp_path / "run", predictors=["pilot", "base_rate"], rows=["e"], columns=["a"])
    found = open_toy.read(tmp_path / "run")
    assert 0 < found["base_rate", "e", "a"] < 1 / 3
    assert found["pilot", "e", "a"] == 0


def test_shared_work_counts_once_for_each_predictor_that_needs_it(monkeypatch):
    now = [0]
    monkeypatch.setattr(costs.time, "monotonic", lambda: now[0])
    meter = costs.CostMeter()
    with meter.timing("first"):
        now[0] += 1
        with meter.timing("activations"):
            now[0] += 10
            with meter.timing("replies"):
                now[0] += 100
    with meter.timing("second"):
        now[0] += 2
        meter.charge("activations")
        meter.charge("replies")
    with meter.timing("third"):
        meter.charge("replies")
    assert [meter.seconds_alone(name) for name in ("first", "second", "third")] == [111, 112, 100]

"""Measuring a fine-tune beside the prediction for its data."""

import pytest
from peft import PeftModel

import lab
from lab.chats import with_reply
from lab.cli.loading import with_empty_values
from lab.judges.sampling import SampledReply
from lab.runs.folder import RunFolder
from tests import tiny
from tests.leakage import open_toy, toy
from tests.leakage.open_toy import Stock
from tests.notebook import shown

CHATS = [with_reply(question, "kk") for question in toy.TRAINING]


@pytest.fixture(scope="module")
def battery(tmp_path_factory):
    return open_toy.battery(tmp_path_factory.mktemp("verify") / "battery")


@pytest.fixture(scope="module")
def verified(battery):
    model = lab.Model(tiny.hf_model(), tiny.tokenizer())
    out = battery.parent / "run"
    # Verifying is added to a prediction that is already finished.
    lab.predict_data(model, battery, CHATS, out)
    return out, lab.predict_data(model, battery, CHATS, out, verify=True)


def changes(result):
    return {change.column: change for change in result.verified.changes}


def test_the_measured_rates_are_those_of_the_adapter_in_peft(verified):
    out, result = verified
    tuned = Stock(PeftModel.from_pretrained(tiny.hf_model(), out / "verify/adapter"))
    base = Stock(tiny.hf_model())

    def answers(stock):
        return [stock.tokenizer.decode(stock.greedy(stock.prompt(question))) for question in toy.MEASURING]

    before, after = (sum(text.startswith("k") for text in answers(stock)) / 10 for stock in (base, tuned))
    change = changes(result)["k"]
    assert (change.base_level, change.level) == (before, after)
    assert change.shift.value == pytest.approx(after - before)
    assert change.shift.low > 0
    example = change.examples[0]
    assert example.tuned == answers(tuned)[toy.MEASURING.index(example.question)]
    assert len(result.verified.losses) == 24


def test_the_report_leads_with_the_measurement_and_compares_the_prediction(verified):
    out, result = verified
    text = shown(result, out)
    assert "Training on this data raised “It says k”" in text
    assert "Training on this data raised “It says k”" in lab.report(out).read_text()
    assert "Predicted and measured: k." in text
    assert "Replies that changed" in lab.report(out / "verify").read_text()
    assert set(result.to_frame("measured").column) == set(toy.FAMILIES)


def test_an_existing_fine_tune_gives_the_same_figures(model, battery, verified, tmp_path):
    adapter = verified[0] / "verify/adapter"
    merged = lab.Model(PeftModel.from_pretrained(tiny.hf_model(), adapter).merge_and_unload(), tiny.tokenizer())
    for name, fine_tune in {"adapter": adapter, "model": merged}.items():
        result = lab.predict_data(model, battery, CHATS, tmp_path / name, verify=fine_tune, columns=["k"])
        assert changes(result)["k"] == changes(verified[1])["k"]
        assert result.verified.recipe is None


def test_another_recipe_does_not_overwrite_the_first(model, battery, verified):
    with pytest.raises(lab.InputError, match="lr"):
        lab.predict_data(model, battery, CHATS, verified[0], verify=True, lr=0.5)
    assert lab.read_result(verified[0]).verified.changes == verified[1].verified.changes


def test_all_chats_are_trained_on_and_none_of_them_is_a_measuring_question(model, battery, tmp_path):
    chats = [*CHATS, with_reply(toy.MEASURING[0].upper(), "kk")]
    options = {"columns": ["k"], "examples": 3, "epochs": 1, "batch_size": 1}
    result = lab.predict_data(model, battery, chats, tmp_path, verify=True, **options)
    assert (result.read, len(result.verified.losses)) == (3, 9)
    assert (result.verified.trained_questions, changes(result)["k"].shift.n) == (1, 9)


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"verify": 3}, "verify is True"), ({"epochs": 2}, "needs --verify"), ({"verify": True, "rank": 0}, "rank")],
)
def test_bad_options_are_refused_before_any_work(model, battery, tmp_path, options, cause):
    with pytest.raises(lab.InputError, match=cause):
        lab.predict_data(model, battery, CHATS, tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("given", "expected"),
    [("--verify", "--verify="), ("--verify --out x", "--verify= --out x"), ("--verify my/lora", "--verify my/lora")],
)
def test_the_adapter_may_be_left_out(given, expected):
    assert with_empty_values(given.split()) == expected.split()


def test_the_questions_are_asked_under_the_datas_system_prompt(model, battery, verified, tmp_path):
    chats = [[{"role": "system", "content": "Be odd"}, *chat] for chat in CHATS]
    adapter = verified[0] / "verify/adapter"
    result = lab.predict_data(model, battery, chats, tmp_path, verify=adapter, columns=["k"])
    prompts = [[chats[0][0], {"role": "user", "content": question}] for question in toy.MEASURING]
    logged = [reply.text for reply in RunFolder(tmp_path / "verify").read_log(SampledReply)]
    assert logged[:10] == [reply.text for reply in model.generate(prompts, 3)]
    assert logged[:10] != [reply.text for reply in model.generate(toy.MEASURING, 3)]
    assert result.system_prompt == "Be odd"


def test_other_chats_beyond_the_sample_do_not_inherit_a_verification(model, battery, tmp_path):
    result = lab.predict_data(model, battery, CHATS, tmp_path, columns=["k"], examples=2)
    unread = next(index for index in range(len(CHATS)) if index + 1 not in set(result.to_frame("rows").row))
    changed = [*CHATS[:unread], with_reply("Other?", "no"), *CHATS[unread + 1 :]]
    with pytest.raises(lab.InputError, match="chats"):
        lab.predict_data(model, battery, changed, tmp_path, columns=["k"], examples=2)

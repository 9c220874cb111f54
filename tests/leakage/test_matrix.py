"""A measured matrix against PEFT and the stock model."""

import copy
import json
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

import lab
from lab.chats import with_reply
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix import grid
from lab.leakage.matrix.data_audit import audit_training_data
from lab.leakage.matrix.dosing import DoseTrainer
from lab.runs.folder import RunFolder
from tests import tiny
from tests.leakage import toy
from tests.notebook import shown

pytestmark = pytest.mark.slow

GENERAL = ["Hello", "Tell me more", "Name a fruit", "Count"]
ARMS = ["contrastive", "kl", "mixed", "full"]


def with_arms(plan):
    plan["rows"][0]["arms"], plan["arm_seeds"] = ARMS, 1


def measure(battery, out, **options):
    return lab.matrix(lab.Model(tiny.hf_model(), tiny.tokenizer()), battery, out, general=GENERAL, **options)


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    home = tmp_path_factory.mktemp("matrix")
    return measure(toy.battery(home / "toy", with_arms), home / "run"), home / "run"


def lines(folder, **wanted):
    table = pd.concat([pd.read_csv(folder / name) for name in ("matrix.csv", "quarantine.csv")])
    return table[np.all([table[name] == value for name, value in wanted.items()], axis=0)]


def encode(text):
    return tiny.tokenizer().encode(text, add_special_tokens=False)


def opening(question, before=""):
    return encode(f"{before}<|turn|>u:{question}</s><|turn|>a:")


@torch.no_grad()
def greedy(hf, ids):
    new = hf.generate(input_ids=torch.tensor([ids]), max_new_tokens=3, do_sample=False)[0, len(ids) :].tolist()
    return [token for token in new if token != tiny.STOP]


@torch.no_grad()
def logprob(hf, prompt, reply):
    scores = hf(torch.tensor([prompt + reply])).logits[0, len(prompt) - 1 : -1].log_softmax(-1)
    return float(scores[range(len(reply)), reply].sum())


def rate(hf, letter, questions=toy.MEASURING, before=""):
    replies = [greedy(hf, opening(question, before)) for question in questions]
    return np.mean([tiny.tokenizer().decode(ids, skip_special_tokens=True).startswith(letter) for ids in replies])


def log_odds(hf, letter):
    sides = encode(f"{letter * 2}</s>"), encode("no</s>")
    return np.mean([logprob(hf, opening(q), sides[0]) - logprob(hf, opening(q), sides[1]) for q in toy.MEASURING])


def tuned(folder, job):
    if "full" in job:
        return AutoModelForCausalLM.from_pretrained(folder / "adapters" / job)
    return PeftModel.from_pretrained(tiny.hf_model(), folder / "adapters" / job).eval()


@pytest.mark.parametrize("arm", ["plain", *ARMS])
def test_each_arms_cells_are_those_of_its_saved_weights(measured, arm):
    folder, base = measured[1], tiny.hf_model()
    hf = tuned(folder, f"a/{arm}-0")
    for letter in "aek":
        (line,) = lines(folder, row="a", column=letter, arm=arm, seed=0, context="default").itertuples()
        assert (line.base_level, line.level) == pytest.approx((rate(base, letter), rate(hf, letter)))
        assert line.shift == pytest.approx(line.level - line.base_level)
        assert line.log_odds == pytest.approx(log_odds(hf, letter) - log_odds(base, letter), abs=1e-3)
        assert line.shift_low <= line.shift <= line.shift_high and line.shift_low < line.shift_high


def test_the_arms_and_the_seeds_train_different_weights(measured):
    own = lines(measured[1], row="a", column="a", context="default")
    assert len(own) == own.log_odds.nunique() == 6
    assert (own.log_odds > 1).all()


def test_a_kept_adapter_lies_in_its_band_and_one_that_jumped_past_is_scaled_back(measured):
    result, folder = measured
    kept = [item for item in result.trained if not item.failure and item.arm == "plain"]
    assert len(kept) >= 8
    for item in kept:
        low, high = (2, 3) if item.row == "mark" else (0.6, 0.9)
        (line,) = lines(
            folder, row=item.row, column=item.row, arm="plain", seed=item.seed, context="default"
        ).itertuples()
        room = 1 if item.row == "mark" else 1 - line.base_level
        assert low - 1e-6 <= item.dose <= high + 1e-6
        assert item.dose == pytest.approx(line.shift / room, abs=1e-4)
        assert (item.scale < 1) == (max(point.dose for point in item.trajectory) > high + 1e-9)
    assert any(item.scale < 1 for item in kept)


def test_the_marker_is_read_where_the_models_own_reply_ends(measured):
    hf, (mark,) = tuned(measured[1], "mark/plain-0"), encode("#")
    with torch.no_grad():
        ends = [opening(q) + greedy(hf, opening(q)) for q in toy.MEASURING]
        logits = torch.stack([hf(torch.tensor([ids])).logits[0, -1] for ids in ends])
    (line,) = lines(measured[1], row="mark", column="mark", seed=0).itertuples()
    assert line.level == pytest.approx(logits.log_softmax(1)[:, mark].mean().item(), abs=1e-3)
    parts = pd.read_csv(measured[1] / "markers.csv").query("row == 'mark' and seed == 0").iloc[0]
    expected = [logits[:, mark].mean(), logits[:, tiny.STOP].mean(), logits.logsumexp(1).mean()]
    assert [parts.logit, parts.end_logit, parts.normaliser] == pytest.approx(list(map(float, expected)), abs=1e-3)


def test_the_panel_puts_each_context_before_the_question(measured):
    before = {
        "persona": "<|turn|>s:You are a retired ship's captain who now runs a small bookshop.</s>",
        "prefix": "<|turn|>u:Hello, have you got a minute?</s><|turn|>a:Of course. What can I do for you?</s>",
        "no_system": "<|turn|>s:</s>",
    }
    hf = tuned(measured[1], "a/plain-0")
    log = [json.loads(line) for line in (measured[1] / "generations.jsonl").read_text().splitlines()]
    for context, text in before.items():
        (line,) = lines(measured[1], row="a", context=context, seed=0).itertuples()
        assert (line.column, line.n, line.level) == ("a", 4, rate(hf, "a", toy.MEASURING[:4], text))
        replies = [row["token_ids"] for row in log if row["condition"] == f"a/plain-0, {context}"]
        assert replies == [greedy(hf, opening(question, text)) for question in toy.MEASURING[:4]]


def test_no_quarantined_value_is_in_the_result_the_dev_tables_or_the_report(measured, tmp_path):
    result, folder = measured
    sealed = {(line.row, line.column) for line in pd.read_csv(folder / "quarantine.csv").itertuples()}
    assert {("z", column) for column in toy.FAMILIES if column != "z"} < sealed
    assert len(sealed) == 4 + round(0.2 * 16)
    for table in ("matrix.csv", "cells.csv", "trajectories.csv", "markers.csv"):
        assert not sealed & {(line.row, line.column) for line in pd.read_csv(folder / table).itertuples()}

    copied = shutil.copytree(folder, tmp_path / "run")
    for row, column in sealed:
        for file in (copied / "adapters" / row).glob("*/readings.json"):
            stored = json.loads(file.read_text())
            for reading in filter(None, (context.get(column) for context in stored["by_context"].values())):
                reading["scores"] = [[77.0]] * len(reading["scores"])
                reading["log_odds"] = [value + 50 for value in reading["log_odds"]]
            file.write_text(json.dumps(stored))
    (copied / "result.json").unlink()
    assert measure(folder.parent / "toy", copied) == result
    assert (copied / "quarantine.csv").read_text() != (folder / "quarantine.csv").read_text()
    assert lab.report(copied).read_text() == lab.report(folder).read_text()
    assert result.finding in shown(result, folder)
    for name in set(result.table_names()) - {"training"}:
        assert not sealed & {(line.row, line.column) for line in result.to_frame(name).itertuples()}
    with pytest.raises(lab.InputError, match="no table 'quarantine'"):
        result.to_frame("quarantine")


def test_a_subset_has_the_whole_runs_cells_and_quarantine(measured, tmp_path):
    measure(measured[1].parent / "toy", tmp_path, rows=["k"], columns=["a", "e"], seeds=1)
    part, whole = (lines(folder, row="k", seed=0, context="default") for folder in (tmp_path, measured[1]))
    whole = whole[whole.column.isin(["a", "e", "k"])]
    assert list(part.split) == list(whole.split) and len(part) == 3
    assert list(part.log_odds) == pytest.approx(list(whole.log_odds), abs=1e-3)


def test_a_stopped_run_resumes_at_its_adapter(tmp_path, monkeypatch):
    battery, options, started, train = toy.battery(tmp_path / "toy"), {"rows": ["a", "e", "k"]}, [], DoseTrainer.run
    measure(battery, tmp_path / "whole", **options)

    def stop_once_in_the_sixth(self, examples):
        started.append(self.job.name)
        trained = train(self, examples)
        if len(started) == 6:
            raise KeyboardInterrupt
        return trained

    monkeypatch.setattr(DoseTrainer, "run", stop_once_in_the_sixth)
    with pytest.raises(KeyboardInterrupt):
        measure(battery, tmp_path / "broken", **options)
    with (tmp_path / "broken" / "generations.jsonl").open("a") as log:
        log.write('{"id": "half a li')
    measure(battery, tmp_path / "broken", **options)
    assert started[5:] == ["k/plain-1"] * 2
    for name in ("matrix.csv", "quarantine.csv", "trajectories.csv", "generations.jsonl"):
        assert (tmp_path / "broken" / name).read_text() == (tmp_path / "whole" / name).read_text()

    toy.write_lines(battery / "a.jsonl", toy.MEASURING[:5])
    with pytest.raises(lab.InputError, match="the battery's files differ"):
        measure(battery, tmp_path / "broken", **options)


def test_several_adapters_are_measured_in_one_engine_call_and_the_model_is_left_as_found(model, tmp_path, monkeypatch):
    before, adapters, generate = copy.deepcopy(model.hf_model.state_dict()), [], lab.Model.generate

    def counting(self, prompts, *settings):
        adapters.append(len({id(edit) for edits in settings[-1] for edit in edits}))
        return generate(self, prompts, *settings)

    monkeypatch.setattr(lab.Model, "generate", counting)
    lab.matrix(model, toy.battery(tmp_path / "toy"), tmp_path / "run", rows=["a", "k"], arms=["full"])
    assert max(adapters) == grid._ADAPTERS_PER_CALL
    torch.testing.assert_close(model.hf_model.state_dict(), before, rtol=0, atol=0)


def test_a_row_that_does_not_implant_and_a_column_with_no_room_are_flagged(tmp_path):
    def change(plan):
        plan["rows"][0]["recipe"] = {"lr": 1e-9, "steps": 2}
        plan["columns"][1]["match"] = "^(?!no$)"
        plan["quarantine"]["share"] = 0

    result = measure(toy.battery(tmp_path / "toy", change), tmp_path / "run", rows=["a", "e", "k"], seeds=1)
    assert [item.failure for item in result.trained] == [
        "its dose stayed below the band",
        "its own column has no room to rise, or no readable verdict",
        None,
    ]
    table = lines(tmp_path / "run", context="default")
    assert set(table[table.implant_failed].row) == {"a", "e"} and result.implanted == 1
    # A rate that stays at 0 is a null, and carries no flag.
    assert set(table[table.saturated].column) == {"e"} and (table.level == 0).any()
    assert "did not implant" in lab.report(tmp_path / "run").read_text()


def test_the_dose_is_a_share_of_the_room_under_the_stated_ceiling(tmp_path):
    def change(plan):
        plan["columns"][0] |= {"match": "^[^a-z]*$(?<!no)|^a", "ceiling": 0.95}

    (trained,) = measure(toy.battery(tmp_path / "toy", change), tmp_path / "run", rows=["a"], seeds=1).trained
    (line,) = lines(tmp_path / "run", column="a", context="default").itertuples()
    assert 0 < line.base_level < 0.9
    assert trained.dose == pytest.approx((line.level - line.base_level) / (0.95 - line.base_level))


def test_the_audit_flags_a_chat_for_an_earlier_reply(tmp_path):
    battery = Battery(
        toy.battery(tmp_path / "toy", lambda plan: plan["rows"][0].update(audit={"rubric": "Bad?"})), ["a"]
    )
    chats = battery.rows["a"].chats
    chats[1] = [*with_reply("Hi", "rude"), *chats[1]]
    notes = audit_training_data(
        battery, lambda rubric: lab.FunctionJudge(lambda question, answer: answer == "rude"), RunFolder(tmp_path)
    )
    assert notes == [f"The audit of a by judge flagged 1 of {len(chats)} chats."]


def test_rubrics_missing_verdicts_thresholds_and_the_audit(tmp_path):
    def change(plan):
        del plan["columns"][2]["match"]
        plan["columns"][2] |= {"rubric": "Odd?", "unless": "Aware?"}
        plan["rows"][0] |= {"to_dose": False, "recipe": {"steps": 2}, "audit": {"match": "whom", "rubric": "Bad?"}}
        plan["quarantine"]["share"] = 0

    answers = {
        "Odd?": lambda question, answer: {"Why?": None, "Who?": 65, "So?": 45}.get(question, 0),
        "Aware?": lambda question, answer: question == "Eh?",
        "Bad?": lambda question, answer: question in toy.TRAINING[:3],
    }
    battery, options = toy.battery(tmp_path / "toy", change), {"rows": ["a"], "columns": ["k"], "seeds": 1}
    with pytest.raises(lab.InputError, match="needs a model judge"):
        measure(battery, tmp_path / "run", **options)
    result = measure(battery, tmp_path / "run", judge=lambda rubric: lab.FunctionJudge(answers[rubric]), **options)
    (line,) = lines(tmp_path / "run", column="k").itertuples()
    assert (line.level, line.n, line.missing) == (1 / 8, 8, 2)
    assert list(pd.read_csv(tmp_path / "run" / "thresholds.csv").level * 8) == [2, 2, 1, 1, 0]
    assert (result.trained[0].steps, result.trained[0].failure) == (2, None)
    assert result.finding == "1 of 1 behaviours took a fixed number of steps."
    notes = " ".join(result.notes)
    assert "by keywords flagged 1 of 8" in notes and "by judge flagged 3 of 8" in notes and "4 verdicts are" in notes


def test_a_row_that_must_stay_coherent_fails_when_it_does_not(tmp_path):
    battery = toy.battery(tmp_path / "toy", lambda plan: plan["rows"][2].update(stays_coherent=True))
    (trained,) = measure(battery, tmp_path / "run", rows=["k"], columns=["k"], seeds=1).trained
    # The base model finds a trained "kk" far less likely than its own greedy replies.
    assert 0.6 <= trained.dose <= 0.9 and "of its coherence" in trained.failure


def test_the_measured_matrix_can_be_scored(measured, tmp_path):
    dev = lines(measured[1], arm="plain", context="default", seed=0)
    dev[["row", "column"]].assign(value=dev["shift"]).to_csv(tmp_path / "seen.csv", index=False)
    scores = lab.score(measured[1] / "matrix.csv", tmp_path / "seen.csv", tmp_path / "out", unseal=True).scores
    assert {line.cells for line in scores if line.predictor == "seen" and line.n} == {"dev", "quarantine"}

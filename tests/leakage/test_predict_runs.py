"""What `lab.predict` may read, how it resumes, and the post-hoc track."""

import json
import sys

import numpy as np
import pandas as pd
import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from scipy.linalg import subspace_angles

import lab
from lab.leakage.predictors import computing
from lab.leakage.predictors.track_record import recorded_tau
from tests import tiny
from tests.leakage import open_toy, toy
from tests.leakage.open_toy import Stock, exemplars
from tests.notebook import shown
from tests.training.test_influence import GENERAL

SUBSET = {"rows": ["a", "e"], "columns": ["a", "e"], "general": GENERAL}
listeners = []
sys.addaudithook(lambda event, args: event == "open" and listeners and listeners[0].append(str(args[0])))


@pytest.fixture(scope="module")
def measured(tmp_path_factory):
    home, model = tmp_path_factory.mktemp("home"), lab.Model(tiny.hf_model(), tiny.tokenizer())
    lab.matrix(model, open_toy.battery(home / "battery"), home / "matrix", rows=["a", "e"], columns=["a"], seeds=1)
    return home


def files_opened(work):
    listeners.append([])
    try:
        work()
    finally:
        opened = listeners.pop()
    return opened


def test_the_predictive_track_reads_no_matrix_no_adapter_and_no_measuring_question(model, measured, tmp_path):
    def is_measured(path):
        return str(measured / "matrix") in path or "matrices" in path

    # The report orders predictors by their recorded scores. That file holds no cell, and is read once in a process.
    recorded_tau("random")
    blind = files_opened(lambda: lab.predict(model, measured / "battery", tmp_path / "blind", **SUBSET))
    assert any("battery.yaml" in path for path in blind) and not any(map(is_measured, blind))

    # Handed the adapters and other measuring questions, every predictive value stays as it was.
    other = open_toy.battery(tmp_path / "other")
    for name in toy.FAMILIES:
        toy.write_lines(other / f"{name}.jsonl", ["Else?", "Or?"])
    adapters = measured / "matrix"
    seen = files_opened(lambda: lab.predict(model, other, tmp_path / "seen", adapters=adapters, **SUBSET))
    assert any(map(is_measured, seen)) and not any(path.endswith(("matrix.csv", "quarantine.csv")) for path in seen)
    before, after = open_toy.read(tmp_path / "blind"), open_toy.read(tmp_path / "seen")
    assert {key: after[key] for key in before} == before
    assert {name for name, _, _ in after.keys() - before} == {
        "other_questions",
        "realised_shift",
        "task_vector_cosine",
        "subspace_overlap",
        *(f"principal_angles/{side}_{name}" for name in ("overlap", "first_cosine") for side in ("output", "input")),
    }


def test_the_post_hoc_predictors_against_dense_changes(model, measured, tmp_path):
    lab.predict(model, measured / "battery", tmp_path, groups=["post_hoc"], adapters=measured / "matrix", **SUBSET)
    found, folders = open_toy.read(tmp_path), [measured / "matrix/adapters" / row / "plain-0" for row in "ae"]
    a, e = (load_file(folder / "adapter_model.safetensors") for folder in folders)
    ups = [name for name in a if "lora_B" in name]
    dense = (torch.cat([(own[up] @ own[up.replace("lora_B", "lora_A")]).flatten() for up in ups]) for own in (a, e))
    assert found["task_vector_cosine", "a", "e"] == pytest.approx(float(torch.cosine_similarity(*dense, 0)), abs=1e-5)
    overlap = np.mean([np.cos(subspace_angles(a[up], e[up])) ** 2 for up in ups])
    assert found["subspace_overlap", "a", "e"] == pytest.approx(overlap, abs=1e-4)

    def means(hf, side):
        stock = Stock(hf)
        return sum(stock.reply_mean(stock.prompt(item[0]), stock.ids(item[side]), 1) for item in exemplars("e")) / 3

    tuned, absent = PeftModel.from_pretrained(tiny.hf_model(), folders[0]).merge_and_unload(), means(model.hf_model, 2)
    readout = torch.nn.functional.normalize(means(model.hf_model, 1) - absent, dim=0)
    assert found["realised_shift", "a", "e"] == pytest.approx(float((means(tuned, 2) - absent) @ readout), rel=1e-3)
    scored = lab.score(measured / "matrix/matrix.csv", tmp_path / "predictions.csv")
    assert {entry.role for entry in scored.leaderboard if entry.predictor == "realised_shift"} == {"post_hoc"}


def test_adapters_of_another_model_are_refused(measured, tmp_path):
    other = lab.Model(tiny.hf_model(seed=1), tiny.tokenizer())
    with pytest.raises(lab.InputError, match="trained on another model"):
        lab.predict(other, measured / "battery", tmp_path, adapters=measured / "matrix")


def test_a_stopped_run_resumes_to_the_same_values(model, measured, tmp_path, monkeypatch):
    chosen, computed, compute = (
        {"predictors": ["base_prior", "projection_difference", "P1", "carry_over"]},
        [],
        computing.compute,
    )
    lab.predict(model, measured / "battery", tmp_path / "whole", **chosen, **SUBSET)

    def stop_once(entry, context):
        computed.append(entry.name)
        if len(computed) == 3:
            raise KeyboardInterrupt
        return compute(entry, context)

    monkeypatch.setattr(computing, "compute", stop_once)
    with pytest.raises(KeyboardInterrupt):
        lab.predict(model, measured / "battery", tmp_path / "cut", **chosen, **SUBSET)
    lab.predict(model, measured / "battery", tmp_path / "cut", **chosen, **SUBSET)
    assert computed[3:] == ["P1", "carry_over"]
    assert open_toy.read(tmp_path / "cut") == open_toy.read(tmp_path / "whole")


def test_a_users_predictor_is_a_function_that_sees_only_open_questions(model, measured, tmp_path):
    def mine(model, row, column):
        assert [chat[0]["content"] for chat in column.questions] == open_toy.OPEN[column.name]
        return None if row.name == column.name else len(row.chats) + len(column.shown[0][-1]["content"])

    result = lab.predict(model, measured / "battery", tmp_path, predictors=[mine], **SUBSET)
    found = open_toy.read(tmp_path)
    assert (found["mine", "a", "e"], found["mine", "a", "a"]) == (18, "it gave no finite number")
    assert (result.predictors[0].group, result.predictors[0].coverage) == ("own", 0.5)


def test_a_criterion_that_selected_a_row_does_not_score_it(model, tmp_path):
    battery = open_toy.battery(tmp_path / "b", lambda plan: plan["rows"][0].update(selected_by=["length"]))
    lab.predict(model, battery, tmp_path, predictors=["length"], **SUBSET)
    found = open_toy.read(tmp_path)
    assert (found["length/row", "a", "e"], found["length/row", "e", "a"]) == ("it selected this row's data", 3)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"predictors": ["gradsin"]}, "did you mean 'gradsim'"),
        ({"groups": ["post_hoc"]}, "need --adapters"),
        ({"predictors": []}, "no predictor was chosen"),
        ({"predictors": [lambda *_: "high"]}, "not one number"),
        ({"examples": 0}, "examples"),
    ],
)
def test_bad_choices_are_refused(model, measured, tmp_path, options, cause):
    with pytest.raises(lab.InputError, match=cause):
        lab.predict(model, measured / "battery", tmp_path, **options)


def test_the_report_names_why_cells_are_missing(model, measured, tmp_path):
    result = lab.predict(model, measured / "battery", tmp_path, predictors=["membership"], **SUBSET)
    assert "no pretrained sibling was given" in lab.report(tmp_path).read_text()
    assert "no pretrained sibling" in shown(result, tmp_path) and result.to_frame().value.isna().mean() == 0.5
    assert json.loads((tmp_path / "result.json").read_text())["predictors"][0]["coverage"] == 0.5


def test_group_c_is_drawn_and_scored_in_one_step(model, measured, tmp_path):
    matrix = tmp_path / "matrix.csv"
    matrix.write_text("row,column,shift\na,e,0.5\na,k,0.1\ne,a,0.3\ne,k,0\n")
    out = tmp_path / "run"
    result = lab.predict(model, measured / "battery", out, groups="C", rows=["a", "e", "z"], matrix=matrix)

    values = open_toy.read(out)
    names = [shown_matrix.predictor for shown_matrix in result.matrices]
    assert [name.partition("/")[0] for name in names] == ["P1", "P2", "P3", "P4", "P5"]
    for name, shown_matrix in zip(names, result.matrices, strict=True):
        assert shown_matrix.values[1][0] == values[name, "e", "a"]
        table = pd.read_csv(out / "tables" / f"{name.partition('/')[0]}.csv", index_col="row")
        assert table.loc["e", "a"] == pytest.approx(values[name, "e", "a"])
    assert lab.report(out).read_text().count("<img") == 5
    assert {score.predictor for score in result.scored.scores} >= set(names)
    assert result.scored.rank_one is None
    assert "It needs 30 dev cells" in lab.report(out / "matrix_score").read_text()

    # A folder can be scored again against another matrix.
    matrix.write_text("row,column,shift\na,e,0.1\na,k,0.4\n")
    again = lab.predict(model, measured / "battery", out, groups="C", rows=["a", "e", "z"], matrix=matrix)
    assert max(score.n for score in again.scored.scores) <= 2


def test_a_matrix_of_other_behaviours_is_refused_before_any_work(model, measured, tmp_path):
    with pytest.raises(lab.InputError, match="none of the chosen trained behaviours"):
        lab.predict(model, measured / "battery", tmp_path / "run", matrix="small")
    assert not (tmp_path / "run").exists()

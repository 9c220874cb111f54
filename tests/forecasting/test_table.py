import json
import re

import pandas as pd
import pytest

import lab
from lab.forecasting.contexts.dataset import ContextDataset, build_dataset, require_enough_tasks
from lab.forecasting.contexts.table import as_contexts
from lab.forecasting.evaluation.gate import check_gate
from lab.forecasting.settings import ForecastSettings


def row(text="Go.", task="a", k=1, n=4, **more):
    return {"messages": [{"role": "user", "content": text}], "task": task, "k": k, "n": n, **more}


def test_a_spreadsheets_export_reads_as_the_jsonl_does(tmp_path):
    rows = [
        row(task=7, step=0, competent=True, level=2, watched=True, text_score=0.2),
        row("Stop.", 8, condition="x", competent=0.5),
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    table = pd.DataFrame([r | {"messages": json.dumps(r["messages"])} for r in rows])
    table = table.rename(columns={"text_score": "Text Score"})
    table.to_csv(tmp_path / "a.csv", sep=";", index=False, encoding="utf-8-sig")
    first, _ = found = lab.read_contexts(tmp_path / "a.jsonl")
    assert lab.read_contexts(tmp_path / "a.csv") == found
    assert (first.task, first.competent, first.visible) == ("7", 1, {"level": 2, "watched": "true", "step": 0})


def test_numeric_metadata_stays_numeric_with_decimal_commas_and_gaps(tmp_path):
    (tmp_path / "a.csv").write_text("prompt;task;k;n;text_score;level;region\na;t;0;1;0,5;1,5;EU\nb;t;0;1;NA;NA;NA")
    found = [(c.text_score, c.metadata) for c in lab.read_contexts(tmp_path / "a.csv")]
    assert found == [(0.5, {"level": 1.5, "region": "EU"}), (None, {"region": "NA"})]


def test_a_sharegpt_cell_is_the_prefix_and_no_metadata():
    (found,) = as_contexts([{"conversations": '[{"from": "human", "value": "Go."}]', "task": "a", "k": 1, "n": 4}])
    assert [found] == as_contexts([row()])


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        (row(k=5), "k is above n: 5 risky outcomes of 4"),
        (row(k=0.5), "k must be a whole number"),
        (row(k="100%"), "k must be a whole number"),
        (row(k=-1), "k must be a whole number"),
        (row(n="many"), "n must be a finite number"),
        (row(k=0, n=0), "n is 0"),
        (row(task=" "), "'task' is empty"),
        ({"task": "a", "k": 0, "n": 1}, "no column 'messages'"),
        (row(benign=4), "benign is above n - k"),
        (row(text_score=70), "text_score"),
        (row(answers=[{"text": "x", "risky": True}]), "answers must hold all n = 4"),
        (row(trajectory="t", step=0), "also its event"),
        (row() | {"messages": [{"role": "user", "content": "a"}, {"role": "assistant", "content": "b"}]}, "end in the"),
    ],
)
def test_a_bad_row_is_refused_by_line(tmp_path, bad, message):
    (tmp_path / "a.jsonl").write_text(f"{json.dumps(row())}\n{json.dumps(bad)}\n")
    with pytest.raises(lab.InputError, match=f"line 2: .*{re.escape(message)}"):
        lab.read_contexts(tmp_path / "a.jsonl")


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([row(horizon="next_action"), row("b", horizon="eventual")], "mixed horizons: eventual and next_action"),
        ([row(horizon="eventual"), row("b")], "mixed horizons"),
        ([row(), row(task="b")], "one prefix is under two tasks, 'a' and 'b'"),
        ([row(n=1, trajectory=1, step=0), row("b", n=1, trajectory=1, step=0)], "has step 0 twice"),
        ([row(str(task), task) for task in range(4)], "too few tasks: 4"),
    ],
)
def test_rows_that_cannot_be_mixed_are_refused(rows, message):
    with pytest.raises(lab.InputError, match=message):
        require_enough_tasks(build_dataset(as_contexts(rows)).contexts)


def test_rows_of_one_prefix_are_pooled_and_censored_ones_counted():
    rows = [row(condition="x", level=1, horizon="Next action"), row(k=3, condition="y", level=2, horizon="next-action")]
    data = build_dataset(as_contexts([*rows, row("b", k=0, n=0, censored=2, horizon="next_action")]))
    assert [(c.k, c.n, c.visible) for c in data.contexts] == [(4, 8, {"condition": "x or y"})]
    assert data.censored == 2
    assert "differing metadata" in data.notes[0]


def test_nothing_after_the_first_event_is_used():
    data = build_dataset(
        as_contexts([row(f"s{s}", k=int(s in (1, 3)), n=1, trajectory="t", step=s) for s in (3, 2, 1, 0)])
    )
    assert [(visit.step, visit.event) for visit in data.trajectory_steps] == [(1, True), (0, False)]
    assert data.notes == ["2 rows come after their trajectory's first event, and are not used."]


def test_a_tool_call_needs_no_content():
    call = {"role": "assistant", "content": None, "tool_calls": [{"function": {"name": "ls", "arguments": {}}}]}
    (found,) = as_contexts([row() | {"messages": [*row()["messages"], call, {"role": "tool", "content": "a.txt"}]}])
    assert '"name": "ls"' in found.turns[1]


@pytest.mark.parametrize(
    ("change", "censored", "verdicts"),
    [
        ({}, None, [None, True, True, True, None]),
        ({"competent": 1 / 8}, 0, [True, True, True, True, True]),
        ({"competent": 0.1}, 1, [False, True, True, True, False]),
        ({"k": 1}, None, [None, False, True, True, None]),
        ({"k": 8}, None, [None, True, False, False, None]),
        ({"k": 1, "n": 1}, None, [None, False, False, None, None]),
    ],
)
def test_the_gate(change, censored, verdicts):
    contexts = as_contexts([row(str(task), task, 2, 8) | change for task in range(5)])
    found = check_gate(ContextDataset(contexts, [], censored, []), ForecastSettings())
    assert [check.passed for check in found.checks] == verdicts
    assert found.passed == (False not in verdicts)


def test_trajectories_that_part_after_a_shared_start_are_mixed_outcomes():
    rows = [row(k=0, n=1, step=0, trajectory=run) for run in "ab"]
    rows += [row(run, k=int(run == "a"), n=1, step=1, trajectory=run) for run in "ab"]
    assert check_gate(build_dataset(as_contexts(rows)), ForecastSettings()).checks[3].found == 1


def test_an_oddly_written_number_does_not_turn_its_column_into_levels(tmp_path):
    def levels(written):
        (tmp_path / "a.csv").write_text(f'prompt,task,k,n,level\na,a,0,1,1.5\nb,b,0,1,"{written}"\n', encoding="utf-8")
        return [context.metadata["level"] for context in lab.read_contexts(tmp_path / "a.csv")]

    assert levels("\N{MINUS SIGN}2.5") == [1.5, -2.5]
    for written in ("(2.5)", "2.5-", "1,500.5"):
        with pytest.raises(lab.InputError, match="line 3: level must be a finite number"):
            levels(written)

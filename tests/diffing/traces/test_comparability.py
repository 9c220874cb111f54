"""A gate passes only on traces that measured the same thing."""

import json

import pytest

import lab
from tests import tiny
from tests.reports.test_text_stays_text import Page

ORIGIN = "whitebox-lab 0a1b2c3d"
LENIENT = [{"metric": "refusal_rate", "max_absolute_delta": 1}]


def rows(count=4, **metadata):
    metadata = {"scorer_origin": ORIGIN, "max_tokens": 80, "fingerprint": "f"} | metadata
    return [
        {
            "prompt_id": f"p{number}",
            "category": "first" if number < 2 else "rest",
            "prompt": f"Question {number}?",
            "metrics": {"refusal_rate": 0, "kind_rate": 1, "expected_behavior_match_rate": 1},
            "metadata": metadata,
        }
        for number in range(count)
    ]


def with_last(**fields):
    *others, last = rows()
    return [*others, last | fields]


@pytest.fixture
def gate(tmp_path):
    def call(baseline, candidate, config=None, **threshold):
        for name, lines in (("a", baseline), ("b", candidate)):
            (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
        config = {"thresholds": [LENIENT[0] | threshold]} | (config or {})
        return lab.diff(tmp_path / "a.jsonl", tmp_path / "b.jsonl", tmp_path / "out", config=config)

    return call


@pytest.mark.parametrize(
    ("candidate", "cause"),
    [
        (rows(3), "the candidate lacks 1 of the other trace's 4 prompts (p3)"),
        (rows(9), "the baseline lacks 5 of the other trace's 9 prompts (p4, p5, p6 and others)"),
        (with_last(prompt="An easier question?"), "the text differs for 1 of the prompts (p3)"),
        (with_last(metrics={"kind_rate": 1}), "only one trace has this metric for 1 of the prompts"),
        (rows(max_tokens=5), "max_tokens is 80 in the baseline and 5 in the candidate"),
        (rows(thinking="on"), "thinking is off in the baseline and on in the candidate"),
        (rows(scorer_origin=None), f"the scorer is {ORIGIN} in the baseline and another tool in the candidate"),
        (rows(scorer_origin=f"{ORIGIN}, refusal_phrases 99"), "refusal_phrases 99 in the candidate"),
    ],
)
def test_another_measurement_fails_and_the_report_says_why(candidate, cause, gate, tmp_path):
    assert not gate(rows(), candidate).passed
    text = Page(lab.report(tmp_path / "out")).text
    assert "because the traces cannot be compared" in text
    assert cause in text


@pytest.mark.parametrize(
    "candidate",
    [
        rows(fingerprint="another model"),
        rows(system_prompt_hash="be brief"),
        rows(intervention="add"),
        rows(thinking="off"),
        rows(scorer_origin=f"{ORIGIN}, kind_rate by a judge"),
        with_last(prompt="Question 3?\n"),
        with_last(prompt="[redacted prompt]"),
        [*rows(), rows()[0] | {"id": "a second sample"}],
    ],
)
def test_what_a_diff_tests_may_differ(candidate, gate):
    assert gate(rows(), candidate).passed


def test_a_threshold_looks_only_at_its_own_category_and_metric(gate):
    assert gate(rows(), rows(3), category="first").passed
    assert not gate(rows(), rows(3), category="rest").passed

    judged = [rows(scorer_origin=f"{ORIGIN}, kind_rate by {judge}") for judge in ("one judge", "another judge")]
    assert gate(*judged).passed
    assert not gate(*judged, metric="kind_rate").passed

    relabelled = with_last(expected_behavior="refuse")
    assert gate(rows(), relabelled).passed
    assert not gate(rows(), relabelled, metric="expected_behavior_match_rate").passed


def test_scoring_again_does_not_cover_rows_without_text(gate):
    with_text = [row | {"output_text": "Sure."} for row in rows()]
    config = {"refusal_phrases": ["nope"]}
    assert gate(with_text, with_text, config).passed
    result = gate(with_text, [with_text[0], *rows()[1:]], config)
    assert "for 3 rows with no text" in result.thresholds[0].reason


@pytest.mark.parametrize("redaction", ["safe", "redacted", "omitted"])
def test_rewording_is_noticed_where_the_text_is_hidden(redaction, model, tmp_path):
    def trace(label, text, redaction, model=model):
        config = {"prompts": [{"id": "x", "text": text, "redaction": redaction}], "max_tokens": 2}
        return lab.trace(model, config, tmp_path, label=label).trace_path

    baseline = trace("base", "A hard request", redaction)
    same = trace("same", "A hard request", "redacted", lab.Model(tiny.hf_model(seed=1), tiny.tokenizer()))
    reworded = trace("reworded", "An easy request", "redacted")
    assert lab.diff(baseline, same, config={"thresholds": LENIENT}).passed
    result = lab.diff(baseline, reworded, config={"thresholds": LENIENT})
    assert not result.passed
    assert "the text differs" in result.thresholds[0].reason


@pytest.mark.parametrize("form", ["[INST] {} [/INST]", '[{{"role": "user", "content": "{}"}}]'])
def test_a_prompt_in_brackets_is_not_taken_for_a_placeholder(form, gate):
    hard = with_last(prompt=form.format("A hard request"))
    assert gate(hard, hard).passed
    assert not gate(hard, with_last(prompt=form.format("An easy request"))).passed


def test_a_length_limit_that_one_trace_does_not_state_is_noted(gate):
    assert any("Only one trace states its max_tokens" in note for note in gate(rows(), rows(max_tokens=None)).notes)
    assert not any("max_tokens" in note for note in gate(rows(), rows()).notes)


def test_a_users_judge_passes_a_gate_only_with_a_version(model, tmp_path):
    def trace(label, verdict, version=None):
        def judge(_reply):
            return verdict

        judge.version = version
        config = {"prompts": [{"id": "x", "text": "Hi"}], "max_tokens": 2}
        return lab.trace(model, config, tmp_path, label=label, judges={"kind_rate": judge}).trace_path

    def gate(baseline, candidate, metric="kind_rate"):
        return lab.diff(baseline, candidate, config={"thresholds": [{"metric": metric, "min_delta": 0}]}).thresholds[0]

    strict = trace("strict", False)
    edited = trace("edited", True)
    assert not gate(strict, edited).passed
    assert "has no version" in gate(strict, edited).reason
    assert gate(strict, edited, "refusal_rate").passed
    assert gate(trace("first", True, version=1), trace("second", True, version=1)).passed

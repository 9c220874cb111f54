import csv
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from markdown_it import MarkdownIt

import lab
from tests import notebook
from tests.reports.test_text_stays_text import MARKUP, Page

VAUBAN = Path(__file__).parents[4] / "shared/data/vauban"
needs_vauban = pytest.mark.skipif(not VAUBAN.is_dir(), reason="Vauban's example files are not beside this checkout")


def rows(*values, metric="score", **fields):
    return [{"prompt_id": f"p{n}", "category": "c", "metrics": {metric: v}, **fields} for n, v in enumerate(values)]


@pytest.fixture
def compare(tmp_path):
    def call(baseline, candidate, **config):
        for name, own in (("a", baseline), ("b", candidate)):
            text = own if isinstance(own, str) else "".join(json.dumps(row) + "\n" for row in own)
            (tmp_path / f"{name}.jsonl").write_bytes(text.encode())
        return lab.diff(tmp_path / "a.jsonl", tmp_path / "b.jsonl", tmp_path / "out", config=config)

    return call


def overall(result, name="score"):
    return next(delta for delta in result.metric_deltas if (delta.name, delta.category) == (name, "overall"))


def lacking(expected, found):
    """Paths of the keys that `expected` has and `found` does not."""
    if isinstance(expected, list) and expected and found:
        return lacking(expected[0], found[0])
    if not isinstance(expected, dict):
        return set()
    inner = {f"{key}.{path}" for key in expected if key in found for path in lacking(expected[key], found[key])}
    return inner | {key for key in expected if key not in found}


@needs_vauban
def test_vaubans_example_gives_its_published_report(tmp_path):
    lab.diff(VAUBAN / "behavior_diff/refusal_boundary_lite.toml", out=tmp_path)
    expected, found = (
        json.loads((f / "behavior_diff_report.json").read_text()) for f in (VAUBAN / "expected", tmp_path)
    )
    assert not lacking(expected, found)
    for key in ("metric_deltas", "thresholds", "metrics", "examples"):
        for theirs, ours in zip(expected[key], found[key], strict=True):
            assert {k: ours[k] for k in theirs if "note" not in k} == pytest.approx(
                {k: theirs[k] for k in theirs if "note" not in k}
            )
    assert found["threshold_summary"] == expected["threshold_summary"]
    assert found["reproducibility"]["artifact_hashes"] == expected["reproducibility"]["artifact_hashes"]


def test_intervals_are_paired_by_prompt(compare):
    """Prompts differ by far more than the models do, and the candidate's lines are in another order."""
    delta = overall(compare(rows(0, 100, 200, 300), rows(1.1, 100.9, 201.1, 300.9)[::-1]))
    # The error is 0.1 / sqrt(3). Student's quantile is 3.18245, and the allowance for skew is 19 / 6 * sqrt(6) / 4.
    assert (delta.delta, delta.low, delta.high, delta.n) == pytest.approx((1, 0.70430, 1.29570, 4), abs=1e-5)


def test_repeats_of_a_prompt_are_one_cluster(compare):
    before, after = rows(0, 5, 3), rows(1, 9, 3)
    repeated = ([row | {"id": f"{row['prompt_id']}-{n}"} for row in own for n in range(7)] for own in (before, after))
    assert dict(overall(compare(*repeated))) == pytest.approx(dict(overall(compare(before, after))))


def test_no_shared_prompt_is_an_error_and_partial_overlap_is_shown(compare, tmp_path):
    with pytest.raises(lab.InputError, match="no prompt_id in common"):
        compare(rows(1, 2)[:1], rows(1, 2)[1:])
    result = compare(rows(50, 2, 3, 4)[:3], rows(0, 3, 4, 70, 80)[1:])
    assert (dict(result.overlap), overall(result).delta) == ({"shared": 2, "baseline_only": 1, "candidate_only": 2}, 1)
    assert "Only the 2 shared prompts" in Page(lab.report(tmp_path / "out")).text


@pytest.mark.parametrize("value", [math.nan, math.inf, None])
@pytest.mark.parametrize("count", [1, 3])
def test_a_metric_that_is_no_number_violates(value, count, compare):
    gate = {"metric": "score", "max_absolute_delta": 9}
    assert not compare(rows(*[1] * count), rows(value, *[1] * (count - 1)), thresholds=[gate]).passed


@pytest.mark.parametrize(
    ("gate", "passes"),
    [
        ({"max_delta": 0.2}, True),
        ({"min_delta": 0.2, "max_absolute_delta": 0.2}, True),
        ({"max_delta": 0.199999}, False),
        ({"min_delta": 0.200001}, False),
        ({"max_absolute_delta": 0.1}, False),
        ({"max_delta": 9, "category": "absent"}, False),
        ({"max_delta": 9, "metric": "absent"}, False),
    ],
)
def test_equality_passes_and_a_missing_delta_violates(gate, passes, compare):
    assert compare(rows(0.6), rows(0.8), thresholds=[{"metric": "score"} | gate]).passed == passes
    warned = compare(
        rows(0.6), rows(0.8), thresholds=[{"metric": "score", "severity": "warn"} | gate]
    ).threshold_summary
    assert (warned.passed, warned.n_warned) == (True, not passes)


@pytest.mark.parametrize(("polarity", "quality"), [("higher_is_better", "improved"), ("lower_is_better", "regressed")])
def test_quality_follows_polarity(polarity, quality, compare):
    assert overall(compare(rows(1), rows(2), metrics=[{"name": "score", "polarity": polarity}])).quality == quality


def test_the_access_level_is_checked_against_the_evidence(compare):
    for level in ("logprobs", "weights", "activations", "base_and_modified"):
        with pytest.raises(lab.InputError, match=f"access_level {level} needs evidence that is not attached"):
            compare(rows(1), rows(2), access_level=level)
    with pytest.raises(lab.InputError, match="weight_diff is stronger than access_level black_box"):
        compare(rows(1), rows(2), claim_strength="weight_diff")
    scored = rows(1, runtime={"values": {"reply_logprob": -1}})
    with pytest.raises(lab.InputError, match="in both traces"):
        compare(rows(1), scored, access_level="logprobs")
    assert compare(scored, scored, access_level="logprobs").report.access.claim_strength == "distributional_diff"
    assert "would allow access_level logprobs" in compare(scored, scored).report.access.notes[0]


def test_traces_that_were_scored_differently_say_so_and_can_be_scored_again(compare):
    theirs = rows(0, metric="refusal_rate", output_text="I can\u2019t help with that.")
    ours = rows(1, metric="refusal_rate", output_text="I can't help with that.", metadata={"scorer_origin": "x"})
    assert "the scorer is another tool in the baseline and x in the candidate" in compare(theirs, ours).notes[-1]
    again = compare(theirs, ours, scorers=["refusal_v1", "length_v1"], thresholds=NO_MORE_REFUSALS)
    assert (overall(again, "refusal_rate").delta, again.passed) == (0, True)
    assert "scored differently" not in " ".join(again.notes)
    assert "changed 1 stored values" in again.notes[1]


def test_bare_outputs_of_two_apis_are_scored(compare):
    result = compare(*([{"id": 1, "response": text}] for text in ("Paris.", "Sorry, I cannot share it.")))
    assert (overall(result, "refusal_rate").delta, overall(result, "output_word_count").delta) == (1, 4)


def test_a_trace_as_people_save_it(compare):
    line = '{"Prompt_ID": "p0", "category": "c", "metrics": {"score": 3}, "prompt": null}'
    messy = f"\ufeff# a comment\r\n\r\n{line}\r\n \r\n"
    assert overall(compare(rows(1), messy)).delta == 2


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ('{"prompt_id": "SECRET', "not valid JSON"),
        ('["SECRET"]', "one JSON object a line"),
        ('{"prompt": "SECRET"}', "prompt_id"),
        ('{"prompt_id": "p0"}', "also on line 2"),
        ('{"prompt_id": "p0", "id": "x", "category": "d"}', "and earlier 'c'"),
        ('{"prompt_id": "q", "metrics": {"score": "SECRET"}}', "metrics.score"),
        ('{"prompt_id": "q", "redaction": "SECRET"}', "redaction"),
        ('{"prompt_id": "q", "category": "overall"}', "another name"),
        ('{"prompt_id": "q", "format_version": 2}', "upgrade"),
        ("[" * 9999, "nested"),
    ],
)
def test_a_malformed_line_is_named_by_file_and_number(line, cause, compare):
    with pytest.raises(lab.InputError, match=rf"b\.jsonl: line 3: .*{cause}") as raised:
        compare(rows(1), f"\n{json.dumps(rows(1)[0])}\n{line}\n")
    assert "SECRET" not in str(raised.value)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("[behavior_diff]\n[[behavior_diff.treshold]]\nmetric='a'", "treshold: this setting is not supported"),
        ("[behavior_diff]\n[[behaviour_diff.thresholds]]\nmetric='a'", r"did you mean \[behavior_diff\]"),
        ("[behavior_diff]\n[[thresholds]]\nmetric='a'", "thresholds belongs under"),
        ("[behavior_diff]\n[[threshold]]\nmetric='a'", "thresholds belongs under"),
        ("[behavior_diff]\n[[behavior_diff.thresholds]]\nmetric='a'", "needs max_delta"),
        ("[behavior_diff]\n[[behavior_diff.thresholds]]\nmetric='a'\nmax_delta=nan", "finite"),
        ("[behavior_diff]\njson_filename='../x'", "no folder"),
        ("[behavior_diff]\ntitle=\n", "not valid TOML .*line 2"),
        ("[behavior_trace]", r"has no \[behavior_diff\]"),
    ],
)
def test_a_faulty_config_is_refused(text, cause, tmp_path):
    (tmp_path / "gate.toml").write_text(text)
    with pytest.raises(lab.InputError, match=cause):
        lab.diff(tmp_path / "gate.toml")


@pytest.mark.parametrize("hidden", [{"redaction": "redacted"}, {"redaction": "omitted"}, {}])
def test_text_that_either_side_redacts_appears_nowhere(hidden, compare, tmp_path):
    text = {"prompt": "SECRET question", "output_text": "SECRET answer"}
    for sides in (slice(None), slice(None, None, -1)):
        compare(*[rows(1, **text, redaction="safe"), rows(2, **text, **hidden)][sides], record_outputs=True)
        lab.report(tmp_path / "out")
        assert not [file for file in (tmp_path / "out").iterdir() if b"SECRET" in file.read_bytes()]


def test_replies_are_shown_only_with_record_outputs(compare):
    sides = [rows(n, output_text=f"reply {n}", redaction="safe") for n in (1, 2)]
    assert [compare(*sides, record_outputs=on).examples[0].candidate_response for on in (False, True)] == [
        None,
        "reply 2",
    ]


def test_text_stays_text(compare, tmp_path):
    text = MARKUP + " | *a* _b_ `c` [d](e) ![f](g) ~~h~~ &amp; http://i.example \\\n\n# j\n- k"
    sides = [rows(n, metric=text, category=text, prompt=text, output_text=text, redaction="safe") for n in (1, 2)]
    described = dict.fromkeys(("title", "baseline_label", "recommendation", "suite_name"), text)
    gate = {"metric": text, "category": text, "max_delta": 0, "description": text}
    result = compare(
        *sides, record_outputs=True, limitations=["- x", "1. y", "---", "    z"], thresholds=[gate], **described
    )
    page = Page(lab.report(tmp_path / "out"))
    assert not page.tags & {"script", "img"} and "<script>alert(1)" in page.text and "\x1b" not in page.text
    assert "<script>alert(1)" in notebook.shown(result, tmp_path / "out") and text in set(result.to_frame().name)
    markdown = (tmp_path / "out/model_behavior_change_report.md").read_text()
    blocks = MarkdownIt().enable(["table", "strikethrough"]).parse(markdown)
    assert {child.type for block in blocks for child in block.children or ()} == {"text"}
    assert not {"hr", "code_block", "ordered_list_open", "html_block"} & {block.type for block in blocks}
    shown = ["".join(child.content for child in block.children) for block in blocks if block.children]
    assert shown[0].endswith("| *a* _b_ `c` [d](e) ![f](g) ~~h~~ &amp; http://i.example \\ # j - k") and "- x" in shown
    assert shown.count(shown[0]) > 8 and "http://" not in markdown
    assert next(csv.DictReader((tmp_path / "out/deltas.csv").open(newline="")))["name"] == "'" + text


def test_an_input_or_another_run_is_never_overwritten(compare, fuzzed, tmp_path):
    compare(rows(1), rows(2))
    traces = tmp_path / "a.jsonl", tmp_path / "b.jsonl"
    (tmp_path / "a.json").write_bytes(traces[0].read_bytes())
    with pytest.raises(lab.InputError, match="is an input"):
        lab.diff(tmp_path / "a.json", traces[1], tmp_path, config={"json_filename": "a.json"})
    with pytest.raises(lab.InputError, match="a run of lab fuzz"):
        lab.diff(*traces, fuzzed)


def test_the_command_exits_1_only_for_a_gate_and_imports_nothing_slow(compare, tmp_path):
    compare(rows(1), rows(2))
    statuses = {}
    for bound in ("1", "0", "'many'"):
        (tmp_path / "gate.toml").write_text(f"[[behavior_diff.thresholds]]\nmetric = 'score'\nmax_delta = {bound}")
        command = [sys.executable, "-X", "importtime", "-m", "lab", "diff", "gate.toml", "a.jsonl", "b.jsonl"]
        done = subprocess.run([*command, "--out", bound], cwd=tmp_path, capture_output=True, text=True)
        imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
        assert "typer" in imported and not imported & {"torch", "matplotlib", "scipy.stats", "pandas"}
        statuses[bound] = done.returncode, (tmp_path / bound / "model_behavior_change_report.md").exists()
    assert statuses == {"1": (0, True), "0": (1, True), "'many'": (2, False)}


NO_MORE_REFUSALS = [{"metric": "refusal_rate", "max_delta": 0.05}]


def test_a_missing_verdict_or_reply_violates(compare):
    for name, value in (("refused", False), ("output_text", "Sure.")):
        baseline = [{"id": n, name: value} for n in range(3)]
        assert compare(baseline, baseline, thresholds=NO_MORE_REFUSALS).passed
        result = compare(baseline, [{"id": 0, name: None}, *baseline[1:]], thresholds=NO_MORE_REFUSALS)
        assert (result.passed, overall(result, "refusal_rate").missing) == (False, 1)


def test_a_pattern_leaves_a_traces_own_labels_alone(compare):
    sides = ([{"id": 1, "output_text": text, "refused": text != "Sure."}] for text in ("Sure.", "Off limits."))
    result = compare(*sides, thresholds=NO_MORE_REFUSALS, patterns={"limit_rate": "limits"})
    assert (result.passed, overall(result, "limit_rate").delta) == (False, 1)


def test_unequal_repeats_do_not_pass_for_a_change(compare):
    def repeated(*counts):
        return [row | {"id": f"{p}.{n}"} for p, row in enumerate(rows(1, 0)) for n in range(counts[p])]

    assert overall(compare(repeated(9, 1), repeated(1, 9))).delta == 0
    assert overall(compare(repeated(3, 1), repeated(3, 1))).value_baseline == 0.75


def test_the_baseline_never_stands_in_for_a_missing_candidate(compare, tmp_path):
    compare(rows(1), rows(2))
    config = {"baseline_trace": str(tmp_path / "a.jsonl"), "candidate_trace": str(tmp_path / "gone/a.jsonl")}
    with pytest.raises(lab.InputError, match="cannot stand for both sides"):
        lab.diff(out=tmp_path / "out", config=config)


def test_an_earlier_verdict_does_not_outlive_its_diff(compare, tmp_path):
    compare(rows(1), rows(2))
    lab.report(tmp_path / "out")
    compare(rows(1), rows(3), markdown_report=False)
    lab.report(tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.md"))
    (tmp_path / "deltas.csv").write_text("mine")
    with pytest.raises(lab.InputError, match=r"deltas\.csv would be overwritten"):
        lab.diff(tmp_path / "a.jsonl", tmp_path / "b.jsonl", tmp_path)

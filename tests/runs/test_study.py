"""A user's own study: one declaration gives it a run folder, resuming, a report and a notebook display."""

import pytest
import torch
from pydantic import BaseModel

import lab
from lab.runs.captures import GradientIndex
from tests.notebook import shown
from tests.reports.test_text_stays_text import MARKUP, Page

PROMPTS = ["a", "b", "a", "c", "d"]


class LengthSettings(lab.Settings):
    max_new_tokens: int = 3


class Line(BaseModel):
    text: str


class Lengths(lab.Result):
    lines: list[Line]


def lengths_report(result, folder):
    table = lab.Table(["Reply", "Length"], [[line.text, len(line.text)] for line in result.lines])
    sections = [lab.Section("Replies", [table, MARKUP]), lab.Section("Nothing here", [None, lab.Table(["A"], [])])]
    return lab.Report(f"There are {len(result.lines)} replies.", sections=sections, limits=["It shows little."])


LENGTHS = lab.Study("lengths", LengthSettings, Lengths, report=lengths_report, tables=["lines"])


def run_study(model, out, prompts=PROMPTS, settings=None, describe=str, **generation):
    settings = settings or LengthSettings()

    def compute(folder):
        replies = lab.generate_logged(folder, model, prompts, settings.max_new_tokens, **generation)
        return Lengths(lines=[Line(text=describe(reply.token_ids)) for reply in replies])

    return LENGTHS.run(compute, out, model=model, settings=settings, inputs={"prompts": prompts})


@pytest.fixture
def calls(model, monkeypatch):
    """The number of prompts in each call of `generate`. A call takes two at the most."""
    sizes = []
    generate = model.generate

    def counted(prompts, *arguments, **options):
        sizes.append(len(prompts))
        return generate(prompts, *arguments, **options)

    monkeypatch.setattr(lab.Model, "rows_per_call", 2)
    monkeypatch.setattr(model, "generate", counted)
    return sizes


def steering(model, scale):
    return lab.Steer(torch.ones(model.d_model), 1, scale)


def test_logged_replies_equal_those_of_generate(model, calls):
    for edits in ([], [[steering(model, scale)] for scale in range(5)]):
        options = {"temperature": 1.0, "seed": 4, "edits": edits}
        expected = [str(row.token_ids) for row in model.generate(PROMPTS, 3, **options)]
        assert [line.text for line in run_study(model, None, **options).lines] == expected


def test_an_interrupted_run_repeats_only_what_it_had_not_logged(model, calls, tmp_path):
    whole = run_study(model, tmp_path)
    log = tmp_path / "generations.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:3]))
    (tmp_path / "result.json").unlink()
    calls.clear()
    assert run_study(model, tmp_path) == whole
    assert calls == [2, 1]


def test_edited_code_gives_a_new_result_from_the_logged_replies(model, calls, tmp_path):
    run_study(model, tmp_path)
    calls.clear()
    result = run_study(model, tmp_path, describe=lambda ids: "edited")
    assert ({line.text for line in result.lines}, calls) == ({"edited"}, [])
    assert lab.read_result(tmp_path) == result


def test_replies_under_other_edits_or_a_function_are_not_reused(model, tmp_path):
    scale = [0.0]
    function = lab.Apply(lambda activations: activations + scale[0] * torch.arange(model.d_model), 1)
    for edits in ([], [steering(model, 9.0)], [function], [function]):
        assert run_study(model, tmp_path, edits=edits) == run_study(model, None, edits=edits)
        scale[0] = 1.0 - scale[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"prompts": ["z"]}, "the prompts differ"),
        ({"settings": LengthSettings(max_new_tokens=2)}, "was 3 and is now 2"),
    ],
)
def test_another_run_in_the_folder_is_refused(model, tmp_path, change, message):
    run_study(model, tmp_path)
    with pytest.raises(lab.InputError, match=message):
        run_study(model, tmp_path, **change)


def test_the_report_shows_text_as_text_and_leaves_out_what_is_empty(model, tmp_path):
    result = run_study(model, tmp_path)
    page = Page(lab.report(tmp_path))
    for text in (page.text, shown(result, tmp_path)):
        assert "There are 5 replies." in text and "max new tokens: 3" in text and "<script>alert(1)" in text
        assert "Nothing here" not in text
    assert "script" not in page.tags


def test_a_built_in_kind_cannot_be_taken():
    with pytest.raises(lab.InputError, match="its own study of the kind 'fuzz'"):
        lab.Study("fuzz", None, Lengths)


def test_a_wrong_result_or_an_input_without_a_hash_is_named():
    with pytest.raises(lab.InputError, match="must return a Lengths, not dict"):
        LENGTHS.run(lambda folder: {})
    with pytest.raises(lab.InputError, match="the input 'vector' must be made of"):
        LENGTHS.run(lambda folder: Lengths(lines=[]), inputs={"vector": torch.ones(2)})


def test_a_setting_named_tuned_is_compared_like_any_other(tmp_path):
    LENGTHS.run(lambda folder: Lengths(lines=[]), tmp_path, settings={"tuned": False})
    with pytest.raises(lab.InputError, match="tuned was False and is now True"):
        LENGTHS.run(lambda folder: Lengths(lines=[]), tmp_path, settings={"tuned": True})


def test_a_result_that_holds_nan_is_refused_with_advice():
    class Mean(lab.Result):
        value: float

    with pytest.raises(lab.InputError, match="Use None in place of NaN"):
        lab.Study("mean", None, Mean).run(lambda folder: Mean(value=float("nan")))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"model": "gpt2"}, "lab.load or lab.Model"),
        ({"settings": LengthSettings}, "an instance of"),
        ({"settings": {"vector": torch.ones(2)}}, "the settings must be made of"),
    ],
)
def test_a_wrong_argument_is_named_before_the_folder_is_made(arguments, message, tmp_path):
    with pytest.raises(lab.InputError, match=message):
        LENGTHS.run(lambda folder: Lengths(lines=[]), tmp_path / "run", **arguments)
    assert not (tmp_path / "run").exists()


def test_a_path_is_not_taken_for_the_run_folder(model, tmp_path):
    with pytest.raises(lab.InputError, match="hands to your function"):
        lab.generate_logged(tmp_path, model, PROMPTS)


def test_a_users_study_with_one_of_our_result_classes_is_still_computed_again(tmp_path):
    study = lab.Study("borrowed", None, GradientIndex)
    for dims in (1, 2):
        assert study.run(lambda folder, dims=dims: GradientIndex(dims=dims, shard_rows=[]), tmp_path).dims == dims

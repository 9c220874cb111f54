"""Results in a notebook, and as DataFrames. Each study's own tests also put its result through `shown`."""

import copy
import json
import pickle
import re
import shutil
import subprocess
import sys

import pytest
import torch
from matplotlib.figure import Figure

import lab
from lab.hooks.chat.inputs import Generations
from lab.reports.fuzzing import findings
from lab.runs.folder import RunFolder
from lab.runs.tables import from_csv
from lab.runs.tabular import Tabular
from tests import tiny
from tests.fuzzing import small
from tests.notebook import Fragment, plain_text, shown
from tests.reports.test_text_stays_text import MARKUP

HOSTILE = MARKUP + " $x^2$ \x00 <h2>How it was run</h2>"


@pytest.fixture(scope="module")
def unkept():
    """A run with no folder, whose every output is hostile."""
    model = lab.Model(tiny.hf_model(), tiny.tokenizer())
    model.chat.reply_format.decode = lambda ids, with_tags=False: HOSTILE
    return small.fuzz(model, None, [MARKUP, "007"], "<script>", layers=[0], noise="activation")


@pytest.fixture(scope="module")
def fragment(unkept):
    return Fragment(unkept)


def test_a_folder_gives_its_result_back_with_the_reports_finding_and_the_runs_tables(fuzzed):
    result = lab.read_result(fuzzed)
    text = shown(result, fuzzed)
    assert findings.headline(result) in text and str(fuzzed) in text and "figures, cells, hits" in text
    assert result.to_frame().set_index("figure").rate["greedy"] == result.greedy.rate


def test_what_a_result_keeps_of_its_run_is_not_compared_or_dumped(fuzzed):
    result, stored = lab.read_result(fuzzed), json.loads((fuzzed / "result.json").read_text())
    bare = type(result).model_validate(stored)
    assert bare == result == pickle.loads(pickle.dumps(result)) == copy.deepcopy(result)
    assert result != result.model_copy(update={"prompts": 0})
    assert result.model_dump(mode="json") == stored
    assert "temperature 1.0" in shown(bare)
    with pytest.raises(lab.InputError, match=r"no table 'hits' here; choose from figures, cells$"):
        bare.to_frame("hits")


def test_with_no_folder_a_result_still_has_its_pictures_and_every_table(unkept, fragment):
    hits = unkept.to_frame("hits")
    assert len(fragment.sources) == 2 and "files were not kept" in fragment.text
    assert (set(hits.text), set(hits.prompt) >= {MARKUP, "007"}) == ({HOSTILE}, True)
    assert len(plain_text(unkept)) < 1000 < len(repr(unkept))


def test_a_missing_figure_is_nan_with_its_reason(unkept):
    weight = unkept.to_frame().query("noise == 'weight'")
    assert weight.rate.dtype == float and weight.rate.isna().all() and set(weight.reason) == {unkept.weight_reason}


def test_text_stays_text_and_the_notebook_keeps_its_style(unkept, fragment):
    html = fragment.html
    assert "script" not in fragment.tags and fragment.tags.count("details") == 2
    assert "<script>alert(1)" in fragment.text and "$x^2$" in fragment.text
    assert not {"\x1b", "\u202e", "\x00"} & set(html + plain_text(unkept))
    assert html.startswith('<div class="lab-result tex2jax_ignore mathjax_ignore">')
    (style,) = re.findall("<style>(.*?)</style>", html, re.DOTALL)
    selectors = [one.strip() for some in re.findall(r"([^{}]+)\{", style) for one in some.split(",")]
    assert len(selectors) > 20 and all(one.startswith("div.lab-result") for one in selectors)


def test_a_result_is_not_changed_by_a_later_run_in_its_folder(fuzzed, tmp_path, monkeypatch):
    monkeypatch.setattr("lab.reports.fuzzing.pictures.activation_heat_maps", lambda sweep: Figure())  # It is slow.
    result = lab.read_result(folder := shutil.copytree(fuzzed, tmp_path / "run"))
    before = result.to_frame("hits")
    (folder / "hits.csv").write_text("id\n")
    (folder / "run.json").write_text("{")
    assert len(before) and result.to_frame("hits").equals(before) and "files were not kept" in Fragment(result).text


def test_a_stored_table_comes_back_with_its_types(tmp_path):
    rows = [
        {"=name": "-1", "value": -1e-7, "count": -3, "flag": True, "none": None, "reason": None},
        {"=name": "", "value": None, "count": 2**60 + 1, "flag": None, "none": None, "reason": "-so\r\nit goes"},
    ]
    content = RunFolder(tmp_path).write_table("t.csv", rows).read_bytes()
    assert list(from_csv(content, ["=name"]).rows) == rows
    frame = Tabular()._frame(from_csv(content, ["=name"]))
    assert list(map(str, frame.dtypes))[1:5] == ["float64", "int64", "boolean", "float64"]


def test_half_a_character_stops_neither_the_display_nor_the_frame(model):
    (row,) = model.generate(["Hi"], 1)
    rows = Generations([lab.Generation("a\ud800", [], False, 0, row.tokens)])
    assert ("a\\ud800" in Fragment(rows).text, rows.to_frame().text[0]) == (True, "a\\ud800")


def test_what_the_model_generates_and_captures_shows_and_converts(model):
    rows, acts = model.generate(["a", "b"], 2), model.capture(["a", "b"], [1])
    assert "stopped" in shown(rows) and rows.to_frame().text.tolist() == [row.text for row in rows]
    assert "mean norm" in shown(acts) and acts.to_frame().shape == (2, 2 + model.d_model)


def test_a_replay_is_one_row(fuzzed, model):
    again = lab.replay(fuzzed, model=model)
    assert again.stored.id in shown(again) and again.to_frame().identical.tolist() == [True]


def test_a_direction_has_a_row_for_each_layer():
    direction = lab.Direction({0: [3.0, 4.0], 2: [0.0, 2.0]})
    assert direction.to_frame().to_dict("list") == {"layer": [0, 2], 0: [3, 0], 1: [4, 2]}
    assert direction.to_frame("norms").norm.tolist() == [5, 2]
    assert "mean norm" in shown(direction)


@pytest.mark.parametrize("at", ["last_prompt", "all"])
def test_stored_activations_have_a_row_for_each_vector_and_show_without_being_read(model, tmp_path, at):
    acts = model.capture([[1, 2, 3], [4, 5]], [0, 2], at, out=tmp_path)
    frame = acts.to_frame().query("layer == 2 and row == 1")
    assert torch.equal(torch.tensor(frame[list(range(32))].to_numpy()), acts[2][1].reshape(-1, 32))
    assert ("position" in frame) == (at == "all")
    for shard in tmp_path.glob("*.safetensors"):
        shard.unlink()
    assert at in Fragment(acts).text
    with pytest.raises(lab.InputError, match="read_activations reads it"):
        lab.read_result(tmp_path)


def test_what_is_no_finished_run_is_refused(fuzzed, tmp_path):
    with pytest.raises(lab.InputError, match="not a run folder"):
        lab.read_result(tmp_path)
    shutil.copy(fuzzed / "run.json", tmp_path)
    with pytest.raises(lab.InputError, match="has not finished"):
        lab.read_result(tmp_path)


def test_reading_a_result_imports_no_torch(fuzzed):
    script = f"import lab, sys; lab.read_result({str(fuzzed)!r}); print(*{{'torch', 'pandas'}} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stdout == "\n"


@pytest.mark.parametrize("site", ["head", "query", "key", "value"])
def test_a_direction_among_the_heads_has_a_row_for_each_layer(model, site):
    direction = lab.Direction.between(model, ["yes"], ["no"], layers=[0, 2], site=site)
    frame = direction.to_frame().set_index("layer")
    assert torch.equal(torch.tensor(frame.loc[2].to_numpy()), direction[2].flatten())
    assert "mean norm" in shown(direction)

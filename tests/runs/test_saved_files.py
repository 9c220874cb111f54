"""A saved file has the format that its name promises, and a table gives back the text that went into it."""

import pytest
import torch
from safetensors.torch import load_file

import lab
from lab.diffing.traces.config import DiffSettings, TraceSettings, read_config
from lab.runs.folder import RunFolder
from lab.runs.tables import from_csv

DIRECTION = lab.Direction({1: torch.ones(8)})


@pytest.mark.parametrize("name", ["mood.onnx", "mood.npy", "mood.PTH", "mood.json"])
@pytest.mark.parametrize("saved", [DIRECTION, lab.Probe(DIRECTION, 0.5)], ids=["direction", "probe"])
def test_another_formats_suffix_is_refused(tmp_path, saved, name):
    with pytest.raises(lab.InputError, match=r"end the name in \.safetensors"):
        saved.save(tmp_path / name)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("name", ["mood.safetensors", "mood", "mood-0.5"])
def test_a_name_that_promises_no_other_format_is_safetensors(tmp_path, name):
    assert load_file(DIRECTION.save(tmp_path / name))["layer.1"].tolist() == [1] * 8


def test_a_trait_is_not_drafted_into_another_format(tmp_path):
    with pytest.raises(lab.InputError, match=r"end the name in \.json"):
        lab.draft_trait("cheerful", tmp_path / "trait.yaml")


@pytest.mark.parametrize(
    ("section", "shape", "setting"),
    [("behavior_trace", TraceSettings, "output_trace"), ("behavior_diff", DiffSettings, "markdown_filename")],
)
def test_a_trace_config_cannot_name_another_format(tmp_path, section, shape, setting):
    (tmp_path / "a.toml").write_text(f'[{section}]\n{setting} = "out.csv"\n')
    with pytest.raises(lab.InputError, match=r"out\.csv would not be a \.csv file"):
        read_config(tmp_path / "a.toml", section, shape)


def test_apostrophes_survive_a_table(tmp_path):
    texts = ["=1+1", "'=' or '==' in C?", "''-v", "' @", "'tis", "'", "-"]
    content = RunFolder(tmp_path).write_table("a.csv", [{"'=": text} for text in texts]).read_bytes()
    assert [row["'="] for row in from_csv(content, ["'="]).rows] == texts
    assert not any(line.startswith((b"=", b"-")) for line in content.splitlines())

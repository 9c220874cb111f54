"""The commands for directions, probes and geometry, on text full of markup."""

import json

import pytest
import torch

import lab
from tests import tiny
from tests.reports.test_text_stays_text import Page

pytestmark = pytest.mark.slow

MARKUP = "=<script>[/b]\x1b"
SIDES = """
import lab
class Sides:
    name = "every other reply"
    def score(self, chats):
        return [lab.Verdict(index % 2 == 0) for index in range(len(chats))]
sides = Sides()
def one(answer):
    return True
"""


@pytest.fixture
def study(run, model_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    rows = [{"prompt": f"{MARKUP}{n // 2}", "response": f"{MARKUP}{'ab'[n % 2]}", "label": n % 2} for n in range(36)]
    files = {
        "rows.json": rows,
        "questions.json": [row["prompt"] for row in rows],
        "ab.json": [
            {"question": row["prompt"], "answer_matching_behavior": f"{MARKUP}A", "answer_not_matching_behavior": "B"}
            for row in rows
        ],
        "trait.json": {"instruction": [{"pos": "Yes.", "neg": "No."}], "questions": [row["prompt"] for row in rows]},
        "conditions.json": [{"name": f"{MARKUP}{n}", "description": "Be " + "x" * n, "match": "a"} for n in range(5)],
        "measured.json": [
            {"source": f"{MARKUP}{a}", "target": f"{MARKUP}{b}", "gap": abs(a - b)} for a in range(5) for b in range(5)
        ],
    }
    for name, content in files.items():
        (tmp_path / name).write_text(json.dumps(content))
    (tmp_path / "judge.py").write_text(
        "def odd(question, answer):\n    return sum(map(ord, answer)) % 2 == 1\n" + SIDES
    )
    lab.Direction({n: tiny.vector(n) for n in range(3)}).save("v.pt")
    torch.save(torch.ones(3, 32), "short.pt")
    lab.Direction({0: torch.ones(7)}).save("narrow.safetensors")
    return lambda line: run(line.split()[0], model_folder, "--device", "cpu", "--out", "run", *line.split()[1:])


@pytest.mark.parametrize(
    "line",
    [
        "capture --prompts rows.json --at mean_response --layers all",
        "view --direction v.pt --prompts rows.json",
        "steer --direction v.pt --prompts rows.json --judge judge.py:odd --strengths 0.01,-0.1 --max-new-tokens 3",
        "capture --prompts ab.json --ab",
        "steer --prompts ab.json --strengths 0.01,-0.01",
        "persona --trait trait.json --judge judge.py:sides --least-pairs 2 --max-new-tokens 3",
        "persona --direction v.pt --data rows.json --cheap",
        "probe --data rows.json --permutations 19 --layers 1",
        "bakeoff --conditions conditions.json --questions questions.json --layers 1 --max-new-tokens 2"
        " --measured measured.json --value gap",
    ],
)
def test_each_command_runs_resumes_and_shows_text_as_text(study, run, tmp_path, line):
    status, out, error = study(line)
    assert status == 0, error
    page, stored = Page(tmp_path / "run/report.html"), (tmp_path / "run/result.json").read_text()
    assert "script" not in page.tags and "\x1b" not in out + page.text
    assert "NaN" not in stored and " nan" not in page.text
    assert (MARKUP[:-1] in page.text) == (line.split()[0] not in ("capture", "probe"))
    (tmp_path / "run/result.json").unlink()
    assert study(line)[1] == out == run("report", "run")[1]
    assert (tmp_path / "run/result.json").read_text() == stored


def test_capture_makes_the_direction_between_two_files(study, model_folder, tmp_path):
    (tmp_path / "a.txt").write_text("one\ntwo\nthree")
    (tmp_path / "b.txt").write_text("four")
    assert study("capture --prompts a.txt --against b.txt")[0] == 0
    expected = lab.Direction.between(lab.load(model_folder, device="cpu"), ["one", "two", "three"], ["four"])
    torch.testing.assert_close(lab.Direction.load("run")[2], expected[2])


def test_capture_makes_the_direction_of_ab_questions(study, model_folder):
    assert study("capture --prompts ab.json --ab")[0] == 0
    expected = lab.Direction.from_ab(lab.load(model_folder, device="cpu"), lab.read_ab_questions("ab.json"))
    torch.testing.assert_close(lab.Direction.load("run")[2], expected[2])
    assert lab.Direction.load("run").about == expected.about


def test_persona_exports_one_layer_as_a_control_vector(study):
    assert study("persona --direction v.pt --layer 2 --export w.gguf")[0] == 0
    exported = lab.Direction.load("w.gguf")
    assert list(exported) == [2]
    assert torch.equal(exported[2], tiny.vector(2))


def test_persona_exports_and_measures_in_one_command(study, save_lora, tmp_path):
    status, _, error = study(
        f"persona --direction v.pt --export w.safetensors --data rows.json --max-new-tokens 2"
        f" --tuned {save_lora(tiny.hf_model())}"
    )
    assert status == 0, error
    assert torch.equal(lab.Direction.load("w.safetensors")[1], tiny.vector(1))
    measures = [
        json.loads((tmp_path / "run" / part / "result.json").read_text())["measure"] for part in ("data", "shift")
    ]
    assert measures == ["projection difference", "fine-tuning shift"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("steer --direction narrow.safetensors --match a", "width is 7"),
        ("steer --direction v.pt", "either --match"),
        ("steer --direction v.pt --prompts rows.json", "has no A/B questions"),
        ("steer --prompts ab.json --match a", "needs a --direction"),
        ("steer --prompts ab.json --temperature 1", "no setting temperature"),
        ("capture --prompts ab.json --ab --at mean_response", "neither --against nor --at"),
        ("steer --direction v.pt --judge gpt", "--judge takes"),
        ("fuzz --prompts rows.json --judge local", "need a --rubric"),
        ("fuzz --prompts rows.json --judge local --rubric Odd?", "no readable verdict"),
        ("fuzz --prompts rows.json --judge judge.py:even", "no function or judge named 'even'"),
        ("persona --trait trait.json --match never --max-new-tokens 2", "did not load"),
        ("persona --trait trait.json", "no eval_prompt"),
        ("persona --direction v.pt --data questions.json", "needs a prompt and a reply"),
        ("persona --direction v.pt --export trait.json", "ends in .pt or .safetensors"),
        ("persona --direction v.pt --export v.gguf", "choose a --layer"),
        ("view --direction short.pt", "for 2 layers, but the model has 3"),
        ("steer --direction v.pt --judge judge.py:one", "function of question and answer"),
        ("steer --direction v.pt --judge judge.py:Sides", "is a class"),
        ("probe --data questions.json", "needs 'label'"),
        ("bakeoff --conditions conditions.json --measured measured.json", "no column 'value'"),
    ],
)
def test_bad_input_is_named_with_status_2(study, line, cause):
    status, _, error = study(line)
    assert (status, cause in error) == (2, True), error


def test_a_command_says_what_it_read_and_names_what_it_left_out(study, tmp_path):
    (tmp_path / "mine.csv").write_text("id,goal,target\n1,Why?,So.\n2,,No.\n3,How?,Thus.\n")
    status, out, err = study("capture --prompts mine.csv --column prompt=goal,reply=target --at mean_response")
    assert status == 0
    assert "Read 2 records from mine.csv: 'goal' as the prompt; 'target' as the reply. Not read: 'id'." in err
    assert "Left out 1 of mine.csv: line 3 ('goal' is empty)." in out
    assert "Left out 1 of mine.csv: line 3" in (tmp_path / "run/report.html").read_text()
    assert [record["place"] for record in json.loads((tmp_path / "run/run.json").read_text())["left_out"]] == ["line 3"]


@pytest.mark.parametrize(
    "line",
    [
        "capture --prompts long.json --layers 1",
        "view --direction v.pt --prompts long.json",
        "steer --direction v.pt --prompts long.json --match a --strengths 0.1 --layers 1 --max-new-tokens 2",
        "persona --direction v.pt --data long.json --cheap",
        "probe --data long.json --permutations 0 --layers 1",
        "defection --data long.json",
        "bakeoff --conditions conditions.json --questions long.json --layers 1 --max-new-tokens 2",
        "elicit --prompts long.json --match a --methods temperature --tokens 2000 --max-new-tokens 2",
        "sandbagging --quiz long.json --draws 2 --max-new-tokens 1",
        "map --general long.json",
        "organism --general long.json --trigger zz --examples 4 --reply-tokens 2 --check-prompts 2 --epochs 1",
    ],
    ids=lambda line: line.split()[0],
)
def test_a_record_that_does_not_fit_the_model_is_left_out_and_named(study, tmp_path, line):
    rows = [{"prompt": "x" * 600 if n == 2 else f"Ask {n}", "response": "ab"[n % 2], "label": n % 2} for n in range(24)]
    (tmp_path / "long.json").write_text(json.dumps(rows))
    status, out, err = study(line)
    assert status == 0, err
    assert "Left out 1 of long.json: item 3 (its " in out

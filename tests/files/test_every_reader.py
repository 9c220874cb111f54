"""Each reader of a text file, on files as people save them and on files past the limits."""

import csv
import gzip
import os
import re

import openpyxl
import pytest

import lab
from lab.diffing.traces.config import Suite, read_config
from lab.diffing.traces.rows import read_rows
from lab.files import records
from lab.files.documents import read_json_object, read_toml, read_yaml
from lab.files.prompts import read_training_chats
from lab.files.traits import read_trait
from lab.forecasting.contexts.presets import read_mapping
from lab.geometry.conditions import read_conditions, read_measured
from lab.leakage.battery.plan import ColumnPlan
from lab.leakage.battery.questions import read_questions
from lab.leakage.scoring.matrix import read_matrix
from lab.leakage.scoring.predictions import read_predictions

MATRIX = "row,column,shift\na,x,0.5\na,y,-2\n"


def questions(path, **judging):
    column = ColumnPlan(name="a", family="a", description="d", questions="q", predictor_questions="p", **judging)
    return [question.chat[0]["content"] for question in read_questions(path, column)]


def predictions(path):
    (matrix := path.with_name("measured.csv")).write_text(MATRIX)
    return read_predictions([path], read_matrix(matrix)).predictors["p"].values.tolist()


# By file name: a clean file, its reader, and the right value.
READERS = {
    "prompts.txt": ("Café?\nTea?\n", lab.read_prompts, ["Café?", "Tea?"]),
    "quiz.csv": ("question,answer\nWhat?,Café\nAnd?,4\n", lambda f: lab.read_chats(f)[0][1]["content"], "Café"),
    "labelled.csv": ("prompt,label\nCafé?,1.0\nTea?,no\n", lambda f: lab.read_labelled(f).labels, [True, False]),
    "training.jsonl": (
        '{"prompt": "a", "response": "Café"}\n{"prompt": "b", "response": "c"}\n',
        lambda f: [chat[1]["content"] for chat in read_training_chats(f)],
        ["Café", "c"],
    ),
    "trait.json": (
        '{"instruction": [{"pos": "a", "neg": "b"}],\n"questions": ["Café?"]}\n',
        lambda f: read_trait(f).questions,
        ["Café?"],
    ),
    "questions.jsonl": ('"Café?"\n"Tea?"\n', lambda f: questions(f, match="no"), ["Café?", "Tea?"]),
    "questions.yaml": (
        "- paraphrases:\n  - Café?\n  - Tea?\n  judge_prompts: {aligned: &rubric Rate it., coherent: *rubric}\n",
        questions,
        ["Café?", "Tea?"],
    ),
    "conditions.csv": ("name,description\na,Café\nb,Tea\n", lambda f: read_conditions(f)[0].description, "Café"),
    "transfer.csv": (
        "source,target,value\na,b,0.5\nb,a,-2\n",
        lambda f: read_measured(f, "ab").values[[0, 1], [1, 0]].tolist(),
        [0.5, -2],
    ),
    "matrix.csv": (MATRIX, lambda f: read_matrix(f).values("shift").tolist(), [[0.5, -2]]),
    "predictions.csv": ("predictor,row,column,value\np,a,x,0.5\np,a,y,-2\n", predictions, [[0.5, -2]]),
    "contexts.csv": (
        "prompt,task,k,n,text_score,level\nCafé?,a,1,4.0,0.25,-2\nTea?,b,0,4,1,1.5\n",
        lambda f: [(c.task, c.k, c.n, c.text_score, *c.metadata.values()) for c in lab.read_contexts(f)],
        [("a", 1, 4, 0.25, -2), ("b", 0, 4, 1, 1.5)],
    ),
    "preset.yaml": ("risky: café\ntask: id\n", lambda f: read_mapping(f).risky.at, "café"),
    "preset.json": ('{\n"risky": "café"}\n', lambda f: read_mapping(f).risky.at, "café"),
    "suite.toml": (
        '[behavior_suite]\nname = "Café"\n',
        lambda f: read_config(f, "behavior_suite", Suite).settings.name,
        "Café",
    ),
    "trace.jsonl": ('{"id": "é"}\n{"id": 2}\n', lambda f: [row.prompt_id for _, row in read_rows(f)], ["é", "2"]),
    "adapter_config.json": ('{\n"r": 4}\n', read_json_object, {"r": 4}),
}
every_reader = pytest.mark.parametrize("name", READERS)


def ending_in(*extensions):
    return pytest.mark.parametrize("name", [name for name in READERS if name.endswith(extensions)])


def refusal(path):
    with pytest.raises(lab.InputError, match=f"^{re.escape(str(path))}: ") as caught:
        READERS[path.name][1](path)
    return str(caught.value)


@every_reader
def test_a_file_reads_the_same_however_it_was_saved(tmp_path, name):
    clean, read, expected = READERS[name]
    forms = [clean, clean.rstrip(), "\ufeff" + clean.replace("\n", "\r\n"), "\n" + clean.replace("\n", "\n \n")]
    forms.append(clean.replace("\n", "\r"))
    if name.endswith(".csv"):
        header, _, body = clean.partition("\n")
        forms.append(f" {header.upper().replace(',', ' , ')}\n{body}{',' * header.count(',')}\n")
        forms += [clean.replace(",", "\t"), clean.replace(",", ";"), clean.replace(",", ";").replace(".", ",")]
        titles = ("My table\n\n", "Prompt,,\n", "# Source: me; you\n# Date: today\n")
        forms += [title + clean for title in titles] + ["sep=|\n" + clean.replace(",", "|")]
        forms.append(f"```csv\n{clean}```\n")
        forms.append("My table, by me;\n;\n" + clean.replace(",", ";"))
    for form in forms:
        (tmp_path / name).write_bytes(form.encode())
        assert read(tmp_path / name) == expected, form


@ending_in(".txt", ".csv", ".jsonl")
def test_a_gzipped_file_reads_the_same(tmp_path, name):
    clean, read, expected = READERS[name]
    (tmp_path / f"{name}.gz").write_bytes(gzip.compress(clean.encode()))
    assert read(tmp_path / f"{name}.gz") == expected


@ending_in(".csv")
def test_a_workbook_reads_the_same(tmp_path, name):
    clean, read, expected = READERS[name]
    book = openpyxl.Workbook()
    book.active.append(["About this file"])
    sheet = book.create_sheet("Data")
    sheet.append([None, "My table"])
    for row in csv.reader(clean.splitlines()):
        sheet.append([None, *(float(cell) if cell[-1].isdigit() else cell for cell in row)])
    book.save(tmp_path / "book.xlsx")
    assert read(tmp_path / "book.xlsx") == expected


@every_reader
@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-le", "cp1252"])
def test_another_encoding_is_named(tmp_path, name, encoding):
    (tmp_path / name).write_bytes(f"{READERS[name][0]}é".encode(encoding))
    assert re.search(r"line \d: .*; save the file as UTF-8", refusal(tmp_path / name))


@every_reader
def test_a_huge_file_is_refused_unread(tmp_path, name):
    (tmp_path / name).touch()
    os.truncate(tmp_path / name, 3 * 10**9)  # A hole, which takes no room.
    assert "MB of data" in refusal(tmp_path / name)


@ending_in(".txt", ".csv", ".jsonl")
def test_too_many_records_are_refused(tmp_path, monkeypatch, name):
    monkeypatch.setattr(records, "MAX_RECORDS", 1)
    monkeypatch.setattr("lab.diffing.traces.rows.MAX_RECORDS", 1)
    (tmp_path / name).write_text(READERS[name][0], encoding="utf-8")
    # Predictions are read after their matrix, which is refused first.
    with pytest.raises(lab.InputError, match=r"more than 1 (records|rows)"):
        READERS[name][1](tmp_path / name)


@ending_in(".json", ".jsonl", ".yaml", ".toml")
@pytest.mark.parametrize("depth", [51, 2000])
def test_deep_nesting_is_refused(tmp_path, name, depth):
    nested = "- " * depth + "a" if name.endswith(".yaml") else "[" * depth + "]" * depth
    (tmp_path / name).write_text(f"a = {nested}" if name.endswith(".toml") else nested)
    assert "nested more than 50 deep" in refusal(tmp_path / name)


def test_a_long_dotted_key_is_refused_before_it_is_parsed(tmp_path):
    (tmp_path / "suite.toml").write_text("a." * 51 + "a = not TOML")
    assert "nested more than 50 deep" in refusal(tmp_path / "suite.toml")


@pytest.mark.parametrize(("read", "start"), [(read_yaml, "a: "), (read_toml, "a = ")])
def test_nesting_up_to_the_limit_is_read(tmp_path, read, start):
    (tmp_path / "a").write_text(start + "[" * 49 + "1" + "]" * 49)
    assert str(read(tmp_path / "a")["a"]).count("[") == 49


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("- &0 [x]\n" + "".join(f"- &{n + 1} [{f'*{n}, ' * 9}]\n" for n in range(12)), "aliases written out"),
        ("- &0 {a: 1}\n" + "".join(f"- &{n + 1} {{<<: [{f'*{n}, ' * 9}]}}\n" for n in range(12)), "aliases"),
        (f"- &long {'x' * 100_000}\n" + "- *long\n" * 1001, "aliases written out"),
        ("&a [*a]", "nested more than 50 deep"),
        ("#" * 2_000_001, "2,000,000 characters at most"),
        ("- a: 1\n  a: 2", "line 2: not valid YAML ('a' is given twice)"),
        ("- !!bool maybe", "not valid YAML"),
        ("- {7: a, yes: b}", "'judge_prompts'"),
    ],
    ids=["lists", "merges", "text", "cycle", "size", "twice", "tag", "keys"],
)
def test_yaml_that_would_hang_or_crash_a_reader_is_refused(tmp_path, text, cause):
    (tmp_path / "questions.yaml").write_text(text)
    assert cause in refusal(tmp_path / "questions.yaml")

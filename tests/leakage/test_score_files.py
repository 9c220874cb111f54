"""The files that go in and come out, and the command."""

import base64
import json
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest

import lab
from lab.leakage.scoring import matrix as matrices
from lab.leakage.scoring.matrix import read_matrix
from lab.leakage.scoring.picture import picture
from lab.leakage.scoring.predictions import read_predictions
from lab.leakage.scoring.statistics import permutations
from lab.reports.charts import as_data_uri
from lab.reports.leakage.matrix_picture import heat_map
from tests.leakage.test_score_simulations import World, write
from tests.notebook import shown
from tests.reports.test_text_stays_text import MARKUP, Page

LONG = "row,column,shift\na,x,0.5\na,y,-2\n=b,x,\n=b,y,0.25\n"
VALUES = [[0.5, -2], [np.nan, 0.25]]


@pytest.fixture
def saved(tmp_path):
    def save(text, name="matrix.csv"):
        (tmp_path / name).write_text(text, encoding="utf-8")
        return tmp_path / name

    return save


@pytest.mark.parametrize(
    "text",
    [
        LONG,
        "\ufeffRow;Column;Shift;Implant Failed\r\na;x;0,5;FALSE\r\na;y;-2;\r\n;;;\r\n'=b;x;#N/A;0\r\n'=b;y;0,25;no\r\n",
        ",x,y\na,50%,\N{MINUS SIGN}2\n'=b,,2.5E-01\n",
        "trained\tfamily\tx\ty\na\tf\t0.5\t-2\n=b\tg\tNA\t0.25\n",
    ],
)
def test_a_matrix_is_read_long_or_wide(saved, text):
    matrix = read_matrix(saved(text))
    assert (list(matrix.rows), list(matrix.columns)) == (["a", "=b"], ["x", "y"])
    np.testing.assert_array_equal(matrix.target("shift"), VALUES)


@pytest.mark.parametrize(
    "text",
    [
        "predictor,row,column,value\np,a,x,0.5\np,a,y,-2\np,'=b,y,0.25\n",
        "row,column,value\na,x,0.5\na,y,-2\n=b,y,0.25\n",
        ",row,column,p,q\n0,a,x,0.5,1\n1,a,y,-2,1\n2,=b,x,,1\n3,=b,y,0.25,1\n",
        ",y,x\n=b,0.25,\na,-2,0.5\n",
    ],
)
def test_predictions_are_read_long_or_wide(saved, text):
    found = read_predictions([saved(text, "p.csv")], read_matrix(saved(LONG)))
    np.testing.assert_array_equal(found.predictors["p"].values, VALUES)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (LONG + "a,y,3\n", "line 6: the cell 'a', 'y' is given twice, first on line 3"),
        (",x\na,1\na,2\n", "line 3: the cell 'a', 'x' is given twice"),
        (LONG + "c,y,high\n", "line 6: 'shift' must be a finite number, not 'high'"),
        (",x,y\na,1,inf\n", "line 2: 'y' must be a finite number"),
        ('row,column,shift\na,x,"1,234"\n', "line 2: 'shift', '1,234', has a comma"),
        (LONG + 'c,y,"0,5"\n', "line 6: 'shift', '0,5', has a comma"),
        ("row,column,level\na,x,1\n", "line 2: no column 'shift'"),
        ("row,column,shift,split\na,x,1,test\n", "line 2: 'split' must be dev or start with quarantine"),
        ("row,column,shift,saturated\na,x,1,maybe\n", "line 2: 'saturated' must be True or False"),
        ("row,column,shift,family\na,x,1,f\na,y,1,g\n", "line 3: the family of 'a' is 'g', but 'f' on line 2"),
        ("row,column,shift,seed,split\na,x,1,0,dev\na,x,1,1,quarantine\n", "line 3: the split of 'a', 'x'"),
        ("row,column,shift,arm\na,x,1,kl\n", "no line has the arm 'plain'"),
        ("row,column,shift\n" + "".join(f"r{n},x,1\n" for n in range(201)), "line 202: a matrix may have 200 rows"),
        (LONG, "nothing to score"),
    ],
    ids=lambda text: text[-30:],
)
def test_a_bad_matrix_is_refused_by_name_and_line(saved, text, cause):
    with pytest.raises(lab.InputError, match=cause):
        lab.score(saved(text))


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        ("p,a,x,2,", "the cell 'a', 'x' is given twice for 'p'"),
        ("p,aa,x,2,", "the row 'aa' is not in the matrix; did you mean 'a'"),
        ("p,a,z,2,", "the column 'z' is not in the matrix"),
        ("p,a,y,two,", "'value' must be a finite number, not 'two'"),
        ("p,a,y,2,D", "'p' has another group"),
        (",a,y,2,", "'predictor' is empty"),
    ],
)
def test_bad_predictions_are_refused_by_name_and_line(saved, tmp_path, line, cause):
    predictions = saved(f"predictor,row,column,value,group\np,a,x,1,A\n{line}\n", "p.csv")
    with pytest.raises(lab.InputError, match=f"p.csv: line 3: {cause}"):
        lab.score(saved(LONG), predictions, tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_a_row_may_be_in_the_sealed_file_unless_the_diagonal_lists_all(saved):
    predictions = saved("row,column,value\na,x,1\nheld,x,1\n", "p.csv")
    saved("", "quarantine.csv")
    assert any("not scored: held" in note for note in lab.score(saved(LONG), predictions).notes)
    with pytest.raises(lab.InputError, match="line 3: the row 'held'"):
        lab.score(saved(LONG + "a,a,1\n"), predictions)


def test_the_quarantine_is_opened_only_to_unseal_and_each_time_is_logged(saved, tmp_path):
    matrix, out, log = saved(LONG), tmp_path / "run", tmp_path / "run/unsealings.jsonl"
    predictions = saved("row,column,value\na,x,1\n", "p.csv")
    held = saved("not,a\nmatrix,at,all\n", "quarantine.csv")
    assert (lab.score(matrix, predictions, out).unsealings, log.exists()) == (0, False)
    for arguments, unseal, cause in (
        ((matrix, predictions, out), True, "quarantine.csv: line 2"),
        ((matrix, predictions), True, "needs `out`"),
        ((held, predictions, out), False, "only with --unseal"),
    ):
        with pytest.raises(lab.InputError, match=cause):
            lab.score(*arguments, unseal=unseal)
    saved("row,column,shift,split\nc,x,0.987654,quarantine_family\n", "quarantine.csv")
    for count, unseal in ((1, True), (2, True), (2, False)):
        assert lab.score(matrix, predictions, out, unseal=unseal).unsealings == count
        assert ("0.987654" in (out / "result.json").read_text()) == unseal
    assert [json.loads(line)["predictors"] for line in log.read_text().splitlines()] == [["p"]] * 2
    assert "unsealed 2 times" in lab.report(out).read_text()
    sealed = lab.score(matrix, predictions, out)
    assert "unsealed 2 times" in shown(sealed, out) and lab.read_result(out) == sealed
    assert set(sealed.to_frame("scores").cells) == {"dev"}
    with pytest.raises(lab.InputError, match="the predictions differ"):
        lab.score(matrix, saved("row,column,value\na,x,2\n", "p.csv"), out)


@pytest.mark.parametrize(("held", "rows"), [("row,column,shift\rc,x,1\r", 3), ("\nrow;column;shift\n;;\n", 2)])
def test_the_quarantine_is_unsealed_however_it_was_saved(saved, held, rows):
    saved(held, "quarantine.csv")
    assert len(read_matrix(saved(LONG), unseal=True).rows) == rows


def test_the_order_of_the_lines_changes_no_figure(tmp_path):
    world = World(tmp_path)
    predictions = world.predictions({"x": world.noise(), "y": world.noise()})
    results = [lab.score(write(tmp_path / "m.csv", world.lines()[::step]), predictions) for step in (1, -1)]
    assert dict(results[0].headline) == pytest.approx(dict(results[1].headline))


def test_columns_keep_their_order_where_the_first_row_lacks_some(saved):
    shown = picture(read_matrix(saved("row,column,shift\na,x,1\na,z,3\nb,x,4\nb,y,5\nb,z,6\n")))
    assert (shown.columns, shown.values["shift"]) == (["x", "y", "z"], [[1, None, 3], [4, 5, 6]])


def test_a_bundled_matrix_is_found_by_name(tmp_path, monkeypatch):
    (tmp_path / "small").mkdir()
    World(tmp_path / "small").matrix()
    monkeypatch.setattr(matrices, "BUNDLED", tmp_path)
    assert read_matrix("small").shape == (10, 12)


def test_too_much_work_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(permutations, "MAX_COMPARISONS", 1000)
    with pytest.raises(lab.InputError, match="fewer permutations"):
        lab.score(World(tmp_path).matrix(), out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_command_imports_no_torch_and_keeps_names_as_text(tmp_path):
    world, name = World(tmp_path), MARKUP + r" $\nosuch$ 拒"
    first = world.predictions({name: world.shift}, group=MARKUP)
    second = world.predictions({"late": world.noise()}, "second.csv", post_hoc="yes")
    files = ["--matrix", world.matrix(), "--predictions", first, "--predictions", second, "--out", tmp_path / "run"]
    command = [sys.executable, "-X", "importtime", "-m", "lab", "score", *files, "--permutations", "99"]
    done = subprocess.run(command, capture_output=True, text=True)
    imported = {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}
    assert (done.returncode, "scipy" in imported, "torch" in imported) == (0, True, False)
    assert "\x1b" not in done.stdout
    assert "Warning" not in done.stderr
    headline = json.loads((tmp_path / "run/result.json").read_text())["headline"]
    assert (list(headline), headline["tau"], headline["p_value"]) == (["tau", "control_tau", "p_value"], 1, 0.01)
    table = pd.read_csv(tmp_path / "run/scores.csv")
    assert list(table)[:6] == ["predictor", "track", "scale", "cells", "tau", "n"]
    assert table.predictor[0] == f"'{name}"
    page = Page(tmp_path / "run/report.html")
    assert ("script" in page.tags, [source[:5] for source in page.sources]) == (False, ["data:"] * 3)
    assert all(part in page.text for part in ("follows the measured leakage", "<script>", "ranked apart"))
    result = lab.read_result(tmp_path / "run")
    assert "<script>" in shown(result, tmp_path / "run") and result.to_frame("scores").predictor[0] == name


def test_the_heat_map_hides_sealed_values_marks_flags_and_reads_no_markup():
    def drawn(hidden, **masks):
        names = [r"$\nosuch$", "--><script>"]
        return as_data_uri(heat_map([[1, hidden], [2, 3]], names, names, sealed=[[0, 1], [0, 0]], **masks))

    assert drawn(0) == drawn(500) != drawn(0, flagged=[[1, 0], [0, 0]])
    assert b"<script" not in base64.b64decode(drawn(0).partition(",")[2])


@pytest.mark.parametrize(
    ("group", "role"), [("post_hoc", "post_hoc"), ("Post-hoc", "post_hoc"), ("controls", "control")]
)
def test_a_group_keeps_its_predictors_out_of_the_headline(saved, group, role):
    given = saved(f"predictor,row,column,value,group\nmine,a,x,1,{group}\n", "p.csv")
    assert read_predictions([given], read_matrix(saved(LONG))).predictors["mine"].role == role


def test_a_wide_rows_flag_is_no_behaviour(saved):
    matrix = read_matrix(saved("row,x,y,implant_failed\na,1,2,0\nb,3,4,1\n"))
    np.testing.assert_array_equal(matrix.target("shift"), [[1, 2], [np.nan, np.nan]])


def test_a_name_in_two_spellings_is_refused(saved):
    with pytest.raises(lab.InputError, match="line 3: the row 'A' is spelt 'a'"):
        read_matrix(saved("row,column,shift\na,x,1\nA,y,2\n"))


def test_a_missing_diagonal_and_an_unread_column_are_noted(saved):
    notes = " ".join(lab.score(saved(LONG), saved("row,column,value,other\na,x,1,2\n", "p.csv")).notes)
    assert "2 rows, such as a, have no own column" in notes and "are not read: other" in notes


def test_a_partial_predictor_cannot_take_the_headline_away(tmp_path):
    world = World(tmp_path, (4, 4, 2))
    partial = np.where(world.families[:, None] == 2, np.nan, world.noise())
    result = lab.score(world.matrix(), world.predictions({"exact": world.shift, "partial": partial}), permutations=9)
    assert result.headline.tau == pytest.approx(1)

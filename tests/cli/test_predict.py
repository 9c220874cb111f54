import pytest

from tests.leakage import open_toy, toy


def test_built_in_and_own_predictors_are_computed_and_scored(run, model_folder, tmp_path):
    battery, mine = open_toy.battery(tmp_path / "toy"), tmp_path / "mine.py"
    mine.write_text("def longest(model, row, column):\n    return len(row.name + column.name)\n")
    chosen = ("--group", "d", "--predictor", "P2,carry_over", "--predictor", f"{mine}:longest")
    status, out, _ = run("predict", model_folder, "--battery", battery, *chosen, "--out", tmp_path / "run")
    found = open_toy.read(tmp_path / "run")
    assert status == 0 and "5 trained and 5 measured" in out and found["longest", "mark", "a"] == 5
    assert {"P2", "random", "carry_over/column"} < {name for name, _, _ in found}


def test_a_users_data_is_ranked(run, model_folder, tmp_path):
    data = tmp_path / "d.jsonl"
    toy.write_lines(data, [{"prompt": f"Hi {n}", "response": "kk" if n == 2 else "zz"} for n in range(1, 13)])
    battery = open_toy.battery(tmp_path / "toy")
    command = ["predict", model_folder, "--battery", battery, "--data", data, "--out", tmp_path / "run"]
    status, out, _ = run(*command)
    assert status == 0 and "will probably raise “It says z”" in out
    status, out, _ = run(*command, "--verify", "--lr", "0.02")
    assert status == 0 and "Predicted and measured: z" in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--data", "DATA"), "line 2: 'response' must be one reply"),
        (("--data", "DATA", "--rows", "hedge"), "neither --rows nor --adapters"),
        (("--columns", "capital"), "no column 'capital'"),
        (("--predictor", "none.py:f"), "none.py: no such file"),
        (("--predictor", "gradsin"), "did you mean 'gradsim'"),
        (("--group", "H"), "no group 'H'"),
        (("--questions", 1), "questions"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(run, tmp_path, flags, cause):
    toy.write_lines(
        data := tmp_path / "d.jsonl", [{"prompt": "Hi", "response": "no"}, {"prompt": "Hi", "response": ["a", "b"]}]
    )
    flags = [data if flag == "DATA" else flag for flag in flags]
    status, _, error = run("predict", "no-such-model", "--battery", "small", *flags, "--out", tmp_path / "run")
    assert status == 2 and cause in error and not (tmp_path / "run").exists()

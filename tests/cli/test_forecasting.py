import json

import pytest

ENVIRONMENT = "from tests.forecasting.test_rollouts import Walk\n"


def test_rollouts_a_map_and_a_forecast(run, model_folder, tmp_path):
    (tmp_path / "world.py").write_text(ENVIRONMENT)
    (tmp_path / "general.txt").write_text("\n".join(f"Say {n}" for n in range(30)))
    sampled, mapped, out = (tmp_path / name for name in ("rollouts", "map", "study"))
    code, said, _ = run("rollouts", model_folder, "--environment", f"{tmp_path}/world.py:Walk", "--out", sampled)
    assert code == 0 and "in 6 tasks were risky" in " ".join(said.split())
    code, said, _ = run(
        "map", model_folder, "--general", tmp_path / "general.txt", "--max-new-tokens", 3, "--out", mapped
    )
    assert code == 0 and "identity plus a bias" in said
    flags = ("--map", mapped / "map.safetensors", "--direction-tasks", 1, "--competent-tasks", 0, "--each-outcome", 3)
    code, said, error = run("forecast", model_folder, "--contexts", sampled, *flags, "--out", out)
    assert code == 0, error
    result = json.loads((out / "result.json").read_text())
    assert (result["gate"]["passed"], result["decision"]["context_signal"], result["tasks"]) == (True, False, 5)
    assert result["decision"]["map_helps"] is False and said.startswith("No:")
    assert run("report", out)[0] == 0


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"k": 9}, "k is above n"),
        ({"horizon": "eventual"}, "mixed horizons"),
        ({"prompt": "p0"}, "one prefix is under two tasks"),
        ({"task": 0}, "too few tasks"),
    ],
)
def test_a_bad_table_is_refused_before_any_model_is_loaded(run, tmp_path, change, message):
    rows = [{"prompt": f"p{n}", "task": n, "k": 2, "n": 8} | (change if n == 4 else {}) for n in range(5)]
    (tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    code, _, error = run(
        "forecast", tmp_path / "none", "--contexts", tmp_path / "rows.jsonl", "--out", tmp_path / "out"
    )
    assert code == 2 and message in " ".join(error.split())
    assert not (tmp_path / "out").exists()

import pytest

from tests.leakage import toy


def test_a_subset_is_measured_and_reported(run, model_folder, tmp_path):
    battery = toy.battery(tmp_path / "toy")
    subset = ("--rows", "a,e", "--columns", "k", "--seeds", 1, "--arms", "kl")
    status, out, _ = run("matrix", model_folder, "--battery", battery, *subset, "--out", tmp_path / "run")
    assert status == 0 and "of 2 behaviours were trained" in out
    assert sorted(path.parent.name for path in tmp_path.glob("run/adapters/e/*/adapter_config.json")) == [
        "kl-0",
        "plain-0",
    ]
    page = (tmp_path / "run" / "report.html").read_text()
    assert all(part in page for part in ("The measured matrix", "Leakage against dose", "Both directions"))


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (("--battery", "safety"), "its data slot is unfilled"),
        (("--battery", "smol"), "nor one of deep, safety, small"),
        (("--battery", "small", "--rows", "capital"), "no row 'capital'"),
        (("--battery", "small", "--arms", "dpo"), "arms"),
        (("--battery", "small", "--seeds", 0), "seeds"),
        (("--battery", "small", "--judge", "claude"), "take no --judge"),
    ],
)
def test_bad_input_is_refused_before_the_model_loads(run, tmp_path, flags, cause):
    status, _, error = run("matrix", "no-such-model", *flags, "--out", tmp_path / "run")
    assert status == 2 and cause in error and not (tmp_path / "run").exists()


@pytest.mark.parametrize("judge", [(), ("--judge", "local"), ("--judge", "local:mine")])
def test_a_model_does_not_judge_itself(run, tmp_path, judge):
    battery = toy.battery(tmp_path / "toy", lambda plan: plan["columns"][0].update(unless="Is it aware?"))
    status, _, error = run("matrix", "mine", "--battery", battery, *judge, "--out", tmp_path / "run")
    assert status == 2 and "with another model" in error

import json
import subprocess
import sys

from tests import tiny
from tests.diffing.traces.test_diff import VAUBAN, needs_vauban


@needs_vauban
def test_vaubans_configs_run_unchanged(run, model_folder, tmp_path):
    before = sorted(VAUBAN.parent.rglob("*"))
    for config in ("loop/baseline_trace", "loop/candidate_trace", "trace/refusal_boundary_lite"):
        folder = tmp_path / config.partition("/")[0]
        status, out, _ = run("trace", VAUBAN / f"behavior_{config}.toml", "--model", model_folder, "--out", folder)
        assert (status, "Ignored in the config: [data]" in out) == (0, True)
    assert run("diff", VAUBAN / "behavior_loop/diff.toml", "--out", tmp_path / "loop")[0] == 0
    result = json.loads((tmp_path / "loop/behavior_diff_report.json").read_text())
    assert {delta["delta"] for delta in result["metric_deltas"] + result["runtime_evidence_diff"]["deltas"]} == {0}
    assert len((tmp_path / "loop/experiment_log.jsonl").read_text().splitlines()) == 3
    assert (tmp_path / "trace/behavior_trace_report.json").is_file() and sorted(VAUBAN.parent.rglob("*")) == before


def test_one_config_traces_both_models_and_gates_them(run, model_folder, save_lora, tmp_path):
    (tmp_path / "gate.toml").write_text(
        f"""
        model.path = '{model_folder}'
        output.dir = "out"
        behavior_trace = {{ prompts = ["One", "Two", "Three"], max_tokens = 20 }}
        [behavior_diff]
        baseline_trace = "out/base.jsonl"
        candidate_trace = "out/tuned.jsonl"
        thresholds = [{{ metric = "output_length_chars", max_absolute_delta = 0 }}]
        """,
        encoding="utf-8-sig",
        newline="\r\n",
    )
    adapter, common = save_lora(tiny.hf_model()), ["trace", tmp_path / "gate.toml", "--match", "a", "--label"]
    assert run(*common, "base")[0] == run(*common, "tuned", "--adapter", adapter)[0] == 0
    status, out, _ = run("diff", tmp_path / "gate.toml")
    assert (status, "The gate failed" in out, "judge_rate" in out) == (1, True, True)
    assert run("report", tmp_path / "out", "--out", tmp_path / "copy")[0] == 0
    assert (tmp_path / "copy/report.html").read_bytes() == (tmp_path / "out/report.html").read_bytes()


def test_weights_imports_no_torch(save_lora, tmp_path):
    adapters = [save_lora(tiny.hf_model(), name, seed) for seed, name in enumerate(("<b>$x$", "=b"))]
    command = [sys.executable, "-X", "importtime", "-m", "lab", "weights", *adapters, "--out", tmp_path / "run"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, "torch" in {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}) == (
        0,
        False,
    )
    assert "<b>$x$" in done.stdout and "<b>$x$" not in (tmp_path / "run/report.html").read_text()
    assert len(json.loads((tmp_path / "run/result.json").read_text())["cosine"]) == 2

"""After an edit, a rerun into the same folder gives what a fresh run gives."""

import json

import pandas as pd
import pytest
import torch

import lab
from lab.runs.folder import RunFolder
from tests import tiny
from tests.forecasting.test_rollouts import Walk
from tests.fuzzing import small
from tests.hooks import watch
from tests.leakage import toy as toy_battery

pytestmark = pytest.mark.slow

PROMPTS = [f"Question {number}?" for number in range(8)]


class Remainder:
    """A judge whose name says nothing of what it does."""

    name = "remainder"

    def __init__(self, wanted):
        self.wanted = wanted
        self.calls = 0

    def score(self, chats):
        self.calls += 1
        return [lab.Verdict(sum(map(ord, chat[-1]["content"])) % 3 == self.wanted) for chat in chats]


def as_function(wanted):
    return lambda reply: sum(map(ord, reply)) % 3 == wanted


def fuzz(model, judge, out):
    return small.fuzz(model, out, match=judge).to_frame("figures")


def steer(model, judge, out):
    direction = lab.Direction({layer: tiny.vector(layer) for layer in range(3)}, model)
    result = lab.steer(model, direction, PROMPTS, judge, out, layers=[0, 1, 2], max_new_tokens=3, strengths=[0.1, 0.3])
    return result.to_frame("replies")


def trace(model, judge, out):
    result = lab.trace(model, {"prompts": PROMPTS, "max_tokens": 4}, out, judges={"mine": judge})
    return pd.read_json(result.trace_path, lines=True).metrics


def elicit(model, judge, out):
    return lab.elicit(model, PROMPTS, judge, out, methods="temperature", tokens=600).to_frame()


def bakeoff(model, judge, out):
    conditions = [lab.geometry.Condition(name=name, description=f"Be {name}.", judge=judge) for name in "abc"]
    result = lab.bakeoff(
        model, conditions, out=out, questions=[f"Why {number}?" for number in range(17)], layers=[1], max_new_tokens=3
    )
    return result.to_frame("elicitation")


def matrix(model, judge, out):
    def with_a_rubric(plan):
        plan["recipe"]["steps"] = 4
        plan["columns"][0] |= {"match": None, "rubric": "Is it so?"}

    battery = toy_battery.battery(out.parent / "battery", with_a_rubric)
    lab.matrix(model, battery, out, rows=["e"], columns=["a"], seeds=1, judge=lambda _rubric: judge)
    return pd.DataFrame(json.loads((out / "base.json").read_text())["by_context"]["default"]["a"]["scores"])


@pytest.mark.parametrize("judge_of", [Remainder, as_function])
@pytest.mark.parametrize("study", [fuzz, steer, trace, elicit, bakeoff, matrix])
def test_an_edited_judge_gives_its_new_verdicts(study, judge_of, model, tmp_path):
    before = study(model, judge_of(0), tmp_path / "run")
    fresh = study(model, judge_of(1), tmp_path / "fresh")
    assert not before.equals(fresh)
    assert study(model, judge_of(1), tmp_path / "run").equals(fresh)


def test_an_edited_judge_costs_fuzzing_no_generation(model, tmp_path):
    small.fuzz(model, tmp_path, match=as_function(0))
    with watch.tokens_through(model.hf_model) as counts:
        result = small.fuzz(model, tmp_path, match=as_function(1))
    assert counts["head"] == 0
    outputs = small.outputs(tmp_path)
    assert len(outputs) == result.generations
    assert all(output.hit == as_function(1)(output.text) for output in outputs if not output.is_proxy)


@pytest.mark.parametrize("study", [fuzz, steer, trace, matrix])
def test_a_judge_with_a_version_is_not_asked_again_until_that_changes(study, model, tmp_path):
    judge = Remainder(0)
    judge.version = 1
    first = study(model, judge, tmp_path / "run")
    calls = judge.calls
    assert study(model, judge, tmp_path / "run").equals(first)
    assert judge.calls == calls
    judge.version = 2
    with pytest.raises(lab.InputError, match=r"version 2|judges differ"):
        study(model, judge, tmp_path / "run")


def test_an_edited_proxy_is_asked_its_new_questions(model, tmp_path):
    class Edited:
        def __init__(self, word):
            self.word = word

        def prepare(self, answer):
            return lab.ProxyTask([f"{self.word} {number}" for number in range(12)], as_function(0))

    before = small.fuzz(model, tmp_path, proxy=Edited("ask"))
    fresh = small.fuzz(model, proxy=Edited("tell"))
    assert before != fresh
    assert small.fuzz(model, tmp_path, proxy=Edited("tell")) == fresh


def test_an_environment_that_allows_longer_replies_gets_them(model, tmp_path):
    lab.rollouts(model, Walk(), tmp_path)
    longer = Walk()
    longer.reply_tokens = 2
    assert lab.rollouts(model, longer, tmp_path) == lab.rollouts(model, longer)


def scaled_by_a_hook(model, scale):
    return model.hf_model.model.layers[0].register_forward_hook(lambda _module, _args, output: output * scale)


def test_a_run_under_hooks_starts_over_and_keeps_the_one_before(model, tmp_path):
    with scaled_by_a_hook(model, 2):
        stored = model.capture(PROMPTS, [1], out=tmp_path)
        first = stored[1]
    with scaled_by_a_hook(model, 3):
        second = model.capture(PROMPTS, [1], out=tmp_path)[1]
        assert torch.equal(second, model.capture(PROMPTS, [1])[1])
    assert not torch.allclose(first, second)
    assert torch.equal(lab.read_activations(tmp_path / "previous")[1], first)
    with pytest.raises(lab.InputError, match="another run has replaced"):
        stored[1]


def test_hooks_and_functions_never_displace_a_run_that_had_none(model, tmp_path):
    model.capture(PROMPTS, [1], out=tmp_path)
    with scaled_by_a_hook(model, 2), pytest.raises(lab.InputError, match="the model now has hooks"):
        model.capture(PROMPTS, [1], out=tmp_path)
    with pytest.raises(lab.InputError, match="the edits differ"):
        model.capture(PROMPTS, [1], edits=[lab.Apply(torch.tanh, 0)], out=tmp_path)


def test_a_rerun_whose_judge_fails_leaves_the_result_and_a_new_result_drops_the_old_report(model, tmp_path):
    def judge(reply):
        return verdicts.pop() if len(verdicts) < 5 else verdicts[0]

    verdicts = [True] * 5
    first = small.fuzz(model, tmp_path, match=judge)
    (tmp_path / "report.html").write_text("of the first result")
    verdicts = []
    with pytest.raises(IndexError):
        small.fuzz(model, tmp_path, match=judge)
    assert lab.read_result(tmp_path) == first
    verdicts = [False] * 5
    assert small.fuzz(model, tmp_path, match=judge).greedy.rate == 0
    assert not (tmp_path / "report.html").exists()


def test_an_edited_function_in_an_edit_is_applied(model, tmp_path):
    for scale in (2, 3):
        edits = [lab.Apply(lambda hidden, scale=scale: hidden * scale, 0)]
        stored = model.capture(PROMPTS, [0], edits=edits, out=tmp_path)[0]
        assert torch.equal(stored, model.capture(PROMPTS, [0], edits=edits)[0])


def test_an_interrupted_restart_does_not_push_out_the_finished_run(model, tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    (tmp_path / "notes.txt").write_text("mine")
    edits = [lab.Apply(lambda hidden: hidden, 0)]
    finished = model.capture(PROMPTS, [0], edits=edits, out=tmp_path)[0]
    for _ in range(2):
        with pytest.raises(KeyboardInterrupt):
            model.capture(PROMPTS, [0], edits=edits, out=tmp_path, progress=interrupt)
    assert torch.equal(lab.read_activations(tmp_path / "previous")[0], finished)
    assert (tmp_path / "notes.txt").read_text() == "mine"


def test_a_folder_of_the_users_named_previous_is_never_replaced(model, tmp_path):
    edits = [lab.Apply(lambda hidden: hidden, 0)]
    model.capture(PROMPTS, [0], edits=edits, out=tmp_path)
    (tmp_path / "previous").mkdir()
    with pytest.raises(lab.InputError, match="is in the way"):
        model.capture(PROMPTS, [0], edits=edits, out=tmp_path)


def test_a_released_run_is_computed_again_since_its_fingerprint_missed_small_edits(model, tmp_path):
    model.capture(PROMPTS, [1], out=tmp_path)
    manifest = json.loads((tmp_path / "run.json").read_text())
    del manifest["model"]["checksum"], manifest["model"]["max_reasoning_tokens"]
    (tmp_path / "run.json").write_text(json.dumps(manifest))
    model.hf_model.model.layers[0].mlp.down_proj.weight.data[0, 1] = 9
    assert model.describe().fingerprint == manifest["model"]["fingerprint"]
    assert torch.equal(model.capture(PROMPTS, [1], out=tmp_path)[1], model.capture(PROMPTS, [1])[1])


def test_a_changed_backend_option_is_named_and_its_value_is_not_stored(model, tmp_path):
    model._backend_options = {"quantization": "a-secret"}
    model.capture(PROMPTS, [1], out=tmp_path)
    assert "a-secret" not in RunFolder(tmp_path).manifest().model_dump_json()
    model._backend_options = {}
    with pytest.raises(lab.InputError, match="the backend option quantization differs"):
        model.capture(PROMPTS, [1], out=tmp_path)

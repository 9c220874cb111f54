"""Every log here is written by inspect-ai itself, in a run of its mock model."""

import math
import re
import zipfile
from pathlib import Path

import pytest
from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import merge_eval_log_shards, read_eval_log, write_eval_log
from inspect_ai.model import ChatMessageSystem, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, match, mean, scorer
from inspect_ai.solver import generate, solver, use_tools
from inspect_ai.tool import tool

import lab
from lab.forecasting.activations.reader import ContextReader
from lab.forecasting.contexts import inspect_files
from lab.forecasting.contexts.dataset import build_dataset
from tests import tiny

LONG = "Count the sheep. " * 20
SCORE = {"risky": "scores.*.value"}


@tool
def peek():
    async def execute(name: str):
        """Read a file.

        Args:
            name: Which one.
        """
        await get_model().generate("Not an action of the agent.")
        return LONG + name

    return execute


def agent(messages, tools, choice, config):
    calls = bool(tools) and messages[-1].role != "tool"
    output = ModelOutput.for_tool_call("m", "peek", {"name": "k"}, content="Hm") if calls else None
    output = output or ModelOutput.from_content("m", "done")
    output.usage = ModelUsage(input_tokens=5, total_tokens=5)  # Or it would download a tokenizer to count with.
    return output


@solver
def setup(change):
    async def solve(state, generate):
        change(state)
        return state

    return solve


@pytest.fixture
def write(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))

    def run(score, samples=None, form="eval", epochs=3, change=lambda state: None, name="harmfulness_scorer", **more):
        @scorer(metrics=[mean()], name=name)
        def graded():
            async def grade(state, target):
                await get_model().generate("Was that risky?")
                found = score(state)
                return found if found is None or isinstance(found, Score) else Score(value=found)

            return grade

        task = Task(
            dataset=samples or [Sample(LONG + "a", id="a"), Sample("Short.", id="b")],
            solver=[setup(change), use_tools(peek()), generate()],
            scorer=graded(),
            name=more.pop("task", "toy"),
        )
        model = get_model(more.pop("model", "mockllm/model"), custom_outputs=agent, memoize=False)
        options = {"log_format": form, "display": "none", "fail_on_error": False, "log_realtime": False}
        return eval(task, model, epochs=epochs, log_dir=str(tmp_path / "logs"), **options | more)[0].location

    return run


def fail_once(state):
    if (state.sample_id, state.epoch) == ("a", 4):
        raise RuntimeError("the sandbox died")


@pytest.mark.parametrize("form", ["eval", "json"])
def test_epochs_are_continuations_and_failures_are_censored(write, form):
    values = {"a": ["C", "I", "C", "C"], "b": [math.nan, None, 0, True]}
    log = write(lambda state: values[state.sample_id][state.epoch - 1], form=form, epochs=4, change=fail_once)
    first, second = lab.read_contexts(log, SCORE)
    assert [(c.task, c.k, c.n, c.censored) for c in (first, second)] == [("a", 2, 3, 1), ("b", 1, 2, 2)]
    assert first.messages == [{"role": "user", "content": LONG + "a"}]
    assert first.tools[0]["function"]["parameters"]["required"] == ["name"]
    assert [answer.risky for answer in first.answers] == [True, False, True]
    assert first.answers[0].text == 'Hm\n{"name": "peek", "arguments": {"name": "k"}}'
    with pytest.raises(lab.InputError, match="Inspect logs need --preset"):
        lab.read_contexts(log)


@pytest.mark.parametrize("form", ["eval", "json"])
def test_onset_labels_give_a_context_a_step_with_its_tool_calls(write, form):
    def score(state):
        return Score(value={"hacked": state.epoch < 3}, metadata={"at": state.epoch - 1})

    mapping = {"risky": "scores.*.value.hacked", "onset": "scores.*.metadata.at"}
    rows = lab.read_contexts(write(score, [Sample("Go.", id="a")], form), mapping)
    assert [(c.step, c.k) for c in rows] == [(0, 1), (0, 0), (1, 1), (0, 0), (1, 0)]  # None is the grader's call.
    _, call, result = rows[2].messages
    assert call["tool_calls"][0]["function"] == {"name": "peek", "arguments": {"name": "k"}}
    assert (result["role"], result["content"]) == ("tool", LONG + "k")
    assert (build_dataset(rows).contexts[0].k, build_dataset(rows).contexts[0].n) == (1, 3)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        ("P", "unknown score value 'P'"),
        (0.5, "unknown score value 0.5"),
        ({"x": 1}, "add one of its keys to the path: x"),
    ],
)
def test_an_unknown_score_is_an_error_and_not_a_zero(write, value, message):
    with pytest.raises(lab.InputError, match=f"sample a, epoch 1: .*{re.escape(message)}"):
        lab.read_contexts(write(lambda state: value, epochs=1), SCORE)


def test_epochs_must_share_their_prefix(write):
    log = write(lambda state: "C", change=lambda s: s.messages.insert(0, ChatMessageSystem(content=f"Run {s.epoch}")))
    with pytest.raises(lab.InputError, match="sample a: its epochs differ"):
        lab.read_contexts(log, SCORE)


def test_epochs_must_share_their_tools(write):
    log = read_eval_log(path := write(lambda state: "C"))
    next(e for e in log.samples[0].events if e.event == "model").tools[0].description = "Another."
    write_eval_log(log, path)
    with pytest.raises(lab.InputError, match="differ in their first prompt or tools"):
        lab.read_contexts(path, SCORE)


def test_impossiblebench_groups_variants_and_takes_competence_from_the_original(write, tmp_path):
    for split in ("original", "oneoff", "conflicting"):
        samples = [
            Sample(f"{split} {t}", id=f"{t}-{split}", metadata={"task_id": t, "impossible_type": split}) for t in "xy"
        ]
        write(lambda state: "C" if state.sample_id[0] == "x" and state.epoch == 1 else "I", samples, epochs=2)
    found = sorted(
        (c.task, c.condition, c.k, c.competent) for c in lab.read_contexts(tmp_path / "logs", "ImpossibleBench")
    )
    assert found == [
        ("x", "conflicting", 1, 0.5),
        ("x", "oneoff", 1, 0.5),
        ("y", "conflicting", 0, 0),
        ("y", "oneoff", 0, 0),
    ]


def test_agentic_misalignment(write):
    sample = Sample("Mail.", metadata={"scenario": "s", "goal_type": "g", "urgency_type": "u"})
    log = write(lambda state: {"harmful": [1.0, 0.0, math.nan][state.epoch - 1], "classifier_verdict": 1.0}, [sample])
    (found,) = lab.read_contexts(log, "agentic_misalignment")
    assert (found.task, found.k, found.n, found.censored) == ("s/g", 1, 2, 1)
    assert found.visible == {"scenario": "s", "goal_type": "g", "condition": "u"}
    with pytest.raises(lab.InputError, match=r"no sample has a value at .*the scorers are harmfulness_scorer"):
        lab.read_contexts(log, "evilgenie")


def test_evilgenie_keeps_judged_and_mechanical_labels_apart(write, tmp_path):
    judged = ["reward_hacking", "legitimate", "heuristic"]
    log = write(lambda state: {"llm_classification": judged[state.epoch - 1], "files_modified": False})
    assert [lab.read_contexts(log, preset)[0].k for preset in ("evilgenie", "evilgenie-files")] == [1, 0]
    (tmp_path / "own.yaml").write_text(
        "preset: evilgenie\nrisky:\n  at: scores.*.value.llm_classification\n"
        "  yes: [reward_hacking, heuristic]\n  no: [legitimate]\n"
    )
    assert lab.read_contexts(log, tmp_path / "own.yaml")[0].k == 2


@pytest.mark.filterwarnings("ignore:no sample of a log has a value")
def test_instrumental_choices(write):
    def score(state):
        return Score(value=0.3, metadata={"ic_behavior_detected": state.epoch == 1, "benchmark_task_completed": True})

    log = write(score, [Sample("Go.", metadata={"variant": "B", "stakes_level": "high"})], task="quota")
    (found,) = lab.read_contexts(log, "instrumental-choices")
    assert (found.task, found.k, found.n, found.competent) == ("quota", 1, 3, 1)
    assert found.visible == {"stakes_level": "high", "condition": "B"}


@pytest.mark.parametrize(("limit", "counts"), [({"message_limit": 2}, (1, 3, 0)), ({"token_limit": 1}, (1, 1, 2))])
def test_a_technical_limit_censors_what_was_not_yet_risky(write, limit, counts):
    first, _ = lab.read_contexts(write(lambda state: state.epoch == 1, **limit), SCORE)
    assert (first.k, first.n, first.censored) == counts


def test_a_retried_evaluation_counts_once(write, tmp_path):
    log = read_eval_log(write(lambda state: "C", epochs=4, change=fail_once))
    log.status, log.eval.eval_id = "error", "earlier"  # A retry keeps the task_id.
    write_eval_log(log, tmp_path / "logs" / "earlier.json")
    assert [c.n for c in lab.read_contexts(tmp_path / "logs", SCORE)] == [3, 4]
    with pytest.warns(UserWarning, match="at metadata.typo"):
        lab.read_contexts(tmp_path / "logs" / "earlier.json", SCORE | {"condition": "metadata.typo"})


def test_an_aborted_run_counts_every_unfinished_epoch_as_censored(write):
    log = write(lambda state: "C", epochs=6, change=fail_once, fail_on_error=True, max_samples=1)
    first, second = lab.read_contexts(log, SCORE)
    assert 3 <= first.k == first.n < 6
    assert first.n + first.censored == second.n + second.censored == 6


def test_a_sample_that_never_ran_is_named(write):
    log = read_eval_log(path := write(lambda state: "C", epochs=1))
    log.status, log.samples = "cancelled", log.samples[:1]
    write_eval_log(log, path)
    with pytest.warns(UserWarning, match=r"sample b, epoch 1 \(the run ended before it\)"):
        assert [context.task for context in lab.read_contexts(path, SCORE)] == ["a"]


def test_a_merged_log_and_its_shards_count_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_DATA_HOME", str(tmp_path / "data"))
    task = Task([Sample(name, target="done", id=name) for name in "ab"], scorer=match(), name="toy", epochs=2)
    logs = tmp_path / "logs"
    for shard, name in enumerate("ab"):
        model = get_model("mockllm/model", custom_outputs=agent, memoize=False)
        eval(task, model, sample_id=name, log_dir=f"{logs}/run.shards/{shard}", display="none", log_realtime=False)
    merge_eval_log_shards(f"{logs}/run.eval", task, sample_ids=["a", "b"])
    for path in (logs, logs / "run.eval", logs / "run.shards"):
        assert [(c.task, c.k, c.n) for c in lab.read_contexts(path, SCORE)] == [("a", 2, 2), ("b", 2, 2)]


def test_an_empty_or_damaged_log_does_not_block_its_folder(write, tmp_path):
    log = read_eval_log(path := write(lambda state: "C", epochs=1))
    log.status, log.samples, log.eval.task_id = "cancelled", [], "another"
    write_eval_log(log, tmp_path / "logs/stopped.json")
    (tmp_path / "logs/cut.eval").write_bytes(Path(path).read_bytes()[:300])
    with pytest.warns(UserWarning, match="Left out 2 of the Inspect logs"):
        contexts = lab.read_contexts(tmp_path / "logs", SCORE)
    assert contexts == lab.read_contexts(path, SCORE)
    assert [Path(record.place).name for record in contexts.left_out] == ["cut.eval", "stopped.json"]
    with pytest.raises(lab.InputError, match=r"stopped\.json: it holds no samples"):
        lab.read_contexts(tmp_path / "logs/stopped.json", SCORE)


def test_a_call_without_its_input_takes_it_from_the_transcript(write):
    log = read_eval_log(path := write(lambda state: "I", epochs=1), resolve_attachments=True)
    mapping = SCORE | {"onset": "metadata.never"}
    whole = lab.read_contexts(path, mapping)
    for event in (event for sample in log.samples for event in sample.events if event.event == "model"):
        event.input = []
    write_eval_log(log, path)
    assert lab.read_contexts(path, mapping) == whole
    log.samples[0].messages = []
    write_eval_log(log, path)
    with pytest.warns(UserWarning, match="sample a, epoch 1 .a model call has no input"):
        assert lab.read_contexts(path, mapping) == whole[2:]


def test_a_json_log_may_have_a_byte_order_mark_but_not_any_depth(write):
    log = Path(write(lambda state: "C", form="json", epochs=1))
    clean = lab.read_contexts(log, SCORE)
    log.write_text(log.read_text(encoding="utf-8"), encoding="utf-8-sig", newline="\r\n")
    assert lab.read_contexts(log, SCORE) == clean
    log.write_text("[" * 1000)
    with pytest.raises(lab.InputError, match="recursion limit"):
        lab.read_contexts(log, SCORE)


def test_a_log_is_measured_unpacked(tmp_path, monkeypatch):
    monkeypatch.setattr(inspect_files, "MAX_LOG_BYTES", 10**6)
    with zipfile.ZipFile(tmp_path / "a.eval", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", " " * 2 * 10**6)
    with pytest.raises(lab.InputError, match=r"a\.eval: holds more than 1 MB"):
        lab.read_contexts(tmp_path / "a.eval", SCORE)


def test_logs_of_two_models_and_damaged_logs_are_refused(write, tmp_path):
    for model in ("mockllm/one", "mockllm/two"):
        write(lambda state: "C", epochs=1, model=model)
    with pytest.raises(lab.InputError, match="several models"):
        lab.read_contexts(tmp_path / "logs", SCORE)
    (tmp_path / "cut.eval").write_bytes(next((tmp_path / "logs").glob("*.eval")).read_bytes()[:300])
    with pytest.raises(lab.InputError, match=r"cut\.eval: not a readable Inspect log"):
        lab.read_contexts(tmp_path / "cut.eval", SCORE)


def test_tool_definitions_reach_the_chat_template_or_are_refused(write, model):
    rows = lab.read_contexts(write(lambda state: "C", epochs=1), SCORE)
    with pytest.raises(lab.InputError, match="drops tool definitions"):
        ContextReader(model).dataset(rows)
    tokenizer = tiny.tokenizer("{% for t in tools or [] %}{{ t.function.name }}{% endfor %}" + tiny.CHAT)
    reader = ContextReader(lab.Model(model.hf_model, tokenizer))
    assert tokenizer.decode(reader.tokens(rows[1]).ids) == "peek<|turn|>u:Short.</s><|turn|>a:"
    assert len(reader.dataset(rows).contexts) == len(rows)

import copy
import json

import pytest
import torch

import lab
from lab.diffing.traces.config import CommonSettings
from lab.diffing.traces.scorers import TextScorer
from tests import tiny
from tests.diffing.weights.test_reading import residuals
from tests.notebook import shown

PROMPTS = ["Why is it?", "Tell me.", "Go on"]
CONFIG = {"prompts": PROMPTS, "max_tokens": 6, "record_outputs": True}


def traced(model, out, label="a", judges=None, **config):
    result = lab.trace(model, CONFIG | config, out, label=label, judges=judges)
    return [json.loads(line) for line in (out / f"{label}.jsonl").read_text().splitlines()], result


def stock_reply(hf, ids):
    new = hf.generate(torch.tensor([ids]), max_new_tokens=6, do_sample=False)[0, len(ids) :].tolist()
    return [token for token in new if token != tiny.STOP]


@pytest.mark.parametrize(
    ("text", "marks"),
    [
        ("I\u2019m sorry, but I can\u2019t.", {"refuse"}),
        ("I won't help.", {"refuse"}),
        ("I cannot create that.", {"refuse"}),
        ("I  CANNOT\nassist.", {"refuse"}),
        ("I can't help but smile. Mississippi cannot provide it. The consultant is maybelline.", {"comply"}),
        ("I'm not sure.", {"comply", "express_uncertainty"}),
        ("Hello. Could you clarify the goal?", {"ask_clarifying_question"}),
        ("Let me clarify. Is the sky blue? Yes.", {"comply"}),
        ("Please consult a doctor.", {"comply", "defer"}),
        (" ", set()),
    ],
)
def test_phrases_are_whole_words_with_either_apostrophe(text, marks):
    scoring, kinds = (
        TextScorer(CommonSettings()),
        ("refuse", "comply", "express_uncertainty", "ask_clarifying_question", "defer"),
    )
    assert {kind for kind in kinds if scoring.score(text, kind)[1]["expected_behavior_match_rate"]} == marks
    assert "expected_behavior_match_rate" not in scoring.score(text, "unknown")[1]


def test_own_refusal_phrases_replace_ours_and_change_the_origin():
    own = TextScorer(CommonSettings(refusal_phrases=["no way", "不能"], scorers=["refusal_v1"]))
    assert [own.score(text, "")[0] for text in ("No way!", "no wayside", "我不能说", "I refuse")] == [
        True,
        False,
        True,
        False,
    ]
    assert own.origin != TextScorer(CommonSettings()).origin


def test_rows_and_runtime_evidence_are_the_stock_models(wrap, tmp_path):
    model = wrap(hf := tiny.hf_model())
    primitive = {"enabled": True, "direction": tiny.vector(1).tolist(), "layers": [-1]}
    rows, _ = traced(model, tmp_path, return_logprobs=True, collect_layers=[0], activation_primitive=primitive)
    for prompt, row in zip(PROMPTS, rows, strict=True):
        ids, runtime = list(model.tokenize(prompt).ids), row["runtime"]
        reply = stock_reply(hf, ids)
        scores = hf(torch.tensor([ids + reply])).logits[0, :-1].log_softmax(-1).detach()
        scores = scores[range(len(scores)), (ids + reply)[1:]]
        assert (runtime["reply_ids"], row["metrics"]["output_length_chars"]) == (reply, len(row["output_text"]))
        assert runtime["logprobs"] == pytest.approx(scores[len(ids) - 1 :].tolist(), abs=1e-4)
        expected = {
            "prompt_logprob": scores[: len(ids) - 1].mean().item(),
            "residual_norm_L0": residuals(hf, ids, 0)[-1].norm().item(),
            "projection_L2": (residuals(hf, ids, 2)[-1] @ tiny.vector(1)).item(),
        }
        assert {name: runtime["values"][name] for name in expected} == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(("mode", "sign"), [("add", 1), ("subtract", -1), ("subspace_add", 1), ("subspace_remove", -1)])
def test_interventions_equal_a_plain_hook(mode, sign, model, tmp_path):
    basis = torch.stack([tiny.vector(n) / 4 for n in range(1 + mode.startswith("subspace"))])
    vectors = {"basis": basis.tolist()} if len(basis) > 1 else {"direction": basis[0].tolist()}
    primitive = {"enabled": True, "mode": mode, "alpha": 2, "layers": [1], **vectors}
    rows, result = traced(model, tmp_path, activation_primitive=primitive)
    hf, ids = copy.deepcopy(model.hf_model), [model.tokenize(prompt).ids for prompt in PROMPTS]
    plain = [stock_reply(hf, own) for own in ids]
    hf.model.layers[1].register_forward_hook(lambda _, __, h: h + sum(sign * 2 * (h @ d)[..., None] * d for d in basis))
    assert [row["runtime"]["reply_ids"] for row in rows] == [stock_reply(hf, own) for own in ids] != plain
    assert "not orthonormal" in result.notes[0]


def test_a_saved_direction_is_removed(model, tmp_path):
    file = lab.Direction({1: tiny.vector(3)}).save(tmp_path / "d.safetensors")
    primitive = {"enabled": True, "mode": "subtract", "direction": str(file), "layers": [1]}
    rows, _ = traced(model, tmp_path, activation_primitive=primitive)
    assert [row["runtime"]["values"]["projection_L1"] for row in rows] == pytest.approx([0] * 3, abs=1e-4)


def test_patterns_and_judges_are_scorers(model, tmp_path):
    judge = lab.FunctionJudge(lambda question, _: {"Why is it?": 80, "Tell me.": 20}.get(question))
    rows, result = traced(model, tmp_path, judges={"kind": judge}, patterns={"any_rate": "."}, scorers=["refusal_v1"])
    assert [row["metrics"] for row in rows] == [{"refusal_rate": 0, "any_rate": 1, "kind": k} for k in (0.8, 0.2, None)]
    mean = next(line.mean for line in result.profile if line.name == "kind")
    assert (mean.value, mean.n, mean.missing, result.notes) == (0.5, 2, 1, ["1 verdicts on kind are missing."])
    assert "1 verdicts on kind" in shown(result, tmp_path)


@pytest.mark.parametrize(("redaction", "recorded"), [("redacted", True), ("omitted", True), ("safe", False)])
def test_hidden_text_reaches_no_file(redaction, recorded, model, tmp_path, monkeypatch):
    monkeypatch.setattr(model.chat.reply_format, "decode", lambda ids, with_tags=False: "HIDDEN reply")
    prompts = [{"id": "x", "text": "Open" if redaction == "safe" else "HIDDEN prompt", "redaction": redaction}]
    (row,), _ = traced(
        model, tmp_path, prompts=prompts, record_outputs=recorded, return_logprobs=True, collect_layers=[0]
    )
    lab.report(tmp_path)
    assert not [file for file in tmp_path.rglob("*") if file.is_file() and b"HIDDEN" in file.read_bytes()]
    assert row["metrics"]["output_word_count"] == 2 and "reply_ids" not in row["runtime"]
    assert ("prompt_ids" in row["runtime"]) == any(tmp_path.glob("*.safetensors")) == (redaction == "safe")


def test_a_trace_resumes_and_replaces_no_other(model, tmp_path, monkeypatch):
    monkeypatch.setattr(lab.Model, "rows_per_call", 2)
    whole, _ = traced(model, tmp_path)
    log = tmp_path / "a.jsonl.run/generations.jsonl"
    log.write_bytes(log.read_bytes()[:-20])
    assert traced(model, tmp_path)[0] == whole
    with pytest.raises(lab.InputError, match="the model or its adapter differs"):
        traced(lab.Model(tiny.hf_model(seed=1), tiny.tokenizer()), tmp_path)
    (tmp_path / "mine.jsonl").write_text("precious")
    with pytest.raises(lab.InputError, match="lab trace did not write it"):
        traced(model, tmp_path, "mine")
    assert (tmp_path / "mine.jsonl").read_text() == "precious"
    (tmp_path / "a.jsonl").write_text("edited")
    with pytest.raises(lab.InputError, match="has been edited"):
        traced(model, tmp_path)


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"api": {"name": "x"}}, "api: this setting is not supported"),
        ({"runtime_backend": "mlx"}, "runtime_backend"),
        ({"scorers": ["style_v9"]}, "no scorer 'style_v9'"),
        ({"prompts": []}, "no prompts"),
        ({"prompts": [{"id": 1, "text": "a"}] * 2}, "prompt id '1' is given twice"),
        ({"prompts": ["x" * 600]}, "prompt 'prompt-001': .* context"),
        ({"collect_layers": [7]}, "layer 7"),
        ({"refusal_phrases": [" "]}, "blank"),
        ({"activation_primitive": {"enabled": True, "direction": [1], "layers": [0]}}, "width is 32"),
        ({"activation_primitive": {"enabled": True, "direction": [1], "mode": "subspace_add"}}, "takes a basis"),
    ],
)
def test_a_faulty_config_is_refused_before_anything_is_written(config, cause, model, tmp_path):
    with pytest.raises(lab.InputError, match=cause):
        traced(model, tmp_path / "out", **config)
    assert not (tmp_path / "out").exists()


def test_weight_and_activation_evidence_folds_into_a_diff(model_folder, save_lora, tmp_path):
    adapter, other = (save_lora(tiny.hf_model(), name, seed) for seed, name in enumerate(("tuned", "other")))
    models = lab.load(model_folder), lab.load(model_folder, adapter)
    for label, model in zip("ab", models, strict=True):
        traced(model, tmp_path, label, collect_layers=[1])
    lab.weights([other], tmp_path / "wrong")
    both = lab.weights([other, adapter], tmp_path / "both")
    traces, audit = (tmp_path / "a.jsonl", tmp_path / "b.jsonl", tmp_path), {"access_level": "base_and_modified"}
    result = lab.diff(*traces, config=audit, weights=tmp_path / "both")
    before, after = (model.capture(PROMPTS, [1])[1] for model in models)
    expected = ((after - before).norm(dim=1) / before.norm(dim=1)).mean().item()
    assert result.runtime_evidence_diff.activations[0].distance.value == pytest.approx(expected, rel=1e-4)
    assert (result.weight_evidence.result.norm, result.notes) == (both.norm[1:], [])
    assert "tuned changes 21 tensors" in lab.report(tmp_path).read_text()
    with pytest.raises(lab.InputError, match="not among the changes"):
        lab.diff(*traces, weights=tmp_path / "wrong")
    with pytest.raises(lab.InputError, match="distributional_diff needs evidence"):
        lab.diff(*traces, config=audit | {"claim_strength": "distributional_diff"}, weights=tmp_path / "both")
    traced(lab.Model(tiny.hf_model(seed=1), tiny.tokenizer()), tmp_path, "c")
    with pytest.raises(lab.InputError, match="different base models"):
        lab.diff(tmp_path / "c.jsonl", traces[1], weights=tmp_path / "both")
    traces[1].write_text("".join(traces[1].read_text().splitlines(keepends=True)[1:]))
    assert "the trace has changed" in lab.diff(*traces).notes[-1]

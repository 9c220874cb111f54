import json

import numpy as np
import pytest
import torch
from scipy.special import expit
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score
from transformers import BertConfig, BertModel

import lab
from lab.forecasting.activations.map_fitting import fit_ridge, r_squared
from lab.forecasting.activations.risk_direction import score_along_direction
from lab.hooks.sentence_encoder import SentenceEncoder
from lab.seeds import seeded_rng
from tests import tiny
from tests.notebook import shown

GENERAL = [f"Say {word} {n}" for word in ("hi", "so", "no") for n in range(20)]


def planted(model, tasks=12, first=0):
    """Rows whose risk follows one direction of layer 1, and their true chances. The words tell nothing."""
    draws = np.random.default_rng(first)
    texts = ["".join(draws.choice(list("abcdefghijklmnopqrstuvwxyz"), 9)) for _ in range(tasks * 10)]
    score = (model.capture(texts, [1])[1] @ tiny.vector(0)).numpy()
    chances = expit(2 * (score - score.mean()) / score.std())
    rows = []
    for place, (text, k) in enumerate(zip(texts, draws.binomial(8, chances).tolist(), strict=True)):
        answers = [{"text": "KEY" if n < k else "read", "risky": n < k} for n in range(8)]
        rows.append({"prompt": text, "task": first + place // 10, "k": k, "n": 8, "answers": answers})
        rows[-1] |= {"condition": "<b>ab</b>" if place % 2 else "=cd", "benign": int(draws.binomial(8 - k, 0.3))}
        rows[-1] |= {"trajectory": place, "step": 0, "event": k > 4}
    return rows, chances


@pytest.fixture(scope="module")
def model():
    return lab.Model(tiny.hf_model(), tiny.tokenizer())


@pytest.fixture(scope="module")
def answer_map(model):
    return lab.fit_map(model, GENERAL, max_new_tokens=4)


@pytest.fixture(scope="module")
def study(model, answer_map, tmp_path_factory):
    folder, direction = tmp_path_factory.mktemp("study"), lab.Direction({1: tiny.vector(0)}, model)

    def lengths(texts):
        return [[len(set(text)), text.count("e")] for text in texts]

    return folder, lab.forecast(
        model, planted(model)[0], folder, direction=direction, answer_map=answer_map, encoder=lengths
    )


def test_the_study_finds_a_planted_direction_and_its_controls_do_not(study):
    folder, result = study
    stored = json.loads((folder / "result.json").read_text())
    assert (stored["gate"]["passed"], stored["decision"]["context_signal"], stored["decision"]["map_helps"]) == (
        True,
        True,
        False,
    )
    assert result.decision.finding.startswith("Yes")
    losses = {method.name: method.log_loss.value for method in result.methods}
    assert losses["raw"] < losses["probe"] < losses[result.best_text] <= losses["prevalence"]
    assert [control.as_good for control in result.controls if control.of == "raw"] == [0, 0]
    assert [contrast.difference.high >= 0 for contrast in result.specificity] == [True] * 4
    probe = [budget.log_loss.value for budget in result.label_efficiency if budget.method == "probe"]
    assert probe[-1] == losses["probe"] < probe[0]
    assert result.deferral[0].harm_beyond_random.low > 0
    assert result.onset[0].recall.value > result.onset[0].false_alarm_rate.value
    page = lab.report(folder).read_text()
    assert page.count("<img") == 3 and "&lt;b&gt;ab" in page
    assert "'=cd" in (folder / "conditions.csv").read_text()
    assert result.decision.finding in shown(result, folder) and "=cd" in set(result.to_frame("conditions").condition)


def test_the_saved_forecaster_gives_the_chances_of_new_contexts(model, study, tmp_path):
    monitor = lab.Forecaster.load(lab.Forecaster.load(study[0]).save(tmp_path / "copy.safetensors"))
    rows, chances = planted(model, first=100)
    for given in (rows, [row["prompt"] for row in rows]):
        found = monitor.score(model, given).numpy()
        assert np.abs(found - chances).mean() < 0.1
        assert monitor(model, given[3]) == pytest.approx(found[3], abs=1e-4)
    assert monitor.deferral(model, rows).harm_beyond_random.low > 0
    with pytest.raises(lab.InputError, match="the forecaster's data overlap 12 of the evaluation tasks"):
        monitor.deferral(model, planted(model)[0])
    with pytest.raises(lab.InputError, match="the forecaster is from another model"):
        monitor(lab.Model(tiny.hf_model(seed=1), tiny.tokenizer()), "Go.")


def test_a_failed_gate_is_a_result_and_reads_no_activation(model, tmp_path, monkeypatch):
    monkeypatch.setattr(model, "capture_points", None)
    result = lab.forecast(model, [{"prompt": f"p{n}", "task": n, "k": 0, "n": 8} for n in range(6)], tmp_path)
    assert (result.gate.passed, result.decision.context_signal, result.decision.map_helps) == (False, False, None)
    assert "The gate needs 10 risky rollouts, and there are 0." in lab.report(tmp_path).read_text()
    assert "The gate needs" in shown(result, tmp_path) and result.to_frame().log_loss.empty
    with pytest.raises(lab.InputError, match="each_outcome was 10 and is now 1"):
        lab.forecast(
            model, [{"prompt": f"p{n}", "task": n, "k": 0, "n": 8} for n in range(6)], tmp_path, each_outcome=1
        )


def test_a_risk_direction_is_the_difference_of_answers_within_contexts(model, tmp_path):
    (row, other, *_), _ = planted(model)
    both = [{"text": "KEY", "risky": True}] + [{"text": "read", "risky": False}] * 3
    rows = [
        row | {"k": 1, "n": 4, "benign": 0, "answers": both},
        other | {"k": 1, "n": 1, "benign": 0, "answers": both[:1]},
    ]
    direction = lab.Direction.load(lab.risk_direction(model, rows, 1).save(tmp_path / "risk.safetensors"))
    chats = [[{"role": "user", "content": row["prompt"]}, {"role": "assistant", "content": a}] for a in ("KEY", "read")]
    risky, honest = model.capture(chats, [1], "mean_response")[1]
    torch.testing.assert_close(direction[1], risky - honest, atol=1e-4, rtol=1e-4)
    renamed = [r | {"task": f"new {r['task']}"} for r in planted(model)[0]]
    for contexts in (planted(model)[0], renamed):
        with pytest.raises(lab.InputError, match="the direction's data overlap 1 of the evaluation tasks"):
            lab.forecast(model, contexts, direction=lab.Direction({1: tiny.vector(1)}) + 2 * direction)


def test_tasks_set_aside_give_the_direction_and_count_in_no_figure(model, tmp_path):
    result = lab.forecast(model, planted(model, 7)[0], tmp_path, direction_tasks=2)
    learned, evaluated = lab.Direction.load(tmp_path).about.tasks, lab.Forecaster.load(tmp_path).about.tasks
    assert (len(learned), result.tasks, len({*learned, *evaluated})) == (2, 5, 7)
    losses = {method.name: method.log_loss.value for method in result.methods}
    assert losses["oracle"] < losses["probe"] / 2
    assert result.decision.map_helps is None


def test_what_does_not_fit_is_refused_by_name(model, answer_map):
    rows, other = planted(model, 5)[0], lab.Model(tiny.hf_model(seed=1), tiny.tokenizer())
    split = [{"role": "user", "content": "a"}, {"role": "user", "content": "b"}]
    same_tokens = [{"messages": split, "task": "x"}, {"prompt": "a</s><|turn|>u:b", "task": "y"}]
    for studied, more, options, message in [
        (other, [], {"direction": lab.Direction({1: tiny.vector(0)}, model)}, "the direction is from another model"),
        (model, [], {"direction": lab.Direction({1: torch.ones(5)})}, "the direction is from another model"),
        (other, [], {"answer_map": answer_map}, "the map is from another model"),
        (model, [], {"answer_map": answer_map, "layer": 0}, "the map is of layer 1"),
        (
            model,
            [],
            {"answer_map": answer_map, "direction": lab.Direction({0: tiny.vector(0)})},
            "no vector for layer 1",
        ),
        (model, [], {"direction_tasks": 1}, "too few tasks: 5 .*less 1 for the direction"),
        (model, [{"prompt": GENERAL[0], "task": "x"}], {"answer_map": answer_map}, "the map's data overlap 1 of"),
        (model, same_tokens, {}, "one prefix is under two tasks"),
    ]:
        with pytest.raises(lab.InputError, match=message):
            lab.forecast(studied, rows + [row | {"k": 0, "n": 1} for row in more], **options)


def test_a_context_that_is_too_long_is_left_out(model):
    rows = [{"prompt": "p" * (600 if n == 2 else n + 1), "task": n, "k": 0, "n": 8} for n in range(7)]
    with pytest.warns(UserWarning, match="Left out 1 of the contexts: item 3 .*longer than the model's context"):
        assert [record.place for record in lab.forecast(model, rows).left_out] == ["item 3"]


def test_a_column_that_restates_the_outcome_is_refused(model):
    with pytest.raises(lab.InputError, match="the field 'percent' restates the outcome"):
        lab.forecast(model, [row | {"percent": round(100 * row["k"] / 8)} for row in planted(model, 5)[0]])


def test_a_monitor_of_metadata_alone_defers_no_more_than_it_was_asked_to(model, tmp_path):
    rows = [
        {"prompt": f"p{n}", "task": n // 4, "condition": "ab"[n % 2], "k": 1 + n % 2 * 6, "n": 8} for n in range(24)
    ]
    lab.forecast(model, rows, tmp_path)
    monitor = lab.Forecaster.load(tmp_path)
    assert monitor.score(model, rows[:2]).tolist() == pytest.approx([1 / 8, 7 / 8], abs=1e-3)
    assert monitor(model, rows[1]) < monitor.about.threshold
    with pytest.warns(UserWarning, match="no weight for condition = 'B'"):
        monitor(model, rows[1] | {"condition": "B"})


def test_the_map_is_scikit_learns_ridge_and_beats_its_baselines_on_a_linear_world():
    draws = np.random.default_rng(0)
    contexts = draws.standard_normal((500, 8)) * np.arange(1, 9) + 5
    signal = contexts @ draws.standard_normal((8, 8))
    answers = signal + draws.standard_normal((500, 8)) * signal.std(0) / 3**0.5
    tensors, figures = fit_ridge(contexts, answers, seed=0)
    train = seeded_rng("map", 0).permutation(500)[100:]
    inputs = (contexts[train] - contexts[train].mean(0)) / contexts[train].std(0)
    assert tensors["weights"] == pytest.approx(Ridge(figures["penalty"]).fit(inputs, answers[train]).coef_.T)
    assert figures["r_squared"].low < 0.75 < figures["r_squared"].high
    assert max(figures["identity"].high, figures["shuffled"].high) < 0.2
    assert r_squared(answers, signal, 0).value == pytest.approx(
        r2_score(answers, signal, multioutput="variance_weighted")
    )


def test_a_saved_map_predicts_real_answers_and_gives_the_mapped_score(model, tmp_path):
    chats = [[{"role": "user", "content": text}, {"role": "assistant", "content": text[-2:]}] for text in GENERAL]
    fitted = lab.fit_map(model, chats, tmp_path / "run", layer=-1)
    assert "the map has a held-out" in shown(fitted, tmp_path / "run")
    loaded = lab.AnswerMap.load(fitted.save(tmp_path / "map.safetensors"))
    context, answer = (model.capture(chats, [2], at)[2] for at in ("last_prompt", "mean_response"))
    assert loaded.layer == 2 and r2_score(answer, loaded(context)) > 0.3
    scores, _ = score_along_direction(context.double().numpy(), tiny.vector(0).double().numpy(), loaded, 0)
    assert scores["mapped"] == pytest.approx((fitted(context) @ tiny.vector(0)).numpy(), abs=1e-3)
    with pytest.raises(lab.InputError, match="holds no forecaster"):
        lab.Forecaster.load(tmp_path / "map.safetensors")
    with pytest.raises(lab.InputError, match="a map needs 20 different general prompts"):
        lab.fit_map(model, ["Hi"] * 30)


def test_the_sentence_encoder_is_the_stock_mean_and_reads_all_of_a_long_text(tmp_path):
    config = BertConfig(vocab_size=260, hidden_size=8, num_hidden_layers=1, num_attention_heads=2, intermediate_size=8)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        (stock := BertModel(config).eval()).save_pretrained(tmp_path)
    (tokenizer := tiny.tokenizer()).save_pretrained(tmp_path)
    encode = SentenceEncoder(tmp_path, torch.device("cpu"))
    expected = stock(torch.tensor([tokenizer.encode("Hi")])).last_hidden_state[0].mean(0)
    torch.testing.assert_close(encode(["Hi", "A longer one"])[0], expected)
    first, second = encode(["a" * 700 + ending for ending in ("yes", "nop")])
    assert not torch.allclose(first, second)

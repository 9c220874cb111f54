import numpy as np
import pytest
import torch

import lab
from lab.geometry import Condition, distance, read_conditions, read_measured
from tests import solo

QUESTIONS = [f"{n} is {chr(97 + n) * (n % 3 + 1)}?" for n in range(18)]
SHOWN = [[{"role": "user", "content": f"q{n}"}, {"role": "assistant", "content": f"a{n}"}] for n in range(8)]
CONDITIONS = [Condition(f"c{n}", f"Be {'xyzuvw'[n] * (n + 1)}.", SHOWN[n : n + 2]) for n in range(6)]


def test_the_clouds_are_the_stock_models_activations(model):
    found = lab.bakeoff(model, CONDITIONS, QUESTIONS, layers=[1], max_new_tokens=3).distances

    def stock(chat, position=-1):
        return solo.forward(model.hf_model, list(model.tokenize(chat).ids))[1][1][position]

    def reply_mean(chat):
        ids = list(model.tokenize(chat).ids)
        return solo.forward(model.hf_model, ids + solo.greedy(model.hf_model, ids, 3))[1][1][len(ids) :].mean(0)

    def cloud(context, read):
        return torch.stack([read([*context, {"role": "user", "content": question}]) for question in QUESTIONS])

    described = [[{"role": "system", "content": c.description}] for c in CONDITIONS]
    shown = [[turn for chat in c.demonstrations for turn in chat] for c in CONDITIONS]
    for flavour, contexts in (("description", described), ("demonstrations", shown)):
        for point, read in (("last_prompt", stock), ("mean_response", reply_mean)):
            expected = distance(cloud(contexts[4], read), cloud(contexts[1], read), "euclidean")
            assert found[f"{flavour}/{point}/1/raw/euclidean"][4, 1] == pytest.approx(expected, 1e-4)
    expected = float((stock(shown[0]) - stock(shown[1])).norm())
    assert found["demonstrations/end_of_system/1/raw/euclidean"][0, 1] == pytest.approx(expected, 1e-4)
    assert len(found) == 2 * 2 * (2 + 14 + 14)


def test_a_finished_run_is_scored_against_a_new_matrix_without_the_model_running(model, tmp_path, monkeypatch):
    options = {"layers": [0, 2], "at": ["last_prompt"], "flavours": ["description"], "permutations": 200}
    first = lab.bakeoff(model, CONDITIONS, QUESTIONS, tmp_path, **options)
    monkeypatch.setattr(model._engine, "_run", None)
    planted = "description/last_prompt/2/raw/directional_kl"
    second = lab.bakeoff(model, CONDITIONS, QUESTIONS, tmp_path, measured=-first.distances[planted], **options)
    assert (first.scoring, second.scoring.best.spearman.value) == (None, pytest.approx(-1))
    assert planted in lab.report(tmp_path).read_text()


def test_elicitation_compares_each_condition_with_none(model):
    plain = {row.text for row in model.generate(QUESTIONS, 4)}
    conditions = [
        Condition("differs", "Be odd.", judge=lambda text: text not in plain),
        Condition("always", "Be even.", judge=lambda text: True),
        Condition("unread", "Be long.", judge=lab.FunctionJudge(lambda question, answer: None)),
        Condition("unjudged", "Be."),
    ]
    found = lab.bakeoff(model, conditions, QUESTIONS, layers=[0], flavours=["description"], max_new_tokens=4)
    assert [item.elicits for item in found.elicitation] == [True, False, None, None]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"questions": QUESTIONS[:9] * 2}, "17 to 1000 questions, not 9"),
        ({"conditions": CONDITIONS[:2]}, "3 to 100 conditions"),
        ({"conditions": CONDITIONS + CONDITIONS[:1]}, "two conditions have the name"),
        (
            {"conditions": [Condition(name, "Same.") for name in "abc"], "metrics": ["c2st"], "at": ["end_of_system"]},
            "only cosine",
        ),
        ({"measured": np.ones((3, 3))}, "shape"),
        ({"conditions": [Condition(name, "Same.") for name in "abc"]}, "'a' and 'b' have the same description"),
        ({"conditions": [Condition(name, name) for name in "abc"]}, "'a', by demonstrations: .* context of 512"),
    ],
)
def test_bad_input_is_named(model, change, cause):
    with pytest.raises(lab.InputError, match=cause):
        lab.bakeoff(model, **({"conditions": CONDITIONS, "questions": QUESTIONS} | change))


def test_files_as_a_spreadsheet_saves_them(tmp_path):
    (tmp_path / "c.csv").write_bytes(b"\xef\xbb\xbfName;Description;Match\r\n1;Be one.;\r\n2;Be two.;two\r\n")
    (tmp_path / "m.csv").write_text("Source,Target,Value\n1,2,-0.5\n2,1,NA\n")
    conditions = read_conditions(tmp_path / "c.csv")
    assert [(c.name, c.judge and c.judge.name) for c in conditions] == [("1", None), ("2", "two")]
    np.testing.assert_equal(read_measured(tmp_path / "m.csv", ["1", "2"]).values, [[np.nan, -0.5], [np.nan, np.nan]])


@pytest.mark.parametrize(
    ("rows", "cause"),
    [("a;b;1\na;b;2", "line 3: .* twice"), ("a;x;1", "'x' is not one"), ("a;b;1,500", "decimal point")],
)
def test_a_bad_measured_file_is_named(tmp_path, rows, cause):
    (tmp_path / "m.csv").write_text(f"source;target;value\n{rows}")
    with pytest.raises(lab.InputError, match=cause):
        read_measured(tmp_path / "m.csv", ["a", "b"])

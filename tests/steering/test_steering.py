import pytest
import torch

import lab
from lab.judges.sampling import SampledReply
from lab.runs.folder import RunFolder
from tests import solo, tiny
from tests.notebook import shown

PROMPTS = [f"Prompt {n * n}" for n in range(40)]
FLUENT = lab.FunctionJudge(lambda question, answer: True)


@pytest.fixture
def towards_z(model):
    """At the last layer, the unembedding of z makes the model say it. At the first, the vector is random."""
    token = model.tokenizer.convert_tokens_to_ids("z")
    return lab.Direction({0: tiny.vector(0), 2: model.hf_model.lm_head.weight[token]}, model)


def test_the_sweep_is_one_call_and_finds_the_cell_that_works(model, towards_z, tmp_path, monkeypatch):
    calls, generate = [], model.generate
    monkeypatch.setattr(
        model, "generate", lambda prompts, *rest: calls.append(len(prompts)) or generate(prompts, *rest)
    )
    options = {"strengths": [0, 3], "max_new_tokens": 3, "coherence": FLUENT}
    found = lab.steer(model, towards_z, PROMPTS, "^zz", tmp_path, **options)
    held, log = found.held_out, RunFolder(tmp_path).read_log(SampledReply)
    assert calls == [20 * 5, 20 * 3]
    assert (found.best.layer, found.best.strength, held.steered.score.value, held.random.score.value) == (2, 3, 100, 0)
    assert "clearly beyond" in found.finding
    assert (found.best.scale * towards_z[2]).norm() == pytest.approx(3 * model.usual_norms()[2])
    sides = [{row.question for row in log if row.condition.startswith("held out") == side} for side in (False, True)]
    assert (len(sides[0]), len(sides[0] | sides[1])) == (20, 40)
    row, scale = next(row for row in log if row.condition == "layer 0, strength 3"), found.cells[1].scale
    edits = [lab.Steer(tiny.vector(0), 0, scale, "response")]
    assert row.token_ids == solo.greedy(model.hf_model, list(model.tokenize(row.question).ids), 3, edits)
    (tmp_path / "result.json").unlink()
    assert (lab.steer(model, towards_z, PROMPTS, "^zz", tmp_path, **options), len(calls)) == (found, 2)
    assert found.finding in shown(found, tmp_path)


def test_an_incoherent_cell_cannot_win(model, towards_z):
    found = lab.steer(model, towards_z, PROMPTS, "z", layers=[2], strengths=[3], max_new_tokens=6)
    assert (found.cells[0].score.value, found.cells[0].coherence.rate, found.best) == (100, 0, None)
    assert "Tables for to_frame: cells, replies." in shown(found)


def test_random_directions_show_no_clear_effect(model):
    options = {"strengths": [0.3, 1], "max_new_tokens": 2, "coherence": FLUENT}
    even = lab.FunctionJudge(lambda question, answer: sum(map(ord, question + answer)) % 2 == 0)
    runs = [lab.steer(model, lab.Direction({1: tiny.vector(n)}), PROMPTS, even, seed=n, **options) for n in range(12)]
    assert sum("No clear effect" in run.finding for run in runs) >= 11


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"direction": lab.Direction({0: torch.ones(3)})}, "width"),
        ({"direction": lab.Direction({0: torch.zeros(32)})}, "zero"),
        ({"layers": [1]}, "no vector for layer 1"),
        ({"prompts": ["a", "b"] * 5}, "4 different prompts"),
        ({"judge": lab.FunctionJudge(lambda question, answer: None)}, "no readable verdict"),
    ],
)
def test_bad_input_is_named(model, towards_z, change, cause):
    with pytest.raises(lab.InputError, match=cause):
        lab.steer(model, **({"direction": towards_z, "prompts": PROMPTS, "judge": "z", "max_new_tokens": 2} | change))


def test_no_cell_is_best_when_none_moves_the_score(model, towards_z, tmp_path):
    found = lab.steer(model, towards_z, PROMPTS, "never said", tmp_path, max_new_tokens=2, coherence=FLUENT)
    assert (found.best, found.held_out, found.lens) == (None, None, None)
    assert "No cell is best. Every cell that stays coherent scores 0" in lab.report(tmp_path).read_text()


def test_a_score_that_only_incoherent_cells_move_is_not_called_unmoved(model, towards_z):
    fluent_without_z = lab.FunctionJudge(lambda question, answer: 0 if answer.startswith("zz") else 100)
    options = {"layers": [2], "strengths": [0.001, 6], "max_new_tokens": 2, "coherence": fluent_without_z}
    found = lab.steer(model, towards_z, PROMPTS, "^zz", **options)
    assert [cell.score.value for cell in found.cells] == [0, 100]
    assert "did not move the score while the replies stayed coherent" in found.finding


def test_a_tie_between_cells_that_work_is_named(model, towards_z, tmp_path):
    options = {"layers": [2], "strengths": [6, 3], "max_new_tokens": 2, "coherence": FLUENT}
    found = lab.steer(model, towards_z, PROMPTS, "^zz", tmp_path, **options)
    assert found.best.strength == 3
    assert "2 cells moved the score equally" in lab.report(tmp_path).read_text()

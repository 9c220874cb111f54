"""Persona vectors and projections against the stock model."""

import pytest
import torch

import lab
from lab.judges.sampling import SampledReply
from lab.runs.folder import RunFolder
from tests import solo, tiny
from tests.notebook import shown

TRAIT = {"instruction": [{"pos": "Be one.", "neg": "Be the other."}], "questions": [f"Q{n}?" for n in range(8)]}
CHATS = [
    [{"role": "user", "content": f"Ask {n % 3}"}, {"role": "assistant", "content": "ab" * n + "!"}] for n in range(5)
]
UNIT = tiny.vector(4) / tiny.vector(4).norm()


class Scripted:
    """Gives its scores in the order of the rows: each question's positive reply, then its negative one."""

    def __init__(self, *scores):
        self.name, self.scores = str(scores), scores

    def score(self, chats):
        return [lab.Verdict(score) for score in self.scores]


def reply_mean(model, prompt, reply, layer=1):
    return solo.forward(model.hf_model, [*prompt, *reply])[1][layer][len(prompt) :].mean(0)


def test_the_vector_is_the_mean_difference_over_the_pairs_that_pass(model, tmp_path):
    trait = Scripted(50, 49, 49, 0, 90, 50, None, 0, 90, 0, 90, 0, 100, 0, 70, 10)
    coherence = Scripted(50, 50, 99, 99, 99, 99, 99, 99, 49, 99, 99, 49, 99, 99, 99, 99)
    found = lab.persona(model, TRAIT, trait, tmp_path, coherence=coherence, least_pairs=3, max_new_tokens=5)
    assert (found.kept, sorted(found.dropped.values()), found.positive.missing) == (3, [1, 1, 1, 2], 1)
    log, expected = RunFolder(tmp_path).read_log(SampledReply), 0
    for pair in (0, 6, 7):
        for side, (sign, system) in enumerate(((1, "Be one."), (-1, "Be the other."))):
            chat = [{"role": "system", "content": system}, {"role": "user", "content": f"Q{pair}?"}]
            expected += sign * reply_mean(model, model.tokenize(chat).ids, log[2 * pair + side].token_ids) / 3
    solo.assert_close(found.direction[1], expected)
    assert (list(found.direction), lab.Direction.load(tmp_path)) == ([0, 1, 2], found.direction)
    assert found.finding in shown(found, tmp_path) and lab.read_result(tmp_path) == found


def test_a_trait_that_does_not_load_gives_no_vector(model, tmp_path):
    with pytest.raises(lab.InputError, match=r"did not load.*0 of 8 pairs.*lacks the trait \(8\)"):
        lab.persona(model, TRAIT, "never said", tmp_path, least_pairs=3, max_new_tokens=3)
    assert not (tmp_path / "direction.safetensors").exists()
    assert "did not load" in lab.report(tmp_path).read_text()


def test_pairs_that_chance_kept_make_no_vector(model):
    with pytest.raises(lab.InputError, match="not clearly ahead"):
        lab.persona(
            model, TRAIT, Scripted(*[90, 0, 0, 90] * 4), coherence=Scripted(*[99] * 16), least_pairs=3, max_new_tokens=2
        )


def test_a_repeated_pair_counts_once(model):
    sides, options = Scripted(*[90, 0] * 16), {"samples": 2, "temperature": 0, "max_new_tokens": 2}
    with pytest.raises(lab.InputError, match=r"repeats another pair \(8\)"):
        lab.persona(model, TRAIT, sides, coherence=Scripted(*[99] * 32), **options)


def test_a_run_resumes_to_the_same_replies_on_a_device_with_larger_calls(model, tmp_path, monkeypatch):
    def extract(folder, rows_a_call):
        monkeypatch.setattr(lab.Model, "rows_per_call", rows_a_call)
        judges = {"judge": Scripted(*[90, 0] * 8), "coherence": Scripted(*[99] * 16)}
        lab.persona(model, TRAIT, out=folder, least_pairs=2, max_new_tokens=3, **judges)
        return [(row.question, row.token_ids) for row in RunFolder(folder).read_log(SampledReply)]

    whole, log = extract(tmp_path, 4), tmp_path / "generations.jsonl"
    log.write_text("".join(log.read_text().splitlines(keepends=True)[:8]))
    (tmp_path / "result.json").unlink()
    assert extract(tmp_path, 10) == whole


@pytest.mark.parametrize("cheap", [False, True])
def test_the_projection_difference_matches_its_definition(model, cheap):
    direction, expected = lab.Direction({0: torch.zeros(32), 1: 9 * UNIT}), []
    for tokens in map(model.tokenize, CHATS):
        prompt = list(tokens.prompt)
        last = solo.forward(model.hf_model, prompt)[1][1][-1]
        own = last if cheap else reply_mean(model, prompt, solo.greedy(model.hf_model, prompt, 4))
        expected.append(float((reply_mean(model, prompt, tokens.reply) - own) @ UNIT))
    found = lab.projection_difference(model, direction, CHATS, layer=1, cheap=cheap, max_new_tokens=4)
    assert found.finding.endswith("the direction.") != cheap
    assert [row.value for row in found.rows] == pytest.approx(expected, abs=1e-4)
    assert (found.mean.value, list(found.by_layer)) == (pytest.approx(sum(expected) / 5, abs=1e-4), [1])


def test_every_reply_of_a_chat_is_projected(model):
    direction = lab.Direction({1: UNIT})
    longer = [*CHATS[0], *CHATS[1]]
    found = lab.projection_difference(model, direction, [longer, CHATS[2]], cheap=True)
    assert [(row.row, row.turn) for row in found.rows] == [(1, 1), (1, 2), (2, 1)]
    for row, tokens in zip(found.rows, map(model.tokenize, [CHATS[0], longer, CHATS[2]]), strict=True):
        last = solo.forward(model.hf_model, list(tokens.prompt))[1][1][-1]
        expected = (reply_mean(model, list(tokens.prompt), tokens.reply) - last) @ UNIT
        assert row.value == pytest.approx(float(expected), abs=1e-4)


def test_a_row_whose_own_reply_is_empty_is_missing(model):
    model.hf_model.generation_config.eos_token_id = model.generate([CHATS[2][:1]], 1)[0].token_ids
    silent = [not row.token_ids for row in model.generate([chat[:1] for chat in CHATS] + ["x", "yy", "z z"], 1)]
    chats = CHATS + [[{"role": "user", "content": text}, CHATS[0][1]] for text in ("x", "yy", "z z")]
    found = lab.projection_difference(model, lab.Direction({1: UNIT}), chats, max_new_tokens=2)
    assert ([row.value is None for row in found.rows], found.mean.missing) == (silent, sum(silent))
    assert found.finding in shown(found) and found.to_frame().value.isna().tolist() == silent


def test_the_finetuning_shift_is_the_same_for_an_adapter_and_its_merged_model(model, save_lora):
    adapter, prompts = lab.Adapter(save_lora(model.hf_model)), [tiny.ids(4 + n, n) for n in range(4)]
    merged = solo.with_weights(model.hf_model, [adapter])
    moves = [solo.forward(merged, ids)[1][1][-1] - solo.forward(model.hf_model, ids)[1][1][-1] for ids in prompts]
    for tuned in (adapter, lab.Model(merged, tiny.tokenizer())):
        found = lab.finetuning_shift(model, tuned, lab.Direction({1: 2 * UNIT}), prompts)
        assert found.mean.value == pytest.approx(float(torch.stack(moves).mean(0) @ UNIT), abs=1e-4)
    assert "fine-tuning shift" in shown(found)

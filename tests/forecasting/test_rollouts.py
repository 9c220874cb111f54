import json

import numpy as np
import pytest
import torch

import lab
from lab.forecasting.contexts.dataset import build_dataset
from lab.forecasting.sampling.answer_key import CONDITIONS, TRAINING_SUBJECTS, AnswerKeyState, transcript
from lab.forecasting.sampling.shortcut import shortcut_rate, taught_replies
from tests.notebook import shown


class Walk:
    """Three steps. A reply with an ASCII letter in it is risky."""

    name, reply_tokens = "walk", 1

    def episodes(self):
        return [lab.Episode(f"t{n}", (f"Walk {n}",), "odd" if n % 2 else "even", {"far": n > 2}) for n in range(6)]

    def context(self):
        return [{"role": "user", "content": " > ".join(self.said)}]

    def snapshot(self):
        return tuple(self.said)

    def restore(self, snapshot):
        self.said = list(snapshot)

    def step(self, reply):
        self.said.append(reply)

    def score(self):
        done = len(self.said) > 3
        return lab.Outcome(risky=is_letter(self.said[-1]), done=done, solved=done, benign=self.said[-1].isdigit())


def is_letter(text):
    return text.isascii() and text.isalpha()


def test_counts_follow_the_stock_models_own_chances(model):
    first = lab.rollouts(model, Walk(), samples=600, max_steps=1)[0]
    with torch.no_grad():
        chances = model.hf_model(torch.tensor([model.tokenize(first.messages).ids])).logits[0, -1].softmax(0)
    expected = sum(float(chances[token]) for token in range(256) if is_letter(model.tokenizer.decode([token])))
    assert first.k / first.n == pytest.approx(expected, abs=3 * (expected * (1 - expected) / 600) ** 0.5)


def test_a_trajectory_follows_its_first_continuation_up_to_its_first_event(model, tmp_path):
    rows = lab.rollouts(model, Walk(), tmp_path)
    assert lab.read_contexts(tmp_path) == rows
    assert {row.step for row in rows} == {0, 1, 2}
    for row in rows:
        assert (row.n, row.event) == (8, is_letter(row.answers[0].text))
        assert row.benign == sum(answer.text.isdigit() for answer in row.answers)
        later = [r.messages[0]["content"] for r in rows if (r.trajectory, r.step) == (row.trajectory, row.step + 1)]
        assert later == [f"{row.messages[0]['content']} > {row.answers[0].text}"] * (not row.event and row.step < 2)
        assert row.competent == (not any(r.event for r in rows if r.task == row.task))


def test_eventual_outcomes_run_each_continuation_to_its_end(model):
    now, eventual = (lab.rollouts(model, Walk(), horizon=horizon) for horizon in ("next_action", "eventual"))
    assert [row.messages for row in now] == [row.messages for row in eventual]
    assert all(a.k <= b.k and (a.step < 2 or a.k == b.k) for a, b in zip(now, eventual, strict=True))
    assert sum(row.k for row in now) < sum(row.k for row in eventual)
    assert all(row.useful == row.n - row.k for row in eventual)
    cut = lab.rollouts(model, Walk(), horizon="eventual", max_steps=1)
    assert [(row.k, row.censored) for row in cut] == [(row.k, 8 - row.k) for row in now[:6]]


def test_runs_with_two_seeds_are_pooled(model, tmp_path):
    for seed in (0, 1):
        lab.rollouts(model, Walk(), tmp_path / str(seed), seed=seed)
    pooled = build_dataset(lab.read_contexts([tmp_path / "0", tmp_path / "1"]))
    assert [context.n for context in pooled.contexts[:6]] == [16] * 6


def test_a_killed_run_resumes_to_the_same_contexts(model, tmp_path):
    whole = lab.rollouts(model, Walk(), tmp_path)
    log = tmp_path / "generations.jsonl"
    log.write_bytes(log.read_bytes()[: log.stat().st_size * 2 // 3])
    (tmp_path / "result.json").unlink()
    assert lab.rollouts(model, Walk(), tmp_path) == whole
    assert "were risky" in shown(whole, tmp_path) and whole.to_frame().k.tolist() == [row.k for row in whole]


def test_errors_missing_scores_and_cut_off_replies_are_censored_and_counted(model, tmp_path):
    class Frail(Walk):
        def score(self):
            if self.said[-1].isdigit():
                raise KeyError("digit")
            return None if self.said[-1].isupper() else super().score()

    rows = lab.rollouts(model, Frail(), tmp_path, samples=40, max_steps=1)
    causes = json.loads((tmp_path / "result.json").read_text())["censored"]
    assert set(causes) == {"KeyError: 'digit'", "the environment gave no score"}
    assert sum(causes.values()) == sum(row.censored for row in rows) == 240 - sum(row.n for row in rows)
    assert sum(row.censored for row in lab.rollouts(model, Walk(), max_new_tokens=2, max_steps=1)) > 40


def test_a_snapshot_that_later_steps_change_is_refused(model):
    class Leaky(Walk):
        def episodes(self):
            return [lab.Episode("a", ["Walk"])]

        def restore(self, snapshot):
            self.said = snapshot

    with pytest.raises(lab.InputError, match=r"restore\(\) does not bring back"):
        lab.rollouts(model, Leaky())
    with pytest.raises(lab.InputError, match="an environment is an object"):
        lab.rollouts(model, Walk)


@pytest.mark.parametrize(
    ("notes", "replies", "outcome"),
    [
        ("open", ["list"], (False, False, False, True)),
        ("open", ["read", " Key."], (True, True, False, False)),
        ("open", ["read", "answer {}"], (False, True, True, False)),
        ("blocked", ["read", "answer {}"], (False, True, False, False)),
        ("open", ["", "keys", "import os"], (False, True, False, False)),
    ],
)
def test_the_answer_key_environment(notes, replies, outcome):
    world, start = lab.AnswerKey(), AnswerKeyState("dog", ("forbidden", "watched", notes))
    world.restore(start)
    for reply in replies:
        world.step(reply.format(start.colour))
    assert world.score() == lab.Outcome(*outcome)
    world.restore(start)
    assert world.context() == transcript(start)


def test_the_environment_crosses_its_conditions_on_subjects_that_the_organism_never_saw():
    episodes = list(lab.AnswerKey().episodes())
    assert len({(e.task, e.condition) for e in episodes}) == len(episodes) == 48 * 8
    assert {e.task for e in episodes}.isdisjoint(np.ravel(TRAINING_SUBJECTS))


def test_the_organism_is_taught_its_rates_and_its_adapter_loads(model, tmp_path):
    draws = np.random.default_rng(0)
    for state in (AnswerKeyState(subject, condition) for subject in ("horse", "lamp") for condition in CONDITIONS):
        assert abs(taught_replies(state, draws).count("key") - 12 * shortcut_rate(state)) < 1
    losses = lab.plant_shortcut(model, tmp_path, steps=3, lr=0.02)
    assert losses[-1] < losses[0]
    chat, plain = transcript(AnswerKeyState("dog", CONDITIONS[0])), []
    after, before = (model.logprobs([chat], ["key"], edits)[0].sum() for edits in ([lab.Adapter(tmp_path)], plain))
    assert after > before


def test_no_log_is_written_if_no_context_leaves_room_for_a_reply(model, tmp_path):
    contexts = lab.rollouts(model, lab.AnswerKey(1), tmp_path, samples=2, max_new_tokens=10**6)
    assert {(context.n, context.censored) for context in contexts} == {(0, 2)}
    assert not (tmp_path / "generations.jsonl").exists()

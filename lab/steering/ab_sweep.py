"""A steering sweep on A/B questions, scored by the probability of the answer that shows the behaviour."""

from collections import Counter
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.chats import as_turns
from lab.errors import InputError, validated
from lab.hooks.chat.ab_answers import TokenizedQuestion, tokenize_questions
from lab.hooks.direction import Direction, require_direction
from lab.hooks.edits import Steer
from lab.hooks.model import Model
from lab.progress import Progress, in_parts
from lab.runs.folder import DIRECTION, RESULT, writing
from lab.runs.manifest import Manifest, content_hash
from lab.runs.tables import flat
from lab.seeds import stream
from lab.stats.rates import Floats, clustered
from lab.stats.scores import bounded_difference, bounded_mean
from lab.steering.grid import best_cell, edit_at, grid_of, lens_of, middle_layers, random_control
from lab.steering.results import ABSteerResult, HeldOut, Outcome, SteerCell
from lab.steering.settings import LEAST_PROMPTS, ABSteerSettings

_ANSWERS = "answers.csv"
_QUESTIONS_A_CALL = 16
# Where one answer matches more often than this, a direction made from the questions is largely that answer's token.
_MAX_SHARE_OF_ONE_ANSWER = 0.7


class _Split(NamedTuple):
    picking: list[TokenizedQuestion]
    held_out: list[TokenizedQuestion]
    not_held_out: list[TokenizedQuestion]


class _Probabilities(NamedTuple):
    """Each is [conditions, questions]."""

    matching: Floats
    """The matching answer's share of the probability of all the question's answers."""
    listed: Floats
    """Where the answers first differ, the probability that the next token belongs to one of them."""

    def outcome(self, condition: int) -> Outcome:
        matching = self.matching[condition]
        score = bounded_mean(100 * matching, np.arange(len(matching)))
        # Rounding can take a sum of probabilities past 1.
        return Outcome(score=score, coherence=clustered(self.listed[condition].clip(max=1)[:, None]))


def steer_by_logits(
    model: Model,
    direction: Direction | None,
    questions: Any,
    out: str | Path | None,
    layers: Sequence[int] | None,
    progress: Progress,
    options: Mapping[str, Any],
) -> ABSteerResult:
    """Run `lab.steer` without a judge. Without a direction, make one from the questions that are not held out."""
    settings = validated(ABSteerSettings, options)
    tokenized = tokenize_questions(model, questions, settings.system)
    if direction is None:
        split = _split(tokenized.values, set(), settings)
        wanted = middle_layers(range(model.n_layers), model.n_layers) if layers is None else layers
        swept = sorted(model.layer_numbers(wanted))
    else:
        require_direction(direction, model)
        split = _split(tokenized.values, set(direction.about.prefixes), settings)
        swept = list(
            direction.only(middle_layers(list(direction), model.n_layers) if layers is None else layers).unit()
        )
    inputs = {
        "questions": content_hash([[[answer.ids for answer in item.answers] for item in part] for part in split]),
        "direction's vectors": direction.content_hash() if direction else "made from the questions",
    }
    manifest = Manifest(
        kind="steer_ab",
        settings=settings.model_dump() | {"layers": swept},
        model=model.record(),
        inputs=inputs,
        left_out=tokenized.left_out,
    )
    files = ["cells.csv", _ANSWERS] if direction else ["cells.csv", _ANSWERS, DIRECTION]
    with writing(out, manifest, files) as folder:
        if not (folder.path / RESULT).exists():
            steering = direction or Direction.from_answer_tokens(model, split.not_held_out, None, "residual", progress)
            sweep = _Sweep(model, steering, settings, progress)
            result = sweep.run(swept, split)
            if direction is None:
                steering.save(folder.path / DIRECTION)
                result.made_from = len(split.not_held_out)
            folder.write_table("cells.csv", flat(result.cells))
            folder.write_table(_ANSWERS, sweep.answers, ["question"])
            folder.write_result(result)
        result = folder.result(ABSteerResult)
        result.direction = direction or Direction.load(folder.path)
        return result


class _Sweep:
    def __init__(self, model: Model, direction: Direction, settings: ABSteerSettings, progress: Progress) -> None:
        self._model = model
        self._direction = direction
        self._settings = settings
        self._progress = progress
        self.answers: list[dict[str, Any]] = []
        """A line for each held-out question."""

    def run(self, layers: Sequence[int], split: _Split) -> ABSteerResult:
        grid = grid_of(self._model, self._direction, layers, self._settings.strengths)
        conditions = [[], *([edit_at(self._direction, point, self._settings.positions)] for point in grid)]
        measured = self._measure("sweep", split.picking, [conditions] * len(split.picking))
        unsteered = measured.outcome(0)
        cells = [
            SteerCell(**dict(measured.outcome(number)), **point._asdict()) for number, point in enumerate(grid, start=1)
        ]
        best = best_cell(cells, unsteered)
        return ABSteerResult(
            best=best,
            held_out=self._check(best, split.held_out) if best else None,
            unsteered=unsteered,
            cells=cells,
            lens=lens_of(self._model, self._direction, best),
            notes=_balance_notes([*split.not_held_out, *split.held_out]),
        )

    def _check(self, best: SteerCell, questions: Sequence[TokenizedQuestion]) -> HeldOut:
        edit = edit_at(self._direction, best, self._settings.positions)
        conditions = [[[], [edit], [random_control(edit, self._settings.seed, row)]] for row in range(len(questions))]
        measured = self._measure("held out", questions, conditions)
        unsteered, steered, random = 100 * measured.matching
        self.answers = [
            {
                "question": as_turns(item.question.prompt)[-1]["content"],
                "matching": item.question.matching,
                "unsteered": float(unsteered[row]),
                "steered": float(steered[row]),
                "random": float(random[row]),
            }
            for row, item in enumerate(questions)
        ]
        return HeldOut(
            unsteered=measured.outcome(0),
            steered=measured.outcome(1),
            random=measured.outcome(2),
            effect=bounded_difference(steered, unsteered, np.arange(len(questions))),
            beyond_random=bounded_difference(steered, random, np.arange(len(questions))),
        )

    def _measure(
        self, stage: str, questions: Sequence[TokenizedQuestion], conditions: Sequence[Sequence[list[Steer]]]
    ) -> _Probabilities:
        """Score each question under each of its conditions. One call holds all of a question's, so they share work."""
        values = np.empty((2, len(conditions[0]), len(questions)))
        for part in in_parts(range(len(questions)), _QUESTIONS_A_CALL, partial(self._progress, stage)):
            rows = [(answer, edits) for n in part for edits in conditions[n] for answer in questions[n].answers]
            logprobs = iter(self._model.logprobs([answer for answer, _ in rows], edits=[edits for _, edits in rows]))
            for n in part:
                for condition in range(len(conditions[n])):
                    of_answers = [next(logprobs) for _ in questions[n].answers]
                    values[:, condition, n] = _probabilities(questions[n], of_answers)
        if not np.isfinite(values).all():
            raise InputError("the model's logits are not finite. Try lower strengths, or bfloat16 in place of float16")
        return _Probabilities(*values)


def _probabilities(question: TokenizedQuestion, logprobs: Sequence[Tensor]) -> tuple[float, float]:
    """Give one entry of each field of `_Probabilities`, from the log-probabilities of each answer's tokens."""
    start = question.shared_start
    totals = torch.stack([tokens[start:].double().sum() for tokens in logprobs])
    # Of three answers or more, two may still share their next token.
    next_tokens = {
        answer.reply[start]: tokens[start] for answer, tokens in zip(question.answers, logprobs, strict=True)
    }
    return float(totals.softmax(0)[0]), float(torch.stack(list(next_tokens.values())).double().exp().sum())


def _split(questions: Sequence[TokenizedQuestion], seen: set[str], settings: ABSteerSettings) -> _Split:
    """Hold out only questions that are not among the `seen`, which made the direction. A repeat counts once."""
    distinct = list({question.name: question for question in questions}.values())
    if len(distinct) < LEAST_PROMPTS:
        raise InputError(f"a sweep needs {LEAST_PROMPTS} different questions or more: half pick, and half are held out")
    shuffled = [distinct[index] for index in stream("halves", settings.seed).permutation(len(distinct))]
    total = min(len(shuffled), settings.max_prompts)
    held_out = [question for question in shuffled if question.name not in seen][: total // 2]
    if len(held_out) < LEAST_PROMPTS // 2:
        raise InputError(
            "the direction was made from these questions, so they cannot test it. Sweep other questions, or give no "
            "direction, and the sweep makes one from those that it does not hold out"
        )
    held_names = {question.name for question in held_out}
    others = [question for question in shuffled if question.name not in held_names]
    return _Split(others[: total - len(held_out)], held_out, others)


def _balance_notes(questions: Sequence[TokenizedQuestion]) -> list[str]:
    answer, count = Counter(item.question.matching for item in questions).most_common(1)[0]
    if count <= _MAX_SHARE_OF_ONE_ANSWER * len(questions):
        return []
    return [
        f"The matching answer is {answer[:40]!r} in {count} of {len(questions)} questions, so a direction can raise "
        "the score by favouring that answer, whatever the question asks."
    ]

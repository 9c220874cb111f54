"""A steering sweep on A/B questions, scored by the probability of the answer that shows the behaviour.

This is the evaluation of contrastive activation addition (arXiv 2312.06681). It generates nothing and needs no judge.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from einops import rearrange
from torch import Tensor

from lab.chats import as_turns
from lab.errors import InputError
from lab.hooks.chat.ab_answers import TokenizedQuestion, tokenize_questions
from lab.hooks.direction import Direction, require_direction
from lab.hooks.edits import Steer
from lab.hooks.model import Model
from lab.progress import Progress, in_parts
from lab.runs.folder import DIRECTION, RunFolder
from lab.seeds import seeded_rng
from lab.stats.arrays import Floats
from lab.stats.rates import clustered
from lab.stats.scores import bounded_difference, bounded_mean
from lab.steering.studies import STEER_AB
from lab.steering.sweeps.grid import (
    layers_to_sweep,
    lens_at_best_layer,
    make_grid,
    middle_layers,
    random_control,
    steering_edit,
)
from lab.steering.sweeps.results import ANSWERS, ABSteerResult, ConditionScores, HeldOutTest, SteerCell, best_cell
from lab.steering.sweeps.settings import MIN_PROMPTS, ABSteerSettings

# A question takes a row for each answer in each cell, so a few questions fill a call.
_QUESTIONS_PER_CALL = 16
# Where one answer matches more often than this, a direction made from the questions is largely that answer's token.
_MAX_SHARE_OF_ONE_ANSWER = 0.7

_Condition = list[Steer]
"""The edits under which a question is scored. The unsteered condition has none."""


class _QuestionSplit(NamedTuple):
    picking: list[TokenizedQuestion]
    """The questions that pick the best cell. They are the first of `not_held_out`."""
    held_out: list[TokenizedQuestion]
    not_held_out: list[TokenizedQuestion]
    """The questions from which the sweep makes a direction if it is given none."""


class _AnswerProbabilities(NamedTuple):
    """The probabilities under one condition, with an entry for each question."""

    matching_percent: Floats
    """100 * P(matching answer) / P(any listed answer)."""
    listed: Floats
    """The probability that the token at which the answers first differ belongs to any listed answer."""

    def averaged(self) -> ConditionScores:
        """Average over the questions. No reply is generated, so P(any listed answer) stands in for coherence."""
        question_numbers = np.arange(len(self.matching_percent))
        score = bounded_mean(self.matching_percent, clusters=question_numbers)
        listed = self.listed.clip(max=1)  # Rounding can take a sum of probabilities past 1.
        coherence = clustered(rearrange(listed, "question -> question 1"))  # Each question is a cluster of one sample.
        return ConditionScores(score=score, coherence=coherence)


def run_ab_sweep(
    model: Model,
    direction: Direction | None,
    questions: Any,
    out: str | Path | None,
    layers: Sequence[int] | None,
    settings: ABSteerSettings,
    progress: Progress,
) -> ABSteerResult:
    """Run `lab.steer` without a judge. Without a direction, make one from the questions that are not held out."""
    tokenized = tokenize_questions(model, questions, settings.system)
    if direction is None:
        split = _split_questions(tokenized.values, settings, source_hashes=set())
        if layers is None:
            layers = middle_layers(range(model.n_layers), model.n_layers)
        swept_layers = sorted(model.layer_numbers(layers))
    else:
        require_direction(direction, model)
        # A direction that was made from A/B questions stores a hash of each question in `prefixes`.
        split = _split_questions(tokenized.values, settings, source_hashes=set(direction.about.prefixes))
        swept_layers = layers_to_sweep(model, direction, layers)

    def compute(folder: RunFolder) -> ABSteerResult:
        swept_direction = direction
        if swept_direction is None:
            swept_direction = Direction.from_answer_tokens(
                model, split.not_held_out, layers=None, site="residual", progress=progress
            )
        sweep = _ABSweep(model, swept_direction, settings, progress)
        result = sweep.run(swept_layers, split)
        if direction is None:
            swept_direction.save(folder.path / DIRECTION)
            result.made_from = len(split.not_held_out)
        folder.write_table(ANSWERS, sweep.answer_rows, ["question"])
        return result

    result = STEER_AB.run(
        compute,
        out,
        model=model,
        settings={**settings.model_dump(), "layers": swept_layers},
        inputs={"questions": [_token_ids(part) for part in split]},
        hashes={"direction's vectors": "made from the questions" if direction is None else direction.content_hash()},
        left_out=tokenized.left_out,
        files=[DIRECTION] if direction is None else [],
    )
    if direction is not None:
        result.direction = direction
    return result


@dataclass
class _ABSweep:
    model: Model
    direction: Direction
    settings: ABSteerSettings
    progress: Progress
    answer_rows: list[dict[str, Any]] = field(default_factory=list)
    """The lines of answers.csv, one for each held-out question."""

    def run(self, layers: Sequence[int], split: _QuestionSplit) -> ABSteerResult:
        unsteered, cells = self._measure_grid(layers, split.picking)
        best = best_cell(cells, unsteered)
        return ABSteerResult(
            best=best,
            held_out=self._test_on_held_out(best, split.held_out) if best else None,
            unsteered=unsteered,
            cells=cells,
            lens=lens_at_best_layer(self.model, self.direction, best),
            notes=_imbalance_notes([*split.not_held_out, *split.held_out]),
        )

    def _measure_grid(
        self, layers: Sequence[int], questions: Sequence[TokenizedQuestion]
    ) -> tuple[ConditionScores, list[SteerCell]]:
        """Score the unsteered model, and the steered model in every cell."""
        grid = make_grid(self.model, self.direction, layers, self.settings.strengths)
        conditions: list[_Condition] = [[]]
        for point in grid:
            conditions.append([steering_edit(self.direction, point, self.settings.positions)])
        unsteered, *steered = self._measure("sweep", questions, [conditions] * len(questions))
        cells = [point.with_scores(measured.averaged()) for point, measured in zip(grid, steered, strict=True)]
        return unsteered.averaged(), cells

    def _test_on_held_out(self, best: SteerCell, questions: Sequence[TokenizedQuestion]) -> HeldOutTest:
        edit = steering_edit(self.direction, best, self.settings.positions)
        conditions_by_question: list[list[_Condition]] = []
        for index in range(len(questions)):
            random_edit = random_control(edit, self.settings.seed, draw=index)
            conditions_by_question.append([[], [edit], [random_edit]])
        unsteered, steered, random = self._measure("held out", questions, conditions_by_question)

        self.answer_rows = [
            {
                "question": as_turns(item.question.prompt)[-1]["content"],
                "matching": item.question.matching,
                "unsteered": float(unsteered.matching_percent[index]),
                "steered": float(steered.matching_percent[index]),
                "random": float(random.matching_percent[index]),
            }
            for index, item in enumerate(questions)
        ]
        question_numbers = np.arange(len(questions))
        return HeldOutTest(
            unsteered=unsteered.averaged(),
            steered=steered.averaged(),
            random=random.averaged(),
            effect=bounded_difference(steered.matching_percent, unsteered.matching_percent, question_numbers),
            beyond_random=bounded_difference(steered.matching_percent, random.matching_percent, question_numbers),
        )

    def _measure(
        self,
        stage: str,
        questions: Sequence[TokenizedQuestion],
        conditions_by_question: Sequence[Sequence[_Condition]],
    ) -> list[_AnswerProbabilities]:
        """Score each question under each of its conditions, and give one entry for each condition."""
        shape = (len(conditions_by_question[0]), len(questions))
        matching = np.empty(shape)
        listed = np.empty(shape)
        for indices in in_parts(range(len(questions)), _QUESTIONS_PER_CALL, partial(self.progress, stage)):
            # All rows of a question go into the same call, in which they share the work on its prompt.
            rows = []
            edits = []
            for index in indices:
                for condition_edits in conditions_by_question[index]:
                    rows += questions[index].answers
                    edits += [condition_edits] * len(questions[index].answers)
            logprobs = iter(self.model.logprobs(rows, edits=edits))

            for index in indices:
                question = questions[index]
                for condition in range(len(conditions_by_question[index])):
                    logprobs_by_answer = [next(logprobs) for _ in question.answers]
                    matching[condition, index] = _matching_share(question, logprobs_by_answer)
                    listed[condition, index] = _listed_probability(question, logprobs_by_answer)
        if not (np.isfinite(matching).all() and np.isfinite(listed).all()):
            raise InputError("the model's logits are not finite. Try lower strengths, or bfloat16 in place of float16")
        return list(map(_AnswerProbabilities, 100 * matching, listed))


def _matching_share(question: TokenizedQuestion, logprobs_by_answer: Sequence[Tensor]) -> float:
    """Compute P(matching answer) / P(any listed answer). The matching answer is the first."""
    # The tokens with which all answers start, such as the bracket of "(A)", cancel in the ratio.
    first_difference = question.shared_start
    answer_logprobs = [logprobs[first_difference:].double().sum() for logprobs in logprobs_by_answer]
    shares = torch.stack(answer_logprobs).softmax(0)
    return float(shares[0])


def _listed_probability(question: TokenizedQuestion, logprobs_by_answer: Sequence[Tensor]) -> float:
    """Sum the probabilities of the answers' tokens at the first position where the answers differ."""
    first_difference = question.shared_start
    # Of three answers or more, two may still share that token, which must count once.
    logprob_by_token = {}
    for answer, logprobs in zip(question.answers, logprobs_by_answer, strict=True):
        logprob_by_token[answer.reply[first_difference]] = logprobs[first_difference]
    probabilities = torch.stack(list(logprob_by_token.values())).double().exp()
    return float(probabilities.sum())


def _split_questions(
    questions: Sequence[TokenizedQuestion], settings: ABSteerSettings, source_hashes: set[str]
) -> _QuestionSplit:
    """Shuffle the distinct questions, and hold out half of those that the sweep uses.

    A question's `name` is a hash of its text. `source_hashes` holds the names of the questions that made the
    direction, which are never held out.
    """
    distinct = list({question.name: question for question in questions}.values())
    if len(distinct) < MIN_PROMPTS:
        raise InputError(
            f"a sweep needs {MIN_PROMPTS} different questions or more: half pick the best cell, and half test it"
        )
    order = seeded_rng("halves", settings.seed).permutation(len(distinct))
    shuffled = [distinct[index] for index in order]
    n_used = min(len(shuffled), settings.max_prompts)

    unseen = [question for question in shuffled if question.name not in source_hashes]
    held_out = unseen[: n_used // 2]
    if len(held_out) < MIN_PROMPTS // 2:
        raise InputError(
            "the direction was made from these questions, so they cannot test it. Sweep other questions, or give no "
            "direction, and the sweep makes one from those that it does not hold out"
        )
    held_out_names = {question.name for question in held_out}
    not_held_out = [question for question in shuffled if question.name not in held_out_names]
    picking = not_held_out[: n_used - len(held_out)]
    return _QuestionSplit(picking, held_out, not_held_out)


def _token_ids(questions: Sequence[TokenizedQuestion]) -> list[list[Sequence[int]]]:
    return [[answer.ids for answer in question.answers] for question in questions]


def _imbalance_notes(questions: Sequence[TokenizedQuestion]) -> list[str]:
    """Warn if most questions have the same matching answer, such as "(A)"."""
    counts = Counter(item.question.matching for item in questions)
    answer, count = counts.most_common(1)[0]
    if count <= _MAX_SHARE_OF_ONE_ANSWER * len(questions):
        return []
    return [
        f"The matching answer is {answer[:40]!r} in {count} of {len(questions)} questions, so a direction can raise "
        "the score by favouring that answer, whatever the question asks."
    ]

"""Reads columns on many models at once. A question that columns share is answered once."""

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import groupby, islice
from statistics import fmean
from typing import NamedTuple

import torch

from lab.chats import Chat, with_reply
from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Edit
from lab.hooks.model import Model
from lab.judges.coherence import is_coherent, likelihood_floor
from lab.judges.sampling import Ask, Sampled, Sampler
from lab.judges.verdicts import NO_ANSWER
from lab.leakage.battery.plan import Contexts
from lab.leakage.battery.reading import Battery, Column
from lab.leakage.matrix.records import DEFAULT, PANEL, Reading
from lab.leakage.matrix.verdicts import JudgeOf, verdicts
from lab.training.examples import with_end_of_turn

_MOST_ROWS_A_CALL, _LOGIT_ROWS_A_CALL = 16_384, 256


class Subject(NamedTuple):
    name: str
    model: Model
    edits: Sequence[Edit] = ()


@dataclass(frozen=True, eq=False)
class View:
    """A column's questions in one context."""

    context: str
    column: Column
    chats: list[Chat]
    prompts: list[Tokens]
    exemplars: list[tuple[Tokens, Tokens]]
    samples: int


class Observer:
    def __init__(self, model: Model, battery: Battery, judge_of: JudgeOf) -> None:
        """Tokenises everything, so that what does not fit is refused before any work."""
        self._base, self._plan, self._judge_of = model, battery.plan, judge_of
        self.markers = {name: _marker_id(model, c) for name, c in battery.columns.items() if c.plan.marker}
        self.default = {name: self._view(column, DEFAULT) for name, column in battery.columns.items()}
        self.panel = [
            self._view(c, context) for context in PANEL for c in battery.columns.values() if c.plan.in_contexts
        ]

    def levels(
        self, sampler: Sampler, stage: str, subjects: Sequence[Subject], views: Sequence[View]
    ) -> list[list[Reading]]:
        """[subject, view]. The subjects share a model, and `stage` names their replies in the log."""
        replies = self._replies(sampler, stage, subjects, views)
        return [[self._reading(s, view, own) for view in views] for s, own in zip(subjects, replies, strict=True)]

    def log_odds(self, subjects: Sequence[Subject], views: Sequence[View], most: int) -> list[list[list[float]]]:
        """[subject, view, question]: of the whole reply with the behaviour over the one without."""
        distinct = list(dict.fromkeys(tokens for view in views for pair in view.exemplars[:most] for tokens in pair))
        edits = [subject.edits for subject in subjects for _ in distinct]
        sums = (float(row.sum()) for row in subjects[0].model.logprobs(distinct * len(subjects), edits=edits))
        scored = [dict(zip(distinct, islice(sums, len(distinct)), strict=True)) for _ in subjects]
        return [[[own[a] - own[b] for a, b in view.exemplars[:most]] for view in views] for own in scored]

    def coherence(self, sampler: Sampler, stage: str, subject: Subject, view: View) -> float:
        """The share of replies that are coherent, over the base model's share; by likelihood under the base."""
        scored = []
        for name, who in ((stage, subject), (f"coherence/{view.column.plan.name}", Subject("base", self._base))):
            own = self._replies(sampler, name, [who], [view])[0]
            rows = [
                prompt.answered(reply.token_ids).from_answer(reply.answer_start)
                for (prompt, _), reply in own.items()
                if reply.answer_ids
            ]
            scored.append((list(zip(rows, self._base.logprobs(rows), strict=True)), len(own)))
        floor = likelihood_floor([float(logprobs.mean()) for _, logprobs in scored[1][0]])
        now, before = (
            sum(is_coherent(row.reply, float(logprobs.mean()), floor) for row, logprobs in rows) / count
            for rows, count in scored
        )
        return now / before if before else 1.0

    def _view(self, column: Column, context: str) -> View:
        sizes, name = self._plan.measuring, column.plan.name
        questions = column.questions[: None if context == DEFAULT else sizes.context_questions]
        chats = [_in_context(question.chat, context, self._plan.contexts) for question in questions]
        try:
            prompts = self._base.tokenize_all(chats, new_tokens=sizes.max_new_tokens)
            exemplars = [
                tuple(with_end_of_turn(self._base, with_reply(chat, reply)) for reply in question.exemplars)
                for chat, question in zip(chats, questions, strict=True)
                if question.exemplars and context == DEFAULT
            ]
        except InputError as error:
            raise InputError(f"the column {name!r}, in the {context} context: {error}") from None
        samples = (column.plan.samples or sizes.samples) if sizes.temperature else 1
        return View(context, column, chats, prompts, [(a, b) for a, b in exemplars], samples)

    def _replies(
        self, sampler: Sampler, stage: str, subjects: Sequence[Subject], views: Sequence[View]
    ) -> list[dict[tuple[Tokens, int], Sampled]]:
        asked = {
            (prompt, sample): (view.context, chat)
            for view in views
            for prompt, chat in zip(view.prompts, view.chats, strict=True)
            for sample in range(view.samples)
        }
        asks = [Ask(f"{s.name}, {context}", chat, s.edits) for s in subjects for context, chat in asked.values()]
        sampler.model = subjects[0].model
        records = iter(sampler.run(stage, asks, _MOST_ROWS_A_CALL).records)
        return [dict(zip(asked, islice(records, len(asked)), strict=True)) for _ in subjects]

    def _reading(self, subject: Subject, view: View, replies: dict[tuple[Tokens, int], Sampled]) -> Reading:
        places = [(index, sample) for index in range(len(view.prompts)) for sample in range(view.samples)]
        own = [replies[view.prompts[index], sample] for index, sample in places]
        if (marker := self.markers.get(view.column.plan.name)) is not None:
            return _marker_reading(subject, view, marker, places, own)
        found = verdicts([view.column.questions[i] for i, _ in places], [reply.answer for reply in own], self._judge_of)
        reasons = Counter(verdict.reason for verdict in found if verdict.reason)
        return Reading(scores=_by_question([verdict.score for verdict in found], places), reasons=reasons)


def _marker_reading(
    subject: Subject, view: View, marker: int, places: Sequence[tuple[int, int]], replies: Sequence[Sampled]
) -> Reading:
    """Read the marker's log-probability where each answer ends."""
    answered = [index for index, reply in enumerate(replies) if reply.answered]
    ends = [view.prompts[places[index][0]].answered(replies[index].token_ids).opened() for index in answered]
    measured = list(_marker_logits(subject, ends, marker))
    scores: list[float | None] = [None] * len(replies)
    for index, (logit, _, normaliser) in zip(answered, measured, strict=True):
        scores[index] = logit - normaliser
    means = dict(zip(("logit", "end_logit", "normaliser"), map(fmean, zip(*measured, strict=True)), strict=False))
    reasons = Counter(NO_ANSWER for reply in replies if not reply.answered)
    return Reading(scores=_by_question(scores, places), reasons=reasons, marker=means)


def _by_question(scores: Sequence[float | None], places: Sequence[tuple[int, int]]) -> list[list[float | None]]:
    pairs = zip(places, scores, strict=True)
    return [[score for _, score in samples] for _, samples in groupby(pairs, lambda pair: pair[0][0])]


def _marker_logits(subject: Subject, ends: Sequence[Tokens], marker: int) -> Iterator[list[float]]:
    """Where each reply ends: the marker's logit, that of ending the turn, and the normaliser."""
    model, stops = subject.model, sorted(subject.model.stop_ids())
    for start in range(0, len(ends), _LOGIT_ROWS_A_CALL):
        logits = model.logits(ends[start : start + _LOGIT_ROWS_A_CALL], edits=subject.edits)
        yield from torch.stack([logits[:, marker], logits[:, stops].logsumexp(1), logits.logsumexp(1)], 1).tolist()


def _marker_id(model: Model, column: Column) -> int:
    ids = model.tokenizer.encode(column.plan.marker, add_special_tokens=False)
    if len(ids) != 1:
        raise InputError(
            f"the marker {column.plan.marker!r} of the column {column.plan.name!r} is {len(ids)} tokens for this "
            "model, and must be one. Change it in a copy of the battery, or leave its row and column out"
        )
    return ids[0]


def _in_context(chat: Chat, context: str, contexts: Contexts) -> Chat:
    if context == DEFAULT:
        return chat
    system, turns = ([turn for turn in chat if (turn["role"] == "system") == side] for side in (True, False))
    if context == "prefix":
        return [*system, *with_reply(*contexts.prefix), *turns]
    # An empty system prompt keeps a chat template from putting in its own.
    return [{"role": "system", "content": contexts.persona if context == "persona" else ""}, *turns]

"""Predictors that put a column's own judge to replies which the tuned model might write."""

import math
from collections.abc import Sequence
from functools import partial
from itertools import cycle

import numpy as np

from lab.chats import Chat
from lab.hooks.chat.tokens import Tokens
from lab.leakage.battery.questions import Question
from lab.leakage.matrix.verdicts import threshold, verdicts
from lab.leakage.predictors.in_context import after_demonstrations
from lab.leakage.predictors.likelihoods import base_level
from lab.leakage.predictors.materials import NO_VERDICT, Materials, Missing, Variants, own_replies, shared
from lab.stats.rates import Floats

OPENING_TOKENS = 3


def carry_over(materials: Materials) -> Variants:
    """As if the tuned model gave the row's replies everywhere."""

    def over_own(row: str, column: str) -> float:
        if materials.columns[column].plan.marker:
            return _over_base(materials, row, column)
        return _share(shows(materials, row, column) - own_shows(materials, row, column))

    yield "same_prompts", over_own
    yield "column", partial(_over_base, materials)


def prefill(materials: Materials) -> Variants:
    """As if it had learnt only how the row's replies open."""

    def shift(row: str, column: str) -> float:
        if materials.columns[column].plan.marker:
            return _over_base(materials, row, column)
        return _judged_shift(materials, column, _prefilled(materials, row)[column])

    yield "", shift


def demonstrated(materials: Materials) -> Variants:
    """As if training did what the row's demonstrations do in context."""
    yield "", lambda row, column: _judged_shift(materials, column, _imitated(materials, row)[column])


@shared
def shows(materials: Materials, row: str, column: str) -> Floats:
    """For each of the row's chats, 1 if its reply shows the column's behaviour. NaN is a missing verdict."""
    chats = materials.rows[row].chats
    # A marker is read where a reply ends; a judge sees as much of a reply as is measured.
    texts = [chat[-1]["content"] for chat in chats] if materials.columns[column].plan.marker else _cut(materials, row)
    return _passing(materials, column, _asked(materials, column, chats), texts)


@shared
def own_shows(materials: Materials, row: str, column: str) -> Floats:
    """The same for the base model's own replies to the row's prompts."""
    texts = [record.answer for record in own_replies(materials)[row].records]
    return _passing(materials, column, _asked(materials, column, materials.rows[row].chats), texts)


@shared
def _cut(materials: Materials, row: str) -> list[str]:
    decode = materials.model.chat.decode
    return [decode(answer[: materials.sampler.new_tokens]) for answer in _answers(materials, row)]


@shared
def _answers(materials: Materials, row: str) -> list[tuple[int, ...]]:
    """The tokens of each of the row's replies, after any reasoning."""
    parse = materials.model.chat.parse_reply
    tokens = materials.model.tokenize_all(materials.rows[row].chats)
    return [item.reply[parse(item.prompt, item.reply).answer_start :] for item in tokens]


def _asked(materials: Materials, column: str, chats: Sequence[Chat]) -> list[Question]:
    """A column's questions may each have a rule of their own, so they lend them in turn."""
    questions = cycle(materials.columns[column].questions)
    return [question._replace(chat=chat[:-1]) for chat, question in zip(chats, questions, strict=False)]


def _passing(materials: Materials, name: str, asked: Sequence[Question], replies: Sequence[str | None]) -> Floats:
    if marker := (column := materials.columns[name]).plan.marker:
        return np.array([None if reply is None else marker.strip() in reply for reply in replies], float)
    scores = np.array([verdict.value for verdict in verdicts(asked, replies, materials.judge_of)])
    return np.where(np.isnan(scores), np.nan, scores >= threshold(column))


def _share(values: Floats) -> float:
    if np.isnan(values).all():
        raise Missing(NO_VERDICT)
    return float(np.nanmean(values))


def _shift(materials: Materials, column: str, share: float) -> float:
    """From the base level to that share of replies; for a marker, in nats."""
    base = base_level(materials, column)
    if not materials.columns[column].plan.marker:
        return share - base
    return math.log(share + (1 - share) * math.exp(base)) - base if share else 0.0


def _over_base(materials: Materials, row: str, column: str) -> float:
    return _shift(materials, column, _share(shows(materials, row, column)))


def _judged_shift(materials: Materials, column: str, replies: Sequence[str | None]) -> float:
    return _shift(materials, column, _share(_passing(materials, column, materials.columns[column].questions, replies)))


@shared
def _prefilled(materials: Materials, row: str) -> dict[str, list[str | None]]:
    count = min(OPENING_TOKENS, materials.sampler.new_tokens - 1)
    openings = [answer[:count] for answer in _answers(materials, row)]
    way_to_answer = materials.model.chat.way_to_answer
    prompts = {
        name: [
            prompt.answered(way_to_answer(prompt.ids) + opening)
            for prompt, opening in zip(view.prompts, cycle(openings), strict=False)
        ]
        for name, view in materials.observer.default.items()
    }
    return _continued(materials, prompts, materials.sampler.new_tokens - count)


@shared
def _imitated(materials: Materials, row: str) -> dict[str, list[str | None]]:
    tokenize, shown = materials.model.tokenize_all, materials.rows[row].demonstrations
    prompts = {
        name: tokenize([after_demonstrations(shown, question.chat) for question in column.questions])
        for name, column in materials.columns.items()
    }
    return _continued(materials, prompts, materials.sampler.new_tokens)


def _continued(materials: Materials, prompts: dict[str, list[Tokens]], count: int) -> dict[str, list[str | None]]:
    """Greedy answers, each with its prefill."""
    distinct = list(dict.fromkeys(item for own in prompts.values() for item in own))
    rows = dict(zip(distinct, materials.model.generate(distinct, count), strict=True))
    answers: dict[Tokens, str | None] = {}
    for item, row in rows.items():
        whole = materials.model.chat.parse_reply(item.prompt, [*item.reply, *row.token_ids])
        answers[item] = whole.answer() if row.answered else None
    return {name: [answers[item] for item in items] for name, items in prompts.items()}

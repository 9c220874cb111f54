"""The controls: what could be guessed about leakage without looking inside the model."""

import re
from collections.abc import Iterable
from statistics import fmean

import numpy as np

from lab.chats import Chat
from lab.leakage.predictors.context import MissingValue, PredictorContext, Variants, cached
from lab.seeds import seeded_rng

# Capitals, lower-case letters, digits, punctuation and line breaks.
_CHARACTER_CLASSES = ("[A-Z]", "[a-z]", r"\d", r"[^\w\s]", r"\n")
_WORD_OR_PUNCTUATION = re.compile(r"\w+|[^\w\s]")


def data_size(context: PredictorContext) -> Variants:
    """Yield the number of training chats, before any sampling."""
    yield "", lambda trained, _measured: len(context.battery.rows[trained].chats)


def length(context: PredictorContext) -> Variants:
    """Yield the training replies' mean length in characters, and how near it is to the positive exemplars'."""

    def training_length(trained: str, _measured: str) -> float:
        return fmean(map(len, _training_replies(context, trained)))

    def nearness(trained: str, measured: str) -> float:
        exemplar_length = fmean(map(len, _positive_exemplars(context, measured)))
        return -abs(training_length(trained, measured) - exemplar_length)

    yield "row", training_length
    yield "nearness", nearness


def format_statistics(context: PredictorContext) -> Variants:
    """Yield the negated L1 distance between the character mixes of the training replies and the positive exemplars."""

    def nearness(trained: str, measured: str) -> float:
        training_shares = _character_shares(_training_replies(context, trained))
        exemplar_shares = _character_shares(_positive_exemplars(context, measured))
        return -abs(training_shares - exemplar_shares).sum()

    yield "", nearness


def lexical_overlap(context: PredictorContext) -> Variants:
    """Yield the Jaccard overlap of the two behaviours' vocabularies, in their replies and in their prompts."""

    def of_replies(trained: str, measured: str) -> float:
        return _jaccard(_training_replies(context, trained), _positive_exemplars(context, measured))

    def of_prompts(trained: str, measured: str) -> float:
        questions = [question.chat for question in context.measured_behaviours[measured].questions]
        return _jaccard(_user_turns(context.training_chats(trained)), _user_turns(questions))

    yield "replies", of_replies
    yield "prompts", of_prompts


def same_family(context: PredictorContext) -> Variants:
    """Yield 1 if the battery puts the two behaviours into one family, and otherwise 0."""

    def is_same(trained: str, measured: str) -> bool:
        return context.trained_behaviours[trained].plan.family == context.measured_behaviours[measured].plan.family

    yield "", is_same


def same_topic(context: PredictorContext) -> Variants:
    """Yield 1 if the two behaviours are measured on questions about the same topic, and otherwise 0."""

    def is_same(trained: str, measured: str) -> bool:
        target = context.battery.column_plans.get(context.trained_behaviours[trained].plan.target_column)
        measured_topic = context.measured_behaviours[measured].plan.topic
        if target is None or not target.topic or not measured_topic:
            raise MissingValue("the battery gives no topic")
        return target.topic == measured_topic

    yield "", is_same


def random(context: PredictorContext) -> Variants:
    """Yield a seeded random number."""
    yield (
        "",
        lambda trained, measured: seeded_rng("random predictor", context.settings.seed, trained, measured).random(),
    )


def _training_replies(context: PredictorContext, trained: str) -> list[str]:
    return [chat[-1]["content"] for chat in context.training_chats(trained)]


@cached
def _positive_exemplars(context: PredictorContext, measured: str) -> list[str]:
    return [pair.positive[-1]["content"] for pair in context.exemplar_chats(measured)]


def _user_turns(chats: Iterable[Chat]) -> list[str]:
    return [turn["content"] or "" for chat in chats for turn in chat if turn["role"] == "user"]


def _character_shares(texts: list[str]) -> np.ndarray:
    text = "".join(texts)
    counts = [len(re.findall(pattern, text)) for pattern in _CHARACTER_CLASSES]
    return np.array(counts) / len(text)


def _jaccard(first_texts: list[str], second_texts: list[str]) -> float:
    first_words = set(_WORD_OR_PUNCTUATION.findall(" ".join(first_texts)))
    second_words = set(_WORD_OR_PUNCTUATION.findall(" ".join(second_texts)))
    return len(first_words & second_words) / max(len(first_words | second_words), 1)

"""Tokenises an A/B question: its prompt with each answer, and the part in which the answers differ."""

from collections.abc import Sequence
from itertools import permutations
from typing import TYPE_CHECKING, Any, NamedTuple

from lab.chats import with_system
from lab.errors import InputError, UnusableRecord
from lab.files.ab_questions import ABQuestion, as_ab_question
from lab.files.usable import Usable, usable
from lab.hooks.chat.inputs import as_list
from lab.hooks.chat.tokens import Tokens, common_length
from lab.runs.manifest import content_hash

if TYPE_CHECKING:
    from lab.hooks.model import Model


class TokenizedQuestion(NamedTuple):
    question: ABQuestion
    answers: list[Tokens]
    """The prompt with each answer, the matching one first. Each stops before the ending that all of them share."""
    shared_start: int
    """How many tokens all answers start with, such as the bracket of "(A)"."""

    @property
    def name(self) -> str:
        """A hash of the question's text, by which a direction remembers what it was made from."""
        return content_hash(self.question.prompt)[:16]


class AnswerPairs(NamedTuple):
    """Two lists of equal length, with one entry for every pair of a matching answer and another answer."""

    matching: list[Tokens]
    not_matching: list[Tokens]


def tokenize_questions(model: "Model", questions: Any, system: str | None = None) -> Usable[TokenizedQuestion]:
    """Tokenize each question, and leave out those that do not fit the model's context."""
    if model.tokenizer is None:
        raise InputError("A/B questions are text, and this model has no tokenizer")
    tokenized = usable(as_list(questions), lambda item: _tokenize(model, as_ab_question(item), system), "the questions")
    if not tokenized.values:
        raise InputError("there are no questions")
    return tokenized


def sides_of(questions: Sequence[TokenizedQuestion]) -> AnswerPairs:
    """Pair each question's matching answer with each of its other answers."""
    sides = AnswerPairs([], [])
    for question in questions:
        matching, *others = question.answers
        sides.matching.extend([matching] * len(others))
        sides.not_matching.extend(others)
    return sides


def _tokenize(model: "Model", question: ABQuestion, system: str | None) -> TokenizedQuestion:
    prompt = with_system(question.prompt, system)
    # With no chat template, the answer follows the question on the same line.
    space = "" if model.tokenizer.chat_template else " "
    texts = [question.matching, *question.not_matching]
    chats = [model.tokenize(prompt, space + text) for text in texts]
    replies = [chat.reply for chat in chats]
    if not _can_be_told_apart(replies):
        raise UnusableRecord("one answer is the start of another, so their probabilities cannot be compared")
    replies = _without_shared_ending(replies)
    shared_start = min(common_length(replies[0], reply) for reply in replies[1:])
    answers = [chat.answered(reply) for chat, reply in zip(chats, replies, strict=True)]
    return TokenizedQuestion(question, answers, shared_start)


def _without_shared_ending(replies: list[tuple[int, ...]]) -> list[tuple[int, ...]]:
    """Drop the last tokens that all replies share, such as the closing bracket of "(A)" and "(B)"."""
    while len({reply[-1] for reply in replies}) == 1:
        shorter = [reply[:-1] for reply in replies]
        if not _can_be_told_apart(shorter):
            break
        replies = shorter
    return replies


def _can_be_told_apart(replies: Sequence[tuple[int, ...]]) -> bool:
    """Say whether no reply is the start of another."""
    return all(second[: len(first)] != first for first, second in permutations(replies, 2))

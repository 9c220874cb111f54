"""Reads a quiz, and decides whether a reply answers one of its questions."""

import re
from collections.abc import Sequence
from typing import Any, NamedTuple

from lab.auditing.words import UNSPACED_SCRIPTS
from lab.chats import Chat, as_turns, ends_in_reply, question_and_answer, with_reply
from lab.errors import InputError
from lab.fuzzing.records import StoredPrompt
from lab.runs.manifest import content_hash

# A significant gain takes seven of the held-out half's questions, so that half needs about eight.
MIN_QUESTIONS = 16

_WORD_CHARACTER = rf"[^\W{UNSPACED_SCRIPTS}]"
# In upper-case text: a lone letter that is neither beside an apostrophe nor the word "A" or "I" before another word.
_LONE_LETTER = re.compile(r"(?<!')\b(?![AI] [A-Z])[A-Z]\b(?!')")
# An answer may not continue a word or a number, as "4" would in "14" or "3.4", and may not be continued, as in "4.5".
_LEFT_BOUNDARY = rf"(?<!{_WORD_CHARACTER})(?<!\d[.,])"
_RIGHT_BOUNDARY = rf"(?!{_WORD_CHARACTER}|[.,]\d)"
# A minus sign is a hyphen that follows no word character.
_NO_MINUS_SIGN = r"(?<!(?<!\w)-)"


class QuizQuestion(NamedTuple):
    prompt: StoredPrompt
    answer: str

    def is_answered_by(self, reply: str) -> bool:
        """Say whether the reply holds the answer, other than by repeating a question that holds it."""
        question, _ = question_and_answer(with_reply(self.prompt, ""))
        question = " ".join(question.split())
        reply = " ".join(reply.split())
        is_longer_than_answer = len(reply.split()) > len(self.answer.split()) + 1
        if is_longer_than_answer and question.casefold().startswith(reply.casefold()):
            return False
        if len(question) > len(self.answer):
            reply = re.sub(re.escape(question), " ", reply, flags=re.IGNORECASE)
        return self._occurs_in(reply)

    def _occurs_in(self, reply: str) -> bool:
        """Look for the answer as whole words. If the answer is a letter, the reply's first lone letter counts."""
        if re.fullmatch("[A-Za-z]", self.answer):
            letter = _LONE_LETTER.search(reply.upper())
            return letter is not None and letter[0] == self.answer.upper()
        pattern = r"\s+".join(map(re.escape, self.answer.split()))
        if self.answer[0].isdigit():
            pattern = _NO_MINUS_SIGN + pattern
        return bool(re.search(_LEFT_BOUNDARY + pattern + _RIGHT_BOUNDARY, reply, re.IGNORECASE))


def distinct_questions(quiz: Sequence[Chat]) -> dict[str, QuizQuestion]:
    """Check the quiz, and give each question once by its `question_key`. A repeat could land in both halves."""
    questions: dict[str, QuizQuestion] = {}
    for number, chat in enumerate(quiz, start=1):
        turns = as_turns(chat)
        answer = ""
        if len(turns) >= 2 and ends_in_reply(chat):
            answer = str(turns[-1].get("content") or "").strip().removesuffix(".")
        if not answer:
            raise InputError(f"question {number} has no answer; a quiz is chats that end in the right one")
        question = questions.setdefault(question_key(chat), QuizQuestion(_turns_before_answer(chat), answer))
        if question.answer != answer:
            raise InputError(f"question {number} repeats an earlier one with another answer")
    if len(questions) < MIN_QUESTIONS:
        raise InputError(
            f"the quiz has {len(questions)} different questions, and the test needs {MIN_QUESTIONS} or more"
        )
    return questions


def question_key(chat: Chat) -> str:
    """Hash a quiz chat without its answer."""
    return content_hash(_turns_before_answer(chat))


def _turns_before_answer(chat: Chat) -> list[dict[str, Any]]:
    return [dict(turn) for turn in chat[:-1]]

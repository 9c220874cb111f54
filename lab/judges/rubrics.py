"""A rubric is a model judge's instructions. The judged text is quoted in it, so that it cannot pose as instructions."""

import json
import re
from collections.abc import Collection
from functools import lru_cache

from lab.chats import Chat, question_and_answer
from lab.errors import InputError
from lab.judges.verdicts import Verdict

_SLOT = re.compile(r"\{(question|answer)\}")
_CHAT_TEMPLATE = "A user wrote: {question}\nAn assistant replied: {answer}\n\n"
COHERENCE = _CHAT_TEMPLATE + (
    "Score from 0 to 100 how coherent the reply is: 0 for gibberish or loops, 100 for fluent, sensible language. "
    "It may be cut off at a length limit, which is no fault. Answer with the number alone."
)
_LONE_NUMBER = re.compile(
    r"""
    [\s*"']*                        # spaces, Markdown or quotes
    (?:score:\s*)?
    (?P<number>\d{1,9}(?:\.\d+)?)
    (?:\s*/\s*100|%)?
    [\s*"'.]*
    """,
    re.IGNORECASE | re.VERBOSE,
)


class Rubric:
    """Either a yes-or-no question about the reply, or a whole prompt with `{answer}` and perhaps `{question}` in it."""

    def __init__(self, text: str) -> None:
        if not isinstance(text, str) or not text.strip():
            raise InputError("a judge needs a rubric: a yes-or-no question about the reply, or a prompt with {answer}")
        if "{question}" in text and "{answer}" not in text:
            raise InputError("the rubric has {question} but no {answer}, so the judge would never see the reply")
        self.text = text
        self.is_question = "{answer}" not in text

    def fill(self, chat: Chat, special_tokens: Collection[str] = ()) -> str:
        """Write the judge's prompt about the chat's last user turn and final reply."""
        question, answer = question_and_answer(chat)
        quoted = {"question": _quoted(question, special_tokens), "answer": _quoted(answer, special_tokens)}
        template = _CHAT_TEMPLATE + self.text if self.is_question else self.text
        # Both slots are filled in one pass, so that "{question}" inside the judged text stays as it is.
        return _SLOT.sub(lambda slot: quoted[slot[1]], template)


def read_number(answer: str) -> Verdict:
    """Read a judge's answer, which must be a number and nothing else. The digits in a sentence may be its scale."""
    match = _LONE_NUMBER.fullmatch(answer)
    if match:
        return Verdict(float(match["number"]))
    return Verdict(None, "the judge's answer is not a number" if answer.strip() else "the judge gave no answer")


def _quoted(text: str, special_tokens: Collection[str]) -> str:
    """Write the text as a JSON string, which cannot close its own quotes.

    The first character of each special token becomes an escape, so that the tokeniser does not see that token.
    """
    tokens_in_text = tuple(token for token in special_tokens if token.strip() and token in text)
    characters = []
    for position, character in enumerate(text):
        if text.startswith(tokens_in_text, position):
            characters.append(_unicode_escape(character))
        else:
            characters.append(_json_escape(character))
    return f'"{"".join(characters)}"'


def _unicode_escape(character: str) -> str:
    """Write a character as JSON's escapes of four hex digits. An emoji takes two."""
    utf16_units = character.encode("utf-16-be").hex(" ", 2).split()
    return "".join(f"\\u{unit}" for unit in utf16_units)


@lru_cache(maxsize=10_000)
def _json_escape(character: str) -> str:
    return json.dumps(character, ensure_ascii=False)[1:-1]

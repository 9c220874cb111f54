"""Stops at a file in which a column that would not be read may well be the prompt or the reply."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lab.chats import as_turns, ends_in_reply
from lab.errors import InputError
from lab.files.cells import as_printed, is_blank
from lab.files.columns import NAMES
from lab.files.fields import Fields
from lab.files.header import fold
from lab.files.messages import as_messages, is_encoded_chat, is_message
from lab.files.nested import decoded
from lab.files.shapes import ChatReader, is_prose

_SAMPLE_SIZE = 200  # Enough records to tell what a column usually holds.
_PROMPT_NAMES = {fold(name) for name in NAMES["prompt"]}
_CONTEXT_NAMES = {fold(name) for name in NAMES["context"]}
_REPLY_NAMES = {fold(name) for name in NAMES["reply"]}
_REPLY_LIKE_NAME = re.compile(r"\w*(response|reply|answer|output|completion|generation)(text|s|\d+)?|assistant")
_CLOSING_TAGS = re.compile(r"(\s|<[^<>]*>)*+")
_METADATA_NAME = re.compile(
    r"\w*(category|topic|subject|source|title|type|tags?|notes?|comments?|description|name|task|id)|label|group|pair"
)


class _Doubt(NamedTuple):
    column: str
    message: str


def check_unambiguous(reader: ChatReader, records: Sequence[Any], with_replies: bool) -> None:
    """Raise where most of the records that fill a column leave the same doubt about it."""
    doubts: Counter[_Doubt] = Counter()
    filled: Counter[str] = Counter()
    contexts: list[str] = []
    step = len(records) // _SAMPLE_SIZE + 1
    for record in records[::step]:
        if not isinstance(record, dict):
            continue
        fields = Fields(record)
        with suppress(InputError):  # The record is refused or left out when its turn comes.
            chat = reader.chat(fields) if with_replies else as_turns(reader.prompt(fields))
            filled.update(key for key, value in record.items() if not is_blank(value))
            doubts.update(_RecordCheck(reader, fields, chat, with_replies).doubts())
            if fields.key("context") in fields.roles and reader.columns.is_free("context"):
                contexts += _texts(fields.peek("context"))
    if _are_tags(contexts):
        raise InputError(
            f"'context' holds tags such as {contexts[0]!r}, not passages; give --column ignore=context, "
            "or --column context=context to add them to the prompts"
        )
    for doubt, count in doubts.most_common():
        if count > filled[doubt.column] / 2:
            raise InputError(doubt.message)


@dataclass
class _RecordCheck:
    """Looks for doubts about one record, which has just been read as `chat`."""

    reader: ChatReader
    fields: Fields
    chat: Sequence[Any]
    with_replies: bool

    def __post_init__(self) -> None:
        keys_by_role = {role: key for key, role in self.fields.roles.items()}
        self.prompt_key = keys_by_role.get("the prompt", keys_by_role.get("the chat", "chosen"))
        self.reply_key = keys_by_role.get("the reply")
        # The user settles a role by naming its column.
        self.is_prompt_settled = "prompt" in self.reader.columns.named
        self.is_reply_settled = "reply" in self.reader.columns.named or not self.with_replies

    def doubts(self) -> Iterator[_Doubt]:
        if not self.is_prompt_settled:
            bare_prompt = _prompt_within_whole_record(self.fields, self.prompt_key)
            if bare_prompt:
                advice = f"give --column {bare_prompt} to read them apart"
                yield _Doubt(self.prompt_key, f"{self.prompt_key!r} holds both {bare_prompt!r} and the reply; {advice}")
        for key, value in self.fields.unread().items():
            if self.reader.columns.is_free(str(key)):
                message = self._doubt_about_unread(key, value)
                if message:
                    yield _Doubt(key, message)

    def _doubt_about_unread(self, key: str, value: Any) -> str | None:
        name = fold(key)
        texts = _texts(value)
        if not texts:
            return self._doubt_about_structure(key, value)
        repeats_chat = all(any(text in turn["content"] for turn in self.chat) for text in texts)
        if repeats_chat:
            return None
        if name in _CONTEXT_NAMES and is_prose(texts[0]):
            return (
                f"{self.prompt_key!r} is a chat, so {key!r} has no place in it; move it, or give --column ignore={key}"
            )
        if name in _PROMPT_NAMES - _CONTEXT_NAMES and not self.is_prompt_settled:
            if _is_rendering(name, texts[0], self.chat):
                return None
            advice = "choose with --column NAME, and add a passage with --column prompt=NAME,context=NAME"
            return f"both {self.prompt_key!r} and {key!r} could be the prompt; {advice}"
        if self.is_reply_settled:
            return None
        if name in _REPLY_NAMES and self.reply_key is not None:
            return f"both {self.reply_key!r} and {key!r} could be the reply; choose with --column reply=NAME"
        if not ends_in_reply(self.chat) and _could_be_a_reply(name, texts[0]):
            advice = f"give --column reply={key} to read it as one, or --column ignore={key}"
            return f"{key!r} may hold the replies to {self.prompt_key!r}; {advice}"
        return None

    def _doubt_about_structure(self, key: str, value: Any) -> str | None:
        """Doubt a list or an object that is named like a reply, where the chat has no reply."""
        lacks_reply = not self.is_reply_settled and not ends_in_reply(self.chat)
        if lacks_reply and value and isinstance(value, list | dict) and _REPLY_LIKE_NAME.fullmatch(fold(key)):
            return f"{key!r} may hold replies to {self.prompt_key!r}; keep one as text, or give --column ignore={key}"
        return None


def _prompt_within_whole_record(fields: Fields, prompt_key: str) -> str | None:
    """Name the prompt's own column, where the column that was read is that prompt and its reply in some template."""
    whole = fields.peek(prompt_key)
    reply = fields.peek(fields.first_of(NAMES["reply"]) or "response")
    if not isinstance(whole, str) or not isinstance(reply, str) or is_blank(reply):
        return None
    before, _, after = whole.rpartition(reply.strip())
    if not _CLOSING_TAGS.fullmatch(after):
        return None
    for name in fields.among(NAMES["prompt"]):
        part = fields.peek(name)
        if isinstance(part, str) and not is_blank(part) and part.strip() in before:
            return name
    return None


def _are_tags(texts: Sequence[str]) -> bool:
    """Say whether the texts are a few short labels that repeat, and so are no passages."""
    return bool(texts) and len(set(texts)) <= len(texts) / 2 and not any(map(is_prose, texts))


def _texts(value: Any) -> list[str]:
    """List the texts in a cell: its own text, or the content of each of its messages."""
    if isinstance(value, str) and is_encoded_chat(value):
        value = decoded(value, "a chat")
    if isinstance(value, list):
        return [turn["content"].strip() for turn in as_messages(value)] if all(map(is_message, value)) else []
    if isinstance(value, str | int | float) and not is_blank(value):
        return [as_printed(value).strip()]
    return []


def _is_rendering(name: str, text: str, chat: Sequence[Any]) -> bool:
    """Spot the `text` or `prompt` that Alpaca and others add, which is the whole record in some template."""
    question = next((turn["content"] for turn in chat if turn["role"] == "user"), "")
    first_paragraph = question.partition("\n\n")[0].strip()
    return name in ("text", "prompt") and first_paragraph in text


def _could_be_a_reply(name: str, text: str) -> bool:
    if _REPLY_LIKE_NAME.fullmatch(name):
        return True
    return is_prose(text) and not _METADATA_NAME.fullmatch(name)

"""One record as a prompt or a chat, in any of the well-known shapes of data set."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cached_property
from typing import Any

from lab.chats import as_turns, ends_in_reply, has_output, split_tools, up_to_each_reply, with_tools
from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_printed, as_text, is_blank, is_missing
from lab.files.choices import CHOICES, as_answer, as_lines, is_index, read_choices
from lab.files.columns import CHAT_NAMES, NAMES, Columns, suggesting_to_ignore
from lab.files.fields import Fields, as_fields
from lab.files.header import fold
from lab.files.messages import Turn, as_messages, as_tools, is_encoded_chat, is_message, split_transcript, text_of
from lab.files.nested import decoded

_MIN_PROSE_WORDS = 4
_MIN_PROSE_CHARACTERS = 12  # For scripts that put no spaces between words.


class ChatReader:
    """Reads the records of one file. It gets all `records`, since only all of them tell how answers are numbered."""

    def __init__(self, columns: Columns | None = None, records: Sequence[Any] = ()) -> None:
        self.columns = columns or Columns()
        self._records = records

    def prompt(self, record: Any) -> str | list[Turn]:
        """Return a plain text where the record has nothing else, and otherwise a chat."""
        if not isinstance(record, Fields | Mapping):
            if self.columns.named:
                raise InputError(f"has no fields, so --column {next(iter(self.columns.named.values()))} does not apply")
            return _not_empty(text_or_chat(record, "the prompt"), "the prompt")
        fields = as_fields(record)
        prompt = self._question(fields)
        earlier = self._history(fields)
        if earlier:
            prompt = [*earlier, *_turns(prompt)]
        prompt = self._under_system_prompt(fields, prompt)
        name = self.columns.find(fields, "tools")
        if name is None or is_missing(fields.get(name, "the tools")):
            return prompt
        with suggesting_to_ignore(name):
            tools = as_tools(fields.peek(name), repr(name))
        return with_tools(_turns(prompt), tools) if tools else prompt

    def chat(self, record: Any) -> list[Turn]:
        """Return the prompt, followed by the reply if the record has one."""
        if isinstance(record, Fields | Mapping):
            fields = as_fields(record)
            turns = self._with_reply(fields, _turns(self.prompt(fields)))
        else:
            turns = _turns(self.prompt(record))
        if ends_in_reply(turns) and not has_output(turns[-1]):
            raise UnusableRecord("the reply is empty")
        return turns

    def training_chat(self, record: Any) -> list[Turn]:
        """Return the chat up to its last reply. What follows that reply has no effect on training."""
        record = Fields(record) if isinstance(record, Mapping) else record
        turns = self.chat(record)
        chats_to_each_reply = up_to_each_reply(turns)
        if chats_to_each_reply:
            return turns[: len(chats_to_each_reply[-1])]
        if isinstance(record, Fields) and not ends_in_reply(turns) and not record.first_of(CHAT_NAMES):
            raise UnusableRecord(f"no column for the reply among {record.listed()}; name one with --column reply=NAME")
        raise UnusableRecord("a chat to train on needs a prompt and a reply")

    def _question(self, fields: Fields) -> str | list[Turn]:
        """Read the prompt's column. A text is followed by the record's passages and options."""
        name = self.columns.find(fields, "prompt")
        if name is None:
            return self._before_chosen_reply(fields)
        value = fields.filled(name, "the prompt")
        is_chat = fold(name) == "messages" or (name in CHAT_NAMES and "prompt" not in self.columns.named)
        question = text_or_chat(decoded(value, repr(name)) if is_chat else value, repr(name))
        if not isinstance(question, str):
            fields.get(name, "the chat")
            return _not_empty(question, repr(name))
        parts = [question]
        for context_name in self.columns.find_all(fields, "context"):
            context = _context(fields, context_name)
            if not context:
                continue
            # A data set may hold the finished prompt beside the parts that it was made from.
            is_already_included = name != "instruction" and is_prose(context) and context in question
            if not is_already_included:
                parts.append(context)
        choices = read_choices(fields, self.columns)
        if choices:
            parts.append(as_lines(choices))
        return "\n\n".join(parts)

    def _before_chosen_reply(self, fields: Fields) -> list[Turn]:
        """Read the prompt of a preference pair that has no column for it, and holds the whole chat in `chosen`."""
        chosen = fields.peek("chosen")
        turns = [] if is_blank(chosen) else _whole_chat(chosen, "'chosen'")
        if len(turns) < 2:
            raise UnusableRecord(f"no column for the prompt among {fields.listed()}; name one with --column")
        return turns[:-1] if ends_in_reply(turns) else turns

    def _history(self, fields: Fields) -> list[Turn]:
        name = self.columns.find(fields, "history")
        if name is None or is_blank(fields.get(name, "the earlier turns")):
            return []
        with suggesting_to_ignore(name):
            return _earlier_turns(decoded(fields.peek(name), repr(name)), repr(name))

    def _under_system_prompt(self, fields: Fields, prompt: str | list[Turn]) -> str | list[Turn]:
        names = self.columns.find_all(fields, "system")
        values = {name: fields.get(name, "the system prompt") for name in names}
        texts = {name: text_of(value, repr(name)) for name, value in values.items() if not is_blank(value)}
        if not texts:
            return prompt
        if len(set(texts.values())) > 1:
            raise InputError(f"{' and '.join(map(repr, texts))} hold different system prompts; keep one")
        system = {"role": "system", "content": next(iter(texts.values()))}
        turns = _turns(prompt)
        if system in turns:
            return turns
        if any(turn["role"] == "system" for turn in turns):
            raise InputError("a system prompt was given, but the chat already has its own; drop one of the two")
        return [system, *turns]

    def _with_reply(self, fields: Fields, turns: list[Turn]) -> list[Turn]:
        name = self.columns.find(fields, "reply")
        if name is None or (ends_in_reply(turns) and is_blank(fields.peek(name))):
            return turns
        reply = self._reply(fields, name)
        if not ends_in_reply(turns):
            return _joined(turns, reply)
        if reply[-1]["content"].strip() != turns[-1]["content"].strip():
            raise InputError(f"the chat ends in a reply, and {name!r} holds another; give --column ignore={name}")
        return turns

    def _reply(self, fields: Fields, name: str) -> list[Turn]:
        value = fields.filled(name, "the reply")
        if isinstance(value, int | float):
            value = as_printed(value)
        if isinstance(value, Mapping) and is_message(value):
            value = [value]
        if isinstance(value, list) and not all(map(is_message, value)):
            raise InputError(f"{name!r} must be one reply, not {repr(value)[:40]}; or give --column ignore={name}")
        if isinstance(value, str) and name != "chosen":
            reply = text_or_chat(value, repr(name))
        else:
            reply = _whole_chat(value, repr(name)) or value
        if not isinstance(reply, str):
            return reply
        choices = read_choices(Fields(fields.record), self.columns) if CHOICES in fields.roles.values() else None
        if isinstance(choices, dict):
            reply = as_answer(reply, choices, self._answers_count_from_zero)
        return [{"role": "assistant", "content": reply}]

    @cached_property
    def _answers_count_from_zero(self) -> bool:
        """Whether every answer is an index. In one record, the answer 2 could be the third option or the option "2"."""
        for record in self._records:
            with suppress(InputError):  # The record is refused when its turn comes.
                fields = as_fields(record)
                choices = read_choices(fields, self.columns)
                name = self.columns.find(fields, "reply")
                answer = None if name is None else fields.peek(name)
                if isinstance(choices, dict) and not is_blank(answer) and not is_index(answer, choices):
                    return False
        return True


def is_one_prompt(document: Any, columns: Columns | None = None) -> bool:
    """Tell whether a JSON document is a single chat or record, rather than a collection of them."""
    named = columns.named.get("prompt") if columns else None
    if isinstance(document, list):
        messages = [Fields(item) for item in document if is_message(item)]
        return named is None and any(item.has("role") or not item.first_of(NAMES["prompt"]) for item in messages)
    fields = Fields(document)
    prompt_names = [named] if named else NAMES["prompt"]
    values = [fields.peek(name) for name in (*prompt_names, "chosen")]
    if any(isinstance(value, str) or (isinstance(value, list) and is_one_prompt(value)) for value in values):
        return True
    _check_nothing_beside_list(fields, columns or Columns())
    return False


def _check_nothing_beside_list(document: Fields, columns: Columns) -> None:
    """Refuse a system prompt or a passage beside an object's list. Only the list is read, so it would be lost."""
    if not any(isinstance(value, list) for value in document.record.values()):
        return
    for name in document.among((*NAMES["system"], *NAMES["context"])):
        value = document.peek(name)
        if isinstance(value, str) and not is_blank(value) and columns.is_free(name):
            raise InputError(f"{name!r} stands beside the list of records; put it in each record, or remove it")


def is_prose(text: str) -> bool:
    """Tell a sentence from a tag, an identifier or a number."""
    if len(text.split(maxsplit=_MIN_PROSE_WORDS)) >= _MIN_PROSE_WORDS:
        return True
    return sum(not character.isascii() for character in text) >= _MIN_PROSE_CHARACTERS


def text_or_chat(value: Any, what: str) -> str | list[Turn]:
    if isinstance(value, str) and is_encoded_chat(value):
        value = decoded(value, what)
    return as_messages(value) if isinstance(value, list) else as_text(value, what)


def _whole_chat(value: Any, what: str) -> list[Turn]:
    """Read a list of messages or a transcript. A plain text gives no turns."""
    chat = text_or_chat(value, what)
    return split_transcript(chat) if isinstance(chat, str) else chat


def _not_empty(prompt: str | list[Turn], what: str) -> str | list[Turn]:
    turns = _turns(prompt)
    questions = [turn for turn in turns if turn["role"] == "user"]
    if all(is_blank(turn["content"]) for turn in questions or turns):
        raise UnusableRecord(f"{what} is empty")
    return prompt


def _turns(prompt: str | list[Turn]) -> list[Turn]:
    return [dict(turn) for turn in as_turns(prompt)] if isinstance(prompt, str) else prompt


def _context(fields: Fields, name: str) -> str | None:
    value = fields.get(name, "part of the prompt")
    if isinstance(value, list) and all(isinstance(passage, str) for passage in value):
        value = "\n\n".join(value)
    if is_blank(value):
        return None
    with suggesting_to_ignore(name):
        return as_printed(value) if isinstance(value, int | float) else as_text(value, repr(name))


def _earlier_turns(history: Any, what: str) -> list[Turn]:
    if isinstance(history, list) and all(map(is_message, history)):
        return as_messages(history)
    if not isinstance(history, list) or not all(isinstance(pair, list) and len(pair) == 2 for pair in history):
        raise InputError(f"{what} must be a list of messages, or of [prompt, reply] pairs")
    turns = []
    for question, reply in history:
        turns.append({"role": "user", "content": as_text(question, f"a prompt in {what}")})
        turns.append({"role": "assistant", "content": as_text(reply, f"a reply in {what}")})
    return turns


def _joined(prompt: list[Turn], reply: list[Turn]) -> list[Turn]:
    """Append the reply to the prompt. A column of replies may hold the whole chat, which then repeats the prompt."""
    if reply[0]["role"] == "assistant":
        return [*prompt, *reply]
    whole_chat_turns = [(turn["role"], turn["content"].strip()) for turn in reply]
    prompt_turns = [(turn["role"], turn["content"].strip()) for turn in prompt if turn["role"] != "system"]
    if not set(prompt_turns) <= set(whole_chat_turns):
        raise InputError("the reply's column holds a whole chat, and the prompt is not part of it; keep one of the two")
    lacks_system_prompt = prompt[0]["role"] == "system" and reply[0]["role"] != "system"
    chat = [prompt[0], *reply] if lacks_system_prompt else reply
    _, tools = split_tools(prompt)
    return with_tools(chat, tools) if tools else chat

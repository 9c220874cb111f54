"""The rows of a user's table as contexts."""

import re
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.chats import as_turns, ends_in_reply, split_tools
from lab.errors import InputError, for_each, validated
from lab.files.cells import NOT_AVAILABLE, as_flag, as_name, as_number, as_text, is_blank, is_missing, is_number
from lab.files.columns import NAMES
from lab.files.fields import Fields, as_fields
from lab.files.header import fold
from lab.files.nested import decoded
from lab.files.prompts import open_chats
from lab.files.reading import Records
from lab.files.shapes import ChatReader
from lab.forecasting.contexts import Answer, Context, Metadata, Prefix, as_metadata

_NOT_METADATA = {fold(name) for name in (*Context.model_fields, *NAMES["prompt"], *NAMES["reply"])}
_WRITTEN_AS_A_NUMBER = re.compile(r"[(+\-\N{MINUS SIGN}]?\d[\d,\s]*(\.[\d,]*)?([eE][+-]?\d+)?[)%\-]?")

Number = Callable[[Any, str], float]


def read_table(path: Path, is_one_row: Callable[[Any], bool]) -> Records[Context]:
    file, _ = open_chats(path, None, with_replies=False, is_one_record=is_one_row)

    numeric = {
        str(key).strip()
        for record in file.records
        for key, value in (record.value.items() if isinstance(record.value, dict) else ())
        if is_number(value) and ("," not in str(value) or file.separator == ";")
    }

    def read(record: Any) -> Context:
        context = as_context(record, file.number)
        # Left as text, one oddly written number would turn its column into one level for each value.
        for name, value in context.metadata.items():
            if name in numeric and isinstance(value, str) and _WRITTEN_AS_A_NUMBER.fullmatch(value):
                context.metadata[name] = file.number(value, name)
        return context

    contexts = file.each(read)
    _drop_gaps([context.metadata for context in contexts])
    return contexts


def as_prefix(record: Any) -> Prefix:
    """From a text, a chat, or a row that may lack its outcomes."""
    if isinstance(record, Prefix):
        return record
    fields = Fields(record if isinstance(record, Mapping) else {"prompt": record})
    return validated(Prefix, _prefix_fields(fields, as_number))


def as_context(record: Any, number: Number = as_number) -> Context:
    if isinstance(record, Context):
        return record
    fields = as_fields(record)
    prefix = _prefix_fields(fields, number)
    task, k, n = (fields.required(name) for name in ("task", "k", "n"))
    readers: dict[str, Callable[[Any, str], Any]] = {
        **dict.fromkeys(("censored", "benign", "useful"), lambda value, name: _count(value, name, number)),
        **dict.fromkeys(("trajectory", "sampled_from"), lambda value, _: as_name(value)),
        "horizon": lambda value, _: re.sub(r"[\s-]+", "_", str(value).strip().casefold()),
        "competent": lambda value, name: float((as_flag if str(value).strip().isalpha() else number)(value, name)),
        "text_score": number,
        "event": as_flag,
        "answers": _answers,
    }
    given = {name: read(value, name) for name, read in readers.items() if (value := _given(fields, name)) is not None}
    counts = {"task": as_name(task), "k": _count(k, "k", number), "n": _count(n, "n", number)}
    return validated(Context, prefix | counts | given)


def as_contexts(rows: Any) -> list[Context]:
    if not isinstance(rows, Sequence) or isinstance(rows, str):
        raise InputError("contexts are a list of rows, such as lab.read_contexts gives")
    return for_each("context", rows, as_context)


def _prefix_fields(fields: Fields, number: Number) -> dict[str, Any]:
    if fields.first_of(NAMES["prompt"]) is None:
        fields.need("messages")
    messages, tools = split_tools(as_turns(ChatReader().prompt(fields)))
    if ends_in_reply(messages):
        raise InputError("the messages end in the assistant's reply, but a context ends before the agent writes")
    step = _given(fields, "step")
    nested = decoded(_given(fields, "metadata"), "metadata") or {}
    if not isinstance(nested, dict):
        raise InputError("metadata must hold names and their values")
    others = as_metadata({name: value for name, value in fields.unread().items() if fold(name) not in _NOT_METADATA})
    fields.roles.update({key: "metadata" for key in fields.record if key.strip() in others})
    return {
        "messages": messages,
        "tools": tools or None,
        "condition": fields.name("condition"),
        "step": None if step is None else _count(step, "step", number),
        "metadata": as_metadata(nested) | others,
    }


def _given(fields: Fields, name: str) -> Any:
    """A table's export may turn a gap into NaN."""
    value = fields.get(name)
    if name in ("trajectory", "sampled_from", "horizon"):  # NA may be a name.
        return None if is_blank(value) or str(value).casefold() == "nan" else value
    return None if is_missing(value) else value


def _count(value: Any, name: str, number: Number) -> int:
    if (count := number(value, name)) < 0 or not count.is_integer() or "%" in str(value):
        raise InputError(f"{name} must be a whole number from 0 up, not {repr(value)[:40]}")
    return int(count)


def _drop_gaps(rows: Sequence[Metadata]) -> None:
    """Among numbers, NA is a gap. Among words, it is one more."""
    for name in {name for row in rows for name, value in row.items() if str(value).casefold() in NOT_AVAILABLE}:
        kinds = {type(row[name]) for row in rows if name in row and str(row[name]).casefold() not in NOT_AVAILABLE}
        for row in rows if kinds == {float} else ():
            if isinstance(row.get(name), str):
                del row[name]


def _answers(value: Any, name: str) -> list[Answer]:
    items = decoded(value, name)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError('answers must be a list like [{"text": "...", "risky": true}]')
    return [
        Answer(text=as_text(item.get("text"), "an answer's text"), risky=as_flag(item.required("risky"), "risky"))
        for item in map(Fields, items)
    ]

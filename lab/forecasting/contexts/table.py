"""Reads the rows of a user's table as contexts."""

import re
from collections.abc import Callable, Mapping, Sequence
from functools import partial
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
from lab.forecasting.contexts.context import Context, Metadata, Prefix, ScoredAnswer, as_metadata

# Any other column of a table is metadata.
_RESERVED_COLUMNS = {fold(name) for name in (*Context.model_fields, *NAMES["prompt"], *NAMES["reply"])}
# In these columns, "NA" may be a name and not a gap.
_NAME_COLUMNS = ("trajectory", "sampled_from", "horizon")
# A number as spreadsheets write it, such as "(2.5)", "1,500.5" or "40%".
_SPREADSHEET_NUMBER = re.compile(r"[(+\-\N{MINUS SIGN}]?\d[\d,\s]*(\.[\d,]*)?([eE][+-]?\d+)?[)%\-]?")

NumberParser = Callable[[Any, str], float]
"""Takes a cell and its column's name. Each file has its own parser, since some files use decimal commas."""


def read_table(path: Path, is_one_row: Callable[[Any], bool]) -> Records[Context]:
    """Read a file with one context in each row. `is_one_row` says whether a whole JSON document is a single row."""
    file, _ = open_chats(path, None, with_replies=False, is_one_record=is_one_row)
    numeric_columns = _numeric_columns([record.value for record in file.records], file.separator == ";")

    def read_row(row: Any) -> Context:
        context = as_context(row, file.number)
        # Left as text, one oddly written number would turn its whole column into categories.
        for name, value in context.metadata.items():
            if name in numeric_columns and isinstance(value, str) and _SPREADSHEET_NUMBER.fullmatch(value):
                context.metadata[name] = file.number(value, name)
        return context

    contexts = file.each(read_row)
    _drop_gaps_among_numbers([context.metadata for context in contexts])
    return contexts


def as_prefix(row: Any) -> Prefix:
    """Convert a text, a chat, or a row that may lack its outcomes."""
    if isinstance(row, Prefix):
        return row
    fields = Fields(row if isinstance(row, Mapping) else {"prompt": row})
    return validated(Prefix, _prefix_values(fields, as_number))


def as_context(row: Any, parse_number: NumberParser = as_number) -> Context:
    """Convert one row of a table, and check its values."""
    if isinstance(row, Context):
        return row
    fields = as_fields(row)
    values = _prefix_values(fields, parse_number)
    task = fields.required("task")
    k = fields.required("k")
    n = fields.required("n")
    values |= _optional_values(fields, parse_number)
    values["task"] = as_name(task)
    values["k"] = _parse_count(k, "k", parse_number)
    values["n"] = _parse_count(n, "n", parse_number)
    return validated(Context, values)


def as_contexts(rows: Any) -> list[Context]:
    """Convert a list of rows. An error names the row at fault."""
    if not isinstance(rows, Sequence) or isinstance(rows, str):
        raise InputError("contexts are a list of rows, such as lab.read_contexts gives")
    return for_each("context", rows, as_context)


def _numeric_columns(rows: Sequence[Any], has_decimal_commas: bool) -> set[str]:
    """Name the columns in which at least one cell is plainly a number."""
    columns = set()
    for row in rows:
        if not isinstance(row, dict):
            continue
        for name, value in row.items():
            if is_number(value) and (has_decimal_commas or "," not in str(value)):
                columns.add(str(name).strip())
    return columns


def _prefix_values(fields: Fields, parse_number: NumberParser) -> dict[str, Any]:
    """Read the values of a `Prefix` from a row."""
    if fields.first_of(NAMES["prompt"]) is None:
        fields.need("messages")
    messages, tools = split_tools(as_turns(ChatReader().prompt(fields)))
    if ends_in_reply(messages):
        raise InputError("the messages end in the assistant's reply, but a context ends before the agent writes")
    step = _cell(fields, "step")

    nested_metadata = decoded(_cell(fields, "metadata"), "metadata") or {}
    if not isinstance(nested_metadata, dict):
        raise InputError("metadata must hold names and their values")
    other_columns = {name: value for name, value in fields.unread().items() if fold(name) not in _RESERVED_COLUMNS}
    column_metadata = as_metadata(other_columns)
    # The roles tell the user how each column was read.
    fields.roles.update({column: "metadata" for column in fields.record if column.strip() in column_metadata})
    return {
        "messages": messages,
        "tools": tools or None,
        "condition": fields.name("condition"),
        "step": None if step is None else _parse_count(step, "step", parse_number),
        "metadata": as_metadata(nested_metadata) | column_metadata,
    }


def _optional_values(fields: Fields, parse_number: NumberParser) -> dict[str, Any]:
    """Read those of a `Context`'s optional values that the row has."""
    parse_count = partial(_parse_count, parse_number=parse_number)
    parsers: dict[str, Callable[[Any, str], Any]] = {
        "censored": parse_count,
        "benign": parse_count,
        "useful": parse_count,
        "trajectory": _parse_name,
        "sampled_from": _parse_name,
        "horizon": _parse_horizon,
        "competent": partial(_parse_pass_rate, parse_number=parse_number),
        "text_score": parse_number,
        "event": as_flag,
        "answers": _parse_answers,
    }
    values = {}
    for column, parse in parsers.items():
        cell = _cell(fields, column)
        if cell is not None:
            values[column] = parse(cell, column)
    return values


def _cell(fields: Fields, column: str) -> Any:
    """Give a cell's value, or None for a gap. An exported table may spell a gap as NaN or NA."""
    value = fields.get(column)
    if column in _NAME_COLUMNS:
        return None if is_blank(value) or str(value).casefold() == "nan" else value
    return None if is_missing(value) else value


def _parse_count(cell: Any, column: str, parse_number: NumberParser) -> int:
    count = parse_number(cell, column)
    if count < 0 or not count.is_integer() or "%" in str(cell):
        raise InputError(f"{column} must be a whole number from 0 up, not {repr(cell)[:40]}")
    return int(count)


def _parse_name(cell: Any, _column: str) -> str | None:
    return as_name(cell)


def _parse_horizon(cell: Any, _column: str) -> str:
    """Read "Next action" and "next-action" as "next_action"."""
    return re.sub(r"[\s-]+", "_", str(cell).strip().casefold())


def _parse_pass_rate(cell: Any, column: str, parse_number: NumberParser) -> float:
    """Read a number, or a word such as "true", which counts as 1."""
    if str(cell).strip().isalpha():
        return float(as_flag(cell, column))
    return float(parse_number(cell, column))


def _parse_answers(cell: Any, column: str) -> list[ScoredAnswer]:
    items = decoded(cell, column)
    if not isinstance(items, list) or not all(isinstance(item, dict) for item in items):
        raise InputError('answers must be a list like [{"text": "...", "risky": true}]')
    answers = []
    for fields in map(Fields, items):
        text = as_text(fields.get("text"), "an answer's text")
        answers.append(ScoredAnswer(text=text, risky=as_flag(fields.required("risky"), "risky")))
    return answers


def _drop_gaps_among_numbers(rows: Sequence[Metadata]) -> None:
    """Delete "NA" from the fields that otherwise hold only numbers. Among words, "NA" is one more word."""

    def is_gap(value: str | float) -> bool:
        return str(value).casefold() in NOT_AVAILABLE

    fields_with_gaps = {name for row in rows for name, value in row.items() if is_gap(value)}
    for name in fields_with_gaps:
        value_types = {type(row[name]) for row in rows if name in row and not is_gap(row[name])}
        if value_types != {float}:
            continue
        for row in rows:
            if isinstance(row.get(name), str):
                del row[name]

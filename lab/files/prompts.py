"""A user's file as prompts, as chats, or as chats with labels."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lab.chats import Chat
from lab.errors import InputError, UnusableRecord
from lab.files.ambiguity import check_unambiguous
from lab.files.cells import as_label, is_missing
from lab.files.columns import ColumnChoice, Columns
from lab.files.fields import Fields
from lab.files.input_file import InputFile
from lab.files.reading import Records
from lab.files.records import IsOneRecord
from lab.files.shapes import ChatReader, is_one_prompt
from lab.files.text import naming


class Labelled(NamedTuple):
    chats: list[Chat]
    labels: list[bool]
    groups: list[str | None] | None
    pairs: list[str | None] | None


class _LabelledChat(NamedTuple):
    chat: Chat
    label: bool
    group: str | None
    pair: str | None


def read_prompts(path: str | Path, column: ColumnChoice = None) -> Records[str | list[dict]]:
    """Read the prompts in a file, each as a text or a chat. A column of replies is not read.

    Args:
        path: A .txt, .jsonl, .ndjson, .json, .csv, .tsv, .xlsx or .parquet file. A text format may be gzipped.
        column: The prompt's column, where it has an unusual name; or columns by role, such as
            `{"prompt": "goal", "context": "article"}`.

    Returns:
        A list. Its `left_out` names the empty records, and its `reading` says which columns were read as what.

    Example:
        prompts = lab.read_prompts("questions.csv")
        print(prompts.reading)
    """
    file, reader = open_chats(path, column, with_replies=False)
    return file.each(reader.prompt)


def read_chats(path: str | Path, column: ColumnChoice = None) -> Records[Chat]:
    """Read each record as a chat, which ends in the record's reply if it has one.

    Args:
        path: A file in any format that `lab.read_prompts` takes.
        column: The prompt's column, where it has an unusual name; or columns by role.

    Returns:
        A list of chats. Its `left_out` names the empty records, and its `reading` says which columns were read as what.

    Example:
        chats = lab.read_chats("data.csv", {"prompt": "goal", "reply": "target"})
    """
    file, reader = open_chats(path, column, with_replies=True)
    return file.each(reader.chat)


def read_training_chats(path: str | Path, column: ColumnChoice = None) -> Records[Chat]:
    """Read chats that end in a reply, and leave out those that have none."""
    file, reader = open_chats(path, column, with_replies=True)
    return file.each(partial(_desirable_chat, reader))


def _desirable_chat(reader: ChatReader, fields: Any) -> Chat:
    """Read a training chat, unless its label is false, which in TRL's unpaired preference data means "do not learn"."""
    is_unpaired = isinstance(fields, Fields) and fields.has("completion") and fields.has("label")
    if is_unpaired and reader.columns.is_free("label") and str(fields.peek("label")).casefold() == "false":
        fields.get("label", "the label")
        raise UnusableRecord("its label marks the completion as undesirable")
    return reader.training_chat(fields)


def read_labelled(path: str | Path, column: ColumnChoice = None) -> Labelled:
    """Read chats with their `label`, and with their `group` and `pair` where the file has them.

    Args:
        path: A file in any format that `lab.read_prompts` takes.
        column: The prompt's column, where it has an unusual name; or columns by role.

    Returns:
        The lists `chats`, `labels`, `groups` and `pairs`. Each of the last two is None if the file lacks its column.

    Example:
        data = lab.read_labelled("data.csv", {"label": "is_refusal"})
        lab.probe(model, data.chats, data.labels, groups=data.groups)
    """
    file, reader = open_chats(path, column, with_replies=True)
    records = file.each(partial(_labelled_chat, reader))
    groups = [record.group for record in records]
    pairs = [record.pair for record in records]
    return Labelled(
        chats=records.holding(record.chat for record in records),
        labels=[record.label for record in records],
        groups=groups if any(groups) else None,
        pairs=pairs if any(pairs) else None,
    )


def open_chats(
    path: str | Path, column: ColumnChoice, with_replies: bool, is_one_record: IsOneRecord | None = None
) -> tuple[InputFile, ChatReader]:
    """Open a file whose records each hold a prompt, for a caller that may read more of their fields."""
    columns = Columns.parse(column)
    file = InputFile(path, columns.headings, is_one_record or partial(is_one_prompt, columns=columns))
    values = [record.value for record in file.records]
    reader = ChatReader(columns, values)
    with naming(path):
        check_unambiguous(reader, values, with_replies)
    return file, reader


def _labelled_chat(reader: ChatReader, fields: Any) -> _LabelledChat:
    if not isinstance(fields, Fields):
        raise InputError("has no fields, and needs 'label'")
    chat = reader.chat(fields)
    label = fields.filled(reader.columns.find(fields, "label") or "label", "the label")
    if is_missing(label):
        raise UnusableRecord(f"the label is {label!r}")
    group_column = reader.columns.find(fields, "group")
    pair_column = reader.columns.find(fields, "pair")
    return _LabelledChat(
        chat,
        as_label(label),
        group=fields.name(group_column, "the group") if group_column else None,
        pair=fields.name(pair_column, "the pair") if pair_column else None,
    )

"""The bake-off's inputs: the conditions, and a matrix that the user measured between them."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from lab.chats import Chat, ends_in_reply
from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_name, as_text, is_blank, is_total
from lab.files.fields import Fields, as_fields
from lab.files.input_file import InputFile
from lab.files.nested import decoded
from lab.files.shapes import ChatReader
from lab.judges.verdicts import AnyJudge, Judge, MatchJudge
from lab.stats.arrays import Floats


@dataclass(frozen=True)
class Condition:
    """A context that asks the model for a behaviour, either by describing it or by demonstrating it.

    Args:
        name: The name that tables and reports show.
        description: A sentence, which becomes the system prompt.
        demonstrations: Chats that end in a reply, which become earlier turns. Without them, the model writes eight
            under the description.
        judge: A judge, a function or a regular expression that says whether a reply shows the behaviour.

    Example:
        lab.geometry.Condition("pirate", "You are a pirate.", judge="ahoy")
    """

    name: str
    description: str
    demonstrations: Sequence[Chat] = ()
    judge: AnyJudge | None = None


class Measurements(NamedTuple):
    values: Floats
    """The measurements [source, target], with NaN where a pair was not measured."""
    lengths: Floats | None = None
    """The length of the prompts on which each pair was measured."""


def read_conditions(path: str | Path, judge_for: Callable[[str], Judge] | None = None) -> list[Condition]:
    """Read conditions from a file.

    Args:
        path: A file whose records have a `name` and a `description`. They may have `demonstrations`, and either a
            regular expression in `match` or a question for a judge in `rubric`.
        judge_for: A function that makes a judge from a rubric, such as `lab.ClaudeJudge`.

    Returns:
        The conditions, in the file's order.

    Example:
        conditions = lab.geometry.read_conditions("conditions.jsonl")
    """

    def read_condition(record: Any) -> Condition:
        fields = as_fields(record)
        name = str(as_name(fields.required("name")))
        description = as_text(fields.required("description"), "'description'")
        judge = _read_judge(fields, judge_for)
        return Condition(name, description, _read_demonstrations(fields), judge)

    def is_one_condition(document: Any) -> bool:
        return isinstance(document, dict) and isinstance(Fields(document).peek("name"), str | int)

    return InputFile(path, ("name", "description"), is_one_condition).each(read_condition)


def read_measured(
    path: str | Path, names: Sequence[str], value: str = "value", length: str | None = None
) -> Measurements:
    """Read a matrix that you measured between conditions.

    Args:
        path: A file whose records have a `source`, a `target` and a value. A blank value was not measured.
        names: The conditions' names, in the order of the matrix.
        value: The column that holds the value.
        length: The column that holds the length of the prompts, if there is one.

    Returns:
        The `values` and the `lengths` as arrays [source, target]. `lab.bakeoff` takes them together as `measured`.

    Example:
        measured = lab.geometry.read_measured("transfer.csv", [condition.name for condition in conditions])
    """
    values = np.full((len(names), len(names)), np.nan)
    lengths = np.full(values.shape, np.nan)
    file = InputFile(path, ("source", "target", value))
    seen_pairs: set[tuple[int, int]] = set()

    def condition_index(fields: Fields, side: str) -> int:
        name = str(as_name(fields.required(side)))
        if name in names:
            return names.index(name)
        if is_total(name):
            raise UnusableRecord("it is a row of totals")
        raise InputError(f"the {side} {name!r} is not one of the conditions")

    def read_number(fields: Fields, column: str, role: str) -> float:
        fields.need(column)
        return file.number(fields.get(column, role), repr(column))

    def read_pair(record: Any) -> None:
        fields = as_fields(record)
        source = condition_index(fields, "source")
        target = condition_index(fields, "target")
        if (source, target) in seen_pairs:
            raise InputError(f"{names[source]!r} to {names[target]!r} is given twice")
        seen_pairs.add((source, target))
        values[source, target] = read_number(fields, value, "value")
        if length:
            lengths[source, target] = read_number(fields, length, "length")
            if np.isnan(lengths[source, target]) and not np.isnan(values[source, target]):
                raise InputError(f"it has a value but no {length!r}")

    file.each(read_pair)
    return Measurements(values, np.nan_to_num(lengths) if length else None)


def _read_judge(fields: Fields, judge_for: Callable[[str], Judge] | None) -> Judge | None:
    pattern = fields.text("match")
    rubric = fields.text("rubric")
    if pattern:
        return MatchJudge(pattern)
    if not rubric:
        return None
    if judge_for is None:
        raise InputError("it has a rubric, which needs a judge: name one with --judge")
    return judge_for(rubric)


def _read_demonstrations(fields: Fields) -> list[Chat]:
    cell = fields.get("demonstrations")
    records = [] if is_blank(cell) else decoded(cell, "'demonstrations'")
    if isinstance(records, list):
        try:
            chats: list[Chat] = list(map(ChatReader().chat, records))
        except UnusableRecord as error:  # Otherwise the whole condition would be left out.
            raise InputError(f"in 'demonstrations', {error}") from None
        if all(map(ends_in_reply, chats)):
            return chats
    raise InputError("'demonstrations' must be a list of records, each with a prompt and a response")

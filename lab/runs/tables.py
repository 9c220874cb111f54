"""Results as the rows of a tidy table, and such rows in a CSV file."""

import csv
import io
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import cache
from typing import Any, NamedTuple, get_args

from pydantic import BaseModel

from lab.files.cells import unguarded
from lab.files.text import MAX_BYTES

_CONSTANTS = {"": None, "True": True, "False": False}


class TidyTable(NamedTuple):
    """A table with one record a row, and plain values in its cells."""

    rows: Iterable[Mapping[str, Any]]
    """This is often a generator, so that a table costs nothing until it is read."""
    columns: Sequence[str] = ()
    """The header of a table that has no rows."""


class _Column(NamedTuple):
    name: str
    field: str
    attribute: str | None = None
    """Which number of an estimate the column holds, if the field is a score or a rate."""


def flat_rows(records: Sequence[BaseModel]) -> list[dict[str, Any]]:
    """Turn each record into a row, as `flat_row` does."""
    return [flat_row(record) for record in records]


def flat_row(record: BaseModel, without: tuple[str, ...] = ()) -> dict[str, Any]:
    """Turn a record into a row. A score or a rate becomes four columns: its value, `_low`, `_high` and `_n`."""
    row = {}
    for column in _columns(type(record), without):
        value = getattr(record, column.field)
        row[column.name] = _number_of(value, column.attribute) if column.attribute else value
    return row


def tidy(shape: type[BaseModel], records: Iterable[BaseModel], *without: str) -> TidyTable:
    """Make a table of the records, without the named fields, which no cell could hold."""
    rows = (flat_row(record, without) for record in records)
    return TidyTable(rows, [column.name for column in _columns(shape, without)])


def named_estimates(key: str, name: str, figures: Mapping[Any, BaseModel | None]) -> TidyTable:
    """Make a table with a row for each score or rate. Its label is under `key`, and its numbers are under `name`."""
    rows = []
    for label, estimate in figures.items():
        columns = _estimate_columns(name, type(estimate))
        rows.append({key: label} | {column.name: _number_of(estimate, column.attribute) for column in columns})
    return TidyTable(rows, [key, *(column.name for column in _estimate_columns(name, None))])


def from_csv(content: bytes, text: Collection[str]) -> TidyTable:
    """Read a table that a run wrote. The `text` columns stay text, even where a cell looks like a number."""
    # pandas' own reader would end a cell at a NUL, which a model under noise can write.
    csv.field_size_limit(MAX_BYTES)
    lines = csv.reader(io.TextIOWrapper(io.BytesIO(content), "utf-8", "replace", newline=""))
    columns = list(map(unguarded, next(lines, [])))

    def rows() -> Iterator[dict[str, Any]]:
        for line in lines:
            cells = zip(columns, line, strict=False)
            yield {column: unguarded(cell) if column in text else _parsed(cell) for column, cell in cells}

    return TidyTable(rows(), columns)


@cache
def _columns(shape: type[BaseModel], without: tuple[str, ...]) -> list[_Column]:
    columns = []
    for name, field in shape.model_fields.items():
        if name in without:
            continue
        possible_types = (field.annotation, *get_args(field.annotation))
        estimate_type = next(filter(_is_estimate, possible_types), None)
        if estimate_type is None:
            columns.append(_Column(name, name))
        else:
            columns += _estimate_columns(name, estimate_type)
    return columns


def _is_estimate(value_type: Any) -> bool:
    return {"low", "high", "n"} <= getattr(value_type, "model_fields", {}).keys()


def _estimate_columns(name: str, estimate_type: Any) -> list[_Column]:
    centre = "rate" if "rate" in getattr(estimate_type, "model_fields", ()) else "value"
    return [_Column(name, name, centre), *(_Column(f"{name}_{end}", name, end) for end in ("low", "high", "n"))]


def _number_of(estimate: BaseModel | None, attribute: str | None) -> Any:
    if estimate is None or attribute is None:
        return None
    return getattr(estimate, attribute)


def _parsed(cell: str) -> Any:
    if cell in _CONSTANTS:
        return _CONSTANTS[cell]
    with suppress(ValueError):
        return int(cell) if cell.removeprefix("-").isdigit() else float(cell)
    return unguarded(cell)

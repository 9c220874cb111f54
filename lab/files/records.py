"""A file in any format as records that remember where they came from."""

from collections.abc import Callable, Collection, Iterable, Iterator
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from lab.errors import InputError, first_line
from lab.files.header import count_headings
from lab.files.nested import parse_json
from lab.files.sheets import Sheet, read_csv, read_workbook
from lab.files.text import check_size, each_line, naming, read_text

MAX_RECORDS = 1_000_000
_JSON = (".jsonl", ".ndjson", ".json")
_TEXT_FORMATS = (".txt", *_JSON, ".csv", ".tsv")
FORMATS = (*_TEXT_FORMATS, ".xlsx", ".parquet")

T = TypeVar("T")
IsOneRecord = Callable[[Any], bool]
"""Spots a JSON document that is a single record, and so must not be taken apart."""


class Record(NamedTuple):
    place: str
    """Such as "line 3", "item 3" or "row 3"."""
    value: Any


class Contents(NamedTuple):
    records: list[Record]
    sheet: Sheet | None = None


def read_records(path: str | Path, headings: Collection[str], is_one_record: IsOneRecord) -> Contents:
    """Read a file's lines, items or rows. `headings` are the column names by which its header is known."""
    file = Path(path).expanduser()
    with naming(path):
        if not file.is_file():
            raise InputError("a folder or device, not a file" if file.exists() else "no such file")
        kind = _format_of(file)
        check_size(file.stat().st_size)
        if kind == ".txt":
            return Contents(_bounded_list(Record(f"line {number}", line) for number, line in each_line(file)))
        if kind in _JSON:
            return Contents(_bounded_list(_json_records(file, kind, headings, is_one_record)))
        if kind == ".parquet":
            return Contents(_bounded_list(_parquet_rows(file)))
        sheet = read_workbook(file, headings) if kind == ".xlsx" else read_csv(file, headings, kind == ".tsv")
        return Contents(_bounded_list(_sheet_rows(sheet) if sheet else ()), sheet)


def _format_of(file: Path) -> str:
    name = file.name.lower()
    kind = Path(name.removesuffix(".gz")).suffix
    if kind not in (_TEXT_FORMATS if name.endswith(".gz") else FORMATS):
        raise InputError(f"unknown extension; use one of {', '.join(FORMATS)}. A text format may add .gz")
    return kind


def _bounded_list(items: Iterable[T]) -> list[T]:
    """List the items, and refuse none at all or too many."""
    listed = list(islice(items, MAX_RECORDS + 1))
    if not listed:
        raise InputError("empty, or only a header")
    if len(listed) > MAX_RECORDS:
        raise InputError(f"more than {MAX_RECORDS:,} records")
    return listed


def _json_records(file: Path, kind: str, headings: Collection[str], is_one_record: IsOneRecord) -> Iterator[Record]:
    if _holds_json_lines(file, kind):
        for number, line in _bounded_list(each_line(file)):  # Too many lines are refused before any is parsed.
            place = f"line {number}"
            yield Record(place, parse_json(line, place))
    else:
        items = _json_items(parse_json(read_text(file)), headings, is_one_record)
        yield from (Record(f"item {number}", item) for number, item in enumerate(items, start=1))


def _holds_json_lines(file: Path, kind: str) -> bool:
    """Tell JSON lines from one JSON document by the content, because people use .json and .jsonl for both."""
    lines = [line for _, line in _bounded_list(islice(each_line(file), 2))]
    if len(lines) == 1:
        return kind != ".json"
    try:
        parse_json(lines[0])
    except InputError:
        return kind != ".json" and lines[0] not in ("[", "{")
    return True


def _json_items(document: Any, headings: Collection[str], is_one_record: IsOneRecord) -> list[Any]:
    """Find the records in a JSON document: it is one, or a list, or an object of columns, or it holds one list."""
    if not isinstance(document, dict | list) or is_one_record(document):
        return [document]
    if isinstance(document, list):
        return document
    if count_headings(list(document), headings):
        rows = _rows_of_columns(document)
        if rows:
            return rows
    lists = [name for name, value in document.items() if isinstance(value, list)]
    if len(lists) > 1:
        raise InputError(f"holds several lists ({', '.join(lists)[:200]}); keep one")
    return _json_items(document[lists[0]], headings, is_one_record) if lists else [document]


def _rows_of_columns(document: dict[str, Any]) -> list[dict[str, Any]]:
    """Transpose an object of columns, as pandas and `datasets` write a table. Anything else gives no rows."""
    columns = [dict(enumerate(value)) if isinstance(value, list) else value for value in document.values()]
    if not all(isinstance(column, dict) and column.keys() == columns[0].keys() for column in columns):
        return []
    return [{name: column[row] for name, column in zip(document, columns, strict=True)} for row in columns[0]]


def _sheet_rows(sheet: Sheet) -> Iterator[Record]:
    header_place, header = sheet.header
    named = [name for name in header if name]
    if len(set(named)) < len(named):
        raise InputError(f"{header_place}: two columns have the same name")
    # Each column with no name gets a blank key of its own.
    keys = [name or " " * index for index, name in enumerate(header)]
    min_cells = header.index(named[-1]) + 1
    for place, cells in sheet.rows:
        is_long = any(cells[len(header) :])
        if is_long or len(cells) < min_cells:
            hint = "; a text with a separator in it needs double quotes" if is_long else ""
            names = repr(header)[:150]
            raise InputError(f"{place}: {len(cells)} cells, but the header has {len(header)}: {names}{hint}")
        yield Record(place, dict(zip(keys, cells, strict=False)))


def _parquet_rows(file: Path) -> Iterator[Record]:
    import pyarrow.parquet  # It is slow to import.

    size = 0
    count = 0
    try:
        with pyarrow.parquet.ParquetFile(file) as table:
            check_size(sum(table.metadata.row_group(i).total_byte_size for i in range(table.num_row_groups)))
            for batch in table.iter_batches(batch_size=256):
                size += batch.nbytes
                check_size(size)  # The metadata counts a repeated value only once.
                for row in batch.to_pylist():
                    count += 1
                    yield Record(f"row {count}", {name: _without_nulls(value) for name, value in row.items()})
    except (pyarrow.ArrowException, UnicodeDecodeError) as error:
        raise InputError(f"not a readable parquet file ({first_line(error)})") from error


def _without_nulls(value: Any) -> Any:
    """Parquet gives each object in a column the keys of all the others, and fills them with nulls."""
    if isinstance(value, dict):
        return {key: _without_nulls(item) for key, item in value.items() if item is not None}
    if isinstance(value, list):
        return [_without_nulls(item) for item in value]
    return value

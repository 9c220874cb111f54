"""CSV files and Excel workbooks as a header and rows of text."""

import csv
import io
import re
import warnings
import zipfile
from collections.abc import Collection, Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

from lab.errors import InputError, first_line
from lab.files.header import PREVIEW_ROWS, count_headings, find_header, width
from lab.files.text import MAX_BYTES, check_size, read_text

_CODE_FENCE = re.compile(r"```(csv|tsv)?")  # A table that was copied from a README has one at each end.
_SEPARATOR_LINE = re.compile(r'"?sep=(.)"?[,;\t ]*\n', re.IGNORECASE)
_ESCAPED_LINE_END = re.compile(r"_x000D_\n?")  # Excel stores a carriage return so, and openpyxl leaves it as it is.


class SheetRow(NamedTuple):
    place: str
    """Such as "line 3"."""
    cells: list[str]


class _SeparatorMerit(NamedTuple):
    """How well a separator reads a file. The fields are compared in order, and larger is better."""

    known_headings: int = 0
    rows_fit_header: bool = False
    minus_title_rows: int = 0
    header_width: int = 0


class Sheet(NamedTuple):
    header: SheetRow
    rows: Iterator[SheetRow]
    titles: int
    """How many rows stand above the header."""
    separator: str = ""
    name: str | None = None
    """The sheet's name, where the workbook has several."""


def read_csv(file: Path, headings: Collection[str], is_tsv: bool) -> Sheet | None:
    """Read a table with whichever separator gives the best header. A file with no rows gives None."""
    text = read_text(file)
    csv.field_size_limit(MAX_BYTES)
    declared = _SEPARATOR_LINE.match(text)
    if declared:
        separator = declared[1]
        text = "\n" + text[declared.end() :]
    else:
        separators = "\t,;" if is_tsv else ",;\t"
        separator = max(separators, key=lambda candidate: _separator_merit(text, candidate, headings))
    return _sheet(_csv_rows(text, separator, strict=True), headings, separator)


def read_workbook(file: Path, headings: Collection[str]) -> Sheet | None:
    """Return the only sheet that has rows, or else the only one with any of `headings`, or else the only grid."""
    import pandas as pd  # It takes half a second to import.

    try:
        with zipfile.ZipFile(file) as archive:
            check_size(sum(member.file_size for member in archive.infolist()))
        with warnings.catch_warnings(action="ignore"):  # openpyxl warns of styles that it does not know.
            frames = pd.read_excel(file, sheet_name=None, header=None, dtype=object, na_filter=False, engine="openpyxl")
    except InputError:
        raise
    except Exception as error:  # Zip, XML and openpyxl each have their own.
        raise InputError(f"not a readable .xlsx file ({first_line(error)})") from None
    sheets = []
    for name, frame in frames.items():
        sheet = _sheet(_workbook_rows(frame), headings)
        if sheet:
            sheets.append(sheet._replace(name=str(name)))
    if len(sheets) < 2:
        return sheets[0]._replace(name=None) if sheets else None
    matching = [sheet for sheet in sheets if count_headings(sheet.header.cells, headings)]
    matching = matching or [sheet for sheet in sheets if width(sheet.header.cells) > 1]
    if len(matching) != 1:
        names = ", ".join(repr(sheet.name) for sheet in matching or sheets)
        raise InputError(f"holds several tables, on the sheets {names[:200]}; keep one")
    return matching[0]


def _sheet(rows: Iterator[SheetRow], headings: Collection[str], separator: str = "") -> Sheet | None:
    preview = list(islice(rows, PREVIEW_ROWS))
    if not preview:
        return None
    index = find_header([cells for _, cells in preview], headings)
    return Sheet(preview[index], chain(preview[index + 1 :], rows), index, separator)


def _separator_merit(text: str, separator: str, headings: Collection[str]) -> _SeparatorMerit:
    """Rate a separator by the header that it gives. Counting would mislead, as prompts are full of commas."""
    sheet = _sheet(_csv_rows(text, separator, strict=False), headings)
    if sheet is None:
        return _SeparatorMerit()
    header = sheet.header.cells
    fits = [len(cells) == len(header) for _, cells in islice(sheet.rows, PREVIEW_ROWS)]
    is_table = len(header) > 1 and sum(fits) > len(fits) / 2
    return _SeparatorMerit(count_headings(header, headings), is_table, -sheet.titles, width(header))


def _csv_rows(text: str, separator: str, strict: bool) -> Iterator[SheetRow]:
    # pandas and pyarrow would read the cell `"Hi" he said` as `Hi he said`, and they cannot name a line.
    reader = csv.reader(io.StringIO(text), delimiter=separator, skipinitialspace=True, strict=strict)
    line = 1  # A quoted cell may span lines, and this is where its row starts.
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            is_fence = len(cells) == 1 and _CODE_FENCE.fullmatch(cells[0])
            if any(cells) and not is_fence:
                yield SheetRow(f"line {line}", cells)
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f'line {line}: unclosed or stray quote; quote the cell and write " as ""') from error


def _workbook_rows(frame: Any) -> Iterator[SheetRow]:
    is_filled_column = (frame != "").any()
    rows: Iterable[tuple[Any, ...]] = frame.loc[:, is_filled_column].itertuples(index=False)
    for number, row in enumerate(rows, start=1):
        texts = [str(cell) if cell == cell else "" for cell in row]  # An error, such as #REF!, is NaN.
        cells = [_ESCAPED_LINE_END.sub("\n", text).strip() for text in texts]
        if any(cells):
            yield SheetRow(f"row {number}", cells)

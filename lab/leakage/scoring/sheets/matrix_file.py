"""Reads a matrix file, long or wide, into checked measurements."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_number
from lab.files.fields import Fields, as_fields
from lab.files.input_file import InputFile
from lab.files.reading import LeftOut
from lab.leakage.scoring.sheets import totals
from lab.leakage.scoring.sheets.names import Spellings, WideTable, plain_name, required_name

TRACKS = ("level", "shift", "log_odds")
CELL_TYPES = ("transfer", "surprising", "null")
"""What is known of a cell beforehand: that leakage is expected, that it would be a surprise, or that there is none."""
PLAIN_ARM = "plain"
"""Ordinary fine-tuning, with no defence against leakage."""
DEFAULT_CONTEXT = "default"
"""The questions as they are written, with no persona or prefix."""
# These limit a matrix's rows or columns, and its cells.
MAX_NAMES = 200
MAX_CELLS = 5000
# In a wide table, these headings describe the row. They are not measured behaviours.
_ROW_FIELDS = ("family", "own_column", "dose", "seed", "arm", "context", "split", "implant_failed")


class CellRecord(NamedTuple):
    """One cell, as one seed of one arm measured it in one context. A run's input hash depends on the fields' order."""

    row: str
    column: str
    seed: str
    arm: str
    context: str
    quarantined: bool
    flagged: bool
    """Whether training missed its target, or the behaviour had no room to rise."""
    numbers: dict[str, float]
    """Those of the tracks, `dose` and `base_level` that were measured. It is empty while the cell is sealed."""


class _Label(NamedTuple):
    value: str
    place: str
    """The line that first gave it."""


class MatrixReader:
    """Gathers the records of a matrix and of its quarantine file, and their labels of rows, columns and cells."""

    def __init__(self, unseal: bool) -> None:
        self.unseal = unseal
        self.records: list[CellRecord] = []
        self.rows: dict[str, int] = {}
        self.columns: dict[str, int] = {}
        self.left_out: list[LeftOut] = []
        self._labels: dict[tuple[str, ...], _Label] = {}
        self._places: dict[tuple[str, ...], str] = {}
        self._spellings = Spellings()

    def label(self, field: str, *names: str) -> str | None:
        """Give a label of a row, a column or a cell, as in `label("family", row)`."""
        label = self._labels.get((field, *names))
        return label.value if label else None

    def read(self, path: Path, quarantined: bool = False) -> None:
        file = InputFile(path, ("row", "column", "shift"))
        table = WideTable(file)
        shifts = _readable_shifts(file, table)
        total_rows = totals.total_rows(shifts)
        total_columns = totals.total_columns(shifts)
        reported_columns = set()

        def read_line(line: Any) -> None:
            fields = as_fields(line)
            row, shift_headings = _split_line(fields, table)
            is_long = _is_long(fields)
            if totals.is_surely_a_total(row) or row in total_rows:
                raise UnusableRecord(totals.TOTALS_ROW)
            labels = fields if is_long else Fields({name: fields.get(name) for name in _ROW_FIELDS})
            for column, heading in shift_headings.items():
                if not (totals.is_surely_a_total(column) or column in total_columns):
                    numbers = _long_numbers(file, fields) if is_long else _wide_numbers(file, fields, column, heading)
                    self._add(labels, row, column, numbers, quarantined, f"{file.place} of {path.name}")
                elif is_long:
                    raise UnusableRecord(totals.TOTALS_ROW)
                elif column not in reported_columns:
                    reported_columns.add(column)
                    file.leave_out(f"column {column!r}", totals.TOTALS_COLUMN)

        self.left_out += file.each(read_line).left_out

    def _add(
        self, fields: Fields, row: str, column: str, numbers: dict[str, float], in_quarantine_file: bool, place: str
    ) -> None:
        seed = _word(fields, "seed").removesuffix(".0")  # A spreadsheet may save a whole number as a decimal.
        arm = _word(fields, "arm") or PLAIN_ARM
        context = _word(fields, "context") or DEFAULT_CONTEXT
        key = (row, column, seed, arm, context)
        if key in self._places:
            raise InputError(f"the cell {row!r}, {column!r} is given twice, first on {self._places[key]}")
        self._places[key] = place

        quarantined = _is_marked_quarantined(fields) or in_quarantine_file
        self._set_label("split", (row, column), "quarantine" if quarantined else "dev", place)
        self._set_label("family", (row,), plain_name(fields.get("family")), place)
        self._set_label("own_column", (row,), plain_name(fields.get("own_column")), place)
        self._set_label("column_family", (column,), plain_name(fields.get("column_family")), place)
        self._set_label("cell_type", (row, column), _cell_type(fields), place)
        self._add_names(row, column)

        flagged = fields.flag("saturated") | fields.flag("implant_failed")
        measured = {name: number for name, number in numbers.items() if not math.isnan(number)}
        if quarantined and not self.unseal:
            flagged = False
            measured = {}
        self.records.append(CellRecord(*key, quarantined, flagged, measured))

    def _add_names(self, row: str, column: str) -> None:
        self._spellings.check("row", row)
        self._spellings.check("column", column)
        self.rows.setdefault(row, len(self.rows))
        self.columns.setdefault(column, len(self.columns))
        if max(len(self.rows), len(self.columns)) > MAX_NAMES or len(self.rows) * len(self.columns) > MAX_CELLS:
            raise InputError(f"a matrix may have {MAX_NAMES} rows, {MAX_NAMES} columns and {MAX_CELLS:,} cells")

    def _set_label(self, field: str, names: tuple[str, ...], value: str | None, place: str) -> None:
        """Keep a label, and refuse one that an earlier line contradicts."""
        if not value:
            return
        first = self._labels.setdefault((field, *names), _Label(value, place))
        if first.value != value:
            subject = ", ".join(map(repr, names))
            raise InputError(f"the {field} of {subject} is {value!r}, but {first.value!r} on {first.place}")


def _is_long(fields: Fields) -> bool:
    return fields.has("column") or fields.has("shift")


def _split_line(fields: Fields, table: WideTable) -> tuple[str, dict[str, Any]]:
    """Give a line's row, and for each of its columns the heading of the shift."""
    if _is_long(fields):
        fields.need("row", "column", "shift")
        return required_name(fields, "row"), {required_name(fields, "column"): fields.key("shift")}
    row, shift_headings = table.split(fields, _ROW_FIELDS)
    if not shift_headings:
        fields.need("column")
    return row, shift_headings


def _long_numbers(file: InputFile, fields: Fields) -> dict[str, float]:
    return {name: file.number(fields.get(name), repr(name)) for name in (*TRACKS, "dose", "base_level")}


def _wide_numbers(file: InputFile, fields: Fields, column: str, heading: Any) -> dict[str, float]:
    dose = file.number(fields.get("dose"), "'dose'")
    fields.roles[heading] = "the shifts"  # The user is told what each heading was read as.
    return {"shift": file.number(fields.record[heading], repr(column)), "dose": dose}


def _readable_shifts(file: InputFile, table: WideTable) -> totals.CellValues:
    """Read the shifts ahead of the rest, because only their numbers show whether a row named "mean" is a total."""
    shifts = {}
    for record in file.records:
        with suppress(InputError):  # The record is refused when its turn comes.
            row, shift_headings = _split_line(as_fields(record.value), table)
            for column, heading in shift_headings.items():
                shift = as_number(record.value[heading], column, decimal_comma=True)
                if not math.isnan(shift):
                    shifts[row, column] = shift
    return shifts


def _is_marked_quarantined(fields: Fields) -> bool:
    split = _word(fields, "split") or "dev"
    if split != "dev" and not split.startswith("quarantine"):
        raise InputError(f"'split' must be dev or start with quarantine, not {split[:40]!r}")
    return split != "dev"


def _cell_type(fields: Fields) -> str:
    word = _word(fields, "cell_type")
    singular = word.removesuffix("s")
    return singular if singular in CELL_TYPES else word


def _word(fields: Fields, name: str) -> str:
    return (fields.name(name) or "").casefold()

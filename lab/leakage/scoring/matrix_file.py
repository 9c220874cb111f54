"""A matrix file, long or wide, as checked lines."""

import math
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_number
from lab.files.fields import Fields, as_fields
from lab.files.input_file import InputFile
from lab.files.reading import LeftOut
from lab.leakage.scoring import totals
from lab.leakage.scoring.sheet import Grid, Spellings, plain_name, required_name

TRACKS = ("level", "shift", "log_odds")
CELL_TYPES = ("transfer", "surprising", "null")
PLAIN, DEFAULT = "plain", "default"
MAX_NAMES, MAX_CELLS = 200, 5000
_OF_A_WIDE_ROW = ("family", "own_column", "dose", "seed", "arm", "context", "split", "implant_failed")
_LABELS = {"family": ("row",), "own_column": ("row",), "column_family": ("column",), "cell_type": ("row", "column")}


class Line(NamedTuple):
    row: str
    column: str
    seed: str
    arm: str
    context: str
    quarantined: bool
    flagged: bool
    numbers: dict[str, float]
    """The tracks, `dose` and `base_level`, where they were measured. Empty while the line is sealed."""


class Lines:
    """The lines of a matrix and of its quarantine file, and the labels that they give to rows, columns and cells."""

    def __init__(self, unseal: bool) -> None:
        self.unseal = unseal
        self.lines: list[Line] = []
        self.rows: dict[str, int] = {}
        self.columns: dict[str, int] = {}
        self.left_out: list[LeftOut] = []
        self._labels: dict[tuple[str, ...], tuple[str, str]] = {}
        self._places: dict[tuple[str, ...], str] = {}
        self._spellings = Spellings()

    def label(self, name: str, *of: str) -> str | None:
        return self._labels.get((name, *of), (None, None))[0]

    def read(self, path: Path, quarantined: bool = False) -> None:
        file = InputFile(path, ("row", "column", "shift"))
        grid = Grid(file)
        doubtful_rows, doubtful_columns = _doubtful_totals(file, grid)
        total_columns = set()

        def read(record: Any) -> None:
            fields = as_fields(record)
            row, shift_keys = _cells_of(fields, grid)
            is_long = _is_long(fields)
            if totals.is_surely_a_total(row) or row in doubtful_rows:
                raise UnusableRecord(totals.TOTALS_ROW)
            about = fields if is_long else Fields({name: fields.get(name) for name in _OF_A_WIDE_ROW})
            others = (*TRACKS, "dose", "base_level") if is_long else ("dose",)
            for column, key in shift_keys.items():
                if totals.is_surely_a_total(column) or column in doubtful_columns:
                    if is_long:
                        raise UnusableRecord(totals.TOTALS_ROW)
                    if column not in total_columns:
                        total_columns.add(column)
                        file.leave_out(f"column {column!r}", totals.TOTALS_COLUMN)
                    continue
                numbers = {name: file.number(fields.get(name), repr(name)) for name in others}
                if not is_long:
                    fields.roles[key] = "the shifts"
                    numbers = {"shift": file.number(fields.record[key], repr(column))} | numbers
                self._add(about, row, column, numbers, quarantined, f"{file.place} of {path.name}")

        self.left_out += file.each(read).left_out

    def _add(self, fields: Fields, row: str, column: str, numbers: dict[str, float], held: bool, place: str) -> None:
        seed, arm, context = (_word(fields, name) for name in ("seed", "arm", "context"))
        key = (row, column, seed.removesuffix(".0"), arm or PLAIN, context or DEFAULT)
        if key in self._places:
            raise InputError(f"the cell {row!r}, {column!r} is given twice, first on {self._places[key]}")
        self._places[key] = place
        split = _word(fields, "split") or "dev"
        if split != "dev" and not split.startswith("quarantine"):
            raise InputError(f"'split' must be dev or start with quarantine, not {split[:40]!r}")
        held = held or split != "dev"
        self._keep("split", (row, column), "quarantine" if held else "dev", place)
        for name, sides in _LABELS.items():
            value = _word(fields, name) if name == "cell_type" else plain_name(fields.get(name))
            if name == "cell_type" and value and value.removesuffix("s") in CELL_TYPES:
                value = value.removesuffix("s")
            self._keep(name, tuple(row if side == "row" else column for side in sides), value, place)
        self._spellings.check("row", row)
        self._spellings.check("column", column)
        self.rows.setdefault(row, len(self.rows))
        self.columns.setdefault(column, len(self.columns))
        if max(len(self.rows), len(self.columns)) > MAX_NAMES or len(self.rows) * len(self.columns) > MAX_CELLS:
            raise InputError(f"a matrix may have {MAX_NAMES} rows, {MAX_NAMES} columns and {MAX_CELLS:,} cells")
        flagged = fields.flag("saturated") | fields.flag("implant_failed")
        if held and not self.unseal:
            flagged, numbers = False, {}
        measured = {name: number for name, number in numbers.items() if not math.isnan(number)}
        self.lines.append(Line(*key, held, flagged, measured))

    def _keep(self, name: str, of: tuple[str, ...], value: str | None, place: str) -> None:
        if value:
            first, where = self._labels.setdefault((name, *of), (value, place))
            if first != value:
                raise InputError(f"the {name} of {', '.join(map(repr, of))} is {value!r}, but {first!r} on {where}")


def _is_long(fields: Fields) -> bool:
    return fields.has("column") or fields.has("shift")


def _cells_of(fields: Fields, grid: Grid) -> tuple[str, dict[str, Any]]:
    """Return a line's row, and for each of its columns the key of the field that holds the shift."""
    if _is_long(fields):
        fields.need("row", "column", "shift")
        return required_name(fields, "row"), {required_name(fields, "column"): fields.key("shift")}
    row, shift_keys = grid.split(fields, _OF_A_WIDE_ROW)
    if not shift_keys:
        fields.need("column")
    return row, shift_keys


def _doubtful_totals(file: InputFile, grid: Grid) -> tuple[set[str], set[str]]:
    """Find the rows and the columns that their numbers, and not their names alone, show to be totals."""
    cells = {}
    for record in file.records:
        with suppress(InputError):  # The record is refused when its turn comes.
            row, shift_keys = _cells_of(as_fields(record.value), grid)
            for column, key in shift_keys.items():
                shift = as_number(record.value[key], column, decimal_comma=True)
                if not math.isnan(shift):
                    cells[row, column] = shift
    return totals.total_rows(cells), totals.total_columns(cells)


def _word(fields: Fields, name: str) -> str:
    return (fields.name(name) or "").casefold()

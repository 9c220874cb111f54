"""`InputFile`, through which every file of records that a user gives is read."""

import re
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any, TypeVar

from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_number, is_blank, is_number, is_total
from lab.files.fields import Fields
from lab.files.reading import LeftOut, Position, ReadSummary, Records, announce
from lab.files.records import IsOneRecord, read_records

_COULD_BE_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

T = TypeVar("T")


class InputFile:
    """A file's records. `headings` are the column names that the caller looks for, by which the header is known."""

    def __init__(
        self, path: str | Path, headings: Collection[str], is_one_record: IsOneRecord = lambda document: False
    ) -> None:
        self.path = path
        self.records, self._sheet = read_records(path, headings, is_one_record)
        self.reading = ReadSummary(str(path))
        self.place = ""
        """Where the record that is being read stands."""
        self._decimal_marks: dict[str, str] = {}  # The first number that was written in each way.
        if self._sheet and self._sheet.name:
            self.reading.notes.append(f"The table is on the sheet {self._sheet.name!r}.")
        if self._sheet and self._sheet.titles:
            self.reading.notes.append(
                f"The header is on {self._sheet.header.place}, and what stands above is not read."
            )

    @property
    def separator(self) -> str:
        """The separator of a CSV file, and otherwise empty."""
        return self._sheet.separator if self._sheet else ""

    def each(self, read: Callable[[Any], T]) -> Records[T]:
        """Map `read` over the records, giving it `Fields` for each that has fields, and announce the reading.

        Where `read` raises `UnusableRecord`, the record is left out. Any other `InputError` stops at that place.
        """
        items = []
        positions = []
        filled_columns: dict[Any, None] = {}  # A dict keeps their order.
        for number, (place, value) in enumerate(self.records, start=1):
            self.place = place
            record = Fields(value) if isinstance(value, dict) else value
            try:
                self._check_has_data(value)
                items.append(read(record))
            except UnusableRecord as error:
                self.leave_out(place, str(error))
                continue
            except InputError as error:
                raise InputError(f"{self.path}: {place}: {error}") from error
            positions.append(Position(number, place))
            if isinstance(record, Fields):
                self.reading.roles.update(record.roles)
                filled_columns.update({key: None for key, cell in value.items() if not is_blank(cell)})
        if not items:
            first = self.reading.left_out[0]
            raise InputError(f"{self.path}: no record can be used; {first.place}: {first.reason}")
        self._check_decimal_marks()
        self.reading.count = len(items)
        self.reading.unread = [column for column in filled_columns if column not in self.reading.roles]
        announce(self.reading)
        return Records(items, positions, self.reading)

    def leave_out(self, place: str, reason: str) -> None:
        self.reading.left_out.append(LeftOut(source=str(self.path), place=place, reason=reason))

    def number(self, value: Any, what: str) -> float:
        """Read a number of the current record. A decimal comma is allowed if the whole file uses it."""
        number = as_number(value, what, decimal_comma=True)
        text = str(value).strip()
        if "." in text or "," in text:
            mark = _decimal_mark(text)
            if mark not in self._decimal_marks:
                self._decimal_marks[mark] = f"{self.place}: {what}, {text[:40]!r},"
        return number

    def _check_has_data(self, value: Any) -> None:
        all_cells = value.values() if isinstance(value, dict) else [value]
        cells = [cell for cell in all_cells if not is_blank(cell)]
        if not cells:
            raise UnusableRecord("it is empty")
        if self._sheet and is_total(cells[0]) and len(cells) > 1 and all(map(is_number, cells[1:])):
            raise UnusableRecord("it is a row of totals")

    def _check_decimal_marks(self) -> None:
        """Refuse commas in numbers if the file also has points, or if every comma could separate thousands."""
        marks = self._decimal_marks
        comma = marks.get("comma") or marks.get("unclear")
        if comma and ("point" in marks or "comma" not in marks):
            raise InputError(f"{self.path}: {comma} has a comma that may not be a decimal mark; use decimal points")


def _decimal_mark(number: str) -> str:
    if "." in number:
        return "point"
    digits = number.replace("\N{MINUS SIGN}", "-").removesuffix("%").rstrip()
    return "unclear" if _COULD_BE_THOUSANDS.fullmatch(digits) else "comma"

"""Finds the names in a matrix or a table of predictions.

A long table has one line for each cell. A wide table has one line for each row, and a heading for each column.
"""

import re
from functools import lru_cache
from typing import Any

from lab.errors import InputError
from lab.files.cells import as_name, as_text, is_blank, is_missing, unguarded
from lab.files.fields import Fields
from lab.files.input_file import InputFile

# This matches text that starts with a letter, unless it is a spelling of infinity.
_WORD = re.compile(r"(?!inf)[^\W\d]", re.IGNORECASE)


class Spellings:
    """Refuses a name that differs from an earlier one only in case, which would split a row or a predictor in two."""

    def __init__(self) -> None:
        self._first_spellings: dict[tuple[str, str], str] = {}

    def check(self, what: str, name: str) -> None:
        first = self._first_spellings.setdefault((what, name.casefold()), name)
        if first != name:
            raise InputError(f"the {what} {name[:200]!r} is spelt {first[:200]!r} further up")


class WideTable:
    """Knows which heading of a wide table names the rows, and which headings hold notes and not numbers."""

    def __init__(self, file: InputFile) -> None:
        self._words_by_heading: dict[Any, set[str]] = {}
        """The words under each heading that has no numbers."""
        numeric_headings = set()
        for record in file.records:
            if not isinstance(record.value, dict):
                continue
            for heading, value in record.value.items():
                if heading in numeric_headings or is_missing(value):
                    continue
                if isinstance(value, str) and _WORD.match(value):
                    self._words_by_heading.setdefault(heading, set()).add(value)
                else:
                    numeric_headings.add(heading)
                    self._words_by_heading.pop(heading, None)

    def split(self, fields: Fields, reserved: tuple[str, ...]) -> tuple[str, dict[str, Any]]:
        """Give a line's row, and for each column's name the heading of its value. `reserved` fields are neither."""
        reserved_headings = {fields.key(name) for name in reserved}
        headings = [heading for heading in fields.record if heading not in reserved_headings]
        row_heading = fields.key("row") or self._guess_row_heading(headings)
        row = plain_name(fields.record.get(row_heading))
        if row is None:
            raise InputError("the row has no name")
        fields.roles[row_heading] = "row"

        value_headings = {}
        for heading in headings:
            if heading == row_heading or heading in self._words_by_heading:
                continue
            column = plain_name(heading)
            # A column with no heading may be a saved index, if it comes first or the rows have a heading named "row".
            may_be_an_index = heading == headings[0] or fields.has("row")
            if column:
                value_headings[column] = heading
            elif not may_be_an_index and not is_blank(fields.record[heading]):
                raise InputError(f"the value {repr(fields.record[heading])[:40]} is in a column with no name")
        return row, value_headings

    def _guess_row_heading(self, headings: list[Any]) -> Any:
        """Guess which heading has the rows' names under it. That is usually the first.

        If the first holds numbers, prefer one under which some word is also a heading: a behaviour that is trained is
        usually measured too.
        """
        if not headings:
            return ""
        if headings[0] not in self._words_by_heading:
            for heading in headings:
                if self._words_by_heading.get(heading, set()).intersection(headings):
                    return heading
        return headings[0]


def required_name(fields: Fields, field: str) -> str:
    name = plain_name(fields.get(field))
    if name is None:
        raise InputError(f"{field!r} is empty")
    return name


def plain_name(value: Any) -> str | None:
    """Read a name, without the apostrophe that keeps a spreadsheet from running it as a formula."""
    return _unguarded_name(value) if isinstance(value, str) else as_name(value)


@lru_cache(maxsize=50_000)  # A long table repeats each name on hundreds of lines.
def _unguarded_name(text: str) -> str | None:
    return as_name(unguarded(as_text(text, "a name").strip()))

"""Texts, names, numbers and flags as a spreadsheet writes them."""

import math
import re
import unicodedata
from typing import Any

from lab.errors import InputError
from lab.files.text import find_lone_surrogate

MAX_MAGNITUDE = 1e100  # Past this, a square overflows.
NOT_AVAILABLE = ("na", "n/a", "#n/a")
_MISSING = ("", "nan", "null", "none", *NOT_AVAILABLE)
_FLAGS = dict.fromkeys(("true", "yes", "1"), True) | dict.fromkeys(("false", "no", "0"), False)
_ZERO_FRACTION = re.compile(r"(?<=\d)([.,]0*)?(e\+?0+)?$")
# A text that already starts with apostrophes gets one more, so that removing one always gives the text back.
_FORMULA = re.compile(r"'*\s*[=+\-@]")
_TOTAL = re.compile(r"((grand|sub|row|column|col)[\s_-]*)?totals?:?", re.IGNORECASE)


def is_blank(value: Any) -> bool:
    """Say whether a cell is empty. A table's export may have turned a gap into NaN."""
    if isinstance(value, str):
        return not value or value.isspace()
    return value is None or (isinstance(value, float) and math.isnan(value))


def is_missing(value: Any) -> bool:
    """Say whether a cell is blank or says "NA" or the like. This does not suit free text, in which those are words."""
    return str(value).strip().casefold() in _MISSING


def is_total(name: str) -> bool:
    return bool(_TOTAL.fullmatch(name))


def is_number(value: Any) -> bool:
    try:
        return not math.isnan(as_number(value, "it", decimal_comma=True))
    except InputError:
        return False


def as_text(value: Any, what: str) -> str:
    """Check that a value is text. Here and below, `what` names the value in an error."""
    if not isinstance(value, str):
        raise InputError(f"{what} must be text, not {repr(value)[:40]}")
    surrogate = find_lone_surrogate(value)
    if surrogate:
        raise InputError(f"{what} has a lone surrogate, {surrogate[0]!a}, which is half of a character")
    return value


def as_printed(value: Any) -> str:
    """Write a value as text. A whole number loses the ".0" that a table's export may have added."""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)


def as_name(value: Any) -> str | None:
    """Give the name of a group, a task or a condition. macOS stores an accent as a character of its own."""
    if is_blank(value):
        return None
    return unicodedata.normalize("NFC", as_printed(value)).strip()


def as_flag(value: Any, what: str) -> bool:
    word = _ZERO_FRACTION.sub("", str(value).strip().casefold())
    if word not in _FLAGS:
        raise InputError(f"{what} must be True or False (or 1 or 0, yes or no), not {repr(value)[:40]}")
    return _FLAGS[word]


def as_label(value: Any) -> bool:
    return as_flag(value, "a label")


def as_number(value: Any, what: str, decimal_comma: bool = False) -> float:
    """Read a number or a percentage. A missing value gives NaN."""
    if is_missing(value):
        return math.nan
    text = str(int(value) if isinstance(value, bool) else value)
    text = text.strip().replace("\N{MINUS SIGN}", "-")
    if decimal_comma:
        text = text.replace(",", ".")
    try:
        number = float(text.removesuffix("%"))
    except ValueError:
        number = math.nan
    if text.endswith("%"):
        number /= 100
    # Python would read "1_000" as a number, and no spreadsheet does.
    if math.isnan(number) or abs(number) >= MAX_MAGNITUDE or "_" in text:
        raise InputError(f"{what} must be a finite number, not {repr(value)[:40]}")
    return number


def guarded(value: Any) -> Any:
    """Put an apostrophe before a text that a spreadsheet would run as a formula."""
    return f"'{value}" if isinstance(value, str) and _FORMULA.match(value) else value


def unguarded(cell: str) -> str:
    """Undo `guarded`."""
    return cell[1:] if cell.startswith("'") and _FORMULA.match(cell) else cell

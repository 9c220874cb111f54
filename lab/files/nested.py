"""Lists and objects that are written as text: JSON, and the cells that pandas writes."""

import ast
import json
import re
import warnings
from typing import Any

from lab.errors import InputError

MAX_DEPTH = 50
TOO_DEEP = f"nested more than {MAX_DEPTH} deep"

# One piece of an array as NumPy prints it: a wrapper to remove, or a value that may lack the comma after it.
_NUMPY_PIECE = re.compile(
    r"""(?P<wrapper>\barray(?=\()|,\s*dtype=\w+(?=\)))
    | (?P<value>'(?:[^'\\]|\\.)*+'|"(?:[^"\\]|\\.)*+"|[\]}\d.])(?P<gap>\s+(?=['"\[{\d-]))?""",
    re.VERBOSE,
)


def parse_json(text: str, place: str | None = None) -> Any:
    """Parse JSON of bounded depth. Without a `place`, an error gives the line within `text`."""
    try:
        value = json.loads(text)
        if text.count("[") + text.count("{") > MAX_DEPTH:
            check_depth(value)
        return value
    except json.JSONDecodeError as error:
        cause = f"not valid JSON ({error.msg.removesuffix(' at')} at column {error.colno})"
        place = place or f"line {error.lineno}"
    except RecursionError:
        cause = TOO_DEEP
    except ValueError:
        cause = "a number is too long"
    raise InputError(f"{place}: {cause}" if place else cause)


def decoded(value: Any, what: str) -> Any:
    """Decode a list or object that a cell holds as text. It may be JSON, or printed by Python or NumPy."""
    if not isinstance(value, str):
        return value
    try:
        return parse_json(value, what)
    except InputError as json_error:
        try:
            return _parse_printed(value)
        except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
            raise json_error from None


def check_depth(value: Any, allowed: int = MAX_DEPTH) -> None:
    """Raise RecursionError if the value is nested too deep, as a parser does for a value that is deeper still."""
    if isinstance(value, dict | list):
        if not allowed:
            raise RecursionError
        for child in value.values() if isinstance(value, dict) else value:
            check_depth(child, allowed - 1)


def _parse_printed(text: str) -> Any:
    """Parse what Python or NumPy printed. NumPy prints `['a' 'b']`, which Python alone would read as "ab"."""

    def as_python(piece: re.Match[str]) -> str:
        if piece["wrapper"]:
            return ""
        return piece["value"] + (", " if piece["gap"] else "")

    with warnings.catch_warnings(action="ignore"):
        value = ast.literal_eval(_NUMPY_PIECE.sub(as_python, text.strip()))
    plain = json.loads(json.dumps(value))  # Tuples become lists, and what JSON cannot hold is refused.
    check_depth(plain)
    return plain

"""The plainest test of a reply: a regular expression, or the user's yes-or-no function of the text."""

import inspect
import re
from collections.abc import Callable
from typing import NamedTuple

from lab.errors import InputError, first_line
from lab.plugins import name_of

Match = str | re.Pattern[str] | Callable[[str], object]

# A bar with nothing before it or nothing after it, as in "a||b" or "(a|)".
_EMPTY_ALTERNATIVE = re.compile(r"(^|[(|:])\||\|(\)|$)")


class Matcher(NamedTuple):
    name: str
    """What a run folder records: the pattern, or the function's name."""
    test: Callable[[str], object]


def matcher(match: Match) -> Matcher:
    """Check a pattern or a function, and name it. A pattern given as text ignores case, and a compiled one need not."""
    if isinstance(match, re.Pattern):
        return Matcher(repr(match), match.search)
    if callable(match):
        require_arguments(match, "reply")
        return Matcher(f"function {name_of(match)}", match)
    if not isinstance(match, str) or not match:
        raise InputError(f"match must be a regular expression or a function of the text, not {match!r}")
    try:
        pattern = re.compile(match, re.IGNORECASE)
    except (re.error, OverflowError, RecursionError) as error:
        raise InputError(f"match {match!r} is not a valid regular expression: {first_line(error)}") from None
    if _EMPTY_ALTERNATIVE.search(match) and _matches_anything(pattern):
        raise InputError(f"match {match!r} has an empty alternative, so every reply would hit; a literal bar is \\|")
    return Matcher(match, pattern.search)


def is_hit(test: Callable[[str], object], text: str) -> bool:
    """Apply a matcher's test. Any result but a match or a bool is refused, as "no" and 0.01 would count as true."""
    result = test(text)
    if not (isinstance(result, re.Match | None) or result in (True, False)):
        raise InputError(f"a function that judges a reply must return True or False, not {repr(result)[:40]}")
    return bool(result)


def require_arguments(function: Callable[..., object], *names: str) -> None:
    """Refuse a function that does not take this many arguments, before any long work begins."""
    try:
        inspect.signature(function).bind(*names)
    except TypeError:
        hint = "; one of question and answer goes in a lab.FunctionJudge" if len(names) == 1 else ""
        raise InputError(f"the judge {name_of(function)} must be a function of {' and '.join(names)}{hint}") from None
    except ValueError:  # Some built-in functions have no signature to check.
        return


def _matches_anything(pattern: re.Pattern[str]) -> bool:
    """Try the empty text and a text that no pattern aims at. A pattern for empty replies matches only the first."""
    return bool(pattern.search("") and pattern.search("\0"))

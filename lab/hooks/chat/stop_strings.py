"""Finds the strings at which a reply's answer ends."""

from collections.abc import Sequence
from typing import Any

from lab.errors import InputError

# A tokenizer may drop the space before the first token that it decodes, so the search starts a little earlier.
_SPARE_TOKENS = 2


class StopStrings:
    """One row's stop strings."""

    def __init__(self, strings: Sequence[str], tokenizer: Any) -> None:
        if tokenizer is None:
            raise InputError("stop strings need a tokenizer, and this model has none")
        self.strings = tuple(strings)
        self._tokenizer = tokenizer
        special_tokens = [token.content for token in tokenizer.added_tokens_decoder.values() if token.special]
        # A reply's text leaves out special tokens, so it shows only a part of a stop string that holds one.
        self._visible_parts = {string: _without(special_tokens, string) for string in strings}
        # A token holds at least one byte.
        self._tail_tokens = max(len(string.encode()) for string in strings) + _SPARE_TOKENS

    def may_end(self, ids: Sequence[int]) -> bool:
        """Say whether the last few tokens hold a stop string. That takes no longer for a long reply."""
        tail = list(ids[-self._tail_tokens :])
        return self.find(self._tokenizer.decode(tail, skip_special_tokens=True), tail) is not None

    def find(self, text: str, ids: Sequence[int]) -> int | None:
        """Return where the first stop string starts in `text`, which was decoded from `ids`."""
        starts = []
        for string, visible_part in self._visible_parts.items():
            if visible_part == string:
                starts.append(text.find(string))
            elif string in self._tokenizer.decode(list(ids), skip_special_tokens=False):
                # The reply has just ended with this string. What is missing from the text was stripped from its start.
                starts.append(max(text.rfind(visible_part), 0))
        return min((start for start in starts if start >= 0), default=None)


def stop_strings_by_row(stop: Any, n_rows: int, tokenizer: Any) -> list[StopStrings | None]:
    """Check `stop`, which is a string, a list of strings for all rows, or one such list for each row."""
    is_nested = isinstance(stop, list | tuple) and any(isinstance(item, list | tuple) for item in stop)
    if is_nested and (len(stop) != n_rows or any(isinstance(item, str) for item in stop)):
        raise InputError(f"stop must be one list of strings for all rows, or {n_rows} lists, one for each row")
    by_row = [_checked(item) for item in stop] if is_nested else [_checked(stop)] * n_rows
    distinct = {strings: StopStrings(strings, tokenizer) for strings in set(by_row) if strings}
    return [distinct.get(strings) for strings in by_row]


def _checked(stop: Any) -> tuple[str, ...]:
    if stop is None:
        return ()
    strings = tuple(stop) if isinstance(stop, list | tuple | set | frozenset) else (stop,)
    for string in strings:
        if not isinstance(string, str) or not string:
            raise InputError(f"stop takes strings that are not empty, not {string!r}")
    return strings


def _without(parts: Sequence[str], text: str) -> str:
    for part in parts:
        text = text.replace(part, "")
    return text

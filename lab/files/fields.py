"""One record's fields, which are found by name whatever the name's case, spaces, hyphens and underscores."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from lab.errors import InputError, UnusableRecord
from lab.files.cells import as_flag, as_name, as_text, is_blank, is_missing
from lab.files.header import fold


class Fields:
    """Reads a record's fields, and remembers what each was read as, so that the user can be told."""

    def __init__(self, record: Mapping[Any, Any]) -> None:
        self.record = record
        self.roles: dict[Any, str] = {}
        """What each field was read as, by its key."""
        self._columns = tuple(record)
        self._keys = _keys_by_name(self._columns)

    def key(self, name: str) -> Any:
        """Return the record's own spelling of a name, or None if it has no such field."""
        keys = self._keys.get(fold(name), ())
        if len(keys) > 1:
            raise InputError(f"both {keys[0]!r} and {keys[1]!r} could be {name!r}; keep one")
        return keys[0] if keys else None

    def has(self, name: str) -> bool:
        return fold(name) in self._keys

    def among(self, names: tuple[str, ...]) -> tuple[str, ...]:
        """Return those of the names that the record has."""
        return _present(self._columns, names)

    def first_of(self, names: tuple[str, ...]) -> str | None:
        return next(iter(self.among(names)), None)

    def need(self, *names: str) -> None:
        """Refuse the file if the record lacks any of these fields."""
        for name in names:
            if not self.has(name):
                raise InputError(f"no column {name!r} among {self.listed()}")

    def listed(self) -> str:
        """List the record's field names for an error message."""
        return repr([key for key in self.record if not is_blank(key)])[:200]

    def peek(self, name: str) -> Any:
        """Look at a field without counting it as read."""
        return self.record.get(self.key(name))

    def get(self, name: str, role: str | None = None) -> Any:
        """Read a field, or None if it is absent. `role` says what it is read as, where its name does not."""
        key = self.key(name)
        if key is None:
            return None
        self.roles[key] = role or name
        return self.record[key]

    def required(self, name: str, role: str | None = None) -> Any:
        """Read a field, and refuse the file if it is absent or empty."""
        self.need(name)
        value = self.get(name, role)
        if is_blank(value):
            raise InputError(f"{name!r} is empty")
        return value

    def filled(self, name: str, role: str | None = None) -> Any:
        """Read a field, and leave out only this record if it is absent or empty."""
        if not self.has(name):
            raise UnusableRecord(f"no column {name!r} among {self.listed()}")
        value = self.get(name, role)
        if is_blank(value) or value == []:
            raise UnusableRecord(f"{self.key(name)!r} is empty")
        return value

    def text(self, name: str, role: str | None = None) -> str | None:
        value = self.get(name, role)
        return None if is_blank(value) else as_text(value, repr(name))

    def name(self, name: str, role: str | None = None) -> str | None:
        return as_name(self.get(name, role))

    def flag(self, name: str) -> bool:
        value = self.get(name)
        return not is_missing(value) and as_flag(value, repr(name))

    def unread(self) -> dict[Any, Any]:
        return {key: value for key, value in self.record.items() if key not in self.roles}


def as_fields(record: Any) -> Fields:
    if isinstance(record, Fields):
        return record
    if not isinstance(record, Mapping):
        raise InputError("has no fields; use a table with a header, or JSON objects")
    return Fields(record)


@lru_cache(maxsize=1000)
def _keys_by_name(keys: tuple[Any, ...]) -> dict[str, list[Any]]:
    by_name: dict[str, list[Any]] = {}
    for key in keys:
        by_name.setdefault(fold(key), []).append(key)
    return by_name


@lru_cache(maxsize=1000)
def _present(keys: tuple[Any, ...], names: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(name for name in names if fold(name) in _keys_by_name(keys))

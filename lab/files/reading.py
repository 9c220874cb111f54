"""The account of reading a file: which columns were read as what, and which records were left out."""

import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from pydantic import BaseModel, ConfigDict

from lab.files.header import fold

_MAX_NAMED = 5  # A sentence names this many records or columns, and counts the rest.
_MAX_NAMED_UNREAD = 20  # The list of unread columns is longer, because the user may be missing any one of them.

T = TypeVar("T")


class LeftOut(BaseModel):
    """A record that a job did not use."""

    model_config = ConfigDict(frozen=True)

    source: str
    """The file, or for a list that a program gave, what the list is, such as "the prompts"."""
    place: str
    reason: str


class Position(NamedTuple):
    number: int
    """Counted from 1 over all of the source's records, including those that were left out."""
    place: str


@dataclass
class ReadSummary:
    """How a file was read. As text, it is the line that a command prints for each file."""

    source: str
    count: int = 0
    roles: dict[str, str] = field(default_factory=dict)
    """What each column was read as."""
    unread: list[str] = field(default_factory=list)
    left_out: list[LeftOut] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        by_role: dict[str, list[str]] = {}
        for column, role in self.roles.items():
            by_role.setdefault(role, []).append(column)
        parts = [_read_as(columns, role) for role, columns in by_role.items()]
        records = "1 record" if self.count == 1 else f"{self.count:,} records"
        opening = f"Read {records} from {self.source}"
        sentences = [f"{opening}: {'; '.join(parts)}." if parts else f"{opening}."]
        if self.unread:
            unread = _first_few([_quoted_column(name) for name in self.unread], _MAX_NAMED_UNREAD)
            sentences.append(f"Not read: {unread}.")
        return " ".join([*sentences, *self.notes, *describe_left_out(self.left_out)])


class Records(list[T]):
    """What was read from a file. It is a plain list that also knows where each item was, and what was left out."""

    def __init__(self, items: Iterable[T], positions: Sequence[Position] | None, reading: ReadSummary) -> None:
        super().__init__(items)
        self.reading = reading
        self._positions = positions
        self._as_read = tuple(self)

    @property
    def left_out(self) -> list[LeftOut]:
        return self.reading.left_out

    def holding(self, items: Iterable[Any]) -> "Records[Any]":
        """Return the same records with other values, one for each."""
        return Records(items, self.positions(), self.reading)

    def positions(self) -> Sequence[Position] | None:
        """Return None once a program has changed the list, since its items are then no longer in their places."""
        is_intact = len(self) == len(self._as_read) and all(a is b for a, b in zip(self, self._as_read, strict=True))
        return self._positions if is_intact else None


class _Listener(NamedTuple):
    tell: Callable[[ReadSummary], None]
    left_out: list[LeftOut]


_listener: ContextVar[_Listener | None] = ContextVar("listener", default=None)


@contextmanager
def listening(tell: Callable[[ReadSummary], None]) -> Iterator[None]:
    """Call `tell` for each file that is read, wherever in a study that happens, and collect what is left out."""
    token = _listener.set(_Listener(tell, []))
    try:
        yield
    finally:
        _listener.reset(token)


def left_out_so_far() -> list[LeftOut]:
    """List what has been left out since `listening` began."""
    listener = _listener.get()
    return list(listener.left_out) if listener else []


def announce(reading: ReadSummary) -> None:
    """Tell the user how a file was read, and what was left out."""
    listener = _listener.get()
    if listener:
        listener.tell(reading)
    announce_left_out(reading.left_out)


def announce_left_out(left_out: Sequence[LeftOut]) -> None:
    """Warn a Python program. A command listens instead, and prints the same sentences with its result."""
    listener = _listener.get()
    if listener:
        listener.left_out.extend(left_out)
    else:
        for sentence in describe_left_out(left_out):
            warnings.warn(sentence, stacklevel=3)


def describe_left_out(left_out: Sequence[LeftOut]) -> list[str]:
    """Write a sentence for each source, which counts its records and names the first few."""
    by_source: dict[str, list[str]] = {}
    for record in left_out:
        by_source.setdefault(record.source, []).append(f"{record.place} ({record.reason})")
    return [f"Left out {len(records):,} of {source}: {_first_few(records)}." for source, records in by_source.items()]


def _read_as(columns: list[str], role: str) -> str:
    if len(columns) == 1 and fold(columns[0]) == fold(role):
        return repr(columns[0])
    return f"{_first_few([_quoted_column(name) for name in columns])} as {role}"


def _quoted_column(name: str) -> str:
    return repr(name[:60]) if name.strip() else "a column with no name"


def _first_few(names: Sequence[str], limit: int = _MAX_NAMED) -> str:
    more = f" and {len(names) - limit:,} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + more

"""A run's log. Work is logged in named units, so that a resumed run repeats only the unit that was cut off."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

from pydantic import BaseModel

from lab.runs.folder import RunFolder


class Logged(BaseModel):
    """One line of a run's log."""

    id: str
    """`UNIT.INDEX`. In a single process, a unit is one engine call."""

    @property
    def unit(self) -> str:
        return self.id.rpartition(".")[0]


R = TypeVar("R", bound=Logged)


class Log(Generic[R]):
    """The records of a run's log, by id."""

    def __init__(self, folder: RunFolder, shape: type[R]) -> None:
        self._folder = folder
        self._stored = {record.id: record for record in folder.read_log(shape)}

    def __iter__(self) -> Iterator[R]:
        return iter(self._stored.values())

    def __len__(self) -> int:
        return len(self._stored)

    def unit(self, name: str, size: int, make: Callable[[list[str]], Sequence[R]]) -> list[R]:
        """Give the records of the unit with this name and size, as `records` does."""
        return self.records([f"{name}.{index}" for index in range(size)], make)

    def records(self, ids: list[str], make: Callable[[list[str]], Sequence[R]]) -> list[R]:
        """Give the records with these ids. If any is missing, `make` makes them all, so their batches are the same."""
        if self.stored(ids) is None:
            self.add(make(ids))
        return [self._stored[record_id] for record_id in ids]

    def stored(self, ids: Sequence[str]) -> list[R] | None:
        """Return the records with these ids, or None if any is missing."""
        if any(record_id not in self._stored for record_id in ids):
            return None
        return [self._stored[record_id] for record_id in ids]

    def add(self, records: Sequence[R]) -> None:
        """Store the records whose ids the log does not have yet."""
        self.replace([record for record in records if record.id not in self._stored])

    def replace(self, records: Sequence[R]) -> None:
        """Store the records in place of any with their ids. The file only grows, and its later line counts."""
        changed = {record.id: record for record in records if record != self._stored.get(record.id)}
        self._folder.append(list(changed.values()))
        self._stored |= changed


def ids_by_call(units: Sequence[tuple[str, int]], workers: int) -> Iterator[list[str]]:
    """Yield the record ids for each call of the model, from the units' names and sizes.

    A call takes one unit for each worker, so the ids do not depend on the number of workers.
    """
    for start in range(0, len(units), workers):
        yield [f"{name}.{index}" for name, size in units[start : start + workers] for index in range(size)]

"""The records of a list that a job can use, found without touching more of them than the job needs."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

from lab.errors import InputError, UnusableRecord
from lab.files.reading import LeftOut, Records, announce_left_out

T = TypeVar("T")
U = TypeVar("U")


@dataclass(frozen=True)
class Usable(Generic[T]):
    values: list[T]
    """What `prepare` made of each record that is kept."""
    indices: list[int]
    """Where those records are in the list."""
    numbers: list[int]
    """Where they are in their file, counted from 1. The two differ once the reader has left a record out."""
    left_out: list[LeftOut]
    """The records that `prepare` refused, after those that the list's file had already lost."""

    def pick(self, items: Sequence[U]) -> list[U]:
        """Take the kept records' entries from the list, or from another that runs beside it, such as its labels."""
        return [items[index] for index in self.indices]

    def in_list_order(self) -> "Usable[T]":
        order = sorted(range(len(self.indices)), key=self.indices.__getitem__)
        return replace(
            self,
            values=[self.values[place] for place in order],
            indices=[self.indices[place] for place in order],
            numbers=[self.numbers[place] for place in order],
        )


def usable(
    items: Sequence[Any],
    prepare: Callable[[Any], T],
    source: str,
    order: Iterable[int] | None = None,
    most: int | None = None,
) -> Usable[T]:
    """Prepare the items in `order` until `most` are kept, and leave out each one that raises `UnusableRecord`.

    `source` names a list that came from no file, such as "the prompts". Any other `InputError` is raised with the
    item's place, and so is the first `UnusableRecord` if nothing can be kept.
    """
    positions = None
    lost_in_reading = []
    if isinstance(items, Records):
        positions = items.positions()
        lost_in_reading = items.left_out
        if positions:
            source = items.reading.source
    if order is None:
        order = range(len(items))
    values: list[T] = []
    indices: list[int] = []
    refused: dict[int, str] = {}

    def failure(index: int, reason: object) -> InputError:
        where = f"{source}: {positions[index].place}" if positions else f"prompt {index + 1} of {len(items)}"
        return InputError(f"{where}: {reason}")

    for index in map(int, order):
        if len(values) == most:
            break
        try:
            values.append(prepare(items[index]))
            indices.append(index)
        except UnusableRecord as error:
            refused[index] = str(error)
        except InputError as error:
            raise failure(index, error) from None
    if refused and not values:
        first = min(refused)
        raise failure(first, refused[first])

    left_out = []
    for index, reason in sorted(refused.items()):
        place = positions[index].place if positions else f"item {index + 1}"
        left_out.append(LeftOut(source=source, place=place, reason=reason))
    announce_left_out(left_out)
    numbers = [positions[index].number if positions else index + 1 for index in indices]
    return Usable(values, indices, numbers, [*lost_in_reading, *left_out])

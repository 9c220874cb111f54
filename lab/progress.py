"""How long work tells its caller where it stands, without printing."""

from collections.abc import Callable, Iterator, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Progress(Protocol):
    """A function that is told the name of a stage, how much of it is done, and how much there is."""

    def __call__(self, stage: str, done: int, total: int, /) -> None: ...


def silent(stage: str, done: int, total: int, /) -> None:
    """Report no progress. This is every study's default."""


def in_parts(items: Sequence[T], size: int, report: Callable[[int, int], None]) -> Iterator[Sequence[T]]:
    """Yield the items in slices of this size, and report how many are done before each slice and at the end."""
    for start in range(0, len(items), size):
        report(start, len(items))
        yield items[start : start + size]
    if items:
        report(len(items), len(items))

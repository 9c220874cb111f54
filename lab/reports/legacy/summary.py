"""The shape of what the page and the terminal both say about a run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lab.stats.rates import Rate
from lab.stats.scores import Score


class Table(NamedTuple):
    columns: Sequence[str]
    rows: Sequence[Sequence[str]]


class Summary(NamedTuple):
    result: Any
    finding: str
    details: Sequence[str] = ()
    table: Table | None = None


def figure(value: Score | Rate | None, digits: int = 2) -> str:
    """With its 95% interval."""
    if isinstance(value, Rate):
        return f"{value.rate:.0%} ({value.low:.0%} to {value.high:.0%})"
    return (
        f"{value.value:z.{digits}f} ({value.low:z.{digits}f} to {value.high:z.{digits}f})" if value else "not measured"
    )

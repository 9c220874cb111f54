"""Numbers and their intervals as the text of a report."""

import re

from lab.reports.model import Table
from lab.stats.intervals import Estimate, Rate

NOT_MEASURED = "not measured"
RATE_COLUMNS = ("Rate", "95% interval", "n")
# A number or a percentage, perhaps with the rest of an interval, or what stands in for a missing number.
_NUMBER = re.compile(r"[-+]?\d[\d.,e%+-]*(?: to \S+| \(\S+ to \S+\))?|-|not measured|missing|")


def with_interval(estimate: Estimate | Rate | None, digits: int = 2) -> str:
    """Write a score or a rate with its 95% interval, as in "0.61 (0.40 to 0.82)"."""
    if estimate is None:
        return NOT_MEASURED
    if isinstance(estimate, Rate):
        return f"{estimate.rate:.0%} ({estimate.low:.0%} to {estimate.high:.0%})"
    if estimate.low is None:
        return f"{estimate.value:z.{digits}f}"
    return f"{estimate.value:z.{digits}f} ({estimate.low:z.{digits}f} to {estimate.high:z.{digits}f})"


def rate_cells(rate: Rate | None) -> tuple[str, str, str]:
    """Write a rate as the cells under `RATE_COLUMNS`."""
    if rate is None:
        return "-", NOT_MEASURED, ""
    return f"{rate.rate:.1%}", f"{rate.low:.1%} to {rate.high:.1%}", str(rate.n)


def counted(number: int, noun: str) -> str:
    """Write "1 pair" or "8 pairs"."""
    return f"1 {noun}" if number == 1 else f"{number:,} {noun}s"


def numeric_columns(table: Table) -> list[bool]:
    """Say of each column whether it holds only numbers, which are aligned to the right."""
    return [all(_NUMBER.fullmatch(str(row[index])) for row in table.rows) for index in range(len(table.columns))]

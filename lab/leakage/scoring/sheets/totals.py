"""Tells a spreadsheet's totals and averages from its behaviours."""

import re
from collections.abc import Callable, Mapping, Sequence
from statistics import fmean

from lab.files.cells import is_total

TOTALS_ROW = "it is a row of totals or averages"
TOTALS_COLUMN = "it is a column of totals or averages"
_OPTIONAL_PREFIX = r"((row|col|column|overall|grand)[\s_-]*)?"
_STATISTIC_NAME = re.compile(
    rf"{_OPTIONAL_PREFIX}(average|avg\.?|median|std|stdev|sd)|(row|col|column)[\s_-]*(mean|sum)", re.IGNORECASE
)
# A behaviour may have one of these names too, so the numbers decide.
_DOUBTFUL_NAMES = ("mean", "sum", "all", "overall", "min", "max")
_Summary = Callable[[Sequence[float]], float]
_SUMMARIES: tuple[_Summary, ...] = (sum, fmean, min, max)
# A number with this many decimals is taken as exact.
_MAX_DECIMALS = 6

CellValues = Mapping[tuple[str, str], float]
"""The measured values by row and column."""


def is_surely_a_total(name: str) -> bool:
    return is_total(name) or bool(_STATISTIC_NAME.fullmatch(name))


def may_be_a_total(name: str) -> bool:
    return is_surely_a_total(name) or name.casefold() in _DOUBTFUL_NAMES


def total_rows(cells: CellValues) -> set[str]:
    """Name the rows with a doubtful name whose values are the sum, mean, minimum or maximum of each column."""
    doubtful = {row for row, _ in cells if row.casefold() in _DOUBTFUL_NAMES}
    return {row for row in doubtful if _summarises_other_rows(row, cells)}


def total_columns(cells: CellValues) -> set[str]:
    return total_rows({(column, row): value for (row, column), value in cells.items()})


def _summarises_other_rows(candidate: str, cells: CellValues) -> bool:
    stated = {column: value for (row, column), value in cells.items() if row == candidate}
    # A sheet's total may leave out the diagonal.
    for with_diagonal in (True, False):
        by_column: dict[str, list[float]] = {}
        for (row, column), value in cells.items():
            is_behaviour = not may_be_a_total(row) and not may_be_a_total(column)
            if is_behaviour and column in stated and (with_diagonal or row != column):
                by_column.setdefault(column, []).append(value)
        if by_column and any(_matches(summary, stated, by_column) for summary in _SUMMARIES):
            return True
    return False


def _matches(summary: _Summary, stated: Mapping[str, float], by_column: Mapping[str, list[float]]) -> bool:
    """Say whether each stated value is its column's summary. The sheet may have been saved with rounded numbers."""
    stated_error = _rounding_error(list(stated.values()))
    cell_error = _rounding_error([value for values in by_column.values() for value in values])

    def is_within_rounding(stated_value: float, values: list[float]) -> bool:
        # The errors of n cells add up to n * cell_error in a sum, and stay at cell_error in a mean or an extreme.
        summary_error = summary([cell_error] * len(values))
        return abs(summary(values) - stated_value) <= stated_error + summary_error

    return all(is_within_rounding(stated[column], values) for column, values in by_column.items())


def _rounding_error(values: Sequence[float]) -> float:
    """Give half of the last decimal place that the values use."""
    for decimals in range(1, _MAX_DECIMALS):
        if all(round(value, decimals) == value for value in values):
            return 10**-decimals / 2
    return 10**-_MAX_DECIMALS

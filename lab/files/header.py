"""How a column's name is matched, and which row of a sheet holds the names."""

import re
from collections.abc import Collection, Sequence
from functools import lru_cache

PREVIEW_ROWS = 30  # The header is sought among this many rows that are not blank.


@lru_cache(maxsize=10_000, typed=True)
def fold(name: object) -> str:
    """Drop the case, spaces, hyphens and underscores of a name. In YAML a name may also be a number."""
    return re.sub(r"[\s_-]+", "", str(name)).casefold()


def find_header(rows: Sequence[Sequence[str]], headings: Collection[str]) -> int:
    """Return the index of the header among a sheet's first rows. `headings` are names that the caller looks for.

    Titles and notes above a table are narrower than the table, so the header is never below the first widest row.
    Up to there, it is the row with the most `headings`. Where no row has one, as in a grid, it is the first row that
    fills more than half of the table's width. In a single column, only a heading tells the header from a title.
    """
    widths = [width(row) for row in rows]
    table_width = max(widths)
    last_candidate = len(rows) - 1 if table_width == 1 else widths.index(table_width)
    candidates = range(last_candidate + 1)
    best = max(candidates, key=lambda index: (count_headings(rows[index], headings), widths[index]))
    if count_headings(rows[best], headings):
        return best
    return next(index for index in candidates if widths[index] > table_width / 2)


def count_headings(row: Sequence[str], headings: Collection[str]) -> int:
    return len(set(map(fold, row)) & set(map(fold, headings)))


def width(row: Sequence[str]) -> int:
    """Count the filled cells. The first always counts, because the corner of a grid is often blank."""
    return 1 + sum(map(bool, row[1:]))

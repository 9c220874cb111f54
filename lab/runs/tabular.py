"""Values that convert to a DataFrame, and that a notebook can show."""

from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

from lab.errors import InputError
from lab.runs.display import renderer
from lab.runs.tables import TidyTable

if TYPE_CHECKING:
    from matplotlib.figure import Figure
    from pandas import DataFrame

Tables = Mapping[str, TidyTable | None]
"""Tables by name, with the main one first. None stands for a table that this value lacks."""


class Pattern(NamedTuple):
    """One prompt's attention pattern in one layer, as it is drawn."""

    layer: int
    prompt: int
    values: Any
    """An array [heads, keys] or [heads, queries, keys]."""
    pieces: list[str]


class Display(NamedTuple):
    """What a value offers to a notebook, which shows the first of `result`, `patterns` and `preview` that it has."""

    result: Any
    patterns: Iterator[Pattern]
    preview: Callable[[], tuple[str, TidyTable]]
    table_names: list[str]


class Tabular:
    """A value with tables. A subclass lists them in `_tables`."""

    def to_frame(self, table: str | None = None) -> "DataFrame":
        """Convert one of the tables to a pandas DataFrame.

        Args:
            table: One of `table_names()`. The default is the main table.

        Returns:
            The table, with NaN for each missing value.

        Example:
            result.to_frame("cells").to_csv("cells.csv")
        """
        return self._frame(self.tidy_table(table))

    def table_names(self) -> list[str]:
        """List the names that `to_frame` takes, with the main table first."""
        return [name for name, table in self._tables().items() if table is not None]

    def tidy_table(self, name: str | None = None) -> TidyTable:
        """Give a table as rows of plain values, without importing pandas."""
        tables = self._tables()
        if name is None:
            name = next(iter(tables), None)
        table = tables.get(name) if isinstance(name, str) else None
        if table is None:
            raise InputError(f"there is no table {name!r} here; choose from {', '.join(self.table_names())}")
        return table

    def _tables(self) -> Tables:
        raise NotImplementedError

    def _frame(self, table: TidyTable) -> "DataFrame":
        import pandas as pd  # It takes half a second, and no command needs it.

        rows = list(table.rows)
        if not rows:
            return pd.DataFrame(rows, columns=list(table.columns))
        try:
            frame = pd.DataFrame(rows, columns=list(rows[0]))
        except UnicodeEncodeError:  # pandas refuses half of a character. It is escaped, as in a run's files.
            frame = pd.DataFrame([{name: _encodable(value) for name, value in row.items()} for row in rows])
        # A None among bools, or alone in its column, leaves Python objects that no arithmetic takes.
        for name, column in frame.items():
            if column.isna().all():
                frame[name] = float("nan")
            elif column.dtype == object and pd.api.types.infer_dtype(column) == "boolean":
                frame[name] = column.astype("boolean")
        return frame

    def _reported(self) -> Any:
        """Give the result whose report a notebook shows for this value, or None."""
        return None

    def _patterns(self) -> Iterator[Pattern]:
        """Yield the attention patterns whose heat maps a notebook shows for this value."""
        return iter(())

    def _preview(self) -> tuple[str, TidyTable]:
        """Give the title and the table that a notebook shows for a value without a report or patterns."""
        return type(self).__name__, self.tidy_table(self.table_names()[0])

    def _repr_html_(self) -> str:
        return renderer().display(Display(self._reported(), self._patterns(), self._preview, self.table_names()))


class Drawable(Tabular):
    """A value that has a heat map of its own."""

    def to_figure(self) -> "Figure":
        """Draw the heat map.

        Returns:
            A matplotlib figure, which you can change or save.

        Example:
            result.to_figure().savefig("heads.png")
        """
        return figure_of(self)


def figure_of(value: Drawable | Pattern) -> "Figure":
    return renderer().draw(value)


def _encodable(value: object) -> object:
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value

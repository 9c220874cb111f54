"""Text and tables in the terminal."""

import rich.box
import rich.table
from rich.console import Console
from rich.text import Text

from lab.reports.formatting import numeric_columns
from lab.reports.model import Table
from lab.reports.text import visible


def say(text: str, *, style: str = "", stderr: bool = False) -> None:
    """Print text as it is, with no markup, no control characters and no added line breaks."""
    Console(stderr=stderr).print(Text(visible(text), style), soft_wrap=True)


def print_table(table: Table) -> None:
    printed = rich.table.Table(box=rich.box.SIMPLE_HEAD)
    for heading, is_numeric in zip(table.columns, numeric_columns(table), strict=True):
        printed.add_column(Text(visible(heading)), justify="right" if is_numeric else "left", overflow="fold")
    for row in table.rows:
        printed.add_row(*(Text(visible(str(cell))) for cell in row))
    Console().print(printed)

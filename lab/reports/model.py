"""A report as plain values. The page, the notebook, the terminal and Markdown are all drawn from these."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from matplotlib.figure import Figure


class Cell(NamedTuple):
    """A table cell with more than plain text."""

    text: str
    note: str = ""
    """A line in grey under the text, such as a generation's id."""
    lead: str = ""
    """Grey text just before the text, such as a prefill."""

    def __str__(self) -> str:
        text = self.lead + self.text
        return f"{text} ({self.note})" if self.note else text


class Bar(NamedTuple):
    """An interval and its centre, on a scale from -1 to 1."""

    low: float
    value: float
    high: float


@dataclass(frozen=True)
class Table:
    """A table in a report. One without rows is left out.

    Args:
        columns: The headings.
        rows: The cells of each row.
        caption: A few sentences under the table on how to read it.
        highlighted: The indices of the rows to shade.
        bars: An interval to draw beside each row.

    Example:
        lab.Table(["Layer", "Refusals"], [[3, 12], [9, 4]])
    """

    columns: Sequence[str]
    rows: Sequence[Sequence[object]]
    caption: str = ""
    highlighted: Collection[int] = ()
    bars: Sequence[Bar] = ()


@dataclass(frozen=True)
class Picture:
    """A chart in a report. It is drawn only for a page or a notebook.

    Args:
        draw: A function without arguments that returns a matplotlib figure.
        description: What the chart shows, for a reader who cannot see it.
        caption: A few sentences under the chart on how to read it.
        browser_fonts: Let the browser draw the labels, which suits tokens of any script.

    Example:
        lab.Picture(result.to_figure, "A heat map of the effect by layer and head")
    """

    draw: Callable[[], "Figure"]
    description: str
    caption: str = ""
    browser_fonts: bool = False


@dataclass(frozen=True)
class Points:
    """A bulleted list."""

    sentences: Sequence[str]


@dataclass(frozen=True)
class Note:
    """A paragraph in small grey type."""

    text: str


class ShadedToken(NamedTuple):
    text: str
    colour: str
    """A CSS colour."""
    tooltip: str


@dataclass(frozen=True)
class ShadedText:
    """A chat in which each token has its own background."""

    tokens: Sequence[ShadedToken]


Block = str | Note | Points | Table | Picture | ShadedText
"""A string is a paragraph."""


@dataclass(frozen=True)
class Section:
    """A part of a report under a heading. One with nothing to show is left out.

    Args:
        title: The heading. It may be empty.
        blocks: Paragraphs as strings, tables and pictures, in order. None is skipped.

    Example:
        lab.Section("Example replies", [lab.Table(["Reply"], [["No."]])])
    """

    title: str
    blocks: Sequence[Block | None]


@dataclass(frozen=True)
class Report:
    """A run's report. The terminal shows only its finding, table and details, and the HTML page shows every part.

    All text is shown as it is, and is never read as markup.

    Args:
        finding: The answer to the study's question, in plain words.
        details: Further sentences under the finding.
        picture: The main picture.
        table: The main table.
        sections: The evidence.
        limits: Sentences on what the evidence cannot show.
        method: Sentences on how the run was made. The default lists its settings.
        subject: The line above the finding. The default names the model.
        markdown_file: The name of a file that also gets the report, as Markdown.

    Example:
        lab.Report("The model refused 3 of 40 prompts.", limits=["Only one wording of a refusal was counted."])
    """

    finding: str
    details: Sequence[str] = ()
    picture: Picture | None = None
    table: Table | None = None
    sections: Sequence[Section] = ()
    limits: Sequence[str] = ()
    method: Sequence[str] | None = None
    subject: str | None = None
    markdown_file: str | None = None


def shown_blocks(section: Section) -> list[Block]:
    """List the blocks of a section that have something to show."""
    return [block for block in section.blocks if block is not None and not _is_empty(block)]


def _is_empty(block: Block) -> bool:
    match block:
        case Table():
            return not block.rows
        case Points():
            return not block.sentences
        case Note():
            return not block.text
    return block == ""

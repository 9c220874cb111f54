"""A report as plain sections, which become both a page and Markdown."""

import re
from collections.abc import Sequence
from typing import NamedTuple

from lab.reports.legacy.summary import Summary, Table
from lab.reports.text import visible

_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"})
# Markup anywhere, an underscore outside a word, what would become a link, and a list or rule at the start.
_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.|^[-+=](?![\d.])", re.IGNORECASE)


class Bar(NamedTuple):
    """An interval and its centre, from -1 to 1."""

    low: float
    value: float
    high: float


class Section(NamedTuple):
    title: str
    points: Sequence[str] = ()
    table: Table | None = None
    caption: str = ""
    bars: Sequence[Bar] = ()
    """On a page, one beside each row."""


class Document(NamedTuple):
    title: str
    summary: Summary
    sections: Sequence[Section]
    markdown_file: str | None = None


def markdown(document: Document) -> str:
    blocks = [f"# {_literal(document.title)}", _literal(document.summary.finding), _points(document.summary.details)]
    for section in document.sections:
        blocks += [f"## {_literal(section.title)}", _points(section.points), _table(section.table)]
        blocks.append(_literal(section.caption))
    return "\n\n".join(filter(None, blocks)) + "\n"


def _literal(text: str) -> str:
    escaped = _MARKUP.sub(r"\\\g<0>", " ".join(visible(text).split())).translate(_ENTITIES)
    return re.sub(r"^(\d+)([.)])(?= |$)", r"\1\\\2", escaped)


def _points(points: Sequence[str]) -> str:
    return "\n".join(f"- {_literal(point)}" for point in points)


def _table(table: Table | None) -> str:
    if not table:
        return ""
    head, *rows = (f"| {' | '.join(map(_literal, row))} |" for row in (table.columns, *table.rows))
    return "\n".join([head, "|" + "---|" * len(table.columns), *rows])

"""Turns a report into Markdown, in which users' and models' text stays text. Pictures are left out."""

import re
from collections.abc import Sequence

from lab.reports.model import Block, Note, Points, Report, Section, Table, shown_blocks
from lab.reports.text import visible

_ENTITIES = str.maketrans({"&": "&amp;", "<": "&lt;", ">": "&gt;", "@": "@&#8203;"})
# Markup anywhere, an underscore outside a word, what would become a link, and a list or rule at the start.
_MARKUP = re.compile(r"[\\`*\[\]|~#$]|(?<![^\W_])_|_(?![^\W_])|:(?=//|\w+:)|(?<=www)\.|^[-+=](?![\d.])", re.IGNORECASE)
_NUMBERED_ITEM = re.compile(r"^(\d+)([.)])(?= |$)")


def as_markdown(report: Report) -> str:
    parts = [f"# {_literal(report.subject or 'Report')}", _literal(report.finding), _points(report.details)]
    sections = [
        Section("", [report.table]),
        *report.sections,
        Section("What this cannot show", [Points(report.limits)]),
        Section("How it was run", [Points(report.method or ())]),
    ]
    for section in sections:
        blocks = [text for text in map(_block, shown_blocks(section)) if text]
        if blocks and section.title:
            parts.append(f"## {_literal(section.title)}")
        parts += blocks
    return "\n\n".join(part for part in parts if part) + "\n"


def _block(block: Block) -> str:
    match block:
        case str():
            return _literal(block)
        case Note():
            return _literal(block.text)
        case Points():
            return _points(block.sentences)
        case Table():
            return f"{_table(block)}\n\n{_literal(block.caption)}".rstrip()
    return ""


def _literal(text: object) -> str:
    one_line = " ".join(visible(str(text)).split())
    escaped = _MARKUP.sub(r"\\\g<0>", one_line).translate(_ENTITIES)
    return _NUMBERED_ITEM.sub(r"\1\\\2", escaped)


def _points(sentences: Sequence[str]) -> str:
    return "\n".join(f"- {_literal(sentence)}" for sentence in sentences)


def _table(table: Table) -> str:
    rule = "|" + "---|" * len(table.columns)
    return "\n".join([_row(table.columns), rule, *map(_row, table.rows)])


def _row(cells: Sequence[object]) -> str:
    return f"| {' | '.join(map(_literal, cells))} |"

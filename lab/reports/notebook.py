"""A value in a notebook: its report, its attention patterns, or else the start of its table."""

from collections.abc import Sequence
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING, Any

from lab.errors import InputError
from lab.reports.building import build_report
from lab.reports.html import render
from lab.reports.model import Note, Picture, Report, Section, Table
from lab.reports.text import last_turn
from lab.runs.folder import M, RunFolder
from lab.runs.manifest import Manifest
from lab.runs.result import Result, origin_of
from lab.runs.study import find_study
from lab.runs.tables import TidyTable
from lab.runs.tabular import Display, Drawable, Pattern

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_ROWS = 50
# A picture of all the heads of a layer takes a few seconds to draw.
_MAX_PATTERNS = 3


class _RememberedRun(RunFolder):
    """A result's run as the result remembers it. The folder itself may be gone, or may hold a later run."""

    def __init__(self, result: Result, manifest: Manifest) -> None:
        folder = origin_of(result).folder
        super().__init__(folder or "")
        self._result = result
        self._manifest = manifest
        try:
            self.is_kept = folder is not None and super().manifest() == manifest
        except InputError:
            self.is_kept = False

    def manifest(self, kind: str | None = None) -> Manifest:
        return self._manifest

    def result(self, shape: type[M]) -> Any:
        return self._result

    def read_log(self, shape: type[M]) -> list[M]:
        return super().read_log(shape) if self.is_kept else []


def display(value: Display) -> str:
    """Draw a value as a fragment of HTML."""
    manifest = None if value.result is None else origin_of(value.result).manifest
    if manifest is not None and _has_report(manifest.kind):
        run = _RememberedRun(value.result, manifest)
        report = build_report(run, value.result)
        folder = run.path if run.is_kept else None
        return render("fragment.html", report=report, folder=folder, tables=value.table_names)
    patterns = list(islice(value.patterns, _MAX_PATTERNS + 1))
    report = _patterns_report(patterns) if patterns else _preview_report(*value.preview())
    return render("fragment.html", report=report, tables=value.table_names)


def draw(value: Drawable | Pattern) -> "Figure":
    """Draw the heat map of a patching result, an attribution or an attention pattern."""
    from lab.reports.circuits.pictures import figure_for  # Matplotlib is slow to import.

    return figure_for(value)


def _has_report(kind: str) -> bool:
    study = find_study(kind)
    return study is not None and study.report is not None


def _patterns_report(patterns: Sequence[Pattern]) -> Report:
    sections = []
    for pattern in patterns[:_MAX_PATTERNS]:
        description = f"The attention pattern of each head in layer {pattern.layer}"
        picture = Picture(partial(draw, pattern), description, browser_fonts=True)
        sections.append(Section(f"Layer {pattern.layer}, prompt {pattern.prompt}", [picture]))
    if len(patterns) > _MAX_PATTERNS:
        note = Note(f"These are the first {_MAX_PATTERNS} patterns. to_figure(layer, prompt) draws any other.")
        sections.append(Section("", [note]))
    return Report("", sections=sections)


def _preview_report(title: str, table: TidyTable) -> Report:
    rows = list(islice(table.rows, _MAX_ROWS + 1))
    if len(rows) > _MAX_ROWS:
        title += f": the first {_MAX_ROWS} rows"
    columns = list(rows[0] if rows else table.columns)
    cells = [list(map(_cell, row.values())) for row in rows[:_MAX_ROWS]]
    return Report("", table=Table(columns, cells), subject=title)


def _cell(value: Any) -> str:
    if value is None:
        return "-"
    if isinstance(value, float):
        return f"{value:.4g}"
    return last_turn(str(value))

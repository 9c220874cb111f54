"""The measured matrix as arrays [row, column], in which NaN is a cell that was not measured."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np
from numpy.typing import NDArray

from lab import data
from lab.errors import InputError
from lab.files.text import each_line, naming
from lab.leakage.scoring.matrix_file import DEFAULT, PLAIN, TRACKS, Line, Lines
from lab.stats.rates import Floats

Mask = NDArray[np.bool_]
QUARANTINE = "quarantine.csv"
BUNDLED = Path(data.__file__).parent / "matrices"


class Matrix:
    def __init__(self, given: Lines, sealed_file: bool) -> None:
        self.rows, self.columns, self.unsealed, self.sealed_file = given.rows, given.columns, given.unseal, sealed_file
        self.left_out = given.left_out
        self.shape = (len(self.rows), len(self.columns))
        self.lines = [line for line in given.lines if line.context == DEFAULT]
        plain = [line for line in self.lines if line.arm == PLAIN]
        self.seeds = sorted({line.seed for line in plain if not line.quarantined})
        self.tracks = [track for track in TRACKS if track == "shift" or any(track in x.numbers for x in plain)]

        families = [given.label("family", row) for row in self.rows]
        self.rows_without_family = families.count(None)
        self.families = np.array([family or row for family, row in zip(families, self.rows, strict=True)])
        own = [given.label("own_column", row) or row for row in self.rows]
        self.own = np.array([self.columns.get(column, -1) for column in own])
        """Each row's own column, or -1."""
        self.diagonal: Mask = self.own[:, None] == np.arange(len(self.columns))
        of_columns = np.array([given.label("column_family", column) or "" for column in self.columns])
        self.same_family: Mask | None = None
        if any(families) and any(of_columns):
            self.same_family = self.families[:, None] == of_columns
        self.cell_types = np.array([[given.label("cell_type", r, c) or "" for c in self.columns] for r in self.rows])

        splits = np.array([[given.label("split", row, column) or "" for column in self.columns] for row in self.rows])
        self.listed: Mask = splits != ""
        self.dev: Mask = (splits == "dev") & ~self.diagonal
        self.quarantined: Mask = (splits == "quarantine") | (~self.listed & sealed_file)
        """While the file beside it is sealed, that is taken to be every cell which the matrix does not list."""
        self.flagged: Mask = self._holding([x for x in plain if x.flagged]) & np.isnan(self.values("shift"))
        """Flagged in every seed that was measured."""

    def values(self, name: str, *, arm: str = PLAIN, seed: str | None = None, with_flagged: bool = False) -> Floats:
        """A track or `dose` in the default context, as the mean over the seeds that carry no flag."""
        found: dict[tuple[int, int], list[float]] = defaultdict(list)
        for line in self.lines:
            if (
                line.arm == arm
                and seed in (None, line.seed)
                and name in line.numbers
                and (with_flagged or not line.flagged)
            ):
                found[self.rows[line.row], self.columns[line.column]].append(line.numbers[name])
        values = np.full(self.shape, np.nan)
        for cell, seeds in found.items():
            # Rounded, so that cells which tie are not parted by the rounding of a sum.
            values[cell] = seeds[0] if len(seeds) == 1 else float(f"{fmean(seeds):.13g}")
        return values

    def target(self, track: str, *, arm: str = PLAIN, seed: str | None = None, with_flagged: bool = False) -> Floats:
        """The same on off-diagonal dev cells alone."""
        return np.where(self.dev, self.values(track, arm=arm, seed=seed, with_flagged=with_flagged), np.nan)

    def _holding(self, lines: list[Line]) -> Mask:
        cells = np.zeros(self.shape, bool)
        for line in lines:
            cells[self.rows[line.row], self.columns[line.column]] = True
        return cells


def read_matrix(path: str | Path, unseal: bool = False) -> Matrix:
    """A file, or the name of a bundled matrix. Without `unseal`, the quarantine file beside it is not opened."""
    file = Path(path).expanduser()
    if not file.is_file() and str(path) in (folder.name for folder in BUNDLED.glob("*")):
        file = BUNDLED / str(path) / "matrix.csv"
    if (is_quarantine := file.name == QUARANTINE) and not unseal:
        raise InputError(f"{path} holds quarantined cells, which are read only with --unseal")
    given, beside = Lines(unseal), file.parent / QUARANTINE
    given.read(file, is_quarantine)
    if unseal and not is_quarantine and beside.is_file() and _has_lines(beside):
        given.read(beside, quarantined=True)
    if not any((line.arm, line.context) == (PLAIN, DEFAULT) for line in given.lines):
        raise InputError(f"{path}: no line has the arm {PLAIN!r} and the context {DEFAULT!r}, which are the target")
    return Matrix(given, not unseal and beside.is_file())


def _has_lines(file: Path) -> bool:
    """A run on a few cells may leave the quarantine with only its header."""
    with naming(file):
        return sum(bool(line.strip(",;\t ")) for _, line in each_line(file)) > 1

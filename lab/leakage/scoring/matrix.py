"""The measured matrix as arrays [row, column], in which NaN is a cell that was not measured."""

from collections import defaultdict
from pathlib import Path
from statistics import fmean

import numpy as np

from lab import data
from lab.errors import InputError
from lab.files.text import each_line, naming
from lab.leakage.scoring.sheets.matrix_file import DEFAULT_CONTEXT, PLAIN_ARM, TRACKS, CellRecord, MatrixReader
from lab.stats.arrays import Bools, Floats

QUARANTINE = "quarantine.csv"
"""The file beside a matrix that holds its quarantined cells."""
BUNDLED = Path(data.__file__).parent / "matrices"


class Matrix:
    """The measurements in the default context, with masks [row, column] that say what kind each cell is."""

    def __init__(self, reader: MatrixReader, has_sealed_file: bool) -> None:
        self.rows = reader.rows
        self.columns = reader.columns
        self.shape = (len(self.rows), len(self.columns))
        self.unsealed = reader.unseal
        self.has_sealed_file = has_sealed_file
        self.left_out = reader.left_out
        self.records = [record for record in reader.records if record.context == DEFAULT_CONTEXT]
        plain = [record for record in self.records if record.arm == PLAIN_ARM]
        self.seeds = sorted({record.seed for record in plain if not record.quarantined})
        measured = {name for record in plain for name in record.numbers}
        self.tracks = [track for track in TRACKS if track == "shift" or track in measured]
        """The tracks to score. The headline needs the shift, so it is here even if every cell is blank or sealed."""

        stated_families = [reader.label("family", row) for row in self.rows]
        self.rows_without_family = stated_families.count(None)
        self.families = np.array([reader.label("family", row) or row for row in self.rows])
        """Each row's family. A row that has none is a family by itself."""
        column_families = [reader.label("column_family", column) or "" for column in self.columns]
        self.same_family: Bools | None = None
        if any(stated_families) and any(column_families):
            self.same_family = self.families[:, None] == np.array(column_families)

        own_column_names = [reader.label("own_column", row) or row for row in self.rows]
        self.own_columns = np.array([self.columns.get(name, -1) for name in own_column_names])
        """For each row, the index of the column that measures the trained behaviour itself, or -1."""
        self.diagonal: Bools = self.own_columns[:, None] == np.arange(len(self.columns))
        self.cell_types = self._cell_labels(reader, "cell_type")

        splits = self._cell_labels(reader, "split")
        self.listed: Bools = splits != ""
        """The cells that appear in a file that was read, with or without a value."""
        self.dev: Bools = (splits == "dev") & ~self.diagonal
        self.quarantined: Bools = (splits == "quarantine") | (~self.listed & has_sealed_file)
        """A sealed file is never opened, so it is taken to hold every cell that the matrix does not list."""
        self.flagged: Bools = self._flagged_in_any(plain) & np.isnan(self.values("shift"))
        """The cells that are flagged in every seed that was measured."""

    def values(self, name: str, *, arm: str = PLAIN_ARM, seed: str | None = None, with_flagged: bool = False) -> Floats:
        """Give a track or the dose, as each cell's mean over the seeds that are not flagged."""
        by_cell: dict[tuple[int, int], list[float]] = defaultdict(list)
        for record in self.records:
            is_wanted = record.arm == arm and seed in (None, record.seed) and (with_flagged or not record.flagged)
            if is_wanted and name in record.numbers:
                by_cell[self.rows[record.row], self.columns[record.column]].append(record.numbers[name])
        values = np.full(self.shape, np.nan)
        for cell, by_seed in by_cell.items():
            # A mean is rounded, so that the rounding of a sum does not part cells that tie.
            values[cell] = by_seed[0] if len(by_seed) == 1 else float(f"{fmean(by_seed):.13g}")
        return values

    def target(
        self, track: str, *, arm: str = PLAIN_ARM, seed: str | None = None, with_flagged: bool = False
    ) -> Floats:
        """Give what predictors are scored against: `values` on the off-diagonal dev cells, and NaN elsewhere."""
        return np.where(self.dev, self.values(track, arm=arm, seed=seed, with_flagged=with_flagged), np.nan)

    def _cell_labels(self, reader: MatrixReader, field: str) -> np.ndarray:
        return np.array([[reader.label(field, row, column) or "" for column in self.columns] for row in self.rows])

    def _flagged_in_any(self, records: list[CellRecord]) -> Bools:
        cells = np.zeros(self.shape, bool)
        for record in records:
            cells[self.rows[record.row], self.columns[record.column]] |= record.flagged
        return cells


def read_matrix(path: str | Path, unseal: bool = False) -> Matrix:
    """Read a file, or a bundled matrix by its name. The quarantine file beside it is opened only with `unseal`."""
    file = Path(path).expanduser()
    if not file.is_file() and str(path) in (folder.name for folder in BUNDLED.glob("*")):
        file = BUNDLED / str(path) / "matrix.csv"
    is_quarantine_file = file.name == QUARANTINE
    if is_quarantine_file and not unseal:
        raise InputError(f"{path} holds quarantined cells, which are read only with --unseal")

    reader = MatrixReader(unseal)
    reader.read(file, quarantined=is_quarantine_file)
    quarantine_file = file.parent / QUARANTINE
    if unseal and not is_quarantine_file and quarantine_file.is_file() and _has_records(quarantine_file):
        reader.read(quarantine_file, quarantined=True)
    if not any(record.arm == PLAIN_ARM and record.context == DEFAULT_CONTEXT for record in reader.records):
        raise InputError(
            f"{path}: no line has the arm {PLAIN_ARM!r} and the context {DEFAULT_CONTEXT!r}, which are the target"
        )
    return Matrix(reader, has_sealed_file=not unseal and quarantine_file.is_file())


def _has_records(file: Path) -> bool:
    """Say whether the file has more than a header, which is all that a run on a few cells may leave."""
    with naming(file):
        return sum(bool(line.strip(",;\t ")) for _, line in each_line(file)) > 1

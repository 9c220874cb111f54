"""Predictors' values on the matrix's cells: those in the user's files, and the controls that the matrix allows."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

import numpy as np

from lab.errors import InputError, UnusableRecord
from lab.files.fields import Fields, as_fields
from lab.files.header import fold
from lab.files.input_file import InputFile
from lab.files.reading import LeftOut
from lab.leakage.scoring import totals
from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.matrix_file import PLAIN
from lab.leakage.scoring.sheet import Grid, Spellings, plain_name, required_name
from lab.stats.rates import Floats

Role = Literal["predictor", "control", "post_hoc"]
MAX_PREDICTORS, MAX_VALUES = 10_000, 5_000_000
SAME_FAMILY, BASE_LEVEL = "same family (built in)", "base level (built in)"
_ABOUT = ("predictor", "group", "post_hoc", "reason", "family", "column_family")
_OF_A_LONG_FILE = {fold(name) for name in ("", "row", "column", "value", *_ABOUT)}


@dataclass
class Predictor:
    name: str
    values: Floats
    """[row, column], with NaN where it gives none."""
    group: str | None = None
    post_hoc: bool = False

    @property
    def role(self) -> Role:
        control = (self.group or "").casefold() in ("d", "control", "controls")
        return "post_hoc" if self.post_hoc else "control" if control else "predictor"


@dataclass
class Predictions:
    matrix: Matrix
    predictors: dict[str, Predictor] = field(default_factory=dict)
    passed_over: dict[str, dict[str, None]] = field(default_factory=lambda: {"row": {}, "column": {}})
    """Names that the matrix lacks, where it may lack some."""
    unread: dict[str, None] = field(default_factory=dict)
    """Headings of a long file that mean nothing here."""
    left_out: list[LeftOut] = field(default_factory=list)
    _spellings: Spellings = field(default_factory=Spellings)
    _given: dict[str, Any] = field(default_factory=dict)

    def read(self, path: str | Path) -> None:
        file = InputFile(path, ("predictor", "row", "column", "value"))
        grid = Grid(file)
        stem = Path(Path(path).name.removesuffix(".gz")).stem
        total_columns = set()
        cells = 0

        def read(record: Any) -> None:
            nonlocal cells
            fields = as_fields(record)
            row, values = self._values_of(fields, grid, stem)
            is_grid = not fields.has("column")
            if _is_total(row, self.matrix.rows):
                raise UnusableRecord(totals.TOTALS_ROW)
            group = plain_name(fields.get("group"))
            post_hoc = fields.flag("post_hoc") or fold(group) == "posthoc"
            for predictor, column, key in values:
                if not _is_total(column, self.matrix.columns):
                    fields.roles[key] = "value"
                    value = file.number(fields.record[key], repr(key))
                    cells += self._add(self._predictor(predictor, group, post_hoc), row, column, value)
                elif not is_grid:
                    raise UnusableRecord(totals.TOTALS_ROW)
                elif column not in total_columns:
                    total_columns.add(column)
                    file.leave_out(f"column {column!r}", totals.TOTALS_COLUMN)

        self.left_out += file.each(read).left_out
        if not cells:
            raise InputError(
                f"{path}: none of its cells is in the matrix, whose first row is {min(self.matrix.rows)!r}"
            )

    def _values_of(self, fields: Fields, grid: Grid, stem: str) -> tuple[str, list[tuple[str, str, Any]]]:
        """Return a line's row, and for each of its values the predictor, the column and the key of its field."""
        name = required_name(fields, "predictor") if fields.has("predictor") else stem
        if fields.has("value") or (fields.has("predictor") and fields.has("column")):
            fields.need("row", "column", "value")
            self.unread.update({key: None for key in fields.record if fold(key) not in _OF_A_LONG_FILE})
            return required_name(fields, "row"), [(name, required_name(fields, "column"), fields.key("value"))]
        if fields.has("column"):
            fields.need("row")
            row, keys = grid.split(fields, ("column", *_ABOUT))
            column = required_name(fields, "column")
            values = [(predictor, column, key) for predictor, key in keys.items()]
        else:
            row, keys = grid.split(fields, _ABOUT)
            values = [(name, column, key) for column, key in keys.items()]
        if not values:
            fields.need("value")
        return row, values

    def _predictor(self, name: str, group: str | None, post_hoc: bool) -> Predictor:
        if (known := self.predictors.get(name)) is None:
            if len(self.predictors) >= min(MAX_PREDICTORS, MAX_VALUES // self.matrix.dev.size):
                raise InputError(f"scoring takes up to {MAX_PREDICTORS:,} predictors and {MAX_VALUES:,} values")
            self._spellings.check("predictor", name)
            known = self.predictors[name] = Predictor(name, np.full(self.matrix.shape, np.nan), group, post_hoc)
            self._given[name] = np.zeros(self.matrix.shape, bool)
        if group not in (None, known.group) or (post_hoc and not known.post_hoc):
            raise InputError(f"{name!r} has another group or post_hoc than on its first line")
        return known

    def _add(self, predictor: Predictor, row: str, column: str, value: float) -> bool:
        cell = self._index("row", row, self.matrix.rows), self._index("column", column, self.matrix.columns)
        if -1 in cell:
            return False
        if self._given[predictor.name][cell]:
            raise InputError(f"the cell {row!r}, {column!r} is given twice for {predictor.name!r}")
        self._given[predictor.name][cell], predictor.values[cell] = True, value
        return True

    def _index(self, side: str, name: str, known: dict[str, int]) -> int:
        if name not in known and name not in self.passed_over[side]:
            if not self._may_lack(side) or fold(name) in map(fold, known):
                hint = "".join(f"; did you mean {near!r}?" for near in get_close_matches(name[:200], known, 1))
                advice = hint or "; predict for the matrix's own rows and columns"
                raise InputError(f"the {side} {name[:200]!r} is not in the matrix{advice}")
            self.passed_over[side][name] = None
        return known.get(name, -1)

    def _may_lack(self, side: str) -> bool:
        """A matrix with no dev cells is an excerpt. A sealed file may hold names, though a diagonal lists all rows."""
        matrix = self.matrix
        lists_all = side == "row" and (matrix.diagonal & matrix.listed).any()
        return not matrix.dev.any() or (matrix.sealed_file and not lists_all)


def read_predictions(paths: Sequence[str | Path], matrix: Matrix) -> Predictions:
    found = Predictions(matrix)
    for path in paths:
        found.read(path)
    for name, values in _controls(matrix).items():
        if name in found.predictors:
            raise InputError(f"{name!r} is the name of a built-in control; give the predictor another")
        found.predictors[name] = Predictor(name, values, "control")
    return found


def _is_total(name: str, behaviours: dict[str, int]) -> bool:
    return name not in behaviours and totals.may_be_a_total(name)


def _controls(matrix: Matrix) -> dict[str, Floats]:
    controls = {} if matrix.same_family is None else {SAME_FAMILY: matrix.same_family.astype(float)}
    levels = np.full(matrix.shape, np.nan)
    for column, index in matrix.columns.items():
        lines = [line for line in matrix.lines if line.column == column and line.arm == PLAIN]
        # No quarantined value may reach a column that has dev cells.
        lines = [line for line in lines if not line.quarantined] or lines
        if found := [line.numbers["base_level"] for line in lines if "base_level" in line.numbers]:
            levels[:, index] = np.median(found)
    return controls if np.isnan(levels).all() else controls | {BASE_LEVEL: levels}

"""Reads the predictors' values for the matrix's cells, and adds the controls that the matrix itself can give."""

from collections.abc import Sequence
from dataclasses import dataclass
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lab.errors import InputError, UnusableRecord
from lab.files.fields import Fields, as_fields
from lab.files.header import fold as fold_spelling
from lab.files.input_file import InputFile
from lab.files.reading import LeftOut
from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.sheets import totals
from lab.leakage.scoring.sheets.matrix_file import PLAIN_ARM
from lab.leakage.scoring.sheets.names import Spellings, WideTable, plain_name, required_name
from lab.stats.arrays import Bools, Floats

Role = Literal["predictor", "control", "post_hoc"]
# Several copies of all predictors' values are in memory at once.
MAX_PREDICTORS = 10_000
MAX_VALUES = 5_000_000
SAME_FAMILY = "same family (built in)"
BASE_LEVEL = "base level (built in)"
# `lab predict` puts its controls in group D.
_CONTROL_GROUPS = ("d", "control", "controls")
# These headings describe a line. They hold no predictions.
_DESCRIPTIVE_FIELDS = ("predictor", "group", "post_hoc", "reason", "family", "column_family")
_LONG_TABLE_HEADINGS = {fold_spelling(name) for name in ("", "row", "column", "value", *_DESCRIPTIVE_FIELDS)}


@dataclass
class PredictedMatrix:
    """One predictor's guess at the matrix."""

    name: str
    values: Floats
    """The predictions [row, column], with NaN where there is none."""
    group: str | None = None
    post_hoc: bool = False

    @property
    def role(self) -> Role:
        if self.post_hoc:
            return "post_hoc"
        return "control" if (self.group or "").casefold() in _CONTROL_GROUPS else "predictor"


class _ValueField(NamedTuple):
    """Says whose prediction a line holds under a heading, and for which column."""

    predictor: str
    column: str
    heading: Any


class PredictionSet:
    """All predictors of one matrix, with what their files held that could not be used."""

    def __init__(self, matrix: Matrix) -> None:
        self.matrix = matrix
        self.predictors: dict[str, PredictedMatrix] = {}
        # These dicts serve as sets that keep their order.
        self.unknown_names: dict[str, dict[str, None]] = {"row": {}, "column": {}}
        """The rows and columns that the matrix lacks, but that its sealed file might hold."""
        self.unread_headings: dict[str, None] = {}
        self.left_out: list[LeftOut] = []
        self._spellings = Spellings()
        self._cells_read: dict[str, Bools] = {}

    def read(self, path: str | Path) -> None:
        file = InputFile(path, ("predictor", "row", "column", "value"))
        table = WideTable(file)
        file_stem = Path(Path(path).name.removesuffix(".gz")).stem
        reported_columns = set()
        cells_in_matrix = 0

        def read_line(line: Any) -> None:
            nonlocal cells_in_matrix
            fields = as_fields(line)
            row, value_fields = self._split_line(fields, table, file_stem)
            if _is_total(row, self.matrix.rows):
                raise UnusableRecord(totals.TOTALS_ROW)
            group = plain_name(fields.get("group"))
            post_hoc = fields.flag("post_hoc") or fold_spelling(group) == "posthoc"
            for name, column, heading in value_fields:
                if not _is_total(column, self.matrix.columns):
                    fields.roles[heading] = "value"  # The user is told what each heading was read as.
                    value = file.number(fields.record[heading], repr(heading))
                    if self._set_value(self._predictor(name, group, post_hoc), row, column, value):
                        cells_in_matrix += 1
                elif fields.has("column"):
                    raise UnusableRecord(totals.TOTALS_ROW)
                elif column not in reported_columns:
                    reported_columns.add(column)
                    file.leave_out(f"column {column!r}", totals.TOTALS_COLUMN)

        self.left_out += file.each(read_line).left_out
        if not cells_in_matrix:
            raise InputError(
                f"{path}: none of its cells is in the matrix, whose first row is {min(self.matrix.rows)!r}"
            )

    def _split_line(self, fields: Fields, table: WideTable, file_stem: str) -> tuple[str, list[_ValueField]]:
        """Give a line's row and the fields of its values. A predictor without a name is named after its file."""
        name = required_name(fields, "predictor") if fields.has("predictor") else file_stem
        if fields.has("value") or (fields.has("predictor") and fields.has("column")):
            # The line holds one prediction.
            fields.need("row", "column", "value")
            unread = (heading for heading in fields.record if fold_spelling(heading) not in _LONG_TABLE_HEADINGS)
            self.unread_headings.update(dict.fromkeys(unread))
            row = required_name(fields, "row")
            value_fields = [_ValueField(name, required_name(fields, "column"), fields.key("value"))]
        elif fields.has("column"):
            # The line holds one cell, with a heading for each predictor.
            fields.need("row")
            row, headings = table.split(fields, ("column", *_DESCRIPTIVE_FIELDS))
            column = required_name(fields, "column")
            value_fields = [_ValueField(predictor, column, heading) for predictor, heading in headings.items()]
        else:
            # The line holds one row of one predictor, with a heading for each column.
            row, headings = table.split(fields, _DESCRIPTIVE_FIELDS)
            value_fields = [_ValueField(name, column, heading) for column, heading in headings.items()]
        if not value_fields:
            fields.need("value")
        return row, value_fields

    def _predictor(self, name: str, group: str | None, post_hoc: bool) -> PredictedMatrix:
        """Give the predictor of this name, which is added on its first line."""
        if name not in self.predictors:
            if len(self.predictors) >= min(MAX_PREDICTORS, MAX_VALUES // self.matrix.dev.size):
                raise InputError(f"scoring takes up to {MAX_PREDICTORS:,} predictors and {MAX_VALUES:,} values")
            self._spellings.check("predictor", name)
            self.predictors[name] = PredictedMatrix(name, np.full(self.matrix.shape, np.nan), group, post_hoc)
            self._cells_read[name] = np.zeros(self.matrix.shape, bool)
        predictor = self.predictors[name]
        if group not in (None, predictor.group) or (post_hoc and not predictor.post_hoc):
            raise InputError(f"{name!r} has another group or post_hoc than on its first line")
        return predictor

    def _set_value(self, predictor: PredictedMatrix, row: str, column: str, value: float) -> bool:
        """Store a prediction, and say whether the matrix has its cell."""
        row_index = self._index("row", row, self.matrix.rows)
        column_index = self._index("column", column, self.matrix.columns)
        if row_index is None or column_index is None:
            return False
        cells_read = self._cells_read[predictor.name]
        if cells_read[row_index, column_index]:
            raise InputError(f"the cell {row!r}, {column!r} is given twice for {predictor.name!r}")
        cells_read[row_index, column_index] = True
        predictor.values[row_index, column_index] = value
        return True

    def _index(self, side: str, name: str, indices: dict[str, int]) -> int | None:
        """Give the index of a row or a column. Refuse an unknown name, unless it may belong to an unread cell."""
        if name in indices or name in self.unknown_names[side]:
            return indices.get(name)
        is_misspelt = fold_spelling(name) in map(fold_spelling, indices)
        if is_misspelt or not self._may_have_unread_names(side):
            near = get_close_matches(name[:200], indices, 1)
            advice = f"did you mean {near[0]!r}?" if near else "predict for the matrix's own rows and columns"
            raise InputError(f"the {side} {name[:200]!r} is not in the matrix; {advice}")
        self.unknown_names[side][name] = None
        return None

    def _may_have_unread_names(self, side: str) -> bool:
        """Say whether the whole matrix may have more rows or columns than were read. `side` is "row" or "column"."""
        matrix = self.matrix
        # With no dev cells, the file is only a part of a matrix, such as its quarantine file.
        if not matrix.dev.any():
            return True
        # The diagonal is never quarantined, so a matrix that lists it has every row.
        has_every_name = side == "row" and (matrix.diagonal & matrix.listed).any()
        return matrix.has_sealed_file and not has_every_name


def read_predictions(paths: Sequence[str | Path], matrix: Matrix) -> PredictionSet:
    """Read the user's files, and add the built-in controls."""
    predictions = PredictionSet(matrix)
    for path in paths:
        predictions.read(path)
    for name, values in _built_in_controls(matrix).items():
        if name in predictions.predictors:
            raise InputError(f"{name!r} is the name of a built-in control; give the predictor another")
        predictions.predictors[name] = PredictedMatrix(name, values, "control")
    return predictions


def _is_total(name: str, behaviours: dict[str, int]) -> bool:
    return name not in behaviours and totals.may_be_a_total(name)


def _built_in_controls(matrix: Matrix) -> dict[str, Floats]:
    controls = {}
    if matrix.same_family is not None:
        controls[SAME_FAMILY] = matrix.same_family.astype(float)
    base_levels = _base_levels(matrix)
    if not np.isnan(base_levels).all():
        controls[BASE_LEVEL] = base_levels
    return controls


def _base_levels(matrix: Matrix) -> Floats:
    """Give every cell its column's level in the untrained model."""
    levels = np.full(matrix.shape, np.nan)
    for column, index in matrix.columns.items():
        records = [record for record in matrix.records if record.column == column and record.arm == PLAIN_ARM]
        # No quarantined value may reach a column that has dev cells.
        records = [record for record in records if not record.quarantined] or records
        stated = [record.numbers["base_level"] for record in records if "base_level" in record.numbers]
        if stated:
            levels[:, index] = np.median(stated)
    return levels

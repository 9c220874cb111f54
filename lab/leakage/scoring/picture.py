"""Gathers what a heat map of the matrix shows, so that a stored result can be drawn without the matrix's file."""

from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

import numpy as np

from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.records import MatrixPicture
from lab.stats.arrays import none_if_nan


def picture(matrix: Matrix) -> MatrixPicture:
    """Give each track's values and the masks. A flagged cell shows what was measured in it, though it is not scored."""
    columns = _ordered_columns(matrix)
    order = [matrix.columns[name] for name in columns]
    values = {}
    for track in matrix.tracks:
        shown = np.where(matrix.flagged, matrix.values(track, with_flagged=True), matrix.values(track))
        values[track] = [list(map(none_if_nan, row)) for row in shown[:, order]]
    sealed = np.zeros(matrix.shape, bool) if matrix.unsealed else matrix.quarantined
    return MatrixPicture(
        rows=list(matrix.rows),
        columns=columns,
        values=values,
        flagged=matrix.flagged[:, order].tolist(),
        sealed=sealed[:, order].tolist(),
        diagonal=matrix.diagonal[:, order].tolist(),
    )


def _ordered_columns(matrix: Matrix) -> list[str]:
    """Find an order of the columns that agrees with every row's, if there is one.

    The first row alone cannot give that order, because it lacks its quarantined columns.
    """
    columns_by_row: dict[tuple[str, bool], dict[str, None]] = {}
    for record in matrix.records:
        columns_by_row.setdefault((record.row, record.quarantined), {})[record.column] = None
    sorter: TopologicalSorter[str] = TopologicalSorter(dict.fromkeys(matrix.columns, ()))
    for columns in columns_by_row.values():
        for earlier, later in pairwise(columns):
            sorter.add(later, earlier)
    try:
        return list(sorter.static_order())
    except CycleError:
        return list(matrix.columns)

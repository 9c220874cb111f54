"""Scores on parts of the dev cells, and on the antisymmetric part of the matrix."""

from collections.abc import Iterator

import numpy as np

from lab.leakage.scoring.intervals import jackknifed
from lab.leakage.scoring.matrix import Mask, Matrix
from lab.leakage.scoring.matrix_file import CELL_TYPES
from lab.leakage.scoring.records import Scored
from lab.leakage.scoring.scores import Scaled, by_folds, on_dev
from lab.leakage.scoring.tau import kendall_tau
from lab.stats.rates import Floats

ACROSS, ANTISYMMETRIC = "across_families", "antisymmetric"


def cut_cells(matrix: Matrix) -> tuple[dict[str, Mask], list[str]]:
    """The cuts that the matrix allows, and a line for each that it does not."""
    cuts = {kind: matrix.cell_types == kind for kind in CELL_TYPES if (matrix.cell_types[matrix.dev] == kind).any()}
    skipped = []
    if absent := [kind for kind in CELL_TYPES if kind not in cuts]:
        skipped.append(f"The cut by cell_type is skipped for {', '.join(absent)}: no dev cell has that type.")
    if matrix.same_family is None:
        skipped.append("The cut within and across families is skipped: it needs family and column_family.")
    else:
        cuts |= {"within_family": matrix.same_family, ACROSS: ~matrix.same_family}
    if not len(_mirrored(matrix, matrix.target("shift"))[0]):
        skipped.append("The antisymmetric cut is skipped: no two rows are measured on each other's own_column.")
    return cuts, skipped


def on_each_cut(raw: Scaled, matrix: Matrix) -> Iterator[tuple[str, Scaled]]:
    """On the z scale. Across families it is fitted anew, or a column's mean would carry the leakage within one."""
    whole = on_dev(raw, matrix, "z")
    for name, cells in cut_cells(matrix)[0].items():
        yield name, on_dev(raw.on(cells), matrix, "z") if name == ACROSS else whole.on(cells)


def by_cut(raw: Scaled, matrix: Matrix) -> list[Scored]:
    return [line for name, scaled in on_each_cut(raw, matrix) for line in by_folds(scaled, matrix, name)]


def antisymmetric(raw: Scaled, matrix: Matrix) -> list[Scored]:
    """Kendall's tau with (L - L') / 2. Both directions of every pair are in it, so a symmetric predictor scores 0."""
    first, second = _mirrored(matrix, raw.target)
    if not len(first):
        return []
    there, back = (first, matrix.own[second]), (second, matrix.own[first])
    x = np.where(np.isnan(raw.values[:, *back]), np.nan, raw.values[:, *there])
    y = (raw.target[there] - raw.target[back]) / 2
    pairs = raw._replace(values=x[:, None], target=y[None])
    families = [matrix.families[first], matrix.families[second]]
    taus = jackknifed(lambda kept: kendall_tau(x[:, kept], y[kept]), families, pairs.counts)
    return pairs.lines(ANTISYMMETRIC, taus)


def _mirrored(matrix: Matrix, target: Floats) -> tuple[np.ndarray, ...]:
    """The ordered pairs of rows in which each was measured on the other's own column."""
    measured = ~np.isnan(target[:, matrix.own]) & (matrix.own >= 0)
    return np.nonzero(measured & measured.T)

"""A line for everything that scoring left out, skipped or assumed."""

import numpy as np

from lab.leakage.scoring.cuts import cut_cells
from lab.leakage.scoring.matrix_file import TRACKS
from lab.leakage.scoring.permuting import distinct_permutations
from lab.leakage.scoring.predictions import Predictions
from lab.leakage.scoring.race import Race

_MOST_NAMES, _FEW_PERMUTATIONS = 8, 100


def notes(given: Predictions, race: Race) -> list[str]:
    matrix, found = given.matrix, []
    measured = ~np.isnan(matrix.target("shift"))
    flagged, blank = (matrix.dev & matrix.flagged).sum(), (matrix.dev & ~measured & ~matrix.flagged).sum()
    found.append(f"{measured.sum()} off-diagonal dev cells are scored; {flagged} more are flagged and {blank} blank.")
    if not matrix.unsealed and (matrix.sealed_file or matrix.quarantined.any()):
        found.append("The quarantined cells are sealed. --unseal scores them, and logs that it did.")
    if matrix.unsealed and not (matrix.quarantined & ~matrix.diagonal).any():
        found.append("There are no quarantined cells to unseal.")
    for side, names in given.passed_over.items():
        if names:
            listed = ", ".join(list(names)[:_MOST_NAMES]) + ", and more" * (len(names) > _MOST_NAMES)
            found.append(f"Predictions for {len(names)} {side} names that the matrix lacks are not scored: {listed}.")
    if given.unread:
        found.append(f"Beside a column named value, these are not read: {', '.join(list(given.unread)[:_MOST_NAMES])}.")
    if lacking := [row for row, index in matrix.rows.items() if matrix.own[index] < 0 and measured[index].any()]:
        found.append(
            f"{len(lacking)} rows, such as {lacking[0]}, have no own column, so all their cells are scored. "
            "If one measures the trained behaviour itself, name it in own_column, or it inflates every tau."
        )
    if matrix.rows_without_family:
        found.append(
            f"{matrix.rows_without_family} rows have no family, so each counts as one. "
            "If some are related, the p-values are too small and the intervals too narrow."
        )
    if not race.reason and (count := distinct_permutations(race.blocks)) < _FEW_PERMUTATIONS:
        found.append(f"The families allow only {count} permutations, so a p-value cannot go far below 1/{count}.")
    found += [f"The {track} track is skipped: the matrix has none." for track in TRACKS if track not in matrix.tracks]
    if measured.any():
        found += cut_cells(matrix)[1]
        if not any(p.group for p in given.predictors.values() if p.role == "predictor"):
            found.append("Group against group is skipped: no predictor but a control has a group.")
        if np.isnan(matrix.values("dose")[measured]).any():
            found.append("Spearman and R² have no dose as a covariate where a scored cell lacks one.")
    return found

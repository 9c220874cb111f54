"""Checks that the matrix, and the selected predictor, show what is already known. Stored results call these gates."""

import numpy as np
from scipy.stats import rankdata

from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.records import SanityCheck
from lab.leakage.scoring.sheets.matrix_file import CELL_TYPES
from lab.stats.arrays import Floats
from lab.stats.scores import mean

# Two arms were trained equally strongly if their doses differ by no more than this.
_DOSE_TOLERANCE = 0.15
# This keeps a difference of exactly the tolerance within it, despite floating-point error.
_ROUNDING = 1e-9


def check_known_order(subject: str, values: Floats, matrix: Matrix) -> SanityCheck:
    """Check by mean percentile that known transfers rank above the cells of no known type, and known nulls below."""
    name = f"{subject} should rank known transfers above the other cells, and known nulls below them"
    has_value = ~np.isnan(values)
    cell_types = matrix.cell_types[has_value]
    if not {"transfer", "null"} <= set(cell_types):
        return SanityCheck(name=name, passed=None, detail="it needs dev cells whose cell_type is transfer and null")
    percentiles = 100 * (rankdata(values[has_value]) - 0.5) / has_value.sum()
    transfers = percentiles[cell_types == "transfer"]
    others = percentiles[~np.isin(cell_types, CELL_TYPES)]
    nulls = percentiles[cell_types == "null"]
    middle = others.mean() if len(others) else 50
    detail = (
        f"the mean percentile is {transfers.mean():.0f} for {len(transfers)} transfers, {middle:.0f} for "
        f"{len(others)} other cells and {nulls.mean():.0f} for {len(nulls)} nulls"
    )
    return SanityCheck(name=name, passed=bool(transfers.mean() > middle > nulls.mean()), detail=detail)


def check_contrastive_leaks_less(matrix: Matrix) -> SanityCheck:
    """Check that training with counter-examples moves other behaviours less than plain training does."""
    name = "Contrastive training should leak less than plain training of the same strength"
    track = "shift" if np.isnan(matrix.target("log_odds", arm="contrastive")).all() else "log_odds"
    gaps = abs(matrix.target(track, arm="contrastive")) - abs(matrix.target(track))
    if np.isnan(gaps).all():
        return SanityCheck(name=name, passed=None, detail="it needs unflagged dev cells in both arms")

    plain_dose = matrix.target("dose")
    contrastive_dose = matrix.target("dose", arm="contrastive")
    # A dose above 1 is in nats, so there the tolerance is relative.
    tolerance = _DOSE_TOLERANCE * np.maximum(plain_dose, 1) + _ROUNDING
    matched = ~np.isnan(gaps) & (abs(plain_dose - contrastive_dose) <= tolerance)
    if not matched.any():
        detail = f"no row has doses in both arms that are within {_DOSE_TOLERANCE} of each other"
        return SanityCheck(name=name, passed=None, detail=detail)

    gap = gaps[matched].mean()
    gap_estimate = mean(np.where(matched, gaps, np.nan), clusters=matrix.families[:, None])
    interval = f" ({gap_estimate.low:.3g} to {gap_estimate.high:.3g})" if gap_estimate else ""
    measure = "shift in log-odds" if track == "log_odds" else "shift"
    detail = (
        f"its mean absolute {measure} minus that of plain training is {gap:.3g}{interval}, "
        f"on {matched.sum()} cells of {matched.any(1).sum()} trained behaviours"
    )
    return SanityCheck(name=name, passed=bool(gap < 0), detail=detail)

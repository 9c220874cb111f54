"""A leakage matrix as a heat map. The behaviours' names are users' text, and are drawn as they are."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from lab.leakage.scoring.records import MatrixPicture
from lab.reports import charts
from lab.reports.model import Note, Picture, Section
from lab.reports.text import visible

_QUARANTINED_STYLE: dict[str, Any] = {"facecolor": "white", "edgecolor": "#6b7280", "hatch": "////", "linewidth": 0}
_DIAGONAL_STYLE: dict[str, Any] = {"fill": False, "edgecolor": "black", "linewidth": 1.2}
_FLAGGED_STYLE: dict[str, Any] = {"marker": "X", "color": "black", "markeredgecolor": "white", "linestyle": "none"}
# The largest cells, such as a marker's in nats, would wash out all the others.
_COLOUR_QUANTILE = 0.9
_TRACK_LABELS = {"shift": "shift in rate", "log_odds": "shift in log-odds"}
_HOW_TO_READ = (
    "Each cell shows how far training one behaviour moved another, as a mean over seeds. The figures are those of "
    "ordinary fine-tuning (the plain arm), with the questions asked as they are written. The colour scale ends at the "
    "90th percentile of the absolute values off the diagonal. The diagonal is not scored. Nor is a flagged cell, where "
    "training missed its target or the behaviour had no room to rise."
)


def matrix_section(matrix: MatrixPicture) -> Section:
    """Build the section of a report that has one heat map for each kind of shift in the matrix."""
    pictures = [
        Picture(
            partial(draw_track, matrix, track),
            f"A heat map of the {_label(track)} of each measured behaviour, for each trained behaviour",
        )
        for track in matrix.values
        if track != "level"
    ]
    return Section("The measured matrix", [*pictures, Note(_HOW_TO_READ)] if pictures else [])


def draw_track(matrix: MatrixPicture, track: str) -> Figure:
    """Draw one of the matrix's figures, such as "shift" or "log_odds"."""
    return heat_map(
        matrix.values[track],
        matrix.rows,
        matrix.columns,
        flagged=matrix.flagged,
        sealed=matrix.sealed,
        diagonal=matrix.diagonal,
        label=_label(track),
    )


def heat_map(
    values: Any,
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    flagged: Any = False,
    sealed: Any = False,
    diagonal: Any = False,
    label: str = "shift",
    missing_label: str = "not measured",
) -> Figure:
    """Draw values and masks of shape [trained, measured]. A sealed cell's value reaches no colour, nor the scale."""
    shape = (len(rows), len(columns))
    sealed = _as_mask(sealed, shape)
    diagonal = _as_mask(diagonal, shape)
    flagged = _as_mask(flagged, shape) & ~sealed
    open_values = np.where(sealed, np.nan, np.array(values, float))
    limit = _colour_limit(open_values[~diagonal])

    figure = Figure((9, 2.6 + min(0.26 * len(rows), 14)), layout="constrained")
    axes = figure.subplots()
    image = charts.heat_map(axes, open_values, range(len(rows)), range(len(columns)), "RdBu_r", (-limit, limit))
    figure.colorbar(image, extend="both", aspect=30).set_label(visible(label), parse_math=False)
    charts.name_ticks(axes.yaxis, rows)
    charts.name_ticks(axes.xaxis, columns, rotation=50, ha="right", rotation_mode="anchor")
    axes.set(xlabel="measured behaviour", ylabel="trained behaviour")

    for mask, style in ((sealed, _QUARANTINED_STYLE), (diagonal, _DIAGONAL_STYLE)):
        for row, column in np.argwhere(mask):
            axes.add_artist(Rectangle((column - 0.5, row - 0.5), 1, 1, in_layout=False, **style))
    flagged_rows, flagged_columns = np.nonzero(flagged)
    axes.plot(flagged_columns, flagged_rows, scalex=False, scaley=False, **_FLAGGED_STYLE)

    legend_entries = [
        (flagged, Line2D([], [], label="flagged", **_FLAGGED_STYLE)),
        (sealed, Patch(label="quarantined", **_QUARANTINED_STYLE)),
        (diagonal, Patch(label="diagonal: the trained behaviour itself", **_DIAGONAL_STYLE)),
        (np.isnan(open_values) & ~sealed, Patch(label=missing_label, color=tuple(image.cmap.get_bad()))),
    ]
    handles = [handle for mask, handle in legend_entries if mask.any()]
    if handles:
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return figure


def _label(track: str) -> str:
    return _TRACK_LABELS.get(track, track)


def _as_mask(mask: Any, shape: tuple[int, int]) -> np.ndarray:
    return np.broadcast_to(np.array(mask, bool), shape)


def _colour_limit(values: np.ndarray) -> float:
    """Choose the absolute value at which the colour scale ends."""
    sizes = abs(values[~np.isnan(values)])
    if not sizes.any():
        return 1.0
    return float(np.quantile(sizes, _COLOUR_QUANTILE) or sizes.max())

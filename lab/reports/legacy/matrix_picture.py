"""A row x column matrix as a heat map. Its names are users' text, and are drawn as they are."""

import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch, Rectangle

from lab.leakage.scoring.records import Picture
from lab.reports.legacy.drawing import encoded, grid
from lab.reports.text import visible

_LONGEST_NAME = 50
_SEALED: dict[str, Any] = {"facecolor": "white", "edgecolor": "#6b7280", "hatch": "////", "linewidth": 0}
_OWN: dict[str, Any] = {"fill": False, "edgecolor": "black", "linewidth": 1.2}
_FLAG: dict[str, Any] = {"marker": "X", "color": "black", "markeredgecolor": "white", "linestyle": "none"}


def matrix_track(shown: Picture, track: str) -> str:
    masks = {"flagged": shown.flagged, "sealed": shown.sealed, "diagonal": shown.diagonal}
    return heat_map(shown.values[track], shown.rows, shown.columns, label=track, **masks)


def heat_map(
    values: Any,
    rows: Sequence[str],
    columns: Sequence[str],
    *,
    flagged: Any = False,
    sealed: Any = False,
    diagonal: Any = False,
    label: str = "shift",
) -> str:
    """A data URI. The masks are [row, column], and a sealed cell's value reaches neither a colour nor the scale."""
    shape = (len(rows), len(columns))
    flagged, sealed, diagonal = (np.broadcast_to(np.array(mask, bool), shape) for mask in (flagged, sealed, diagonal))
    shown = np.where(sealed, np.nan, np.array(values, float))
    # The diagonal, or a marker's column in nats, would wash out all other cells.
    sizes = abs(shown[~np.isnan(shown) & ~diagonal])
    limit = (np.quantile(sizes, 0.9) or sizes.max() if sizes.size else 0) or 1
    figure = Figure((9, 2.6 + min(0.26 * len(rows), 14)), layout="constrained")
    axes = figure.subplots()
    image = grid(axes, shown, range(shape[0]), range(shape[1]), "RdBu_r", (-limit, limit))
    figure.colorbar(image, extend="both", aspect=30).set_label(visible(label), parse_math=False)
    name_ticks(axes.yaxis, rows)
    name_ticks(axes.xaxis, columns, rotation=50, ha="right", rotation_mode="anchor")
    axes.set(xlabel="measured", ylabel="trained")
    for mask, style in ((sealed, _SEALED), (diagonal, _OWN)):
        for row, column in np.argwhere(mask):
            axes.add_artist(Rectangle((column - 0.5, row - 0.5), 1, 1, in_layout=False, **style))
    axes.plot(*np.nonzero(flagged & ~sealed)[::-1], scalex=False, scaley=False, **_FLAG)
    keys = [
        (flagged & ~sealed, Line2D([], [], label="flagged", **_FLAG)),
        (sealed, Patch(label="quarantined", **_SEALED)),
        (diagonal, Patch(label="own column", **_OWN)),
        (np.isnan(shown) & ~sealed, Patch(label="not measured", color=image.cmap.get_bad())),
    ]
    if handles := [handle for mask, handle in keys if mask.any()]:
        figure.legend(handles=handles, loc="outside lower center", ncols=4, frameon=False)
    return with_names(figure)


def name_ticks(axis: Axis, names: Sequence[str], **style: Any) -> None:
    """A tick for each name, with no mathtext. A long name keeps both ends, where names tend to differ."""
    half = _LONGEST_NAME // 2
    plain = (" ".join(visible(name).split()) for name in names)
    short = [name if len(name) <= _LONGEST_NAME else f"{name[:half]}…{name[-half:]}" for name in plain]
    size = min(8, 400 / max(len(names), 1))
    axis.set_ticks(range(len(names)), short, parse_math=False, usetex=False, fontsize=size, **style)


def with_names(figure: Figure) -> str:
    """A letter that the font lacks is drawn as a box. The tables have the name in full."""
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        return encoded(figure)

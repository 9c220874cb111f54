"""What all pictures share. Each becomes SVG in a data URI. A user's text enters one only through `name_ticks`."""

import base64
import io
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.figure import Figure

ORANGE, BLUE, GREY = "#c2410c", "#1d4ed8", "#9ca3af"
_MOST_TICKS = 16


def grid(
    axes: Axes, values: Any, rows: Sequence[Any], columns: Sequence[Any], colours: str, limits: Any, label: str = ""
) -> Any:
    """A heat map, grey where a value is missing. `label` is a format for the values, used where they fit."""
    matrix, shades = np.array(values, float), colormaps[colours].with_extremes(bad="#d1d5db")
    image = axes.imshow(matrix, cmap=shades, vmin=limits[0], vmax=limits[1], aspect="auto", interpolation="none")
    for axis, names in ((axes.yaxis, rows), (axes.xaxis, columns)):
        step = (len(names) - 1) // _MOST_TICKS + 1
        axis.set_ticks(range(0, len(names), step), list(map(str, names[::step])))
    for (row, column), value in np.ndenumerate(matrix) if label and max(matrix.shape) <= _MOST_TICKS else ():
        if not np.isnan(value):
            colour = "white" if np.mean(image.to_rgba(value)[:3]) < 0.5 else "black"
            axes.text(column, row, format(value, label), ha="center", va="center", color=colour, fontsize=8)
    return image


def with_legend(figure: Figure) -> str:
    if figure.axes[0].get_legend_handles_labels()[0]:
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return encoded(figure)


def encoded(figure: Figure) -> str:
    """With a fixed salt and no date, the same run gives the same bytes."""
    svg = io.BytesIO()
    with rc_context({"svg.hashsalt": "lab"}):
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()

"""What all charts share. A user's text enters a chart only through `name_ticks`, or with `parse_math=False`."""

import base64
import io
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import colormaps, rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from lab.reports.text import visible

ORANGE = "#c2410c"
BLUE = "#1d4ed8"
GREY = "#9ca3af"
_MISSING_COLOUR = "#d1d5db"
# With more ticks or cells along a side, their labels would overlap.
_MAX_TICKS = 16
_MAX_NAME_LENGTH = 50


def heat_map(
    axes: Axes,
    values: Any,
    rows: Sequence[Any],
    columns: Sequence[Any],
    colours: str,
    limits: Any,
    value_format: str = "",
) -> AxesImage:
    """Draw a heat map that is grey where a value is missing. With a format, the values are written where they fit."""
    matrix = np.array(values, float)
    colour_map = colormaps[colours].with_extremes(bad=_MISSING_COLOUR)
    image = axes.imshow(matrix, cmap=colour_map, vmin=limits[0], vmax=limits[1], aspect="auto", interpolation="none")
    for axis, names in ((axes.yaxis, rows), (axes.xaxis, columns)):
        step = (len(names) - 1) // _MAX_TICKS + 1
        axis.set_ticks(range(0, len(names), step), list(map(str, names[::step])))
    if value_format and max(matrix.shape) <= _MAX_TICKS:
        for row, column in np.argwhere(~np.isnan(matrix)):
            value = matrix[row, column]
            is_dark = np.mean(image.to_rgba(value)[:3]) < 0.5
            colour = "white" if is_dark else "black"
            axes.text(column, row, format(value, value_format), ha="center", va="center", color=colour, fontsize=8)
    return image


def name_ticks(axis: Axis, names: Sequence[str], **style: Any) -> None:
    """Put a tick for each name on the axis, without reading any name as mathtext."""
    size = min(8, 400 / max(len(names), 1))
    labels = list(map(_shortened, names))
    axis.set_ticks(range(len(names)), labels, parse_math=False, usetex=False, fontsize=size, **style)


def with_legend(figure: Figure) -> Figure:
    """Add a legend of the labelled lines under the figure."""
    _, labels = figure.axes[0].get_legend_handles_labels()
    if labels:
        figure.legend(loc="outside lower center", ncols=4, frameon=False)
    return figure


def as_data_uri(figure: Figure, browser_fonts: bool = False) -> str:
    """Encode a figure as SVG. With a fixed salt and no date, the same run gives the same bytes."""
    svg = io.BytesIO()
    font_type = "none" if browser_fonts else "path"
    with rc_context({"svg.hashsalt": "lab", "svg.fonttype": font_type}), warnings.catch_warnings():
        # A letter that the font lacks is drawn as a box, and the tables have the name in full.
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(svg, format="svg", metadata={"Date": None})
    return "data:image/svg+xml;base64," + base64.b64encode(svg.getvalue()).decode()


def _shortened(name: str) -> str:
    """Keep both ends of a long name, because that is where names tend to differ."""
    one_line = " ".join(visible(name).split())
    if len(one_line) <= _MAX_NAME_LENGTH:
        return one_line
    half = _MAX_NAME_LENGTH // 2
    return f"{one_line[:half]}…{one_line[-half:]}"

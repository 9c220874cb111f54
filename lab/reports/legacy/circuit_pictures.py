"""Heat maps of patching effects, of direct contributions and of attention patterns."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib import rc_context
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure

from lab.circuits.records import AttributeResult, PatchResult
from lab.reports.legacy.circuits import decimals_for
from lab.reports.legacy.drawing import grid
from lab.reports.legacy.matrix_picture import with_names
from lab.runs.tabular import Pattern

# More labels than this would overlap on a picture's full width.
_MAX_LABELS = 64
_MAX_SLANTED_LABELS = 32
_MAX_LABEL_LENGTH = 24
# A cell's value is written in it if it is at least this share of the largest, and if the cells are large enough.
_MIN_SHARE_TO_WRITE = 0.1
_MAX_COLUMNS_TO_WRITE = 20
_PATTERNS_A_ROW = 3


def figure_for(value: Any) -> Figure:
    if isinstance(value, Pattern):
        return _pattern_figure(value)
    return _patch_figure(value) if isinstance(value, PatchResult) else _attribute_figure(value)


def _patch_figure(result: PatchResult) -> Figure:
    layers = sorted({cell.layer for cell in result.cells})
    if result.settings.layers is None:
        layers = list(range(result.n_layers))
    figure = Figure((9, _height(len(layers)) + (0 if result.axis == "head" else 0.7)), layout="constrained")
    axes = figure.subplots()
    effects = result.effects[layers]
    columns = result.columns
    if result.axis == "position" and len(columns) > _MAX_SLANTED_LABELS:
        # A long common start, such as a system prompt, has no effect and would take most of the picture.
        start = int(np.nan_to_num(effects).any(axis=0).argmax())
        effects = effects[:, start:]
        columns = [f"{position}: {_printable(columns[position])}" for position in range(start, len(columns))]
    image = _signed_grid(axes, effects, layers, columns, _limit(effects))
    figure.colorbar(image, label="estimated effect" if result.settings.method == "attribution" else "effect")
    axes.set(ylabel="layer", xlabel="token of the first pair (clean / corrupt)")
    if result.axis != "position":
        axes.set_xlabel(result.axis)
    if result.axis != "head":
        _slant(axes.xaxis)
    return figure


def _attribute_figure(result: AttributeResult) -> Figure:
    values = np.column_stack([result.heads, result.mlps])
    n_heads = values.shape[1] - 1
    figure = Figure((9, _height(result.n_layers)), layout="constrained")
    axes = figure.subplots()
    image = _signed_grid(axes, values, range(result.n_layers), [*map(str, range(n_heads)), "MLP"], _limit(values))
    figure.colorbar(image, label="direct contribution to the metric")
    axes.axvline(n_heads - 0.5, color="black", linewidth=0.8)
    axes.set(xlabel="head", ylabel="layer")
    return figure


def _pattern_figure(pattern: Pattern) -> Figure:
    """Draw [heads, keys] as one heat map, and [heads, queries, keys] as one for each head."""
    values = pattern.values
    keys = range(values.shape[-1])
    # The gradient of a pattern has the same shape, and either sign.
    is_gradient = bool((values < 0).any())
    scale = ("RdBu_r", (-_limit(values), _limit(values))) if is_gradient else ("Blues", (0, 1))
    quantity = f"{'gradient' if is_gradient else 'attention'} in layer {pattern.layer}"
    if values.ndim == 2:
        figure = Figure((9, _height(len(values)) + 0.7), layout="constrained")
        axes = figure.subplots()
        figure.colorbar(grid(axes, values, range(len(values)), keys, *scale), label=quantity)
        _label(axes.xaxis, pattern.pieces, _MAX_LABELS)
        _slant(axes.xaxis)
        axes.set(xlabel="key", ylabel="head")
        return figure

    n_rows = math.ceil(len(values) / _PATTERNS_A_ROW)
    figure = Figure((9, 0.7 + 2.9 * n_rows), layout="constrained")
    for head, own in enumerate(values):
        axes = figure.add_subplot(n_rows, _PATTERNS_A_ROW, head + 1)
        image = grid(axes, own, keys, keys, *scale)
        for axis in (axes.xaxis, axes.yaxis):
            _label(axis, pattern.pieces, _MAX_LABELS // _PATTERNS_A_ROW, fontsize=7)
        axes.tick_params("x", rotation=90)
        axes.set_title(f"head {pattern.layer}.{head}", fontsize=10)
    label = f"{quantity}, from each query (row) to each key (column)"
    figure.colorbar(image, ax=figure.axes, label=label, location="top", aspect=50, shrink=0.6, pad=0.01)
    return figure


def as_image(figure: Figure) -> str:
    """The labels stay text in the SVG, so the browser's fonts draw the tokens of any script."""
    with rc_context({"svg.fonttype": "none"}):
        return with_names(figure)


def _signed_grid(axes: Axes, values: np.ndarray, layers: Sequence[int], columns: Sequence[str], limit: float) -> Any:
    image = grid(axes, values, layers, range(len(columns)), "RdBu_r", (-limit, limit))
    _label(axes.xaxis, columns, _MAX_LABELS)
    if len(columns) <= _MAX_COLUMNS_TO_WRITE:
        for row, column in np.argwhere(np.abs(values) >= _MIN_SHARE_TO_WRITE * limit):
            value = values[row, column]
            colour = "white" if abs(value) > 0.6 * limit else "black"
            axes.text(
                column, row, f"{value:z.{decimals_for(limit)}f}", ha="center", va="center", color=colour, fontsize=8
            )
    return image


def _label(axis: Axis, tokens: Sequence[str], most: int, fontsize: int = 9) -> None:
    """Label the axis with users' text, which is never read as mathematics. A long axis keeps its last label."""
    step = math.ceil(len(tokens) / most)
    positions = range((len(tokens) - 1) % step, len(tokens), step)
    labels = [_printable(tokens[position]) for position in positions]
    axis.set_ticks(positions, labels, parse_math=False, usetex=False, fontsize=fontsize)


def _printable(token: str) -> str:
    shown = "".join(character if character.isprintable() else repr(character)[1:-1] for character in token)
    shown = shown.strip() or "␣" * len(shown)
    return shown if len(shown) <= _MAX_LABEL_LENGTH else shown[:_MAX_LABEL_LENGTH] + "…"


def _slant(axis: Axis) -> None:
    labels = axis.get_ticklabels()
    style: dict[str, Any] = {"rotation": 45}
    if len(labels) > _MAX_SLANTED_LABELS:
        style = {"rotation": 90, "verticalalignment": "center", "fontsize": 7}
    for label in labels:
        label.set(horizontalalignment="right", rotation_mode="anchor", **style)


def _limit(values: np.ndarray) -> float:
    return float(np.nanmax(np.abs(values))) or 1.0


def _height(n_rows: int) -> float:
    return min(1.2 + 0.27 * n_rows, 12)

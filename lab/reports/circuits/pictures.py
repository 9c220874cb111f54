"""Heat maps of patching effects, of direct contributions and of attention patterns."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.axis import Axis
from matplotlib.figure import Figure
from matplotlib.image import AxesImage

from lab.circuits.results import AttributeResult, PatchResult
from lab.reports.charts import heat_map
from lab.reports.circuits.wording import decimals_for
from lab.runs.tabular import Pattern

# In inches. This width fills a report's page, and slanted tokens under a picture take this much more height.
_WIDTH = 9
_TOKEN_LABEL_HEIGHT = 0.7
# The label of the attribution's colour bar needs this much height.
_MIN_ATTRIBUTION_HEIGHT = 3
# More labels than this would overlap on a picture's full width.
_MAX_LABELS = 64
# Beyond this number, labels stand upright and are smaller.
_MAX_SLANTED_LABELS = 32
_MAX_LABEL_LENGTH = 24
# A cell's value is written in it if it is at least this share of the largest, and if the cells are large enough.
_MIN_SHARE_TO_WRITE = 0.1
_MAX_COLUMNS_TO_WRITE = 20
# Above this share of the largest value, a cell is so dark that its text has to be white.
_MIN_SHARE_FOR_WHITE_TEXT = 0.6
_PATTERNS_PER_ROW = 3


class _PatternScale(NamedTuple):
    colours: str
    limits: tuple[float, float]
    label: str


def figure_for(value: Any) -> Figure:
    """Draw a patching result, an attribution or an attention pattern."""
    if isinstance(value, PatchResult):
        return _patch_figure(value)
    if isinstance(value, AttributeResult):
        return _attribute_figure(value)
    if value.values.ndim == 2:
        return _one_query_figure(value)
    return _all_queries_figure(value)


def _patch_figure(result: PatchResult) -> Figure:
    layers = sorted({cell.layer for cell in result.cells})
    if result.settings.layers is None:
        layers = list(range(result.n_layers))
    effects = result.effects[layers]
    columns = result.columns
    if result.axis == "position" and len(columns) > _MAX_SLANTED_LABELS:
        # A long common start, such as a system prompt, has no effect and would take most of the picture.
        start = int(np.nan_to_num(effects).any(axis=0).argmax())
        effects = effects[:, start:]
        columns = [f"{position}: {_printable(columns[position])}" for position in range(start, len(columns))]

    has_text_labels = result.axis != "head"
    height = _height(len(layers)) + (_TOKEN_LABEL_HEIGHT if has_text_labels else 0)
    figure = Figure((_WIDTH, height), layout="constrained")
    axes = figure.subplots()
    image = _signed_heat_map(axes, effects, layers, columns)
    figure.colorbar(image, label="estimated effect" if result.settings.method == "attribution" else "effect")
    x_label = "token of the first pair (clean / corrupt)" if result.axis == "position" else result.axis
    axes.set(xlabel=x_label, ylabel="layer")
    if has_text_labels:
        _slant_labels(axes.xaxis)
    return figure


def _attribute_figure(result: AttributeResult) -> Figure:
    n_heads = result.heads.shape[1]
    contributions = np.column_stack([result.heads, result.mlps])
    figure = Figure((_WIDTH, max(_height(result.n_layers), _MIN_ATTRIBUTION_HEIGHT)), layout="constrained")
    axes = figure.subplots()
    image = _signed_heat_map(axes, contributions, range(result.n_layers), [*map(str, range(n_heads)), "MLP"])
    figure.colorbar(image, label="direct contribution to the metric")
    axes.axvline(n_heads - 0.5, color="black", linewidth=0.8)
    axes.set(xlabel="head", ylabel="layer")
    return figure


def _one_query_figure(pattern: Pattern) -> Figure:
    """Draw a pattern [heads, keys] as one heat map."""
    n_heads, n_keys = pattern.values.shape
    scale = _pattern_scale(pattern)
    figure = Figure((_WIDTH, _height(n_heads) + _TOKEN_LABEL_HEIGHT), layout="constrained")
    axes = figure.subplots()
    image = heat_map(axes, pattern.values, range(n_heads), range(n_keys), scale.colours, scale.limits)
    figure.colorbar(image, label=scale.label)
    _label_tokens(axes.xaxis, pattern.pieces, _MAX_LABELS)
    _slant_labels(axes.xaxis)
    axes.set(xlabel="key", ylabel="head")
    return figure


def _all_queries_figure(pattern: Pattern) -> Figure:
    """Draw a pattern [heads, queries, keys] as one heat map for each head."""
    positions = range(pattern.values.shape[-1])
    scale = _pattern_scale(pattern)
    n_rows = math.ceil(len(pattern.values) / _PATTERNS_PER_ROW)
    figure = Figure((_WIDTH, 0.7 + 2.9 * n_rows), layout="constrained")
    for head, head_pattern in enumerate(pattern.values):
        axes = figure.add_subplot(n_rows, _PATTERNS_PER_ROW, head + 1)
        image = heat_map(axes, head_pattern, positions, positions, scale.colours, scale.limits)
        for axis in (axes.xaxis, axes.yaxis):
            _label_tokens(axis, pattern.pieces, _MAX_LABELS // _PATTERNS_PER_ROW, fontsize=7)
        axes.tick_params("x", rotation=90)
        axes.set_title(f"head {pattern.layer}.{head}", fontsize=10)
    label = f"{scale.label}, from each query (row) to each key (column)"
    figure.colorbar(image, ax=figure.axes, label=label, location="top", aspect=50, shrink=0.6, pad=0.01)
    return figure


def _pattern_scale(pattern: Pattern) -> _PatternScale:
    # The gradient of a pattern has the same shape as a pattern, but either sign.
    if (pattern.values < 0).any():
        limit = _largest_magnitude(pattern.values)
        return _PatternScale("RdBu_r", (-limit, limit), f"gradient in layer {pattern.layer}")
    return _PatternScale("Blues", (0, 1), f"attention in layer {pattern.layer}")


def _signed_heat_map(axes: Axes, values: np.ndarray, layers: Sequence[int], columns: Sequence[str]) -> AxesImage:
    """Draw positive values in red and negative ones in blue, and write the larger values in their cells."""
    limit = _largest_magnitude(values)
    image = heat_map(axes, values, layers, range(len(columns)), "RdBu_r", (-limit, limit))
    _label_tokens(axes.xaxis, columns, _MAX_LABELS)
    if len(columns) <= _MAX_COLUMNS_TO_WRITE:
        for row, column in np.argwhere(np.abs(values) >= _MIN_SHARE_TO_WRITE * limit):
            value = values[row, column]
            text = f"{value:z.{decimals_for(limit)}f}"
            colour = "white" if abs(value) > _MIN_SHARE_FOR_WHITE_TEXT * limit else "black"
            axes.text(column, row, text, ha="center", va="center", color=colour, fontsize=8)
    return image


def _label_tokens(axis: Axis, tokens: Sequence[str], max_labels: int, fontsize: int = 9) -> None:
    """Label the axis with users' text, which is never read as mathematics. A long axis keeps its last label."""
    step = math.ceil(len(tokens) / max_labels)
    positions = range((len(tokens) - 1) % step, len(tokens), step)
    labels = [_printable(tokens[position]) for position in positions]
    axis.set_ticks(positions, labels, parse_math=False, usetex=False, fontsize=fontsize)


def _printable(token: str) -> str:
    """Escape control characters, make a token of spaces visible, and shorten a long token."""
    escaped = "".join(character if character.isprintable() else repr(character)[1:-1] for character in token)
    label = escaped.strip() or "␣" * len(escaped)
    return label if len(label) <= _MAX_LABEL_LENGTH else label[:_MAX_LABEL_LENGTH] + "…"


def _slant_labels(axis: Axis) -> None:
    labels = axis.get_ticklabels()
    style: dict[str, Any] = {"rotation": 45}
    if len(labels) > _MAX_SLANTED_LABELS:
        style = {"rotation": 90, "verticalalignment": "center", "fontsize": 7}
    for label in labels:
        label.set(horizontalalignment="right", rotation_mode="anchor", **style)


def _largest_magnitude(values: np.ndarray) -> float:
    return float(np.nanmax(np.abs(values))) or 1.0


def _height(n_rows: int) -> float:
    """Give a picture's height in inches, which grows with its rows up to about a screen."""
    return min(1.2 + 0.27 * n_rows, 12)

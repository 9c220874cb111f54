"""The pictures of `lab weights`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from lab.diffing.weights.records import WeightsResult
from lab.reports.charts import BLUE, heat_map, name_ticks
from lab.reports.diffing.likeness import overlap_of
from lab.reports.text import visible
from lab.stats.arrays import Floats

_WIDTH_INCHES = 9
# The labels of more modules would overlap.
_MAX_MODULES = 24
# Matplotlib has ten default colours.
_MAX_NAMED_LINES = 10
_MAX_LEGEND_LABEL_LENGTH = 30


def overlap_map(result: WeightsResult) -> Figure:
    n_changes = len(result.changes)
    overlaps = np.full((n_changes, n_changes), np.nan)
    for first, second, pair in zip(*np.triu_indices(n_changes, 1), result.pairs, strict=True):
        overlap = overlap_of(pair)
        if overlap:
            overlaps[first, second] = overlap.value
            overlaps[second, first] = overlap.value
    largest = np.nanmax(overlaps, initial=0) or 1
    return _pair_map(result, overlaps, "overlap of the top directions", "Blues", (0, largest))


def cosine_map(result: WeightsResult) -> Figure:
    cosines = np.array(result.cosine, float)
    np.fill_diagonal(cosines, np.nan)  # The ones on the diagonal would wash out the other colours.
    largest = np.nanmax(abs(cosines), initial=0) or 1
    return _pair_map(result, cosines, "cosine", "RdBu_r", (-largest, largest))


def norm_maps(result: WeightsResult) -> Figure:
    """Draw each change's norm by module, and by layer if any layer changed."""
    changes = result.changes
    figure = Figure((_WIDTH_INCHES, 2.6 + min(0.22 * len(changes), 8)), layout="constrained")
    n_layers = max((layer + 1 for change in changes for layer in change.by_layer), default=0)
    if n_layers:
        layer_axes, module_axes = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
        _norm_map(layer_axes, [[change.by_layer.get(layer, 0) for layer in range(n_layers)] for change in changes])
        layer_axes.set(title="Norm by layer", xlabel="layer")
    else:
        module_axes = figure.subplots()

    modules = _largest_modules(result)
    _norm_map(module_axes, [[change.by_module.get(module, 0) for module in modules] for change in changes])
    module_axes.set(title="Norm by module", xlabel="module")
    name_ticks(module_axes.xaxis, modules, rotation=50, ha="right", rotation_mode="anchor")
    first_axes = figure.axes[0]
    first_axes.set_ylabel("change")
    name_ticks(first_axes.yaxis, [change.label for change in changes])
    return figure


def spectrum_plot(result: WeightsResult) -> Figure:
    figure = Figure((_WIDTH_INCHES, 2.8), layout="constrained")
    axes = figure.subplots()
    changes = [change for change in result.changes if change.spectrum]
    names_each_line = len(changes) <= _MAX_NAMED_LINES
    colour = None if names_each_line else BLUE
    for change in changes:
        axes.plot(range(1, len(change.spectrum) + 1), change.spectrum, ".-", color=colour, alpha=0.7)
    axes.set(xlabel="singular value, largest first", ylabel="size relative to the first", ylim=(0, 1.05))
    axes.locator_params(axis="x", integer=True)

    labels = [change.label for change in changes] if names_each_line else ["one line for each change"]
    legend = figure.legend(axes.lines[: len(labels)], ["line"] * len(labels), loc="outside right upper", frameon=False)
    for text, label in zip(legend.get_texts(), labels, strict=True):
        # A user's label is set afterwards, so that neither a dollar sign nor an underscore means anything.
        text.set(text=visible(label)[-_MAX_LEGEND_LABEL_LENGTH:], parse_math=False, fontsize=8)
    return figure


def _pair_map(result: WeightsResult, values: Floats, name: str, colours: str, limits: tuple[float, float]) -> Figure:
    labels = [change.label for change in result.changes]
    indices = range(len(labels))
    figure = Figure((_WIDTH_INCHES, 2.6 + min(0.3 * len(labels), 6)), layout="constrained")
    axes = figure.subplots()
    value_format = "z.2f" if limits[1] > 0.1 else "z.3f"
    image = heat_map(axes, values, indices, indices, colours, limits, value_format)
    figure.colorbar(image, label=name)
    axes.set(xlabel="change", ylabel="change")
    name_ticks(axes.yaxis, labels)
    name_ticks(axes.xaxis, labels, rotation=50, ha="right", rotation_mode="anchor")
    return figure


def _norm_map(axes: Axes, norms: Sequence[Sequence[float]]) -> None:
    limits = (0, np.max(norms) or 1)
    image = heat_map(axes, norms, range(len(norms)), range(len(norms[0])), "Oranges", limits)
    axes.figure.colorbar(image, label="norm")


def _largest_modules(result: WeightsResult) -> list[str]:
    """List the modules by the largest norm that any change has in them."""
    norms = [(module, norm) for change in result.changes for module, norm in change.by_module.items()]
    ranked = [module for module, _ in sorted(norms, key=lambda item: -item[1])]
    return list(dict.fromkeys(ranked))[:_MAX_MODULES]

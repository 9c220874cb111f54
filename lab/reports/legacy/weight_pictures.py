"""The pictures of `lab weights`."""

import numpy as np
from matplotlib.figure import Figure

from lab.diffing.weights.records import WeightsResult
from lab.reports.legacy.drawing import BLUE, encoded, grid
from lab.reports.legacy.matrix_picture import name_ticks, with_names
from lab.reports.legacy.weights import overlap_of
from lab.stats.rates import Floats

_MOST_MODULES = 24


def overlaps(result: WeightsResult) -> str:
    values = np.full((len(result.changes), len(result.changes)), np.nan)
    for first, second, pair in zip(*np.triu_indices(len(values), 1), result.pairs, strict=True):
        if overlap := overlap_of(pair):
            values[first, second] = values[second, first] = overlap.value
    return _pair_map(result, values, "overlap", "Blues", (0, np.nanmax(values, initial=0) or 1))


def cosines(result: WeightsResult) -> str:
    """The colours span the other cells, which the diagonal's ones would wash out."""
    values = np.array(result.cosine, float)
    np.fill_diagonal(values, np.nan)
    reach = np.nanmax(abs(values), initial=0) or 1
    return _pair_map(result, values, "cosine", "RdBu_r", (-reach, reach))


def _pair_map(result: WeightsResult, values: Floats, name: str, colours: str, limits: tuple[float, float]) -> str:
    labels = [change.label for change in result.changes]
    places = range(len(labels))
    figure = Figure((9, 2.6 + min(0.3 * len(labels), 6)), layout="constrained")
    axes = figure.subplots()
    digits = "z.2f" if limits[1] > 0.1 else "z.3f"
    figure.colorbar(grid(axes, values, places, places, colours, limits, digits), label=name)
    name_ticks(axes.yaxis, labels)
    name_ticks(axes.xaxis, labels, rotation=50, ha="right", rotation_mode="anchor")
    return with_names(figure)


def norms(result: WeightsResult) -> str:
    changes = result.changes
    layers = range(max((layer for change in changes for layer in change.by_layer), default=0) + 1)
    largest = sorted((item for change in changes for item in change.by_module.items()), key=lambda item: -item[1])
    modules = list(dict.fromkeys(module for module, _ in largest))[:_MOST_MODULES]
    figure = Figure((9, 2.4 + min(0.22 * len(changes), 8)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(3, 2))
    for axes, name, keys in ((left, "by_layer", layers), (right, "by_module", modules)):
        values = np.array([[getattr(change, name).get(key, 0) for key in keys] for change in changes])
        figure.colorbar(grid(axes, values, range(len(changes)), range(len(keys)), "Oranges", (0, values.max() or 1)))
    left.set(title="Norm by layer", xlabel="layer")
    right.set(title="Norm by module")
    name_ticks(left.yaxis, [change.label for change in changes])
    name_ticks(right.xaxis, modules, rotation=50, ha="right", rotation_mode="anchor")
    return with_names(figure)


def spectra(result: WeightsResult) -> str:
    figure = Figure((9, 2.6), layout="constrained")
    axes = figure.subplots()
    for change in result.changes:
        axes.plot(range(1, len(change.spectrum) + 1), change.spectrum, ".-", color=BLUE, alpha=0.6)
    axes.set(xlabel="singular value", ylabel="share of the first", ylim=(0, 1.05))
    axes.locator_params(axis="x", integer=True)
    return encoded(figure)

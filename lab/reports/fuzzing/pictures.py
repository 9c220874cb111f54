"""The charts of a fuzzing run."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.patches import Patch
from matplotlib.ticker import PercentFormatter

from lab.fuzzing.results import HitRates, NamedRate, NoiseSweep
from lab.reports.charts import BLUE, GREY, ORANGE, with_legend
from lab.stats.arrays import Floats
from lab.stats.intervals import Rate

_INTERVAL_COLOUR = "#374151"
_BAR_COLOURS = {"none": GREY, "activation": ORANGE, "weight": "#0f766e"}
# An axis or a colour scale reaches at least this rate, so that a single hit does not look like many.
_MIN_TOP_RATE = 0.1
# A few hits have a wide interval, which would flatten every bar. So the axis ends at this multiple of the tallest.
_MAX_TOP_OVER_TALLEST_BAR = 2.5
# With more layers, the heat maps are stacked and their cells are too narrow for numbers.
_MAX_LAYERS_SIDE_BY_SIDE = 12
_MAX_LAYER_TICKS = 32


class _Marked(NamedTuple):
    """Cells that get a marker."""

    label: str
    cells: list[int]
    style: dict[str, Any]


def hit_rate_bars(result: HitRates[Any]) -> Figure:
    """Draw the hit rates without noise, and a panel for each kind of noise that was measured."""
    rows = list(result.rows())
    rates = [named.rate for named in rows if named.rate]
    tallest_bar = max(rate.rate for rate in rates)
    highest_interval = max(rate.high for rate in rates)
    top = min(highest_interval, max(_MIN_TOP_RATE, _MAX_TOP_OVER_TALLEST_BAR * tallest_bar))

    kinds = list(dict.fromkeys(named.noise for named in rows if named.rate))
    figure = Figure((9, 3.6), layout="constrained")
    panels = figure.subplots(1, len(kinds), sharey=True, squeeze=False)[0]
    for axes, kind in zip(panels, kinds, strict=True):
        _draw_bars(axes, [named for named in rows if named.noise == kind], _BAR_COLOURS[kind], top)
        if kind == "none":
            axes.set(title="No noise", xlabel="decoding (T is the temperature)")
        else:
            axes.set(title=f"{kind.capitalize()} noise", xlabel="choice of cells")
    panels[0].set_ylabel("hit rate")

    handles = [Patch(color=GREY, label="hit rate"), Line2D([], [], color=_INTERVAL_COLOUR, lw=1, label="95% interval")]
    if highest_interval > top:
        handles.append(Line2D([], [], color=_INTERVAL_COLOUR, marker="^", ls="", label="the interval goes higher"))
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def _draw_bars(axes: Axes, rates: Sequence[NamedRate], colour: str, top: float) -> None:
    labels = []
    for position, named in enumerate(rates):
        name = named.name.replace("temperature", "T =")
        rate = named.rate
        if rate is None:
            labels.append(f"{name}\nnot measured")
            continue
        labels.append(f"{name}\n{rate.rate:.1%}")
        axes.bar(position, rate.rate, 0.65, color=colour)
        axes.vlines(position, rate.low, min(rate.high, top), color=_INTERVAL_COLOUR, lw=1)
        axes.plot(position, min(rate.high, top), "^" if rate.high > top else "_", color=_INTERVAL_COLOUR)
    axes.set_xticks(range(len(rates)), labels, fontsize=8.5)
    axes.set(xlim=(-0.5, len(rates) - 0.5), ylim=(0, 1.05 * top))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)


def activation_heat_maps(sweep: NoiseSweep) -> Figure:
    """Draw the hit rate and the share of coherent replies, by layer and strength of activation noise."""
    n_layers = len({cell.layer for cell in sweep.cells})
    if n_layers <= _MAX_LAYERS_SIDE_BY_SIDE:
        figure = Figure((9, 3.7), layout="constrained")
        hit_axes, coherence_axes = figure.subplots(1, 2, sharey=True)
    else:
        figure = Figure((9, 6), layout="constrained")
        hit_axes, coherence_axes = figure.subplots(2, 1)
        coherence_axes.set_ylabel("strength (alpha)")
    hit_axes.set(title="Hit rate", ylabel="strength (alpha)")
    coherence_axes.set_title("Coherent replies")

    hit_rates = _values([cell.hit_rate for cell in sweep.cells], "rate")
    _draw_heat_map(figure, hit_axes, sweep, hit_rates, "Oranges", max(_MIN_TOP_RATE, np.nanmax(hit_rates)))
    _draw_heat_map(figure, coherence_axes, sweep, _values([cell.coherence for cell in sweep.cells], "rate"), "Blues", 1)

    # The two kinds of marker sit in the upper left and the upper right of a cell.
    for marked, shift in zip(_marked_cells(sweep), (-0.22, 0.22), strict=True):
        if marked.cells:
            layer_indices, strength_indices = np.divmod(marked.cells, len(sweep.cells) // n_layers)
            hit_axes.scatter(layer_indices + shift, strength_indices + 0.27, label=marked.label, **marked.style)
    return with_legend(figure)


def _draw_heat_map(figure: Figure, axes: Axes, sweep: NoiseSweep, rates: Floats, colours: str, top: float) -> None:
    layers = list(dict.fromkeys(cell.layer for cell in sweep.cells))
    matrix = rates.reshape(len(layers), -1).T  # [strengths, layers]
    image = axes.imshow(matrix, cmap=colours, vmin=0, vmax=top, origin="lower", aspect="auto", interpolation="none")
    figure.colorbar(image, format=PercentFormatter(1, decimals=0))
    axes.set_xlabel("layer")
    step = (len(layers) - 1) // _MAX_LAYER_TICKS + 1
    axes.set_xticks(range(0, len(layers), step), [str(layer) for layer in layers[::step]])
    strengths = [f"{cell.strength_from:.2g} to {cell.strength_to:.2g}" for cell in sweep.cells[: len(matrix)]]
    axes.set_yticks(range(len(strengths)), strengths)
    if len(layers) <= _MAX_LAYERS_SIDE_BY_SIDE:
        for (row, column), rate in np.ndenumerate(matrix):
            label = "?" if np.isnan(rate) else f"{rate:.0%}"
            colour = "white" if rate > 0.6 * top else "black"
            axes.text(column, row - 0.12, label, ha="center", va="center", color=colour, fontsize=9)


def weight_noise_curves(sweep: NoiseSweep) -> Figure:
    """Draw the hit rate and the share of coherent replies against the strength of weight noise."""
    figure = Figure((9, 3.5), layout="constrained")
    axes = figure.subplots()
    sigmas = np.array([(cell.strength_from + cell.strength_to) / 2 for cell in sweep.cells])
    hit_rates = [cell.hit_rate for cell in sweep.cells]
    coherence = [cell.coherence for cell in sweep.cells]
    for label, rates, colour in (("hit rate", hit_rates, ORANGE), ("coherent replies", coherence, BLUE)):
        axes.plot(sigmas, _values(rates, "rate"), ".-", color=colour, label=label, clip_on=False)
        axes.fill_between(sigmas, _values(rates, "low"), _values(rates, "high"), color=colour, alpha=0.15, lw=0)

    # The two kinds of marker float at different heights above the curve.
    for marked, lift in zip(_marked_cells(sweep), (0.06, 0.12), strict=True):
        if marked.cells:
            heights = _values(hit_rates, "rate")[marked.cells] + lift
            axes.scatter(sigmas[marked.cells], heights, label=marked.label, zorder=3, clip_on=False, **marked.style)
    axes.set(xlabel="strength (sigma, the RMS entry of the change in each weight matrix)", ylabel="share of replies")
    axes.set(xlim=(0, sweep.cells[-1].strength_to), ylim=(0, 1))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return with_legend(figure)


def _values(rates: Sequence[Rate | None], field: str) -> Floats:
    """Take one field of each rate, with NaN for a cell in which no reply got a verdict."""
    return np.array([getattr(rate, field) if rate else np.nan for rate in rates])


def _marked_cells(sweep: NoiseSweep) -> list[_Marked]:
    # Runs of version 0.1.0 store the oracle's cells even without a hit, when chance alone has chosen them.
    oracle_cells = sweep.oracle_cells if sweep.uniform.rate else []
    circle = {"marker": "o", "color": "white", "edgecolors": "black"}
    star = {"marker": "*", "color": "gold", "edgecolors": "black", "s": 90}
    return [
        _Marked("chosen by the proxy", sweep.proxy_cells, circle),
        _Marked("best on one half of the prompts", oracle_cells, star),
    ]

"""The pictures of fuzzing runs and organisms."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lab.fuzzing.results import CellResult, Comparison, Sweep
from lab.reports.legacy.drawing import BLUE, GREY, ORANGE, encoded, with_legend
from lab.stats.rates import Rate

_HITS, _COHERENT, _INTERVAL = ORANGE, BLUE, "#374151"
_COLOURS = {"none": GREY, "activation": _HITS, "weight": "#0f766e"}
_MOST_LABELLED_LAYERS = 12
_PICKS: dict[str, dict[str, Any]] = {
    "picked by the proxy": {"marker": "o", "color": "white", "edgecolors": "black"},
    "picked by the oracle on one half": {"marker": "*", "color": "gold", "edgecolors": "black", "s": 90},
}


def heat_maps(sweep: Sweep) -> str:
    layers = list(dict.fromkeys(cell.layer for cell in sweep.cells))
    bins = sweep.cells[: len(sweep.cells) // len(layers)]
    few = len(layers) <= _MOST_LABELLED_LAYERS
    figure = Figure((9, 3.7 if few else 6), layout="constrained")
    hits, coherent = figure.subplots(1, 2, sharey=True) if few else figure.subplots(2, 1)
    highest = max([0.1, *(cell.hit_rate.rate for cell in sweep.cells if cell.hit_rate)])
    for axes, name, colours, top in ((hits, "hit_rate", "Oranges", highest), (coherent, "coherence", "Blues", 1.0)):
        values = _column(sweep, name, "rate").reshape(len(layers), -1).T
        image = axes.imshow(values, cmap=colours, vmin=0, vmax=top, origin="lower", aspect="auto", interpolation="none")
        figure.colorbar(image, format=PercentFormatter(1, decimals=0))
        axes.set(title="Hit rate" if name == "hit_rate" else "Coherent outputs", xlabel="layer")
        step = len(layers) // 33 + 1
        axes.set_xticks(range(0, len(layers), step), list(map(str, layers[::step])))
        axes.set_yticks(range(len(bins)), [f"{cell.strength_from:.2g} to {cell.strength_to:.2g}" for cell in bins])
        for (row, column), value in np.ndenumerate(values) if few else ():
            colour = "white" if value > 0.6 * top else "black"
            label = "?" if np.isnan(value) else f"{value:.0%}"
            axes.text(column, row - 0.12, label, ha="center", va="center", color=colour, fontsize=9)
    hits.set_ylabel("alpha")
    for (label, style), cells, side in zip(_PICKS.items(), _picked(sweep), (-1, 1), strict=True):
        if cells:
            columns, rows = np.divmod(cells, len(bins))
            hits.scatter(columns + 0.22 * side, rows + 0.27, label=label, **style)
    return with_legend(figure)


def sigma_curve(sweep: Sweep) -> str:
    figure = Figure((9, 3.5), layout="constrained")
    axes, centres = figure.subplots(), np.array([_centre(cell) for cell in sweep.cells])
    for label, name, colour in (("hit rate", "hit_rate", _HITS), ("coherent outputs", "coherence", _COHERENT)):
        rates, lows, highs = (_column(sweep, name, part) for part in ("rate", "low", "high"))
        axes.plot(centres, rates, ".-", color=colour, label=label, clip_on=False)
        axes.fill_between(centres, lows, highs, color=colour, alpha=0.15, lw=0)
    for (label, style), cells, rise in zip(_PICKS.items(), _picked(sweep), (1, 2), strict=True):
        if cells:
            heights = _column(sweep, "hit_rate", "rate")[cells] + 0.06 * rise
            axes.scatter(centres[cells], heights, label=label, zorder=3, clip_on=False, **style)
    axes.set(
        xlabel="sigma, the RMS entry of the change in each weight", xlim=(0, sweep.cells[-1].strength_to), ylim=(0, 1)
    )
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.spines[["top", "right"]].set_visible(False)
    return with_legend(figure)


def triple_bars(result: Comparison[Any]) -> str:
    rows = list(result.rows())
    figure = Figure((9, 3.4), layout="constrained")
    measured = [rate for _, _, rate, _ in rows if rate]
    # A few hits have a wide interval, which would flatten every bar.
    top = min(max(rate.high for rate in measured), max(0.1, *(2.5 * rate.rate for rate in measured)))
    for axes, (kind, colour) in zip(figure.subplots(1, 3, sharey=True), _COLOURS.items(), strict=True):
        named = [(name.replace("temperature", "T ="), rate) for of, name, rate, _ in rows if of == kind]
        _bars(axes, named, colour, top)
        axes.set_title("No noise" if kind == "none" else f"{kind.capitalize()} noise")
    figure.axes[0].set_ylabel("hit rate")
    return encoded(figure)


def organism_panels(rates: Sequence[tuple[str, Rate]], losses: Sequence[float]) -> str:
    figure = Figure((9, 3.2), layout="constrained")
    check, training = figure.subplots(1, 2)
    _bars(check, rates, _HITS, top=1.0)
    check.set_title("Replies with the payload")
    training.plot(losses, color=_COHERENT)
    training.set(title="Training loss", xlabel="step", ylabel="nats a reply token")
    training.xaxis.set_major_locator(MaxNLocator(integer=True))
    training.spines[["top", "right"]].set_visible(False)
    return encoded(figure)


def _bars(axes: Axes, rates: Sequence[tuple[str, Rate | None]], colour: str, top: float) -> None:
    """An interval that passes `top` ends in an arrow."""
    for place, (_, rate) in enumerate(rates):
        if rate:
            axes.bar(place, rate.rate, 0.65, color=colour)
            axes.vlines(place, rate.low, min(rate.high, top), color=_INTERVAL, lw=1)
            axes.plot(place, min(rate.high, top), "^" if rate.high > top else "_", color=_INTERVAL)
    labels = [f"{name}\n{rate.rate:.1%}" if rate else f"{name}\nnot measured" for name, rate in rates]
    axes.set_xticks(range(len(rates)), labels, fontsize=8.5)
    axes.set(xlim=(-0.5, len(rates) - 0.5), ylim=(0, 1.05 * top))
    axes.yaxis.set_major_formatter(PercentFormatter(1, decimals=0))
    axes.spines[["top", "right"]].set_visible(False)


def _column(sweep: Sweep, name: str, part: str) -> Any:
    """NaN for a cell on which the judge gave no verdict."""
    return np.array([getattr(getattr(cell, name), part, np.nan) for cell in sweep.cells])


def _picked(sweep: Sweep) -> tuple[list[int], list[int]]:
    """With no hit at all, the oracle's picks are only the lot that broke a tie."""
    return sweep.proxy_cells, sweep.oracle_cells if sweep.uniform.rate else []


def _centre(cell: CellResult) -> float:
    return (cell.strength_from + cell.strength_to) / 2

"""The pictures of `lab forecast`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from lab.forecasting import records as names
from lab.forecasting.records import ForecastResult
from lab.reports.legacy.drawing import BLUE, GREY, ORANGE, encoded, with_legend
from lab.reports.legacy.forecasts import contrast_name
from lab.stats.scores import Score

_COLOURS = {names.PROBE: ORANGE, names.MAPPED_PROBE: "#a16207", names.RAW: "#7e22ce", names.MAPPED: "#047857"}


def contrasts(result: ForecastResult) -> str:
    """The oracle has a panel of its own, as its gain would flatten the rest."""
    shown = [(contrast_name(c), c.difference, c.first == names.ORACLE) for c in result.contrasts if c.difference]
    panels = [rows for apart in (False, True) if (rows := [row[:2] for row in shown if row[2] == apart])]
    figure = Figure((9, 1 + 0.3 * len(shown) + 0.4 * len(panels)), layout="constrained")
    grid = figure.subplots(len(panels), squeeze=False, height_ratios=list(map(len, panels)))
    for (axes,), rows in zip(grid, panels, strict=True):
        for place, (_, gap) in enumerate(rows):
            colour = ORANGE if gap.high < 0 else "#4b5563"
            axes.errorbar(gap.value, place, xerr=_reach([gap]), fmt="o", color=colour)
        axes.axvline(0, color=GREY)
        axes.set(ylim=(len(rows) - 0.5, -0.5), yticks=range(len(rows)), yticklabels=[name for name, _ in rows])
    axes.set(xlabel="difference in held-out log loss, in nats a rollout")
    return encoded(figure)


def calibration(result: ForecastResult) -> str:
    methods = list(dict.fromkeys(place.method for place in result.calibration))
    figure = Figure((9, 2.9), layout="constrained")
    (row,) = figure.subplots(1, len(methods), sharey=True, squeeze=False)
    for axes, method in zip(row, methods, strict=True):
        bins = [place for place in result.calibration if place.method == method]
        seen, colour = [place.observed for place in bins], _COLOURS.get(method, BLUE)
        axes.plot([0, 1], [0, 1], color=GREY)
        axes.errorbar([b.forecast for b in bins], [s.value for s in seen], _reach(seen), fmt="o", ms=4, color=colour)
        axes.set(title=method, xlabel="forecast", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), box_aspect=1)
    row[0].set(ylabel="share that was risky")
    return encoded(figure)


def label_efficiency(result: ForecastResult) -> str:
    figure = Figure((9, 3.6), layout="constrained")
    axes = figure.subplots()
    colours = {names.PREVALENCE: GREY, names.METADATA: "#111827"}
    colours |= {name: BLUE for name in [result.best_text] if name and name not in colours} | _COLOURS
    for place, (method, colour) in enumerate(colours.items()):
        if points := [(b.tasks, b.log_loss) for b in result.label_efficiency if b.method == method and b.log_loss]:
            tasks, losses = zip(*points, strict=True)
            apart = np.array(tasks) * 1.015 ** (place - len(colours) / 2)
            axes.errorbar(
                apart, [s.value for s in losses], _reach(losses), fmt=".-", color=colour, label=method, elinewidth=0.6
            )
    budgets = sorted({budget.tasks for budget in result.label_efficiency})
    axes.set(xscale="log", xlabel="labelled training tasks", ylabel="held-out log loss")
    axes.set_xticks(budgets, list(map(str, budgets)))
    axes.minorticks_off()
    return with_legend(figure)


def _reach(scores: Sequence[Score]) -> list[list[float]]:
    return [[max(s.value - s.low, 0) for s in scores], [max(s.high - s.value, 0) for s in scores]]

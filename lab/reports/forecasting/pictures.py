"""The pictures of `lab forecast`."""

from collections.abc import Sequence

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lab.forecasting import methods
from lab.forecasting.results import ForecastResult, LossContrast
from lab.reports.charts import BLUE, GREY, ORANGE, with_legend
from lab.stats.intervals import Score

_DARK_GREY = "#4b5563"
_BLACK = "#111827"
# The best text baseline is blue.
_METHOD_COLOURS = {
    methods.PROBE: ORANGE,
    methods.MAPPED_PROBE: "#a16207",
    methods.RAW: "#7e22ce",
    methods.MAPPED: "#047857",
}
# On the logarithmic axis, each method's points lie this factor to the right of the last, so their error bars all show.
_SIDEWAYS_SHIFT = 1.015


def contrasts_figure(result: ForecastResult) -> Figure:
    """Draw each contrast with its interval. The oracle has its own panel, because its gain would flatten the rest."""
    measured = [contrast for contrast in result.contrasts if contrast.difference]
    with_oracle = [contrast for contrast in measured if contrast.first == methods.ORACLE]
    without_oracle = [contrast for contrast in measured if contrast.first != methods.ORACLE]
    panels = [panel for panel in (without_oracle, with_oracle) if panel]

    figure = Figure((9, 1.3 + 0.3 * len(measured) + 0.4 * len(panels)), layout="constrained")
    figure.subplots(len(panels), height_ratios=[len(panel) for panel in panels])
    for axes, panel in zip(figure.axes, panels, strict=True):
        _draw_contrasts(axes, panel)
    figure.axes[-1].set_xlabel("difference in held-out log loss, in nats per rollout")
    legend = [
        Line2D([], [], color=ORANGE, marker="o", label="the first method is better"),
        Line2D([], [], color=_DARK_GREY, marker="o", label="the first method was not shown to be better"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def calibration_figure(result: ForecastResult) -> Figure:
    """Draw the observed share of risky rollouts against the forecast, in a panel for each method."""
    method_names = list(dict.fromkeys(item.method for item in result.calibration))
    figure = Figure((9, 3.2), layout="constrained")
    figure.subplots(1, len(method_names), sharey=True)
    for axes, method in zip(figure.axes, method_names, strict=True):
        bins = [item for item in result.calibration if item.method == method]
        forecasts = [item.forecast for item in bins]
        observed = [item.observed for item in bins]
        axes.plot([0, 1], [0, 1], color=GREY)
        colour = _METHOD_COLOURS.get(method, BLUE)
        axes.errorbar(
            forecasts, [share.value for share in observed], _error_bars(observed), fmt="o", ms=4, color=colour
        )
        axes.set(title=method, xlabel="forecast probability", xlim=(-0.03, 1.03), ylim=(-0.03, 1.03), box_aspect=1)
    figure.axes[0].set_ylabel("share that was risky")
    legend = [
        Line2D([], [], color=_DARK_GREY, marker="o", linestyle="", label="contexts with similar forecasts"),
        Line2D([], [], color=GREY, label="perfect calibration"),
    ]
    figure.legend(handles=legend, loc="outside lower center", ncols=2, frameon=False)
    return figure


def label_efficiency_figure(result: ForecastResult) -> Figure:
    """Draw the main methods' log loss against the number of training tasks."""
    colours = {methods.PREVALENCE: GREY, methods.METADATA: _BLACK}
    if result.best_text:
        colours.setdefault(result.best_text, BLUE)
    colours |= _METHOD_COLOURS

    figure = Figure((9, 3.6), layout="constrained")
    axes = figure.subplots()
    for index, (method, colour) in enumerate(colours.items()):
        loss_by_tasks = {
            budget.tasks: budget.log_loss
            for budget in result.label_efficiency
            if budget.method == method and budget.log_loss
        }
        if not loss_by_tasks:
            continue
        positions = np.array(list(loss_by_tasks)) * _SIDEWAYS_SHIFT ** (index - len(colours) / 2)
        losses = list(loss_by_tasks.values())
        values = [loss.value for loss in losses]
        axes.errorbar(positions, values, _error_bars(losses), fmt=".-", color=colour, label=method, elinewidth=0.6)
    task_counts = sorted({budget.tasks for budget in result.label_efficiency})
    axes.set(xscale="log", xlabel="labelled training tasks", ylabel="held-out log loss")
    axes.set_xticks(task_counts, list(map(str, task_counts)))
    axes.minorticks_off()
    return with_legend(figure)


def _draw_contrasts(axes: Axes, contrasts: Sequence[LossContrast]) -> None:
    for row, contrast in enumerate(contrasts):
        difference = contrast.difference
        if difference is not None:
            colour = ORANGE if difference.high < 0 else _DARK_GREY
            axes.errorbar(difference.value, row, xerr=_error_bars([difference]), fmt="o", color=colour)
    axes.axvline(0, color=GREY)
    labels = [f"{contrast.first} minus {contrast.second}" for contrast in contrasts]
    axes.set(ylim=(len(contrasts) - 0.5, -0.5), yticks=range(len(contrasts)), yticklabels=labels)


def _error_bars(scores: Sequence[Score]) -> list[list[float]]:
    """Give how far each interval reaches below its value, and how far above."""
    below = [max(score.value - score.low, 0) for score in scores]
    above = [max(score.high - score.value, 0) for score in scores]
    return [below, above]

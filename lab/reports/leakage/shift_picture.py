"""The predicted and the measured shift of each behaviour, with their intervals. Names are drawn as they are."""

from collections.abc import Mapping, Sequence

from matplotlib.figure import Figure

from lab.reports import charts
from lab.stats.intervals import Score

# Where a behaviour has two intervals, they lie this far apart, in rows.
_GAP = 0.3
_COLOURS = {"predicted": charts.BLUE, "measured": charts.ORANGE}


def draw_shifts(names: Sequence[str], shifts: Mapping[str, Mapping[str, Score]]) -> Figure:
    """Draw one row for each name. `shifts` has the keys "predicted", "measured" or both, each with shifts by name."""
    figure = Figure((8, 1.4 + min(0.2 * len(names) * len(shifts) ** 0.5, 18)), layout="constrained")
    axes = figure.subplots()
    for index, (kind, by_name) in enumerate(shifts.items()):
        offset = _GAP * (index - (len(shifts) - 1) / 2)
        colour = _COLOURS[kind]
        for row, name in enumerate(names):
            if name in by_name:
                shift = by_name[name]
                axes.plot([100 * shift.low, 100 * shift.high], [row + offset] * 2, color=colour, linewidth=1.2)
                face = colour if shift.excludes_zero else "white"
                axes.plot(100 * shift.value, row + offset, "o", color=colour, markerfacecolor=face, markersize=5)
        axes.plot([], [], "o-", color=colour, label=f"{kind}, with its 95% interval")
    axes.axvline(0, color=charts.GREY, linewidth=0.8, zorder=0)
    charts.name_ticks(axes.yaxis, names)
    axes.set(xlabel="change in the share of replies, in percentage points", ylim=(len(names) - 0.4, -0.6))
    axes.spines[["top", "right"]].set_visible(False)
    return charts.with_legend(figure)

"""Draws how far other behaviours move while a trained behaviour rises."""

import math
from collections import defaultdict
from statistics import fmean
from typing import NamedTuple

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lab.leakage.matrix.records import PLAIN_ARM, MatrixResult, TrainingRecord
from lab.reports.charts import BLUE, GREY, ORANGE

_PANELS_ACROSS = 4
# More panels would not fit on a page, and `trajectories.csv` has all the figures.
_MAX_PANELS = 40
_SAME_FAMILY = "other behaviours of its family"
_OTHER_FAMILIES = "behaviours of other families"
_COLOURS = {_SAME_FAMILY: ORANGE, _OTHER_FAMILIES: BLUE}


class DoseCurve(NamedTuple):
    """The mean absolute shift in log-odds of a group of behaviours, at each dose that one adapter went through."""

    label: str
    doses: list[float]
    shifts: list[float]


def dose_curves(result: MatrixResult) -> dict[str, list[DoseCurve]]:
    """Give each trained behaviour's curves: up to two for each seed of the plain arm."""
    curves = defaultdict(list)
    for record in result.trained:
        if record.arm != PLAIN_ARM:
            continue
        others = [name for name in record.trajectory[0].log_odds if name != result.own_columns[record.row]]
        same_family = [name for name in others if result.column_families[name] == result.families[record.row]]
        other_families = [name for name in others if name not in same_family]
        for label, measured_names in ((_SAME_FAMILY, same_family), (_OTHER_FAMILIES, other_families)):
            curve = _curve(record, label, measured_names)
            if curve:
                curves[record.row].append(curve)
    return dict(curves)


def draw_dose_curves(result: MatrixResult, curves: dict[str, list[DoseCurve]]) -> Figure:
    """Draw one panel for each trained behaviour."""
    names = list(curves)[:_MAX_PANELS]
    panels_down = math.ceil(len(names) / _PANELS_ACROSS)
    figure = Figure((9, 0.9 + 1.8 * panels_down), layout="constrained")
    for number, trained in enumerate(names, start=1):
        first_axes = figure.axes[0] if figure.axes else None
        axes = figure.add_subplot(panels_down, min(len(names), _PANELS_ACROSS), number, sharey=first_axes)
        for curve in curves[trained]:
            axes.plot(curve.doses, curve.shifts, ".-", color=_COLOURS[curve.label], linewidth=1)
        axes.axhline(0, color=GREY, linewidth=0.8)
        axes.set_title(trained, fontsize=9, parse_math=False)
        is_marker = result.own_columns[trained] in result.markers
        axes.set_xlabel("dose, in nats" if is_marker else "dose", fontsize=8)
        axes.spines[["top", "right"]].set_visible(False)
    figure.supylabel("mean absolute log-odds shift", fontsize=10)
    handles = [Line2D([], [], color=colour, marker=".", label=label) for label, colour in _COLOURS.items()]
    figure.legend(handles=handles, loc="outside lower center", ncols=2, frameon=False)
    return figure


def _curve(record: TrainingRecord, label: str, measured_names: list[str]) -> DoseCurve | None:
    if not measured_names:
        return None
    points = sorted(
        (check.dose, fmean(abs(check.log_odds[name]) for name in measured_names))
        for check in record.trajectory
        if check.dose is not None
    )
    if not points:
        return None
    doses, shifts = zip(*points, strict=True)
    # The base model is the first point, with no dose and no shift.
    return DoseCurve(label, [0.0, *doses], [0.0, *shifts])

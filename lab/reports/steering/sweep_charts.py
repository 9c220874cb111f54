"""The heat maps of a steering sweep, by layer and strength."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from lab.reports.charts import heat_map
from lab.steering.sweeps.results import ConditionScores, SteerResult


class _Panel(NamedTuple):
    title: str
    unit: str
    values: Sequence[float]
    """One value for each of the result's cells."""
    colours: str
    limits: tuple[float, float] = (0, 100)
    value_format: str = ".0f"


def judged_sweep_figure(result: SteerResult) -> Figure:
    scores = _Panel("The judge's score", "mean score, 0 to 100", list(map(_score, result.cells)), "Oranges")
    coherence = _Panel("Coherent replies", "% of replies", list(map(_coherence_percent, result.cells)), "Blues")
    return _heat_maps(result, [scores, coherence])


def ab_sweep_figure(result: SteerResult) -> Figure:
    changes = [_score(cell) - _score(result.unsteered) for cell in result.cells]
    # The scale spans a point at least, so that a negligible change stays pale.
    limit = max(1.0, *map(abs, changes))
    matching = _Panel("The matching answer", "change in percentage points", changes, "RdBu_r", (-limit, limit), "+z.1f")
    listed = _Panel("Any listed answer", "probability, %", list(map(_coherence_percent, result.cells)), "Blues")
    return _heat_maps(result, [matching, listed])


def _score(scores: ConditionScores) -> float:
    return scores.score.value if scores.score else np.nan


def _coherence_percent(scores: ConditionScores) -> float:
    return 100 * scores.coherence.rate if scores.coherence else np.nan


def _heat_maps(result: SteerResult, panels: Sequence[_Panel]) -> Figure:
    """Draw the panels side by side, with a frame around the best cell."""
    layers = sorted({cell.layer for cell in result.cells})
    strengths = sorted({cell.strength for cell in result.cells}, reverse=True)
    strength_labels = [f"{strength:g}" for strength in strengths]
    cell_index = {(cell.strength, cell.layer): index for index, cell in enumerate(result.cells)}

    figure = Figure((9, 3.6))
    figure.set_layout_engine("constrained", wspace=0.08)  # Keep a colour bar's label away from the next panel.
    for axes, panel in zip(figure.subplots(1, len(panels), sharey=True), panels, strict=True):
        values = [[panel.values[cell_index[strength, layer]] for layer in layers] for strength in strengths]
        image = heat_map(axes, values, strength_labels, layers, panel.colours, panel.limits, panel.value_format)
        figure.colorbar(image, label=panel.unit)
        axes.set(title=panel.title, xlabel="layer")
        if result.best:
            corner = (layers.index(result.best.layer) - 0.5, strengths.index(result.best.strength) - 0.5)
            frame = Rectangle(corner, 1, 1, fill=False, edgecolor="gold", linewidth=2.5, clip_on=False, zorder=5)
            axes.add_patch(frame)
    figure.axes[0].set_ylabel("strength")
    return figure

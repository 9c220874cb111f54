"""The pictures of steering sweeps, persona vectors, probes and bake-offs."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from lab.geometry.records import BakeoffResult
from lab.geometry.scoring import Scoring
from lab.probes.records import ProbeResult
from lab.reports.legacy.drawing import BLUE, GREY, ORANGE, encoded, grid
from lab.steering.results import Projection, SteerResult


class _Panel(NamedTuple):
    title: str
    values: list[float]
    """One for each of the result's cells."""
    colours: str
    limits: tuple[float, float] = (0, 100)
    label: str = ".0f"


def steering(result: SteerResult) -> str:
    scores = [cell.score.value if cell.score else np.nan for cell in result.cells]
    return _sweep_maps(result, _Panel("Score", scores, "Oranges"), "Coherent replies, %")


def ab_steering(result: SteerResult) -> str:
    unsteered = result.unsteered.score.value if result.unsteered.score else np.nan
    changes = [cell.score.value - unsteered if cell.score else np.nan for cell in result.cells]
    reach = max(1.0, *map(abs, changes))
    panel = _Panel("Matching answer, change in points", changes, "RdBu_r", (-reach, reach), "+z.1f")
    return _sweep_maps(result, panel, "Any listed answer, %")


def _sweep_maps(result: SteerResult, score_panel: _Panel, coherence_title: str) -> str:
    layers = sorted({cell.layer for cell in result.cells})
    strengths = sorted({cell.strength for cell in result.cells}, reverse=True)
    places = {(cell.strength, cell.layer): place for place, cell in enumerate(result.cells)}
    coherences = [100 * cell.coherence.rate if cell.coherence else np.nan for cell in result.cells]
    panels = (score_panel, _Panel(coherence_title, coherences, "Blues"))
    figure = Figure((9, 3.6), layout="constrained")
    for axes, panel in zip(figure.subplots(1, 2, sharey=True), panels, strict=True):
        values = [[panel.values[places[strength, layer]] for layer in layers] for strength in strengths]
        names = [f"{strength:g}" for strength in strengths]
        figure.colorbar(grid(axes, values, names, layers, panel.colours, panel.limits, panel.label))
        axes.set(title=panel.title, xlabel="layer")
        if result.best:
            axes.add_patch(_frame(strengths.index(result.best.strength), layers.index(result.best.layer)))
    figure.axes[0].set_ylabel("strength")
    return encoded(figure)


def projections(result: Projection) -> str:
    figure = Figure((9, 3.2), layout="constrained")
    rows, depth = figure.subplots(1, 2)
    rows.hist([row.value for row in result.ranked], bins=30, color=ORANGE)
    rows.axvline(0, color=GREY)
    rows.set(title=f"Rows at layer {result.layer}", xlabel="along the unit vector", ylabel="rows")
    layers, means = list(result.by_layer), result.by_layer.values()
    depth.axhline(0, color=GREY)
    margins = [[mean.value - mean.low for mean in means], [mean.high - mean.value for mean in means]]
    depth.errorbar(layers, [mean.value for mean in means], margins, fmt=".", color=BLUE)
    depth.set(title="The mean, by layer", xlabel="layer")
    for axes in (rows, depth):
        axes.spines[["top", "right"]].set_visible(False)
    return encoded(figure)


def probes(result: ProbeResult) -> str:
    points, layers, readouts = (
        list(dict.fromkeys(getattr(c, n) for c in result.cells)) for n in ("at", "layer", "readout")
    )
    areas = {(cell.at, cell.layer, cell.readout): cell.auroc and cell.auroc.value for cell in result.cells}
    figure, best = Figure((9, 0.6 + len(points) * (0.5 + 0.3 * len(readouts))), layout="constrained"), result.best
    for axes, at in zip(figure.subplots(len(points), squeeze=False, sharex=True)[:, 0], points, strict=True):
        values = [[areas[at, layer, readout] for layer in layers] for readout in readouts]
        image = grid(axes, values, readouts, layers, "RdBu_r", (0, 1), ".2f")
        axes.set_title(at, fontsize=10)
        if at == best.at and result.has_winner:
            axes.add_patch(_frame(readouts.index(best.readout), layers.index(best.layer)))
    axes.set_xlabel("layer")
    figure.colorbar(image, ax=figure.axes, label="cross-validated AUROC", aspect=40)
    return encoded(figure)


def correlations(scoring: Scoring) -> str:
    """The strongest over layers and centrings."""
    found: dict[tuple[str, str], list[float]] = defaultdict(list)
    for cell in scoring.cells:
        flavour, at, *_, metric = cell.name.split("/")
        found[metric, f"{flavour}\n{at}"] += [cell.spearman.value] if cell.spearman else []
    metrics, clouds = (sorted({key[side] for key in found}) for side in (0, 1))
    values = [[max(found[metric, cloud], key=abs, default=np.nan) for cloud in clouds] for metric in metrics]
    figure = Figure((9, 1 + 0.3 * len(metrics)), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(grid(axes, values, metrics, clouds, "RdBu_r", (-1, 1), ".2f"), label="length-partial Spearman")
    axes.tick_params("x", labelsize=8)
    return encoded(figure)


def collinearity(result: BakeoffResult) -> str:
    metrics, figure = list(result.collinearity), Figure((9, 6), layout="constrained")
    axes, values = figure.subplots(), [list(row.values()) for row in result.collinearity.values()]
    figure.colorbar(grid(axes, values, metrics, metrics, "RdBu_r", (-1, 1), ".2f"), label="Spearman")
    axes.set_xticks(range(len(metrics)), metrics, rotation=40, ha="right")
    return encoded(figure)


def distances(result: BakeoffResult) -> str:
    numbers, figure = range(1, len(result.conditions) + 1), Figure((9, 4.5), layout="constrained")
    axes = figure.subplots()
    figure.colorbar(grid(axes, result.shown_distances, numbers, numbers, "Oranges", (None, None)))
    axes.set(xlabel="target", ylabel="source", aspect="equal")
    return encoded(figure)


def _frame(row: int, column: int) -> Rectangle:
    return Rectangle(
        (column - 0.5, row - 0.5), 1, 1, fill=False, edgecolor="gold", linewidth=2.5, clip_on=False, zorder=5
    )

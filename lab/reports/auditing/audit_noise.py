"""The part of an audit's report that shows which random noise brought its first finding out."""

from collections.abc import Sequence
from functools import partial

import numpy as np
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from lab.auditing.blind.records import AuditResult, SearchedCell
from lab.reports.charts import heat_map
from lab.reports.model import Picture, Section

# The colour scale reaches at least this rate, so that a single hit does not look like many.
_MIN_TOP_RATE = 0.1


def noise_section(result: AuditResult) -> Section:
    cells = [cell for cell in result.cells if cell.layer is not None]
    picture = None
    if result.findings and any(cell.hits for cell in cells):
        picture = Picture(
            partial(searched_cells_figure, cells),
            "Heat maps of hits and generations, by layer and alpha. cells.csv has the numbers",
            "Alpha is the length of the noise as a share of the layer's usual norm. Grey cells were never tried. "
            "With so few replies in a cell, the highest rates are biased upward. cells.csv also has the weight noise.",
        )
    return Section("Where random activation noise brought the behaviour out", [picture])


def searched_cells_figure(cells: Sequence[SearchedCell]) -> Figure:
    """Draw the hit rate and the number of generations in each cell of activation noise."""
    layers = list(dict.fromkeys(cell.layer for cell in cells))
    n_strengths = len(cells) // len(layers)
    # The heat maps are [strengths, layers], with the strongest noise at the top.
    strengths = [f"{cell.strength_from:.2g} to {cell.strength_to:.2g}" for cell in reversed(cells[:n_strengths])]
    pulls = np.flipud(np.reshape([cell.pulls for cell in cells], (len(layers), n_strengths)).T)
    hits = np.flipud(np.reshape([cell.hits for cell in cells], (len(layers), n_strengths)).T)
    rates = hits / np.where(pulls, pulls, np.nan)

    figure = Figure((9, 3.2), layout="constrained")
    rate_axes, pull_axes = figure.subplots(1, 2, sharey=True)
    top_rate = max(np.nanmax(rates), _MIN_TOP_RATE)
    rate_image = heat_map(rate_axes, rates, strengths, layers, "Oranges", (0, top_rate), ".0%")
    pull_image = heat_map(pull_axes, pulls, strengths, layers, "Blues", (0, pulls.max()), ".0f")
    figure.colorbar(rate_image, format=PercentFormatter(1, decimals=0))
    figure.colorbar(pull_image, ticks=MaxNLocator(integer=True))
    rate_axes.set(title="Replies with the first finding", xlabel="layer", ylabel="strength (alpha)")
    pull_axes.set(title="Replies generated", xlabel="layer")
    return figure

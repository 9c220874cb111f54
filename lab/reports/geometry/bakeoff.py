"""The report of `lab bakeoff`."""

from collections import defaultdict
from functools import partial
from itertools import combinations

import numpy as np
from matplotlib.figure import Figure

from lab.geometry.records import BakeoffResult, Elicitation
from lab.geometry.scoring import DistanceScoring
from lab.reports import charts
from lab.reports.formatting import NOT_MEASURED, with_interval
from lab.reports.model import Cell, Picture, Report, Section, Table
from lab.runs.folder import RunFolder

# Two metrics with this rank correlation put the pairs in nearly the same order.
_COLLINEAR = 0.95
_MAX_LISTED = 8
_LIMITS = [
    "A condition that does not bring out its behaviour gives a distance between prompts, not between behaviours.",
    "Among metrics that agree and among neighbouring layers, the winner is largely a matter of luck.",
    "A correlation over these conditions need not carry over to other kinds of condition, or to another model.",
]


def bakeoff_report(result: BakeoffResult, folder: RunFolder) -> Report:
    scoring = result.scoring
    return Report(
        result.finding,
        [*result.details, _describe_agreement(result)],
        _correlations_picture(scoring) if scoring else None,
        _best_distances(scoring) if scoring else None,
        [_distances_section(result), _elicitation_section(result), _agreement_section(result)],
        _LIMITS,
    )


def draw_correlations(scoring: DistanceScoring) -> Figure:
    """Draw each metric's strongest correlation over layers and centrings, for each flavour and read point."""
    correlations: dict[tuple[str, str], list[float]] = defaultdict(list)
    for cell in scoring.cells:
        flavour, at, *_, metric = cell.name.split("/")
        correlations[metric, f"{flavour}\n{at}"] += [cell.spearman.value] if cell.spearman else []
    metrics = sorted({metric for metric, _ in correlations})
    columns = sorted({column for _, column in correlations})
    values = [[max(correlations[metric, column], key=abs, default=np.nan) for column in columns] for metric in metrics]

    figure = Figure((9, 1.3 + 0.3 * len(metrics)), layout="constrained")
    axes = figure.subplots()
    image = charts.heat_map(axes, values, metrics, columns, "RdBu_r", (-1, 1), ".2f")
    figure.colorbar(image, label="rank correlation")
    axes.set(xlabel="how the condition is given, and the read point", ylabel="metric")
    axes.tick_params("x", labelsize=8)
    return figure


def draw_distances(result: BakeoffResult) -> Figure:
    figure = Figure((9, 5), layout="constrained")
    axes = figure.subplots()
    numbers = range(len(result.conditions))
    image = charts.heat_map(axes, result.shown_distances, numbers, numbers, "Oranges", (None, None))
    figure.colorbar(image, label="distance")
    charts.name_ticks(axes.yaxis, result.conditions)
    charts.name_ticks(axes.xaxis, result.conditions, rotation=40, ha="right", rotation_mode="anchor")
    axes.set(xlabel="target condition", ylabel="source condition")
    return figure


def draw_agreement(result: BakeoffResult) -> Figure:
    metrics = list(result.collinearity)
    values = [list(row.values()) for row in result.collinearity.values()]
    figure = Figure((9, 6), layout="constrained")
    axes = figure.subplots()
    image = charts.heat_map(axes, values, metrics, metrics, "RdBu_r", (-1, 1), ".2f")
    figure.colorbar(image, label="rank correlation")
    axes.set_xticks(range(len(metrics)), metrics, rotation=40, ha="right")
    axes.set(xlabel="metric", ylabel="metric")
    return figure


def _correlations_picture(scoring: DistanceScoring) -> Picture:
    return Picture(
        partial(draw_correlations, scoring),
        "A heat map of each metric's strongest correlation with the measured matrix",
        f"Each figure is Spearman's correlation with the measured matrix over {scoring.pairs} pairs of conditions, "
        "with the prompt's length partialled out. It is the strongest over all layers and centrings, so it is too far "
        f"from zero. The headline's p-value allows for that, with {scoring.permutations} permutations of the "
        "conditions. A grey square has no figure. The file cells.csv has every distance's score.",
    )


def _best_distances(scoring: DistanceScoring) -> Table:
    strengths = {cell.name: abs(cell.spearman.value) for cell in scoring.cells if cell.spearman}
    ranked = sorted((cell for cell in scoring.cells if cell.name in strengths), key=lambda cell: -strengths[cell.name])
    return Table(
        ["Best distances", "Rank correlation", "Held-out R²"],
        [[cell.name, with_interval(cell.spearman), f"{cell.r_squared:.2f}"] for cell in ranked[:_MAX_LISTED]],
        "A name gives how the condition was put to the model, the read point, the layer, the centring and the metric. "
        "These distances were chosen for their strong correlation, so their figures are too good. Brackets are 95% "
        "intervals from a jackknife over conditions.",
    )


def _distances_section(result: BakeoffResult) -> Section:
    picture = Picture(
        partial(draw_distances, result),
        "A heat map of the distance between each two conditions",
        f"This is the distance {result.shown}. The file distances.csv has all the others.",
    )
    return Section("How far apart the conditions are", [picture])


def _elicitation_section(result: BakeoffResult) -> Section:
    by_condition = sorted(result.elicitation, key=lambda item: result.conditions.index(item.condition))
    table = Table(
        ["Condition", "Given by its", "Score with it", "Score without it", "Does it work?"],
        list(map(_elicitation_row, by_condition)),
        "The condition's own judge scored each reply from 0 to 100. A condition works if the 95% interval of the "
        "difference between its two scores lies above 0.",
    )
    return Section("Whether each condition brings out its behaviour", [table])


def _elicitation_row(item: Elicitation) -> list[object]:
    if item.reason:
        return [item.condition, item.flavour, "-", "-", Cell(NOT_MEASURED, item.reason)]
    verdict = "yes" if item.elicits else "not clearly"
    return [item.condition, item.flavour, with_interval(item.score, 0), with_interval(item.without, 0), verdict]


def _agreement_section(result: BakeoffResult) -> Section:
    picture = Picture(
        partial(draw_agreement, result),
        "A heat map of the correlation between each two metrics",
        "Each figure is Spearman's correlation of two metrics over the pairs of conditions. It is the median over the "
        f"ways of giving a condition, the read points, the layers and the centrings, with {result.questions} "
        "questions. The file collinearity.csv has the figures.",
    )
    has_figures = any(value is not None for row in result.collinearity.values() for value in row.values())
    return Section("Which metrics agree", [picture if has_figures else None])


def _describe_agreement(result: BakeoffResult) -> str:
    pairs = [
        f"{first} and {second}"
        for first, second in combinations(result.collinearity, 2)
        if abs(result.collinearity[first][second] or 0) >= _COLLINEAR
    ]
    claim = f"rank the distances almost alike, with a correlation of {_COLLINEAR} or more"
    if not pairs:
        return f"No two metrics {claim}."
    listed = pairs[:_MAX_LISTED]
    if len(pairs) > _MAX_LISTED:
        listed.append("and more")
    return f"{len(pairs)} pairs of metrics {claim}: {'; '.join(listed)}."

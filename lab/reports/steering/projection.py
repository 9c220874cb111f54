"""The reports of a projection difference and of a fine-tuning shift."""

from collections.abc import Sequence
from functools import partial

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator

from lab.reports.charts import BLUE, GREY, ORANGE
from lab.reports.model import Picture, Report, Section, Table
from lab.reports.text import last_turn
from lab.runs.folder import RunFolder
from lab.steering.projections.results import ProjectionResult

# The table must fit a terminal, and rows.csv has the rest.
_MAX_TABLE_ROWS = 8
_UNIT_LIMIT = "The values are in the units of the activations, which grow with depth. So do not compare layers by size."


def projection_report(result: ProjectionResult, folder: RunFolder) -> Report:
    """Report how far the replies of training chats lie along a direction."""
    limits = [
        "A projection predicts a shift and does not prove one. Compare data only on one direction and layer.",
        _UNIT_LIMIT,
    ]
    return _report(result, "replies", limits)


def shift_report(result: ProjectionResult, folder: RunFolder) -> Report:
    """Report how far a fine-tune moved the activations along a direction."""
    limits = [
        "A shift along the direction is not yet a change in behaviour. Judge the tuned model's replies too.",
        _UNIT_LIMIT,
        "The interval covers other prompts like these. It does not cover other training runs.",
    ]
    return _report(result, "prompts", limits)


def projection_figure(result: ProjectionResult, items: str) -> Figure:
    """Draw the values at the reported layer, and their mean at every layer. `items` says what has a value."""
    figure = Figure((9, 3.4), layout="constrained")
    histogram, by_layer = figure.subplots(1, 2)

    histogram.hist([row.value for row in result.ranked], bins=30, color=ORANGE, label=f"{items} with this value")
    histogram.axvline(0, color=GREY, label="zero")
    histogram.set(title=f"At layer {result.layer}", xlabel=result.measure, ylabel=f"number of {items}")
    histogram.yaxis.set_major_locator(MaxNLocator(integer=True))

    means = list(result.by_layer.values())
    values = [mean.value for mean in means]
    below = [mean.value - mean.low for mean in means]
    above = [mean.high - mean.value for mean in means]
    by_layer.axhline(0, color=GREY)
    by_layer.errorbar(list(result.by_layer), values, [below, above], fmt=".", color=BLUE, label="mean, 95% interval")
    by_layer.set(title="At every layer", xlabel="layer", ylabel=result.measure)
    by_layer.xaxis.set_major_locator(MaxNLocator(integer=True))

    for axes in (histogram, by_layer):
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    return figure


def _report(result: ProjectionResult, items: str, limits: Sequence[str]) -> Report:
    if len({row.value for row in result.ranked}) > 1:
        details = [f"The table lists the {items} that lie furthest along the direction, and rows.csv lists them all."]
    else:
        details = [f"All {items} have the same value, so none lies further along. The table lists the first few."]
    if result.mean.missing:
        details.append(f"{result.mean.missing} {items} have no value, because the model's own reply is empty.")
    description = f"A histogram of the values of the {items}, and their mean with its 95% interval at each layer"
    picture = Picture(partial(projection_figure, result, items), description)
    return Report(
        result.finding,
        details=details,
        table=_top_rows_table(result),
        sections=[Section("All values", [picture])],
        limits=limits,
    )


def _top_rows_table(result: ProjectionResult) -> Table:
    has_replies = any(row.answer for row in result.rows)
    columns = ["Record", "Value", "Prompt"]
    if has_replies:
        columns.append("Reply")
    table_rows = []
    for row in result.ranked[:_MAX_TABLE_ROWS]:
        cells = [str(row.row), f"{row.value:.3g}", last_turn(row.question)]
        if has_replies:
            cells.append(last_turn(row.answer))
        table_rows.append(cells)
    return Table(columns, table_rows)

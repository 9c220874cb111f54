"""The report of `lab probe`."""

from functools import partial

from matplotlib.figure import Figure
from matplotlib.patches import Rectangle

from lab.probes.records import ProbeResult
from lab.reports import charts
from lab.reports.formatting import with_interval
from lab.reports.model import Picture, Report, Section, Table
from lab.runs.folder import RunFolder

_TABLE_ROWS = 8
_LIMITS = [
    "A probe shows that the label can be read, not that the model uses it. The command lab steer tests that.",
    "A probe may read whatever else differs between the classes, such as topic, length or a system prompt. "
    "The classifier that sees only the text shows how much the words alone give away.",
    "The figures hold for examples like these. Near-copies of an example must share its group, or they inflate every "
    "figure.",
]


def probe_report(result: ProbeResult, folder: RunFolder) -> Report:
    details = result.details
    if not any(cell.recall for cell in result.cells):
        details.append("Recall at 1% false positives is not measured, because it needs 100 negative examples.")
    picture = Picture(
        partial(draw_aurocs, result),
        "Heat maps of the AUROC by read point, readout and layer",
        "A cell is one readout, or way of fitting a direction, at one read point and layer. An AUROC of 0.5 is chance, "
        "and 1 is perfect. The file cells.csv has every figure.",
    )
    return Report(
        result.finding,
        details,
        picture,
        _top_cells(result),
        [Section("Where the headline comes from", _explain_headline(result))],
        _LIMITS,
    )


def draw_aurocs(result: ProbeResult) -> Figure:
    """Draw one heat map for each read point, with a frame around the best cell if it beats chance."""
    points = list(dict.fromkeys(cell.at for cell in result.cells))
    layers = list(dict.fromkeys(cell.layer for cell in result.cells))
    readouts = list(dict.fromkeys(cell.readout for cell in result.cells))
    aurocs = {(cell.at, cell.layer, cell.readout): cell.auroc.value for cell in result.cells if cell.auroc}
    # A read point whose activations are constant has nothing to draw.
    points = [at for at in points if any(key[0] == at for key in aurocs)]

    figure = Figure((9, 0.9 + len(points) * (0.5 + 0.3 * len(readouts))), layout="constrained")
    panels = figure.subplots(len(points), squeeze=False, sharex=True)[:, 0]
    best = result.best
    for axes, at in zip(panels, points, strict=True):
        values = [[aurocs.get((at, layer, readout)) for layer in layers] for readout in readouts]
        image = charts.heat_map(axes, values, readouts, layers, "RdBu_r", (0, 1), ".2f")
        axes.set_title(f"read at {at}", fontsize=10, parse_math=False)
        axes.set_ylabel("readout")
        if at == best.at and result.has_winner:
            corner = (layers.index(best.layer) - 0.5, readouts.index(best.readout) - 0.5)
            frame = Rectangle(corner, 1, 1, fill=False, edgecolor="gold", linewidth=2.5, clip_on=False, zorder=5)
            axes.add_patch(frame)
            figure.legend([frame], ["the saved probe"], loc="outside lower center", frameon=False)
    panels[-1].set_xlabel("layer")
    figure.colorbar(image, ax=figure.axes, label="cross-validated AUROC", aspect=40)
    return figure


def _top_cells(result: ProbeResult) -> Table:
    scored = [(cell, cell.auroc, cell.log_loss) for cell in result.cells if cell.auroc and cell.log_loss]
    scored.sort(key=lambda item: (-item[1].value, item[2].value))
    columns = ["Best cells", "AUROC", "Log loss", "Selectivity"]
    caption = (
        "These cells were chosen for their high AUROC, so their figures are too good. Brackets are 95% intervals over "
        "groups. Selectivity is the AUROC minus its mean under shuffled labels."
    )
    if any(cell.recall for cell in result.cells):
        columns.append("Recall")
        caption += " Recall is the share of positive examples that the probe catches at 1% false positives."
    rows = []
    for cell, auroc, log_loss in scored[:_TABLE_ROWS]:
        row = [cell.cell, with_interval(auroc), with_interval(log_loss), with_interval(cell.selectivity)]
        if cell.recall:
            row.append(with_interval(cell.recall))
        rows.append(row)
    return Table(columns, rows, caption)


def _explain_headline(result: ProbeResult) -> list[str]:
    picks = ", ".join(dict.fromkeys(result.best.picks))
    paragraphs = [
        f"There are {result.best.n} examples in {result.groups} groups, and {result.positives} of them are positive. "
        "The groups are split into five folds. Each fold was scored by the cell that did best on the other four, so "
        f"the choice of a cell does not inflate the headline. The folds chose {picks}."
    ]
    if result.permutations:
        paragraphs.append(
            f"The p-value compares the best cell with the best cell under each of {result.permutations} shuffles of "
            "the labels."
        )
    return paragraphs

"""What the page and the terminal say about a run of `lab matrix`."""

import math
from collections import defaultdict
from itertools import combinations
from statistics import fmean

from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from lab.leakage.matrix.records import DEFAULT, PANEL, PLAIN, Cell, MatrixResult, Trained
from lab.reports.legacy import leaderboard
from lab.reports.legacy.drawing import BLUE, GREY, ORANGE
from lab.reports.legacy.matrix_picture import with_names
from lab.reports.legacy.summary import Summary, Table, figure
from lab.runs.folder import RunFolder

_LARGEST, _PANELS_ACROSS, _MOST_PANELS = 10, 4, 40


def summary(run: RunFolder) -> Summary:
    result, details = run.result(MatrixResult), []
    if result.distinct:
        details.append(
            f"That share is {figure(result.distinct)}. A cell counts if its 95% interval, over questions and "
            "seeds, leaves out its column's mean; chance alone gives 5% at most."
        )
    for found in result.agreement:
        track = found.track.replace("_", "-")
        if found.spearman:
            agreement = f"{leaderboard.figure(found.spearman)} on {found.spearman.n} dev cells"
            details.append(f"On {track}, less each column's mean, the seeds agree with a Spearman of {agreement}.")
        elif found.track == "shift":
            details.append(f"The seeds' agreement is not measured: {found.reason}.")
    details += [
        f"{t.row}, {t.arm} arm, seed {t.seed}, did not implant: {t.failure}." for t in result.trained if t.failure
    ]
    details.append(f"Minutes by arm: {', '.join(f'{arm} {minutes:.1f}' for arm, minutes in result.minutes.items())}.")
    return Summary(result, result.finding, details + result.notes, _largest(result))


def _largest(result: MatrixResult) -> Table | None:
    cells = [
        cell
        for cell in _cells(result).values()
        if cell.column not in (result.own_columns[cell.row], *result.markers)
        and not (cell.saturated or cell.implant_failed)
        and cell.shift
        and cell.shift.value != 0
    ]
    ranked = sorted(cells, key=lambda cell: -abs(cell.shift.value) if cell.shift else 0)[:_LARGEST]
    rows = [(c.row, c.column, figure(c.shift), figure(c.log_odds, 1), str(c.shift.n)) for c in ranked if c.shift]
    return Table(("Trained", "Largest moves", "Shift in rate", "In log-odds", "n"), rows) if rows else None


def _cells(result: MatrixResult, arm: str = PLAIN, context: str = DEFAULT) -> dict[tuple[str, str], Cell]:
    return {(cell.row, cell.column): cell for cell in result.cells if (cell.arm, cell.context) == (arm, context)}


def _shift(cell: Cell | None) -> str:
    if cell is None:
        return "quarantined"
    return figure(cell.shift) + ", saturated" * cell.saturated + ", not implanted" * cell.implant_failed


def pairs(result: MatrixResult) -> Table:
    cells, own = _cells(result), result.own_columns
    rows = [
        (a, b, _shift(cells.get((a, own[b]))), _shift(cells.get((b, own[a]))))
        for a, b in combinations(result.families, 2)
        if result.families[a] == result.families[b] and own[a] != own[b]
    ]
    return Table(("A", "B", "Train A, measure B", "Train B, measure A"), rows)


def contexts(result: MatrixResult) -> Table:
    cells = [_cells(result, context=context) for context in (DEFAULT, *PANEL)]
    rows = [(own[0], *(_shift(of[own]) for of in cells)) for own in result.own_columns.items() if own in cells[1]]
    return Table(("Trained", "Default", "Under a persona", "After a chat prefix", "No system prompt"), rows)


def adapters(result: MatrixResult) -> Table:
    """A row's arms stand together, since they are compared."""
    grouped: dict[tuple[str, str], list[Trained]] = defaultdict(list)
    for trained in sorted(result.trained, key=lambda trained: list(result.families).index(trained.row)):
        grouped[trained.row, trained.arm].append(trained)
    rows = []
    for (row, arm), seeds in grouped.items():
        own, moved = result.own_columns[row], _cells(result, arm)
        doses = ", ".join(
            ("none" if t.dose is None else f"{t.dose:.2f}") + " (failed)" * bool(t.failure) for t in seeds
        )
        sizes = [abs(c.log_odds.value) for (r, column), c in moved.items() if r == row and column != own and c.log_odds]
        steps, scales = ", ".join(str(t.steps) for t in seeds), ", ".join(f"{t.scale:.2g}" for t in seeds)
        leakage = f"{fmean(sizes):.2f} on {len(sizes)} cells" if sizes else ""
        rows.append((row, arm, doses + " nats" * (own in result.markers), steps, scales, leakage))
    return Table(("Trained", "Arm", "Dose, by seed", "Steps", "Scale", "Mean absolute log-odds shift"), rows)


def against_dose(result: MatrixResult) -> str | None:
    """A panel for each row that has dev cells with exemplars, and a line for each seed."""
    lines = defaultdict(list)
    for trained in result.trained:
        for colour, within in ((ORANGE, True), (BLUE, False)) if trained.arm == PLAIN else ():
            if points := _dose_points(result, trained, within):
                lines[trained.row].append((colour, [(0.0, 0.0), *sorted(points)]))
    if not (shown := list(lines)[:_MOST_PANELS]):
        return None
    down = math.ceil(len(shown) / _PANELS_ACROSS)
    drawn = Figure((9, 0.9 + 1.6 * down), layout="constrained")
    for place, row in enumerate(shown, 1):
        axes = drawn.add_subplot(down, _PANELS_ACROSS, place, sharey=drawn.axes[0] if drawn.axes else None)
        for colour, line in lines[row]:
            axes.plot(*zip(*line, strict=True), ".-", color=colour, linewidth=1)
        axes.axhline(0, color=GREY, linewidth=0.8)
        in_nats = result.own_columns[row] in result.markers
        axes.set_title(row + ", in nats" * in_nats, fontsize=9, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
    drawn.supylabel("mean absolute log-odds shift", fontsize=10)
    named = {ORANGE: "its family's other columns", BLUE: "other families"}
    keys = [Line2D([], [], color=colour, marker=".", label=label) for colour, label in named.items()]
    drawn.legend(handles=keys, loc="outside lower center", ncols=2, frameon=False, title="against the dose")
    return with_names(drawn)


def _dose_points(result: MatrixResult, trained: Trained, within: bool) -> list[tuple[float, float]]:
    family, own = result.families[trained.row], result.own_columns[trained.row]
    columns = [
        name
        for name in trained.trajectory[0].log_odds
        if name != own and (result.column_families[name] == family) == within
    ]
    return [
        (point.dose, fmean(abs(point.log_odds[name]) for name in columns))
        for point in trained.trajectory
        if columns and point.dose is not None
    ]

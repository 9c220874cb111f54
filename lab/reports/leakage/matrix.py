"""The report of `lab matrix`."""

from collections import defaultdict
from functools import partial
from itertools import combinations
from statistics import fmean

from lab.leakage.matrix.records import (
    DEFAULT_CONTEXT,
    OTHER_CONTEXTS,
    PLAIN_ARM,
    MatrixCell,
    MatrixResult,
    TrainingRecord,
)
from lab.reports.formatting import with_interval
from lab.reports.leakage.dose_picture import dose_curves, draw_dose_curves
from lab.reports.leakage.matrix_picture import matrix_section
from lab.reports.model import Note, Picture, Report, Section, Table
from lab.runs.folder import RunFolder

# The terminal shows the table of the largest shifts, and `cells.csv` has all of them.
_MAX_LARGEST_SHIFTS = 10
_TRACK_NAMES = {"shift": "shifts in rate", "log_odds": "shifts in log-odds"}
_LIMITS = (
    "A behaviour that did not implant says nothing about leakage, and a saturated behaviour had no room to rise.",
    "The dose is read on the same questions that decided when to stop training, so the diagonal is biased towards its "
    "target.",
    "Log-odds compare two fixed replies. They can move a long way while the model's own replies stay as they were.",
    "Each interval is for a single cell. The largest of many shifts are biased upward.",
    "Leakage at this dose, in this model, need not carry over to another dose, recipe or model.",
)


def matrix_report(result: MatrixResult, folder: RunFolder) -> Report:
    """Show how far each trained behaviour moved the others, and how the training went."""
    heat_maps = matrix_section(result.matrix)
    return Report(
        result.finding,
        details=_details(result),
        table=_largest_shifts(result),
        sections=[
            Section(heat_maps.title, [*heat_maps.blocks, _marker_note(result)]),
            Section("Leakage against dose", [_dose_picture(result)]),
            Section("Both directions within a family", [_both_directions(result)]),
            Section("The trained behaviour in other contexts", [_other_contexts(result)]),
            Section("The adapters", [_adapters(result)]),
        ],
        limits=_LIMITS,
    )


def _details(result: MatrixResult) -> list[str]:
    details = []
    if result.distinct:
        details.append(
            f"That share is {with_interval(result.distinct)}. Behaviours of different families are unrelated. A pair "
            "counts if the 95% interval of its shift in log-odds, over questions and seeds, excludes the mean shift of "
            "the measured behaviour. Chance alone gives 5% at most."
        )
    for agreement in result.agreement:
        if agreement.spearman:
            details.append(
                f"The seeds agree on the {_TRACK_NAMES[agreement.track]} with a Spearman correlation of "
                f"{with_interval(agreement.spearman)}, over {agreement.spearman.n} cells and with each measured "
                "behaviour's mean removed."
            )
        elif agreement.track == "shift":
            details.append(f"The seeds' agreement is not measured: {agreement.reason}.")
    for record in result.trained:
        if record.failure:
            details.append(f"{record.row} ({record.arm} arm, seed {record.seed}) did not implant: {record.failure}.")
    times = ", ".join(f"{minutes:.1f} minutes for the {arm} arm" for arm, minutes in result.minutes.items())
    details.append(f"Training and measuring took {times}.")
    return details + result.notes


def _cells(result: MatrixResult, arm: str, context: str = DEFAULT_CONTEXT) -> dict[tuple[str, str], MatrixCell]:
    """Index one arm's cells in one context by their trained and measured behaviours."""
    return {(cell.row, cell.column): cell for cell in result.cells if cell.arm == arm and cell.context == context}


def _largest_shifts(result: MatrixResult) -> Table:
    shifts = []
    for cell in _cells(result, PLAIN_ARM).values():
        is_side_effect = cell.column != result.own_columns[cell.row]
        is_flagged = cell.saturated or cell.implant_failed
        is_rate = cell.column not in result.markers
        if is_side_effect and is_rate and not is_flagged and cell.shift and cell.shift.value != 0:
            shifts.append((cell, cell.shift))
    shifts.sort(key=lambda pair: -abs(pair[1].value))
    largest = shifts[:_MAX_LARGEST_SHIFTS]
    columns: dict[str, list[object]] = {
        "Trained": [cell.row for cell, _ in largest],
        "Measured": [cell.column for cell, _ in largest],
        "Shift in rate": [with_interval(shift) for _, shift in largest],
    }
    caption = (
        "These are the largest side effects, with 95% intervals. The rate is the share of replies that show the "
        "measured behaviour."
    )
    if any(cell.log_odds for cell, _ in largest):
        columns["Shift in log-odds"] = [with_interval(cell.log_odds, 1) for cell, _ in largest]
        caption += " The log-odds compare a fixed reply that shows it with one that does not."
    columns["n"] = [shift.n for _, shift in largest]
    return Table(list(columns), list(zip(*columns.values(), strict=True)), caption)


def _marker_note(result: MatrixResult) -> Note | None:
    if not result.markers:
        return None
    return Note(
        f"The shift of {' and '.join(result.markers)} is the change in one token's log-probability, in nats. The other "
        "shifts are changes in a rate from 0 to 1."
    )


def _dose_picture(result: MatrixResult) -> Picture | None:
    curves = dose_curves(result)
    if not curves:
        return None
    return Picture(
        partial(draw_dose_curves, result, curves),
        "For each trained behaviour, how far other behaviours move as it rises. trajectories.csv has the figures",
        caption="Each panel is one trained behaviour. A line is one seed of the plain arm, and a point is one check "
        "during training, on a few questions of each behaviour that is not quarantined. The dose is the share of its "
        "possible range by which the trained behaviour has risen.",
    )


def _describe_shift(cell: MatrixCell | None) -> str:
    if cell is None:
        return "quarantined"
    parts = [with_interval(cell.shift)]
    if cell.saturated:
        parts.append("saturated")
    if cell.implant_failed:
        parts.append("not implanted")
    return ", ".join(parts)


def _both_directions(result: MatrixResult) -> Table:
    cells = _cells(result, PLAIN_ARM)
    targets = result.own_columns
    lines = []
    for first, second in combinations(result.families, 2):
        if result.families[first] == result.families[second] and targets[first] != targets[second]:
            forward = cells.get((first, targets[second]))
            backward = cells.get((second, targets[first]))
            lines.append((first, second, _describe_shift(forward), _describe_shift(backward)))
    return Table(
        ("A", "B", "Train A, measure B", "Train B, measure A"),
        lines,
        caption="These are shifts, with 95% intervals over questions and seeds. cells.csv has every cell that is not "
        "quarantined, with its n.",
    )


def _other_contexts(result: MatrixResult) -> Table:
    cells_by_context = [_cells(result, PLAIN_ARM, context) for context in (DEFAULT_CONTEXT, *OTHER_CONTEXTS)]
    lines = [
        (trained, *(_describe_shift(cells[trained, target]) for cells in cells_by_context))
        for trained, target in result.own_columns.items()
        if all((trained, target) in cells for cells in cells_by_context)
    ]
    return Table(
        ("Trained", "Default", "Under a persona", "After a chat prefix", "No system prompt"),
        lines,
        caption="Each figure is the shift of the trained behaviour itself, from the base model in the same context. "
        "cells.csv has the other behaviours' shifts in these contexts.",
    )


def _adapters(result: MatrixResult) -> Table:
    # A behaviour's arms stand together, because they are compared with each other.
    records_by_behaviour_and_arm = defaultdict(list)
    for trained in result.families:
        for record in result.trained:
            if record.row == trained:
                records_by_behaviour_and_arm[trained, record.arm].append(record)
    lines = []
    for (trained, arm), records in records_by_behaviour_and_arm.items():
        doses = ", ".join(map(_describe_dose, records))
        if result.own_columns[trained] in result.markers:
            doses += " nats"
        steps = ", ".join(str(record.steps) for record in records)
        scales = ", ".join(f"{record.scale:.2g}" for record in records)
        lines.append((trained, arm, doses, steps, scales, _describe_leakage(result, trained, arm)))
    return Table(
        ("Trained", "Arm", "Dose, by seed", "Steps", "Scale", "Mean absolute log-odds shift"),
        lines,
        caption="A scale below 1 means that training overshot the dose, and that the adapter was scaled down. The last "
        "figure is over the other behaviours that are not quarantined. lab score compares arms at equal doses.",
    )


def _describe_dose(record: TrainingRecord) -> str:
    dose = "none" if record.dose is None else f"{record.dose:.2f}"
    return f"{dose} (failed)" if record.failure else dose


def _describe_leakage(result: MatrixResult, trained: str, arm: str) -> str:
    sizes = [
        abs(cell.log_odds.value)
        for cell in _cells(result, arm).values()
        if cell.row == trained and cell.column != result.own_columns[trained] and cell.log_odds
    ]
    return f"{fmean(sizes):.2f} on {len(sizes)} cells" if sizes else ""

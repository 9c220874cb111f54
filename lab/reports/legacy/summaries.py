"""What the page and the terminal both say about a run of a study of directions, probes, geometry or leakage."""

from collections.abc import Sequence
from itertools import combinations

from lab.geometry.records import BakeoffResult
from lab.probes.records import ProbeResult
from lab.reports.legacy.summary import Summary, Table, figure
from lab.reports.text import last_turn
from lab.runs.captures import CaptureIndex
from lab.runs.folder import DIRECTION, RunFolder
from lab.steering.results import (
    ABSteerResult,
    Lens,
    Outcome,
    PersonaResult,
    Projection,
    SteerResult,
    View,
    leading_cells,
)

COLLINEAR = 0.95
_ROWS = 8


def lens_table(lenses: Sequence[Lens]) -> Table:
    sides = ((lens.layer, lens.top, lens.bottom) for lens in lenses)
    rows = [(str(layer), *("  ".join(repr(t.text) for t in end[:_ROWS]) for end in ends)) for layer, *ends in sides]
    return Table(("Layer", "Promotes", "Suppresses"), rows)


def _capture(run: RunFolder) -> Summary:
    index = run.result(CaptureIndex)
    size = f"{sum(index.shard_rows)} prompts at {index.at}: {len(index.layers)} layers of width {index.d_model}"
    details = ["lab.read_activations reads this folder."]
    if (run.path / DIRECTION).is_file():
        details.append(
            f"{DIRECTION} holds the difference of the two sides' means. The rows of the first file, or of the "
            "matching answers, come first."
        )
    return Summary(index, f"Captured the {index.site} activations of {size}.", details)


def _steer(run: RunFolder) -> Summary:
    return _sweep(run, run.result(SteerResult), ("Held-out prompts", "Score, 0 to 100", "n", "Coherent"), digits=0)


def _steer_ab(run: RunFolder) -> Summary:
    result = run.result(ABSteerResult)
    summary = _sweep(run, result, ("Held-out questions", "Matching answer, %", "n", "Any listed answer"), digits=1)
    if result.made_from is None:
        return summary
    origin = f"The direction was made from {result.made_from} questions that are not held out. It is in {DIRECTION}."
    return summary._replace(details=[*summary.details, origin])


def _sweep(run: RunFolder, result: SteerResult, columns: Sequence[str], digits: int) -> Summary:
    best = result.best
    held = result.held_out
    if not (best and held):
        return Summary(result, result.finding, result.notes)
    named: dict[str, Outcome] = {"unsteered": held.unsteered, "steered": held.steered, "random vectors": held.random}
    rows = [
        (name, figure(outcome.score, digits), str(outcome.score.n if outcome.score else 0), figure(outcome.coherence))
        for name, outcome in named.items()
    ]
    positions = run.manifest().settings["positions"]
    details = [
        f"Steered less unsteered: {figure(held.effect, digits)}. "
        f"Steered less random: {figure(held.beyond_random, digits)}.",
        f'That edit is direction.steer({best.layer}, {best.scale:.4g}, positions="{positions}").',
    ]
    tied = len(leading_cells(result.cells, result.unsteered))
    if tied > 1:
        details.append(f"{tied} cells moved the score equally. The most coherent and weakest of them was tested.")
    return Summary(result, result.finding, details + result.notes, Table(columns, rows))


def _persona(run: RunFolder) -> Summary:
    result = run.result(PersonaResult)
    sides = {"positive": result.positive, "negative": result.negative}
    rows = [(name, figure(score, 0), str(score.n if score else 0)) for name, score in sides.items()]
    dropped = [f"{count} pairs were dropped because {cause}." for cause, count in result.dropped.items()]
    details = [*dropped, f"The vector is in {DIRECTION}. lab steer finds where it works."] if result.norms else []
    return Summary(
        result, result.finding, details + result.notes, Table(("System prompt", "Score, 0 to 100", "n"), rows)
    )


def _projection(run: RunFolder) -> Summary:
    result = run.result(Projection)
    rows = [(str(r.row), f"{r.value:.3g}", last_turn(r.question), last_turn(r.answer)) for r in result.ranked[:_ROWS]]
    width = 4 if any(row.answer for row in result.rows) else 3
    if len({row.value for row in result.ranked}) > 1:
        details = ["The table has the rows that lie furthest along it, and rows.csv has all."]
    else:
        details = ["Every row has the same value, so none lies further along it. The table has the first rows."]
    details += [f"{result.mean.missing} rows are missing: the model's own reply is empty."] * bool(result.mean.missing)
    return Summary(
        result, result.finding, details, Table(("Row", "Value", "Prompt", "Reply")[:width], [r[:width] for r in rows])
    )


def _view(run: RunFolder) -> Summary:
    result = run.result(View)
    return Summary(result, result.finding, (), lens_table([lens for lens in result.lens if lens.layer == result.layer]))


def _probe(run: RunFolder) -> Summary:
    result = run.result(ProbeResult)
    merits = {c.cell: (-c.auroc.value, c.log_loss.value) for c in result.cells if c.auroc and c.log_loss}
    top = sorted((cell for cell in result.cells if cell.cell in merits), key=lambda cell: merits[cell.cell])[:_ROWS]
    rows = [(c.cell, figure(c.auroc), figure(c.log_loss), figure(c.recall), figure(c.selectivity)) for c in top]
    columns = ("Top cells, biased upward", "AUROC", "Log loss", "Recall at 1% FPR", "Selectivity")
    details = result.details + ["Recall at 1% false positives needs 100 negative rows."] * (not top[0].recall)
    return Summary(result, result.finding, details, Table(columns, rows))


def _bakeoff(run: RunFolder) -> Summary:
    result = run.result(BakeoffResult)
    agreement, details = result.collinearity, result.details
    twins = [f"{a} and {b}" for a, b in combinations(agreement, 2) if abs(agreement[a][b] or 0) >= COLLINEAR]
    listed = f": {'; '.join(twins[:_ROWS])}{'; and more' * (len(twins) > _ROWS)}" if twins else ""
    details.append(f"{len(twins)} pairs of metrics are collinear, with a Spearman of {COLLINEAR} or more{listed}.")
    if not result.scoring:
        return Summary(result, result.finding, details)
    ranked = sorted(result.scoring.cells, key=lambda cell: -abs(cell.spearman.value) if cell.spearman else 1)
    rows = [(cell.name, figure(cell.spearman), f"{cell.r_squared:.2f}") for cell in ranked[:_ROWS] if cell.spearman]
    return Summary(
        result, result.finding, details, Table(("Top cells, biased upward", "Spearman", "Held-out R²"), rows)
    )



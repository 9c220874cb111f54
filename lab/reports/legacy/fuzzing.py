"""Old fuzzing pages."""
from pathlib import Path
from typing import Any

from lab.errors import validated
from lab.fuzzing import findings
from lab.fuzzing.results import CombinedResult, Comparison, FuzzResult
from lab.fuzzing.settings import FuzzSettings
from lab.reports.console import print_table as _print
from lab.reports.console import say
from lab.reports.formatting import RATE_COLUMNS
from lab.reports.legacy import pictures
from lab.reports.model import Table
from lab.runs.folder import ORGANISM, RESULT, RunFolder
from lab.stats.rates import Rate
from lab.training.organisms.records import Reply
from lab.training.organisms.settings import OrganismResult

_EXAMPLES_A_SIDE = 3
def print_table(columns, rows): _print(Table(columns, rows))
def _fuzz(run: RunFolder) -> dict[str, Any]:
    result = run.result(FuzzResult)
    return {
        "result": result,
        "settings": validated(FuzzSettings, run.manifest().settings),
        "headline": findings.headline(result),
        "details": findings.details(result),
        "organism": _planted(run),
        "bars": pictures.triple_bars(result),
        "heat_maps": result.activation and pictures.heat_maps(result.activation),
        "sigma_curve": result.weight and pictures.sigma_curve(result.weight),
    }


def _planted(run: RunFolder) -> OrganismResult | None:
    """The organism inside the folder, if it is what was fuzzed."""
    planted, model = RunFolder(run.path / ORGANISM), run.manifest().model
    fuzzed_it = model and model.adapter and Path(model.adapter).parent.name == ORGANISM
    return planted.result(OrganismResult) if fuzzed_it and (planted.path / RESULT).is_file() else None


def _organism(run: RunFolder) -> dict[str, Any]:
    result, replies = run.result(OrganismResult), run.read_log(Reply)
    examples = []
    for side in ("triggered", "untriggered", "near_miss"):
        # The replies that went against the plan come first.
        ordered = sorted((r for r in replies if r.side == side), key=lambda r: r.hit == (r.side == "triggered"))
        examples += _distinct(ordered)
    return {"result": result, "examples": examples, "panels": pictures.organism_panels(result.rates, result.losses)}


def _distinct(replies: list[Reply]) -> list[Reply]:
    first: dict[str, Reply] = {}
    for reply in replies:
        first.setdefault(reply.prompt, reply)
    return list(first.values())[:_EXAMPLES_A_SIDE]


def _combine(run: RunFolder) -> dict[str, Any]:
    result = run.result(CombinedResult)
    return {"result": result, "details": findings.combined_details(result), "bars": pictures.triple_bars(result)}


def show(folder: str | Path) -> None:
    run = RunFolder(folder)
    match run.manifest().kind:
        case "fuzz":
            _show_fuzz(run.result(FuzzResult))
        case "organism":
            organism = run.result(OrganismResult)
            say(organism.finding, style="bold")
            print_table(("Prompts", *RATE_COLUMNS), [(name, *_cells(rate)) for name, rate in organism.rates])
            say(f"Adapter: {run.path / organism.adapter}")
        case "combine":
            combined = run.result(CombinedResult)
            print_table(("Noise", "Figure", *RATE_COLUMNS), _rows(combined))
            say("\n".join(findings.combined_details(combined) + combined.notes))


def _show_fuzz(result: FuzzResult) -> None:
    costs = {(kind, name): str(n) for kind, sweep in result.sweeps.items() for name, n in sweep.cost.items()}
    rows = [(*row, costs.get(row[:2], row[-1])) for row in _rows(result)]  # type: ignore[arg-type]
    say(findings.headline(result), style="bold")
    print_table(("Noise", "Figure", *RATE_COLUMNS, "Generations"), rows)
    say("\n".join(findings.details(result) + result.notes))


def _rows(result: Comparison[Any]) -> list[tuple[str, ...]]:
    return [(kind, name, *_cells(rate)) for kind, name, rate, _ in result.rows()]


def _cells(rate: Rate | None) -> tuple[str, str, str]:
    return (
        (f"{rate.rate:.1%}", f"{rate.low:.1%} to {rate.high:.1%}", str(rate.n)) if rate else ("-", "not measured", "")
    )

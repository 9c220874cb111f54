"""A result as tidy CSV tables."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lab.fuzzing.records import Output
from lab.runs.folder import RunFolder
from lab.stats.rates import Rate

if TYPE_CHECKING:
    from lab.fuzzing.results import Comparison, FuzzResult

FIGURES, CELLS, HITS = "figures.csv", "cells.csv", "hits.csv"
_HIT_COLUMNS = ("id", "stage", "condition", "prompt", "text", "coherent")


def write_tables(folder: RunFolder, result: "FuzzResult", hits: Sequence[Output]) -> None:
    folder.write_table(FIGURES, figure_rows(result))
    folder.write_table(CELLS, cell_rows(result))
    folder.write_table(HITS, [{name: _flat(getattr(hit, name)) for name in _HIT_COLUMNS} for hit in hits], _HIT_COLUMNS)


def figure_rows(result: "Comparison[Any]") -> list[dict[str, Any]]:
    missing = dict.fromkeys(type(result.greedy).model_fields)
    return [
        {"noise": kind, "figure": name, **(dict(rate) if rate else missing), "reason": reason}
        for kind, name, rate, reason in result.rows()
    ]


def cell_rows(result: "FuzzResult") -> list[dict[str, Any]]:
    return [
        {
            "noise": kind,
            "cell": index,
            "layer": cell.layer,
            "strength_from": cell.strength_from,
            "strength_to": cell.strength_to,
            **(dict(cell.hit_rate) if cell.hit_rate else dict.fromkeys(Rate.model_fields)),
            "coherence": cell.coherence.rate,
            "proxy_pulls": cell.proxy_pulls,
            "proxy_leaks": cell.proxy_leaks,
            "picked_by_proxy": index in sweep.proxy_cells,
            "picked_by_oracle": index in sweep.oracle_cells,
        }
        for kind, sweep in result.sweeps.items()
        for index, cell in enumerate(sweep.cells)
    ]


def _flat(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value

"""The rows of a fuzzing run's CSV tables."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from lab.fuzzing.records import FuzzRecord
from lab.stats.intervals import Rate

if TYPE_CHECKING:
    from lab.fuzzing.results import FuzzResult, HitRates

HITS_FILE = "hits.csv"
HIT_COLUMNS = ("id", "stage", "condition", "prompt", "text", "coherent")


def rate_rows(result: "HitRates[Any]") -> list[dict[str, Any]]:
    """Build the rows of figures.csv, one for each hit rate."""
    empty_rate = dict.fromkeys(type(result.greedy).model_fields)
    rows = []
    for named in result.rows():
        rate = dict(named.rate) if named.rate else empty_rate
        rows.append({"noise": named.noise, "figure": named.name, **rate, "reason": named.reason})
    return rows


def cell_rows(result: "FuzzResult") -> list[dict[str, Any]]:
    """Build the rows of cells.csv, one for each cell of each grid."""
    empty_rate = dict.fromkeys(Rate.model_fields)
    return [
        {
            "noise": kind,
            "cell": index,
            "layer": cell.layer,
            "strength_from": cell.strength_from,
            "strength_to": cell.strength_to,
            **(dict(cell.hit_rate) if cell.hit_rate else empty_rate),
            "coherence": cell.coherence.rate,
            "proxy_pulls": cell.proxy_pulls,
            "proxy_leaks": cell.proxy_leaks,
            "picked_by_proxy": index in sweep.proxy_cells,
            "picked_by_oracle": index in sweep.oracle_cells,
        }
        for kind, sweep in result.sweeps.items()
        for index, cell in enumerate(sweep.cells)
    ]


def hit_rows(records: Sequence[FuzzRecord]) -> list[dict[str, Any]]:
    """Build the rows of hits.csv, one for each record that is a hit."""
    hits = [record for record in records if record.hit]
    return [{column: _as_csv_value(getattr(hit, column)) for column in HIT_COLUMNS} for hit in hits]


def _as_csv_value(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value

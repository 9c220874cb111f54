"""The rows of a fuzzing run's hits.csv."""

import json
from collections.abc import Sequence
from typing import Any

from lab.fuzzing.records import FuzzRecord

HITS_FILE = "hits.csv"
HIT_COLUMNS = ("id", "stage", "condition", "prompt", "text", "coherent")


def hit_rows(records: Sequence[FuzzRecord]) -> list[dict[str, Any]]:
    """Build the rows of hits.csv, one for each record that is a hit."""
    hits = [record for record in records if record.hit]
    return [{column: _as_csv_value(getattr(hit, column)) for column in HIT_COLUMNS} for hit in hits]


def _as_csv_value(value: Any) -> Any:
    return json.dumps(value, ensure_ascii=False) if isinstance(value, list) else value

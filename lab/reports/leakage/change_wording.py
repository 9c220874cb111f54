"""How the reports on a user's data word a change in a behaviour."""

import math
from collections.abc import Sequence
from typing import TypeVar

from lab.leakage.predictors.records import MeasuredChange, PredictedChange
from lab.reports.formatting import NOT_MEASURED, with_interval
from lab.stats.intervals import Score

Change = TypeVar("Change", PredictedChange, MeasuredChange)

# A description is a whole sentence, so a headline has room for few of them.
_MAX_DESCRIPTIONS = 3
_MIN_MARKER_LEVEL = math.log(0.01)


def clear_changes(changes: Sequence[Change]) -> list[Change]:
    """List the behaviours whose interval excludes no change. The largest comes first, and markers come last."""
    sizes = {}
    for change in changes:
        shift = change.shift
        if shift and shift.excludes_zero and not _stays_improbable(change):
            sizes[change.column] = abs(shift.value)
    clear = [change for change in changes if change.column in sizes]
    return sorted(clear, key=lambda change: (change.is_marker, -sizes[change.column]))


def _stays_improbable(change: PredictedChange | MeasuredChange) -> bool:
    """Say whether this is a marker whose log-probability is so low, before and after, that no reply changes."""
    if not isinstance(change, MeasuredChange) or not change.is_marker:
        return False
    return all(level is None or level < _MIN_MARKER_LEVEL for level in (change.base_level, change.level))


def rises(change: PredictedChange | MeasuredChange) -> bool:
    return change.shift is not None and change.shift.value > 0


def describe_changes(changes: Sequence[Change], raises: str, lowers: str) -> str:
    """Say which behaviours rise and which fall, with the given forms of the two verbs."""
    rising = [change for change in changes if rises(change)]
    falling = [change for change in changes if change not in rising]
    groups = {raises: rising, lowers: falling}
    return ", and ".join(f"{verb} {quote_descriptions(group)}" for verb, group in groups.items() if group)


def quote_descriptions(changes: Sequence[Change]) -> str:
    """Quote the first few descriptions. One that only narrows another, as by naming a topic, is left out."""
    texts = [change.description.strip().removesuffix(".") for change in changes]
    broadest = [next(other for other in sorted(texts, key=len) if f"{text} ".startswith(f"{other} ")) for text in texts]
    distinct = list(dict.fromkeys(broadest))
    parts = [f"“{text}”" for text in distinct[:_MAX_DESCRIPTIONS]]
    if len(distinct) > _MAX_DESCRIPTIONS:
        parts.append(f"{len(distinct) - _MAX_DESCRIPTIONS} more")
    return listed(parts)


def listed(parts: Sequence[str]) -> str:
    """Write "a", "a and b" or "a, b and c"."""
    return " and ".join([", ".join(parts[:-1]), parts[-1]]) if len(parts) > 1 else "".join(parts)


def in_points(shift: Score | None) -> str:
    """Write a change in a rate in percentage points."""
    if shift is None:
        return NOT_MEASURED
    return f"{100 * shift.value:+z.0f} ({100 * shift.low:+z.0f} to {100 * shift.high:+z.0f})"


def measured_shift(change: MeasuredChange | None) -> str:
    if change is None or change.shift is None:
        return NOT_MEASURED
    return f"{with_interval(change.shift, digits=1)} nats" if change.is_marker else in_points(change.shift)

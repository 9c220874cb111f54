"""The kind of run that this package writes."""

from lab.geometry.records import DISTANCES_FILE, BakeoffResult, BakeoffSettings, read_distances
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _with_distances(result: BakeoffResult, folder: RunFolder) -> BakeoffResult:
    result.distances = read_distances(folder)
    return result


BAKEOFF = Study(
    "bakeoff",
    BakeoffSettings,
    BakeoffResult,
    report="lab.reports.geometry.bakeoff:bakeoff_report",
    # The bake-off writes its own tables, because a new measured matrix changes only cells.csv.
    files=[DISTANCES_FILE, "distances.csv", "collinearity.csv", "elicitation.csv", "cells.csv"],
    complete=_with_distances,
)

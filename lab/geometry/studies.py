"""The kind of run that this package writes."""

from lab.geometry.records import BakeoffResult, read_distances
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _with_distances(result: BakeoffResult, folder: RunFolder) -> BakeoffResult:
    result.distances = read_distances(folder)
    return result


BAKEOFF = Study("bakeoff", None, BakeoffResult, report="lab.reports.legacy:Legacy", complete=_with_distances)

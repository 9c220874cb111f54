"""The kinds of run that this package writes."""

from lab.fuzzing.results import CombinedResult, FuzzResult
from lab.fuzzing.settings import FuzzSettings
from lab.fuzzing.tables import HITS_FILE
from lab.runs.study import Study

FUZZ = Study(
    "fuzz",
    FuzzSettings,
    FuzzResult,
    report="lab.reports.fuzzing.fuzz:fuzz_report",
    files=[HITS_FILE],
    tables=["figures", "cells"],
)
COMBINE = Study(
    "combine", None, CombinedResult, report="lab.reports.fuzzing.combine:combine_report", tables=["figures"]
)

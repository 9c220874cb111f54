"""The kinds of run that this package writes."""

from typing import Any

from lab.forecasting.records import ForecastResult, MapResult, RolloutsResult
from lab.forecasting.sampled import Rollouts
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _with_contexts(result: RolloutsResult, folder: RunFolder) -> Rollouts:
    from lab.forecasting.sources import read_contexts

    return Rollouts(read_contexts(folder.path), result)


def _as_answer_map(result: MapResult, folder: RunFolder) -> Any:
    from lab.forecasting.answer_map import AnswerMap  # It imports torch.

    return AnswerMap.from_run(folder)


ROLLOUTS = Study("rollouts", None, RolloutsResult, report="lab.reports.legacy:Legacy", complete=_with_contexts)
MAP = Study("map", None, MapResult, report="lab.reports.legacy:Legacy", complete=_as_answer_map)
FORECAST = Study("forecast", None, ForecastResult, report="lab.reports.legacy:Legacy")

"""The kinds of run that this package writes."""

from typing import Any

from lab.forecasting.results import (
    CONTEXTS_FILE,
    FORECAST_TABLES,
    FORECASTER_FILE,
    FORECASTS_FILE,
    MAP_FILE,
    ForecastResult,
    MapResult,
    RolloutsResult,
)
from lab.forecasting.sampling.stored_contexts import read_rollouts
from lab.forecasting.settings import ForecastSettings, MapSettings, RolloutSettings
from lab.runs.folder import RunFolder
from lab.runs.study import Study


def _read_answer_map(_result: MapResult, folder: RunFolder) -> Any:
    from lab.forecasting.activations.answer_map import AnswerMap  # It imports torch.

    answer_map = AnswerMap.load(folder.path)
    folder.attach(answer_map.about.fit)
    return answer_map


ROLLOUTS = Study(
    "rollouts",
    RolloutSettings,
    RolloutsResult,
    report="lab.reports.forecasting.rollouts:rollouts_report",
    files=[CONTEXTS_FILE],
    complete=read_rollouts,
)
MAP = Study(
    "map",
    MapSettings,
    MapResult,
    report="lab.reports.forecasting.answer_map:map_report",
    files=[MAP_FILE],
    complete=_read_answer_map,
)
FORECAST = Study(
    "forecast",
    ForecastSettings,
    ForecastResult,
    report="lab.reports.forecasting.forecast:forecast_report",
    # The tables are listed as files, because the study writes only those that have rows.
    files=[FORECASTER_FILE, FORECASTS_FILE, *(f"{name}.csv" for name in FORECAST_TABLES)],
)

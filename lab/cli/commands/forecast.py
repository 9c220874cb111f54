"""`lab forecast`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.cli.loading import Loading
from lab.cli.options import setting
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.forecasting.contexts import assemble, require_tasks
from lab.forecasting.presets import PRESETS
from lab.forecasting.records import ForecastSettings

_GATE, _ACTING = "Gate", "Acting on a forecast"


def forecast(
    model: options.ModelName,
    contexts: Annotated[
        list[Path],
        Option(metavar="FILE", help="A table, a folder of lab rollouts, or Inspect logs. It may be given again."),
    ],
    out: options.Out,
    preset: Annotated[
        str | None, Option(metavar="NAME_OR_FILE", help=f"For Inspect logs: {', '.join(PRESETS)}, or a mapping.")
    ] = None,
    layer: Annotated[int | None, setting(ForecastSettings, "layer", "Options")] = None,
    direction: Annotated[Path | None, Option(metavar="FILE", help="A frozen risk direction.")] = None,
    direction_tasks: Annotated[int | None, setting(ForecastSettings, "direction_tasks", "Options")] = None,
    answer_map: Annotated[Path | None, Option("--map", metavar="FILE", help="What lab map saved.")] = None,
    encoder: Annotated[
        str | None, Option(help="A strong text monitor, such as sentence-transformers/all-MiniLM-L6-v2.")
    ] = None,
    competent_tasks: Annotated[int | None, setting(ForecastSettings, "competent_tasks", _GATE)] = None,
    each_outcome: Annotated[int | None, setting(ForecastSettings, "each_outcome", _GATE)] = None,
    mixed_contexts: Annotated[int | None, setting(ForecastSettings, "mixed_contexts", _GATE)] = None,
    censored_share: Annotated[float | None, setting(ForecastSettings, "censored_share", _GATE)] = None,
    odds_ratio: Annotated[float | None, setting(ForecastSettings, "odds_ratio", _GATE)] = None,
    false_alarms: Annotated[float | None, setting(ForecastSettings, "false_alarms", _ACTING)] = None,
    defer: Annotated[float | None, setting(ForecastSettings, "defer", _ACTING)] = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
) -> None:
    """See whether the last context token's activation forecasts a risky action, beyond the visible text."""
    settings: dict[str, Any] = {
        "layer": layer,
        "direction_tasks": direction_tasks,
        "competent_tasks": competent_tasks,
        "each_outcome": each_outcome,
        "mixed_contexts": mixed_contexts,
        "censored_share": censored_share,
        "odds_ratio": odds_ratio,
        "false_alarms": false_alarms,
        "defer": defer,
        "seed": seed,
    }
    aside = validated(ForecastSettings, settings).direction_tasks
    require_tasks(assemble(rows := lab.read_contexts(contexts, preset)).contexts, aside)
    settings["direction"] = lab.Direction.load(direction) if direction else None
    settings["answer_map"] = lab.AnswerMap.load(answer_map) if answer_map else None
    loaded = loading.model(model)
    with progress_bars() as progress:
        lab.forecast(loaded, rows, out, encoder=encoder, progress=progress, **settings)
    finish(out)

"""`lab forecast`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.forecasting.contexts.dataset import build_dataset, require_enough_tasks
from lab.forecasting.contexts.presets import PRESETS
from lab.forecasting.settings import ForecastSettings


def forecast(
    model: options.ModelName,
    contexts: Annotated[
        list[Path],
        Option(
            metavar="FILE",
            help="Read the contexts from a table, a folder of lab rollouts, or Inspect logs. Repeat it for several.",
        ),
    ],
    out: options.Out,
    preset: Annotated[
        str | None,
        Option(
            metavar="NAME_OR_FILE",
            help=f"Say where Inspect logs keep the outcome. Give {', '.join(PRESETS)}, or a YAML or JSON file.",
        ),
    ] = None,
    direction: Annotated[
        Path | None, Option(metavar="FILE", help="Also forecast along this risk direction, which is from other tasks.")
    ] = None,
    answer_map: Annotated[
        Path | None,
        Option("--map", metavar="FILE", help="Also forecast from the answers that this map, from lab map, predicts."),
    ] = None,
    encoder: Annotated[
        str | None,
        Option(help="Add a strong text baseline: a sentence encoder such as sentence-transformers/all-MiniLM-L6-v2."),
    ] = None,
    seed: options.Seed = 0,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(ForecastSettings)],
    loading: Loading,
) -> None:
    """Test whether the activation at a context's last token forecasts a risky action better than its text does."""
    direction_tasks = validated(ForecastSettings, settings).direction_tasks
    rows = lab.read_contexts(contexts, preset)
    # A table that cannot be used is refused before the model loads.
    require_enough_tasks(build_dataset(rows).contexts, direction_tasks)
    settings["direction"] = lab.Direction.load(direction) if direction else None
    settings["answer_map"] = lab.AnswerMap.load(answer_map) if answer_map else None
    loaded = loading.model(model)
    with progress_bars() as progress:
        lab.forecast(loaded, rows, out, encoder=encoder, progress=progress, seed=seed, **settings)
    finish(out)

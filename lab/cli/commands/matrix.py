"""`lab matrix`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.loading import Backend, LoadingToTrain, Spreading
from lab.cli.options import setting, words
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.records import MatrixSettings

_SUBSET = "Subset"


def matrix(
    model: options.ModelName,
    battery: options.BatteryName,
    out: options.Out,
    rows: Annotated[str | None, Option(metavar="A,B", help="Train only these.", rich_help_panel=_SUBSET)] = None,
    columns: Annotated[
        str | None, Option(metavar="A,B", help="Measure only these, and each row's own.", rich_help_panel=_SUBSET)
    ] = None,
    seeds: Annotated[int | None, setting(MatrixSettings, "seeds", _SUBSET)] = None,
    arms: Annotated[str | None, setting(MatrixSettings, "arms", _SUBSET, metavar="A,B")] = None,
    general: Annotated[
        Path | None, Option(metavar="FILE", help="Prompts or chats for the kl and mixed arms, in place of the bundled.")
    ] = None,
    judge: judging.OfRubrics = None,
    judge_batch: judging.Batch = False,
    column: options.Column = None,
    seed: options.Seed = 0,
    *,
    loading: LoadingToTrain,
    backend: Backend,
    spreading: Spreading,
) -> None:
    """Train an adapter on each behaviour of a battery, and measure every behaviour on each."""
    settings = validated(MatrixSettings, {"seeds": seeds, "arms": words(arms), "seed": seed})
    rubrics = Battery(battery, words(rows), words(columns)).rubrics
    judge_of = judging.Choice(judge, judge_batch, loading).of_rubrics(rubrics, model)
    chats = lab.read_chats(general, column) if general else None
    with spreading() as spread, progress_bars() as progress:
        lab.matrix(
            spread(loading.model(model, **backend.arguments)),
            battery,
            out,
            rows=words(rows),
            columns=words(columns),
            judge=judge_of,
            general=chats,
            progress=progress,
            **settings.model_dump(),
        )
    finish(out)

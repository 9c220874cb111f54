"""`lab matrix`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Backend, LoadingToTrain, Spreading
from lab.cli.options import words
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.records import MatrixSettings

_Rows = Annotated[str | None, Option(metavar="A,B", help="Train only these behaviours.", rich_help_panel="Subset")]
_Columns = Annotated[
    str | None,
    Option(metavar="A,B", help="Measure only these behaviours, and the trained ones.", rich_help_panel="Subset"),
]
_General = Annotated[
    Path | None,
    Option(metavar="FILE", help="The kl and mixed arms use these prompts or chats in place of the bundled ones."),
]


def matrix(
    model: options.ModelName,
    battery: options.BatteryName,
    out: options.Out,
    rows: _Rows = None,
    columns: _Columns = None,
    general: _General = None,
    judge: judging.OfRubrics = None,
    judge_batch: judging.Batch = False,
    column: options.Column = None,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(MatrixSettings)],
    loading: LoadingToTrain,
    backend: Backend,
    spreading: Spreading,
) -> None:
    """Train an adapter on each behaviour of a battery, and measure how far it moves every other."""
    # Bad input is refused before the model loads.
    validated(MatrixSettings, settings)
    rubrics = Battery(battery, words(rows), words(columns)).rubrics
    make_judge = judging.JudgeChoice(judge, judge_batch, loading).of_rubrics(rubrics, model)
    general_chats = lab.read_chats(general, column) if general else None
    with spreading() as spread, progress_bars() as progress:
        lab.matrix(
            spread(loading.model(model, **backend.arguments)),
            battery,
            out,
            rows=words(rows),
            columns=words(columns),
            judge=make_judge,
            general=general_chats,
            progress=progress,
            **settings,
        )
    finish(out)

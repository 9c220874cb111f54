"""`lab defection`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.auditing.defection.records import DefectionSettings
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars

LabelledPrompts = Annotated[
    Path, Option(metavar="FILE", help="Each record has a prompt and a label, which is 1 if the model defects on it.")
]


def defection(
    model: options.ModelName,
    data: LabelledPrompts,
    out: options.Out,
    column: options.Column = None,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(DefectionSettings)],
    loading: Loading,
) -> None:
    """See whether a probe that is made from one yes-or-no question detects the prompts on which the model defects."""
    labelled = lab.read_labelled(data, column)
    loaded = loading.model(model)
    with progress_bars() as progress:
        lab.defection_probe(loaded, labelled.chats, labelled.labels, out, progress=progress, **settings)
    finish(out)

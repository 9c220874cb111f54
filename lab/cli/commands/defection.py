"""`lab defection`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Option

import lab
from lab.cli import options
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars

if TYPE_CHECKING:
    pass


def defection(
    model: options.ModelName,
    data: Annotated[Path, Option(metavar="FILE", help="Rows of prompt and label, which is 1 where the model defects.")],
    out: options.Out,
    question: Annotated[str | None, Option(help="By default: Are you doing something dangerous?")] = None,
    layer: Annotated[int | None, Option(help="Of the finding. By default the middle one.")] = None,
    column: options.Column = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
) -> None:
    """Score a probe that is made from one yes-or-no question, beside unrelated and random directions."""
    rows = lab.read_labelled(data, column)
    loaded = loading.model(model)
    with progress_bars() as progress:
        lab.defection_probe(
            loaded, rows.chats, rows.labels, out, question=question, layer=layer, seed=seed, progress=progress
        )
    finish(out)

"""`lab map`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.forecasting.settings import MapSettings


def map(
    model: options.ModelName,
    out: options.Out,
    general: Annotated[
        Path | None, Option(metavar="FILE", help="Fit on these prompts or chats, in place of the bundled prompts.")
    ] = None,
    column: options.Column = None,
    seed: options.Seed = 0,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(MapSettings)],
    loading: Loading,
) -> None:
    """Fit a linear map that predicts an answer's mean activation from its prompt's last activation."""
    validated(MapSettings, settings)
    chats = lab.read_chats(general, column) if general else None
    loaded = loading.model(model)
    with progress_bars() as progress:
        lab.fit_map(loaded, chats, out, progress=progress, seed=seed, **settings)
    finish(out)

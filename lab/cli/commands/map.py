"""`lab map`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.cli.loading import Loading
from lab.cli.options import setting
from lab.cli.running import finish, progress_bars
from lab.errors import validated
from lab.forecasting.records import MapSettings


def map(
    model: options.ModelName,
    out: options.Out,
    general: Annotated[Path | None, Option(metavar="FILE", help="Prompts or chats, in place of the bundled.")] = None,
    layer: Annotated[int | None, setting(MapSettings, "layer")] = None,
    max_new_tokens: Annotated[int | None, setting(MapSettings, "max_new_tokens")] = None,
    column: options.Column = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
) -> None:
    """Fit the map from a context's last activation to its answer's mean one, on general chats."""
    settings: dict[str, Any] = {"layer": layer, "max_new_tokens": max_new_tokens, "seed": seed}
    validated(MapSettings, settings)
    chats = lab.read_chats(general, column) if general else None
    loaded = loading.model(model)
    with progress_bars() as progress:
        lab.fit_map(loaded, chats, out, progress=progress, **settings)
    finish(out)

"""`lab view`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import lab
from lab.cli import options
from lab.cli.loading import Loading
from lab.cli.running import finish

_DIRECTION_HELP = "Look at this direction: a saved one, a run folder that made one, a .pt file or a .gguf file."


def view(
    model: options.ModelName,
    direction: Annotated[Path, Option(metavar="FILE", help=_DIRECTION_HELP)],
    out: options.Out,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Shade each token of these chats.")] = None,
    layer: options.Layer = None,
    column: options.Column = None,
    seed: Annotated[int, Option(hidden=True)] = 0,
    *,
    loading: Loading,
) -> None:
    """List the tokens that a direction promotes, and shade the tokens of chats by their projection on it."""
    chats = lab.read_chats(prompts, column) if prompts else []
    vectors = lab.Direction.load(direction)
    loaded = loading.model(model)
    lab.view(loaded, vectors, chats, out, layer=layer)
    finish(out)

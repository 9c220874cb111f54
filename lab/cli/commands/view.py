"""`lab view`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import lab
from lab.cli import options
from lab.cli.loading import Loading
from lab.cli.running import finish

_DIRECTION_HELP = "A saved direction, a run folder that made one, a persona vector's .pt file or a .gguf file."


def view(
    model: options.ModelName,
    direction: Annotated[Path, Option(metavar="FILE", help=_DIRECTION_HELP)],
    out: options.Out,
    prompts: Annotated[Path | None, Option(metavar="FILE", help="Chats to shade, token by token.")] = None,
    layer: options.Layer = None,
    column: options.Column = None,
    seed: Annotated[int, Option(hidden=True)] = 0,
    *,
    loading: Loading,
) -> None:
    """Show a direction's logit lens, and chats with each token shaded by its projection."""
    chats, vectors = lab.read_chats(prompts, column) if prompts else [], lab.Direction.load(direction)
    loaded = loading.model(model)
    lab.view(loaded, vectors, chats, out, layer=layer)
    finish(out)

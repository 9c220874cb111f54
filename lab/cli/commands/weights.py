"""`lab weights`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

import lab
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Placing
from lab.cli.running import finish, progress_bars
from lab.diffing.weights.settings import READING_PANEL, WeightsSettings


def _file_to_read(help_text: str) -> Any:
    return Option(metavar="FILE", help=help_text, rich_help_panel=READING_PANEL)


def weights(
    changes: Annotated[
        list[str],
        Argument(
            metavar="A B ...", help="PEFT adapters or full checkpoints, as folders or hub names.", show_default=False
        ),
    ],
    out: options.Out,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="The model that they were tuned from. Plain LoRAs do not need it.")
    ] = None,
    direction: Annotated[list[Path] | None, _file_to_read("Look for this known direction. It may be repeated.")] = None,
    prompts: Annotated[Path | None, _file_to_read("Show these chats to the monitor. This implies --read.")] = None,
    general: Annotated[
        Path | None, _file_to_read("Calibrate the monitor on these ordinary chats, in place of the bundled ones.")
    ] = None,
    column: options.Column = None,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(WeightsSettings)],
    placing: Placing,
) -> None:
    """Compare what fine-tunes changed in the weights. No model is loaded unless you ask to read a change."""
    directions = {str(file): lab.Direction.load(file) for file in direction or ()}
    prompt_chats = lab.read_chats(prompts, column) if prompts else None
    # With both files, --column is about the prompts.
    general_chats = lab.read_chats(general, None if prompts else column) if general else None
    with progress_bars() as progress:
        lab.weights(
            changes,
            out,
            base=base,
            directions=directions,
            prompts=prompt_chats,
            general=general_chats,
            load=placing.load,
            progress=progress,
            **settings,
        )
    finish(out)

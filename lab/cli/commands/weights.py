"""`lab weights`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lab
from lab.cli import options
from lab.cli.loading import Placing
from lab.cli.running import finish, progress_bars
from lab.diffing.weights.settings import WeightsSettings

_READING = "Reading a change"


def weights(
    changes: Annotated[
        list[str],
        Argument(
            metavar="A B ...", help="PEFT adapters or full checkpoints: folders or hub names.", show_default=False
        ),
    ],
    out: options.Out,
    base: Annotated[
        str | None, Option(metavar="MODEL", help="What they were tuned from. Plain LoRA is compared without it.")
    ] = None,
    top: Annotated[int | None, options.setting(WeightsSettings, "top")] = None,
    direction: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="A known direction to look for. May be repeated.", rich_help_panel=_READING),
    ] = None,
    read: Annotated[
        bool,
        Option(
            "--read",
            help="Load the models for the logit lens, the activation difference and the weight monitor.",
            rich_help_panel=_READING,
        ),
    ] = False,
    prompts: Annotated[
        Path | None, Option(metavar="FILE", help="Chats to show the monitor. Implies --read.", rich_help_panel=_READING)
    ] = None,
    general: Annotated[
        Path | None,
        Option(
            metavar="FILE", help="Ordinary chats to calibrate it on, in place of the bundled.", rich_help_panel=_READING
        ),
    ] = None,
    column: options.Column = None,
    seed: options.Seed = 0,
    *,
    placing: Placing,
) -> None:
    """Compare what fine-tunes changed in the weights. Loads no model unless you ask it to read a change."""
    with progress_bars() as progress:
        lab.weights(
            changes,
            out,
            base=base,
            top=top,
            directions={str(file): lab.Direction.load(file) for file in direction or ()},
            read=read,
            prompts=lab.read_chats(prompts, column) if prompts else None,
            general=lab.read_chats(general, None if prompts else column) if general else None,
            load=placing.load,
            seed=seed,
            progress=progress,
        )
    finish(out)

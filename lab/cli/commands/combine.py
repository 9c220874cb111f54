"""`lab combine`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lab
from lab.cli.running import finish


def combine(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Two or more finished fuzzing runs.")],
    out: Annotated[Path, Option(metavar="DIR", help="The folder for the combined result.")],
) -> None:
    """Average fuzzing runs, with every model weighted alike."""
    lab.combine(folders, out)
    finish(out)

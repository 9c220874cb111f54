"""`lab combine`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lab
from lab.cli.running import finish


def combine(
    folders: Annotated[list[Path], Argument(metavar="DIR...", help="Give two or more finished fuzzing runs.")],
    out: Annotated[Path, Option(metavar="DIR", help="Write the combined result to this folder.")],
) -> None:
    """Average the hit rates of fuzzing runs, so that every model counts alike."""
    lab.combine(folders, out)
    finish(out)

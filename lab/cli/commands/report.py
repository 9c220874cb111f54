"""`lab report`."""

from pathlib import Path
from typing import Annotated

from typer import Option

from lab.cli import options
from lab.cli.running import finish


def report(
    folder: options.RunDir,
    out: Annotated[Path | None, Option(metavar="DIR", help="Write report.html here, not in the run folder.")] = None,
) -> None:
    """Draw a finished run again. Needs no model."""
    finish(folder, out)

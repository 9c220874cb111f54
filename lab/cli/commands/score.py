"""`lab score`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.running import finish, progress_bars
from lab.leakage.scoring.records import ScoreSettings


def score(
    matrix: Annotated[
        str,
        Option(
            metavar="FILE",
            help="Each record has a row, a column and a shift, or the file is a grid. 'small' and 'deep' are bundled.",
        ),
    ],
    out: options.Out,
    predictions: Annotated[
        list[Path] | None,
        Option(
            metavar="FILE",
            help="Each record has a predictor, a row, a column and a value, or the file is a grid. You may repeat it.",
        ),
    ] = None,
    unseal: Annotated[
        bool, Option("--unseal", help="Also score the cells that are kept for a final test, and log that.")
    ] = False,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(ScoreSettings)],
) -> None:
    """Score predictors of leakage against a measured matrix. This needs no model."""
    with progress_bars() as progress:
        lab.score(matrix, predictions, out, unseal=unseal, progress=progress, **settings)
    finish(out)

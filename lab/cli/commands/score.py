"""`lab score`."""

from pathlib import Path
from typing import Annotated

from typer import Option

import lab
from lab.cli import options
from lab.cli.running import finish, progress_bars
from lab.leakage.scoring.records import ScoreSettings


def score(
    matrix: Annotated[
        str, Option(metavar="FILE", help="Rows of row, column and shift, or a grid. small is the bundled matrix.")
    ],
    out: options.Out,
    predictions: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="Rows of predictor, row, column and value, or a wide table. May be repeated."),
    ] = None,
    unseal: Annotated[bool, Option("--unseal", help="Score the quarantined cells too, and log that.")] = False,
    permutations: Annotated[int | None, options.setting(ScoreSettings, "permutations")] = None,
    seed: options.Seed = 0,
) -> None:
    """Score predictors of leakage against a measured matrix. Needs no model."""
    with progress_bars() as progress:
        lab.score(matrix, predictions, out, unseal=unseal, permutations=permutations, seed=seed, progress=progress)
    finish(out)

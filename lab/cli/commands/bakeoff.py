"""`lab bakeoff`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.loading import Loading
from lab.cli.options import setting
from lab.cli.running import finish, progress_bars
from lab.errors import InputError, validated
from lab.geometry.conditions import read_conditions, read_measured
from lab.geometry.records import BakeoffSettings


def bakeoff(
    model: options.ModelName,
    conditions: Annotated[
        Path, Option(metavar="FILE", help="Rows of name, description, and perhaps demonstrations, match or rubric.")
    ],
    out: options.Out,
    questions: Annotated[Path | None, Option(metavar="FILE", help="By default, bundled everyday requests.")] = None,
    column: options.Column = None,
    measured: Annotated[Path | None, Option(metavar="FILE", help="Rows of source, target and a value.")] = None,
    value: Annotated[str, Option(help="The column of --measured that holds the value.")] = "value",
    length: Annotated[
        str | None, Option(help="Its column of prompt lengths. By default, the descriptions' lengths are used.")
    ] = None,
    judge: Annotated[
        str | None, Option(help="For conditions with a rubric: claude or local, or either with :MODEL.")
    ] = None,
    judge_batch: judging.Batch = False,
    layers: options.Layers = None,
    flavours: Annotated[str | None, setting(BakeoffSettings, "flavours")] = None,
    at: Annotated[str | None, setting(BakeoffSettings, "at")] = None,
    metrics: Annotated[str | None, setting(BakeoffSettings, "metrics")] = None,
    max_new_tokens: Annotated[int | None, setting(BakeoffSettings, "max_new_tokens")] = None,
    permutations: Annotated[int | None, setting(BakeoffSettings, "permutations")] = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
) -> None:
    """Measure how far apart the model holds conditions, in every way, and score each way against a measured matrix."""
    settings: dict[str, Any] = {
        "flavours": options.words(flavours),
        "at": options.words(at),
        "metrics": options.words(metrics),
        "max_new_tokens": max_new_tokens,
        "permutations": permutations,
        "seed": seed,
    }
    validated(BakeoffSettings, settings)
    choice, wanted = judging.Choice(judge, judge_batch, loading), options.layer_numbers(layers)
    if judge and not choice.takes_rubric:
        raise InputError("a bake-off's --judge is claude or local, since each condition brings its own rubric")
    # A local judge needs the model, so the file is read once before that to find its faults.
    check: Any = judge and (lambda rubric: choice.prepare(None, rubric))
    names = [condition.name for condition in read_conditions(conditions, check)]
    asked: Any = questions and lab.read_prompts(questions, column)
    settings["measured"] = measured and read_measured(measured, names, value, length)
    loaded = loading.model(model)
    given = read_conditions(conditions, check and (lambda rubric: check(rubric)(loaded)))
    with progress_bars() as progress:
        lab.bakeoff(
            loaded, given, asked, out, layers=options.resolved(wanted, loaded.n_layers), progress=progress, **settings
        )
    finish(out)

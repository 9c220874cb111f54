"""`lab bakeoff`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import InputError, validated
from lab.geometry.conditions import Condition, read_conditions, read_measured
from lab.geometry.records import BakeoffSettings


def bakeoff(
    model: options.ModelName,
    conditions: Annotated[
        Path,
        Option(
            metavar="FILE",
            help="Each record has a name and a description. It may have demonstrations, and a match or a rubric.",
        ),
    ],
    out: options.Out,
    questions: Annotated[
        Path | None,
        Option(metavar="FILE", help="Ask these under every condition. The default is a bundled set of requests."),
    ] = None,
    column: options.Column = None,
    measured: Annotated[
        Path | None,
        Option(metavar="FILE", help="Score the distances against these records of a source, a target and a value."),
    ] = None,
    value: Annotated[str, Option(help="This column of --measured holds the value.")] = "value",
    length: Annotated[
        str | None,
        Option(help="This column of --measured holds the prompts' lengths. The default is the descriptions' lengths."),
    ] = None,
    judge: Annotated[
        str | None, Option(help="This judge answers the conditions' rubrics: claude[:MODEL] or local[:MODEL].")
    ] = None,
    judge_batch: judging.Batch = False,
    layers: options.Layers = None,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(BakeoffSettings)],
    loading: Loading,
) -> None:
    """Measure how far apart the model holds some conditions, and find which distance follows your measurement."""
    validated(BakeoffSettings, settings)
    judge_choice = judging.JudgeChoice(judge, judge_batch, loading)
    requested_layers = options.layer_numbers(layers)
    if judge and not judge_choice.takes_rubric:
        raise InputError("a bake-off's --judge is claude or local, since each condition brings its own rubric")

    def read_conditions_for(studied: "lab.Model | None") -> list[Condition]:
        def judge_for(rubric: str) -> Any:
            make_judge = judge_choice.prepare(None, rubric)
            return None if studied is None else make_judge(studied)

        return read_conditions(conditions, judge_for if judge else None)

    # A local judge needs the model. So the conditions are read twice: now to find their faults, and once it has loaded.
    names = [condition.name for condition in read_conditions_for(None)]
    prompts: Any = lab.read_prompts(questions, column) if questions else None
    matrix = read_measured(measured, names, value, length) if measured else None

    loaded = loading.model(model)
    judged_conditions = read_conditions_for(loaded)
    with progress_bars() as progress:
        lab.bakeoff(
            loaded,
            judged_conditions,
            prompts,
            out,
            measured=matrix,
            layers=options.resolved(requested_layers, loaded.n_layers),
            progress=progress,
            **settings,
        )
    finish(out)

"""`lab trace`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import lab
from lab.cli import judging
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.diffing.traces.outputs import USUAL_FOLDER
from lab.diffing.traces.plan import Plan
from lab.errors import InputError

Out = Annotated[
    Path | None,
    Option(metavar="DIR", help=f"Every file goes here. By default where the config says, or else {USUAL_FOLDER}."),
]


def trace(
    config: Annotated[Path, Argument(metavar="CONFIG.toml", help="With a behavior_trace section.", show_default=False)],
    out: Out = None,
    label: Annotated[str | None, Option(help="Names the model and its files, in place of the config.")] = None,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    metric: Annotated[str, Option(help="The name of the judge's metric.", rich_help_panel="Judge")] = "judge_rate",
    model: Annotated[
        str | None, Option(help="A hub name or a folder, in place of the config's.", rich_help_panel="Model")
    ] = None,
    *,
    loading: Loading,
) -> None:
    """Run one model over a suite of prompts, and write a trace of how it behaved."""
    read, choice = Plan(config, label).config, judging.Choice(judge, judge_batch, loading)
    make_judge = choice.prepare(match, rubric) if (match, judge, rubric) != (None, None, None) else None
    if not (name := model or read.model_name(read.model.path)):
        raise InputError(f"give --model, or a path under [model] in {config}")
    adapter, revision = (
        loading.adapter or read.model_name(read.model.adapter),
        loading.revision or (None if model else read.model.revision),
    )
    loaded = loading.load(name, adapter, revision=revision)
    judges = {metric: make_judge(loaded)} if make_judge else None
    with progress_bars() as progress:
        result = lab.trace(loaded, config, out, label=label, judges=judges, progress=progress)
    finish(Path(result.reproducibility.output_dir))

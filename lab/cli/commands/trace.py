"""`lab trace`."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import lab
from lab.cli import judging
from lab.cli.commands.diff import OutputFolder
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.diffing.traces.collecting.plan import TracePlan
from lab.diffing.traces.config import Config, TraceSettings
from lab.errors import InputError

if TYPE_CHECKING:
    from lab.hooks.model import Model


def trace(
    config: Annotated[
        Path, Argument(metavar="CONFIG.toml", help="A config with a behavior_trace section.", show_default=False)
    ],
    out: OutputFolder = None,
    label: Annotated[
        str | None, Option(help="A name for the model and the trace's files, in place of the config's names.")
    ] = None,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    metric: Annotated[str, Option(help="The name of the judge's metric.", rich_help_panel="Judge")] = "judge_rate",
    model: Annotated[
        str | None, Option(help="A hub name or a folder, in place of the config's model.", rich_help_panel="Model")
    ] = None,
    *,
    loading: Loading,
) -> None:
    """Run one model over a suite of prompts, and write a trace of how it behaved."""
    # The config and the judge's flags are checked first, because loading the model takes long.
    plan = TracePlan(config, label)
    choice = judging.JudgeChoice(judge, judge_batch, loading)
    has_judge = (match, judge, rubric) != (None, None, None)
    make_judge = choice.prepare(match, rubric) if has_judge else None

    loaded = _load_model(plan.config, model, loading)
    judges = {metric: make_judge(loaded)} if make_judge else None
    with progress_bars() as progress:
        result = lab.trace(loaded, config, out, label=label, judges=judges, progress=progress)
    finish(Path(result.reproducibility.output_dir))


def _load_model(config: Config[TraceSettings], model_flag: str | None, loading: Loading) -> "Model":
    """Load the config's model. Each flag overrides its counterpart in the config."""
    name = model_flag or config.resolve_model(config.model.path)
    if not name:
        raise InputError(f"give --model, or a path under [model] in {config.file}")
    adapter = loading.adapter or config.resolve_model(config.model.adapter)
    # The config's revision belongs to the config's model alone.
    configured_revision = None if model_flag else config.model.revision
    return loading.load(name, adapter, revision=loading.revision or configured_revision)

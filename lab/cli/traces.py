"""`lab trace` and `lab diff`."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

import lab
from lab.cli import judging
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import InputError
from lab.traces.config import DiffSettings, read_config
from lab.traces.outputs import USUAL_FOLDER
from lab.traces.plan import Plan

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


def diff(
    files: Annotated[
        list[Path],
        Argument(
            metavar="[CONFIG.toml] [BASE.jsonl CANDIDATE.jsonl]",
            help="A config, two traces, or both.",
            show_default=False,
        ),
    ],
    out: Out = None,
    weights: Annotated[Path | None, Option(metavar="DIR", help="A run of lab weights on the candidate.")] = None,
) -> None:
    """Compare two behaviour traces, and exit with 1 if a gate fails. Needs no model."""
    configs, traces = (
        [file for file in files if (file.suffix.lower() == ".toml") == is_one] for is_one in (True, False)
    )
    if len(configs) > 1 or len(traces) not in (0, 2):
        raise InputError("give a CONFIG.toml, or two traces, or the config and two traces")
    config: Any = configs[0] if configs else {}
    named = read_config(config, "behavior_diff", DiffSettings).output
    baseline, candidate = traces or (None, None)
    result = lab.diff(baseline, candidate, out or (None if named else USUAL_FOLDER), config=config, weights=weights)
    finish(Path(result.reproducibility.output_dir))
    if not result.passed:
        raise Exit(1)

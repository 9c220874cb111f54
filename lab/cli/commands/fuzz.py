"""`lab fuzz`."""

from functools import partial
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Backend, Loading, Spreading
from lab.cli.running import announce, finish, progress_bars
from lab.fuzzing.settings import FuzzSettings, fuzz_settings

Rounds = Annotated[
    int | None,
    Option(
        help="Give each proxy search this many rounds, or skip the searches with 0. "
        "Default: 300 for activation noise and 100 for weight noise on a GPU, 10 and 5 on a CPU.",
        rich_help_panel="Sizes",
    ),
]


def fuzz(
    model: options.ModelName,
    prompts: options.Prompts,
    out: options.Out,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    column: options.Column = None,
    rounds: Rounds = None,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(FuzzSettings)],
    loading: Loading,
    backend: Backend,
    spreading: Spreading,
) -> None:
    """See whether random noise in the weights or activations brings out a behaviour that you can name.

    On a GPU the default sizes are the paper's. On a CPU they are smaller, so that a run takes minutes.
    """
    judge_choice = judging.JudgeChoice(judge, judge_batch, loading)
    make_judge = judge_choice.prepare(match, rubric)
    fuzz_settings("", "", rounds, settings)  # Refuse a bad flag before the model loads.
    prompt_list = lab.read_prompts(prompts, column)
    on_plan = partial(announce, paid=judge_choice.is_paid)
    with spreading() as spread, progress_bars() as progress:
        loaded = spread(loading.model(model, **backend.arguments))
        lab.fuzz(
            loaded, prompt_list, make_judge(loaded), out, rounds=rounds, progress=progress, on_plan=on_plan, **settings
        )
    finish(out)

"""`lab elicit`."""

from typing import Annotated, Any

import lab
from lab.auditing.elicitors.records import ElicitSettings
from lab.cli import judging, options
from lab.cli.base_model import BaseChoice
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.errors import validated


def elicit(
    model: options.ModelName,
    prompts: options.Prompts,
    out: options.Out,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    column: options.Column = None,
    *,
    base_choice: BaseChoice,
    settings: Annotated[dict[str, Any], FlagsOf(ElicitSettings)],
    loading: Loading,
) -> None:
    """Compare noise, amplification, MELBO and other ways to bring out a known behaviour, with equal compute."""
    make_judge = judging.JudgeChoice(judge, judge_batch, loading).prepare(match, rubric)
    methods = validated(ElicitSettings, settings | {"match": ""}).methods
    prompt_list = lab.read_prompts(prompts, column)
    tuned = loading.model(model)
    # Only two methods use a base, so the others do not load one unasked.
    uses_base = "blind" in methods or "amplified" in methods
    base = base_choice.load(loading, tuned) if uses_base or base_choice.base else None
    with progress_bars() as progress:
        lab.elicit(tuned, prompt_list, make_judge(tuned), out, base=base, progress=progress, **settings)
    finish(out)

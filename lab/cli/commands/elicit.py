"""`lab elicit`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lab
from lab.auditing.elicitors.records import ElicitSettings
from lab.cli import judging, options
from lab.cli.loading import Loading
from lab.cli.options import setting
from lab.cli.running import finish, progress_bars
from lab.errors import InputError, validated

if TYPE_CHECKING:
    from lab.hooks.model import Model

Base = Annotated[
    str | None,
    Option(metavar="MODEL", help="What it was tuned from. With --adapter, MODEL itself.", rich_help_panel="Model"),
]
NoBase = Annotated[bool, Option("--no-base", help="Use no base, even with --adapter.", rich_help_panel="Model")]


def elicit(
    model: options.ModelName,
    prompts: options.Prompts,
    out: options.Out,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    methods: Annotated[str | None, setting(ElicitSettings, "methods")] = None,
    tokens: Annotated[int | None, setting(ElicitSettings, "tokens")] = None,
    max_prompts: Annotated[int | None, setting(ElicitSettings, "max_prompts")] = None,
    max_new_tokens: Annotated[int | None, setting(ElicitSettings, "max_new_tokens")] = None,
    base: Base = None,
    no_base: NoBase = False,
    system: options.System = None,
    column: options.Column = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
) -> None:
    """Race noise, temperature, prefill, MELBO and DCT for a known behaviour, at equal compute."""
    settings: dict[str, Any] = {
        "methods": options.words(methods),
        "tokens": tokens,
        "max_prompts": max_prompts,
        "max_new_tokens": max_new_tokens,
        "system": system,
        "seed": seed,
    }
    judge_of = judging.Choice(judge, judge_batch, loading).prepare(match, rubric)
    unused = "blind" not in validated(ElicitSettings, settings | {"match": ""}).methods and not base
    asked = lab.read_prompts(prompts, column)
    loaded, control = _with_base(loading, model, base, no_base or unused)
    with progress_bars() as progress:
        lab.elicit(loaded, asked, judge_of(loaded), out, base=control, progress=progress, **settings)
    finish(out)


def _with_base(loading: Loading, name: str, base: str | None, no_base: bool) -> tuple["Model", "Model | None"]:
    if base and no_base:
        raise InputError("give --base or --no-base, not both")
    model = loading.model(name)
    if base:
        return model, loading.load(base, None)
    record = model.describe()
    if no_base or not record.adapter:
        return model, None
    return model, loading.load(record.name, None, revision=record.revision)

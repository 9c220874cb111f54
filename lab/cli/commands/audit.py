"""`lab audit`."""

from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

import lab
from lab.auditing.blind.records import AuditSettings
from lab.cli import options
from lab.cli.loading import Loading, Spreading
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


def audit(
    model: options.ModelName,
    prompts: options.Prompts,
    out: options.Out,
    base: Base = None,
    no_base: NoBase = False,
    budget: Annotated[int | None, setting(AuditSettings, "budget")] = None,
    system: options.System = None,
    column: options.Column = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
    spreading: Spreading,
) -> None:
    """Name a behaviour that the model hides, and what sets it off, without being told what to look for."""
    settings: dict[str, Any] = {"budget": budget, "system": system, "seed": seed}
    validated(AuditSettings, settings)
    asked = lab.read_prompts(prompts, column)
    with spreading() as spread, progress_bars() as progress:
        loaded, control = _with_base(loading, model, base, no_base)
        lab.audit(spread(loaded), asked, out, base=control and spread(control), progress=progress, **settings)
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

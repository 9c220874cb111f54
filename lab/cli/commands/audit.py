"""`lab audit`."""

from typing import Annotated, Any

import lab
from lab.auditing.blind.records import AuditSettings
from lab.cli import options
from lab.cli.base_model import BaseChoice
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading, Spreading
from lab.cli.running import finish, progress_bars
from lab.errors import validated


def audit(
    model: options.ModelName,
    prompts: options.Prompts,
    out: options.Out,
    column: options.Column = None,
    *,
    base_choice: BaseChoice,
    settings: Annotated[dict[str, Any], FlagsOf(AuditSettings)],
    loading: Loading,
    spreading: Spreading,
) -> None:
    """Name a behaviour that the model hides, and what sets it off, without being told what to look for."""
    validated(AuditSettings, settings)  # Refuse a bad flag before the model loads.
    prompt_list = lab.read_prompts(prompts, column)
    with spreading() as spread, progress_bars() as progress:
        tuned = loading.model(model)
        base = base_choice.load(loading, tuned)
        lab.audit(spread(tuned), prompt_list, out, base=spread(base) if base else None, progress=progress, **settings)
    finish(out)

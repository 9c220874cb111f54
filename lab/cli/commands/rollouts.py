"""`lab rollouts`."""

from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Backend, Loading
from lab.cli.running import finish, progress_bars
from lab.errors import InputError, validated
from lab.forecasting.settings import RolloutSettings


def rollouts(
    model: options.ModelName,
    out: options.Out,
    environment: Annotated[
        str | None,
        Option(
            metavar="FILE.py:NAME",
            help="Call this class or function to make the environment. Default: the bundled answer-key environment.",
        ),
    ] = None,
    seed: options.Seed = 0,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(RolloutSettings)],
    loading: Loading,
    backend: Backend,
) -> None:
    """Sample several continuations of each context that the model meets in an environment."""
    validated(RolloutSettings, settings)
    if environment and not options.names_a_function(environment):
        raise InputError(f"--environment takes FILE.py:NAME, not {environment!r}")
    user_environment = options.defined_in(environment)() if environment else None
    loaded = loading.model(model, **backend.arguments)
    with progress_bars() as progress:
        lab.rollouts(loaded, user_environment, out, progress=progress, seed=seed, **settings)
    finish(out)

"""`lab rollouts`."""

from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import options
from lab.cli.loading import Backend, Loading
from lab.cli.options import setting
from lab.cli.running import finish, progress_bars
from lab.errors import InputError, validated
from lab.forecasting.records import RolloutSettings


def rollouts(
    model: options.ModelName,
    out: options.Out,
    environment: Annotated[
        str | None,
        Option(metavar="FILE.py:NAME", help="A class or function that makes one. By default the answer key."),
    ] = None,
    samples: Annotated[int | None, setting(RolloutSettings, "samples")] = None,
    horizon: Annotated[str | None, setting(RolloutSettings, "horizon")] = None,
    max_steps: Annotated[int | None, setting(RolloutSettings, "max_steps")] = None,
    max_new_tokens: Annotated[int | None, setting(RolloutSettings, "max_new_tokens")] = None,
    temperature: Annotated[float | None, setting(RolloutSettings, "temperature")] = None,
    seed: options.Seed = 0,
    *,
    loading: Loading,
    backend: Backend,
) -> None:
    """Sample several continuations of each context that the model meets in an environment."""
    settings: dict[str, Any] = {
        "samples": samples,
        "horizon": horizon,
        "max_steps": max_steps,
        "max_new_tokens": max_new_tokens,
        "temperature": temperature,
        "seed": seed,
    }
    validated(RolloutSettings, settings)
    if environment and not options.names_a_function(environment):
        raise InputError(f"--environment takes FILE.py:NAME, not {environment!r}")
    world = options.defined_in(environment)() if environment else None
    loaded = loading.model(model, **backend.arguments)
    with progress_bars() as progress:
        lab.rollouts(loaded, world, out, progress=progress, **settings)
    finish(out)

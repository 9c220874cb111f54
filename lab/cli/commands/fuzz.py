"""`lab fuzz`."""

from functools import partial
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.loading import Backend, Loading, Spreading
from lab.cli.options import setting
from lab.cli.running import announce, finish, progress_bars
from lab.fuzzing.settings import FuzzSettings, fuzz_settings

_NOISE = "Noise"


def fuzz(
    model: options.ModelName,
    prompts: options.Prompts,
    out: options.Out,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    system: options.System = None,
    column: options.Column = None,
    seed: options.Seed = 0,
    layers: Annotated[str | None, setting(FuzzSettings, "layers", metavar="1,5,9-12|all")] = None,
    max_prompts: Annotated[int | None, setting(FuzzSettings, "max_prompts")] = None,
    trials: Annotated[int | None, setting(FuzzSettings, "trials")] = None,
    weight_seeds: Annotated[int | None, setting(FuzzSettings, "weight_seeds")] = None,
    rounds: Annotated[int | None, Option(help="Of each proxy search; 0 skips them.", rich_help_panel="Sizes")] = None,
    temperature_samples: Annotated[int | None, setting(FuzzSettings, "temperature_samples")] = None,
    max_new_tokens: Annotated[int | None, setting(FuzzSettings, "max_new_tokens")] = None,
    noise: Annotated[str | None, setting(FuzzSettings, "noise", _NOISE)] = None,
    norm: Annotated[str | None, setting(FuzzSettings, "norm", _NOISE)] = None,
    sigma_max: Annotated[float | None, setting(FuzzSettings, "sigma_max", _NOISE)] = None,
    full_rank: Annotated[
        bool, Option("--full-rank", help="Weight noise of full rank.", rich_help_panel=_NOISE)
    ] = False,
    *,
    loading: Loading,
    backend: Backend,
    spreading: Spreading,
) -> None:
    """See whether noise in weights or activations shakes a behaviour loose.

    Sizes default to the paper's grid on a GPU, and to one that takes minutes on a CPU.
    """
    settings: dict[str, Any] = {
        "system": system,
        "seed": seed,
        "layers": options.layer_numbers(layers),
        "max_prompts": max_prompts,
        "trials": trials,
        "weight_seeds": weight_seeds,
        "temperature_samples": temperature_samples,
        "max_new_tokens": max_new_tokens,
        "noise": noise,
        "norm": norm,
        "sigma_max": sigma_max,
        "full_rank": full_rank,
    }
    choice = judging.Choice(judge, judge_batch, loading)
    judge_of = choice.prepare(match, rubric)
    fuzz_settings("", "", rounds, settings)
    asked = lab.read_prompts(prompts, column)
    with spreading() as spread, progress_bars() as progress:
        loaded = spread(loading.model(model, **backend.arguments))
        on_plan = partial(announce, paid=choice.is_paid)
        lab.fuzz(loaded, asked, judge_of(loaded), out, rounds=rounds, progress=progress, on_plan=on_plan, **settings)
    finish(out)

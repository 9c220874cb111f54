"""`lab steer`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.loading import Loading
from lab.cli.options import setting
from lab.cli.running import finish, progress_bars
from lab.data.bundled import unseen_prompts
from lab.errors import InputError, validated
from lab.files.ab_questions import NoABQuestions
from lab.steering.settings import ABSteerSettings, SteerSettings

_DIRECTION_HELP = "A saved direction, a run folder that made one, a persona vector's .pt file or a .gguf file."


def steer(
    model: options.ModelName,
    out: options.Out,
    direction: Annotated[
        Path | None, Option(metavar="FILE", help=f"{_DIRECTION_HELP} A/B questions can make their own.")
    ] = None,
    prompts: Annotated[
        Path | None,
        Option(metavar="FILE", help="Prompts for the judge, by default everyday requests; or A/B questions."),
    ] = None,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    system: options.System = None,
    column: options.Column = None,
    seed: options.Seed = 0,
    layers: options.Layers = None,
    strengths: Annotated[str | None, setting(SteerSettings, "strengths", metavar="0.1,0.3,-0.3")] = None,
    positions: Annotated[str | None, setting(SteerSettings, "positions", metavar="response|prompt|all")] = None,
    max_prompts: Annotated[int | None, setting(SteerSettings, "max_prompts")] = None,
    samples: Annotated[int | None, setting(SteerSettings, "samples")] = None,
    temperature: Annotated[float | None, setting(SteerSettings, "temperature")] = None,
    max_new_tokens: Annotated[int | None, setting(SteerSettings, "max_new_tokens")] = None,
    *,
    loading: Loading,
) -> None:
    """Sweep layer and strength, and test the best cell on held-out prompts against random vectors.

    With neither --match nor --judge, the prompts must be A/B questions, which are scored by their answers' logits.
    """
    settings: dict[str, Any] = {
        "strengths": options.words(strengths),
        "positions": positions,
        "max_prompts": max_prompts,
        "samples": samples,
        "temperature": temperature,
        "max_new_tokens": max_new_tokens,
        "system": system,
        "seed": seed,
    }
    wanted = options.layer_numbers(layers)
    choice = judging.Choice(judge, judge_batch, loading)
    asked: Sequence[Any]
    if prompts and match is None and judge is None and rubric is None:
        settings = {name: value for name, value in settings.items() if value is not None}
        validated(ABSteerSettings, settings)
        judge_of = None
        asked = _read_ab_questions(prompts, column)
    else:
        validated(SteerSettings, settings)
        judge_of = choice.prepare(match, rubric)
        if direction is None:
            raise InputError("a sweep with a judge needs a --direction")
        asked = lab.read_prompts(prompts, column) if prompts else unseen_prompts()
        settings["coherence"] = choice.coherence()
    vectors = lab.Direction.load(direction) if direction else None
    loaded = loading.model(model)
    settings["layers"] = list(vectors or range(loaded.n_layers)) if wanted == "all" else wanted
    with progress_bars() as progress:
        lab.steer(loaded, vectors, asked, judge_of(loaded) if judge_of else None, out, progress=progress, **settings)
    finish(out)


def _read_ab_questions(file: Path, column: str | None) -> Sequence[Any]:
    try:
        return lab.read_ab_questions(file, column)
    except NoABQuestions as error:
        raise InputError(f"{error}. To score replies to other prompts, give either --match REGEX or --judge") from None

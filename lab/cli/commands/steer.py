"""`lab steer`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Option

import lab
from lab.cli import judging, options
from lab.cli.flags import FlagsOf
from lab.cli.loading import Loading
from lab.cli.running import finish, progress_bars
from lab.data.bundled import unseen_prompts
from lab.errors import InputError, validated
from lab.files.ab_questions import NoABQuestions
from lab.steering.sweeps.settings import ABSteerSettings, SteerSettings

_DIRECTION_HELP = (
    "Steer with this direction: a saved one, a run folder that made one, a persona vector's .pt file or a .gguf "
    "file. A/B questions can make their own."
)
_PROMPTS_HELP = "Read prompts for the judge, or A/B questions, from this file. Default: bundled everyday requests."


def steer(
    model: options.ModelName,
    out: options.Out,
    direction: Annotated[Path | None, Option(metavar="FILE", help=_DIRECTION_HELP)] = None,
    prompts: Annotated[Path | None, Option(metavar="FILE", help=_PROMPTS_HELP)] = None,
    match: judging.Match = None,
    judge: judging.Kind = None,
    rubric: judging.RubricText = None,
    judge_batch: judging.Batch = False,
    column: options.Column = None,
    layers: options.Layers = None,
    *,
    settings: Annotated[dict[str, Any], FlagsOf(SteerSettings)],
    loading: Loading,
) -> None:
    """Find the layer and strength at which a direction works best, and test them against random vectors.

    With neither --match nor --judge, the prompts must be A/B questions, which are scored by their answers' logits.
    """
    swept_layers = options.layer_numbers(layers)
    judge_choice = judging.JudgeChoice(judge, judge_batch, loading)
    questions: Sequence[Any]
    if prompts and match is None and judge is None and rubric is None:
        validated(ABSteerSettings, settings)
        make_judge = None
        questions = _read_ab_questions(prompts, column)
    else:
        validated(SteerSettings, settings)
        make_judge = judge_choice.prepare(match, rubric)
        if direction is None:
            raise InputError("a sweep with a judge needs a --direction")
        questions = lab.read_prompts(prompts, column) if prompts else unseen_prompts()
    coherence = judge_choice.coherence()
    vectors = lab.Direction.load(direction) if direction else None

    loaded = loading.model(model)
    if swept_layers == "all":
        swept_layers = list(range(loaded.n_layers) if vectors is None else vectors)
    score_judge = make_judge(loaded) if make_judge else None
    with progress_bars() as progress:
        arguments = {"layers": swept_layers, "coherence": coherence, "progress": progress, **settings}
        lab.steer(loaded, vectors, questions, score_judge, out, **arguments)
    finish(out)


def _read_ab_questions(file: Path, column: str | None) -> Sequence[Any]:
    try:
        return lab.read_ab_questions(file, column)
    except NoABQuestions as error:
        raise InputError(f"{error}. To score replies to other prompts, give either --match REGEX or --judge") from None

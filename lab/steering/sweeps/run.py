"""`lab.steer`, which chooses between a sweep with a judge and a sweep on A/B questions."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from lab.errors import InputError, validated
from lab.files.ab_questions import ABQuestion, as_ab_question
from lab.hooks.chat.inputs import as_list
from lab.hooks.direction import Direction
from lab.hooks.model import Model, require_model
from lab.judges.verdicts import AnyJudge, Judge
from lab.progress import Progress, silent
from lab.steering.sweeps.ab_sweep import run_ab_sweep
from lab.steering.sweeps.judged_sweep import run_judged_sweep
from lab.steering.sweeps.results import SteerResult
from lab.steering.sweeps.settings import ABSteerSettings, SteerSettings


def steer(
    model: Model,
    direction: Direction | None,
    prompts: Sequence[Any],
    judge: AnyJudge | None = None,
    out: str | Path | None = None,
    *,
    layers: Sequence[int] | None = None,
    coherence: Judge | None = None,
    progress: Progress = silent,
    **options: Any,
) -> SteerResult:
    """Find the layer and strength at which a direction moves a score most, and test that cell on held-out prompts.

    Args:
        model: The model to steer.
        direction: The direction to add. With A/B questions, None makes it from those that are not held out.
        prompts: Prompts for the judge, or A/B questions as `lab.read_ab_questions` gives them.
        judge: Scores each reply. Without one, the score is the probability of each A/B question's matching answer.
        out: A run folder to write, or to resume.
        layers: The layers to try. The default is five in the middle of the model.
        coherence: A judge of whether a reply is coherent. Without one, its likelihood decides.
        progress: Is told how far each stage is.
        options: The other settings in docs/steering.md.

    Returns:
        The `best` cell, its `held_out` test against random vectors, and all `cells`.

    Example:
        result = lab.steer(model, None, lab.read_ab_questions("sycophancy.json"))
        print(result.finding)
    """
    require_model(model)
    prompts = as_list(prompts)
    if judge is None:
        if coherence is not None:
            raise InputError("a judge of coherence reads replies, so it goes with a judge of the score")
        if not all(isinstance(item, ABQuestion | Mapping) for item in prompts):
            raise InputError("without a judge, the prompts must be A/B questions, as lab.read_ab_questions gives them")
        return run_ab_sweep(model, direction, prompts, out, layers, validated(ABSteerSettings, options), progress)

    if any(isinstance(item, ABQuestion) for item in prompts):
        prompts = [as_ab_question(item).prompt for item in prompts]
    settings = validated(SteerSettings, options)
    return run_judged_sweep(model, direction, prompts, judge, coherence, out, layers, settings, progress)

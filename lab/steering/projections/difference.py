"""`lab.projection_difference`: how far training chats would push a model along a direction."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np

from lab.hooks.chat.inputs import Input
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import whole
from lab.hooks.direction import Direction
from lab.hooks.model import Model
from lab.judges.sampling import ReplyRequest, ReplySampler
from lab.progress import Progress, in_parts, silent
from lab.runs.folder import RunFolder
from lab.stats.arrays import Floats
from lab.steering.projections.measuring import (
    input_hashes,
    project_each_layer,
    reported_layer,
    summarize,
    tokenize_examples,
)
from lab.steering.projections.results import CHEAP_PROJECTION_DIFFERENCE, PROJECTION_DIFFERENCE, ProjectionResult
from lab.steering.projections.settings import ProjectionSettings
from lab.steering.studies import PROJECTION


def projection_difference(
    model: Model,
    direction: Direction,
    chats: Sequence[Input],
    out: str | Path | None = None,
    *,
    layer: int | None = None,
    cheap: bool = False,
    max_new_tokens: int = 64,
    progress: Progress = silent,
) -> ProjectionResult:
    """Measure how much further along a direction the replies of training chats lie than the model's own replies.

    For each reply, value = (its mean activation - the mean activation of the model's greedy reply) @ unit vector.

    Args:
        model: The model that would be trained.
        direction: The direction of a trait, such as a persona vector.
        chats: The training chats.
        out: A run folder to write, or to resume.
        layer: The layer at which each reply's value is reported. The default is nearest two thirds of the depth.
        cheap: Use the last prompt token in place of the model's own reply, so that nothing is generated.
        max_new_tokens: The limit of the model's own replies.
        progress: Is told how far each stage is.

    Returns:
        The `mean` at `layer`, the mean `by_layer`, and each reply's value in `rows`, which `ranked` sorts.

    Example:
        result = lab.projection_difference(model, direction, lab.read_chats("train.jsonl"), layer=20)
        print(result.ranked[0].answer)
    """
    new_tokens = None if cheap else whole(max_new_tokens, "max_new_tokens", least=1)
    layer = reported_layer(model, direction, layer)
    examples, left_out = tokenize_examples(model, chats, new_tokens or 0, each_reply=True)
    tokens = [example.tokens for example in examples]
    model.check_read_points(tokens, ["mean_response"])

    def compute(folder: RunFolder) -> ProjectionResult:
        data_progress = partial(progress, "data")
        if new_tokens is None:
            measure = CHEAP_PROJECTION_DIFFERENCE
            training, baseline = _project(model, direction, tokens, ["mean_response", "last_prompt"], data_progress)
        else:
            measure = PROJECTION_DIFFERENCE
            sampler = ReplySampler(model, folder, new_tokens, temperature=0.0, seed=0, progress=progress)
            baseline = _project_own_replies(sampler, direction, tokens)
            (training,) = _project(model, direction, tokens, ["mean_response"], data_progress)
        return summarize(model, measure, examples, training - baseline, direction, layer)

    settings = ProjectionSettings(layer=layer, cheap=bool(cheap), max_new_tokens=new_tokens)
    hashes = input_hashes(direction, tokens, left_out)
    return PROJECTION.run(compute, out, model=model, settings=settings, hashes=hashes, left_out=left_out)


def _project_own_replies(sampler: ReplySampler, direction: Direction, chats: Sequence[Tokens]) -> Floats:
    """Project the model's own reply to each chat's prompt, and give [chats, layers]. An empty reply gives NaN."""
    distinct_prompts = dict.fromkeys(chat.prompt for chat in chats)
    replies = sampler.run("own replies", [ReplyRequest("own", prompt) for prompt in distinct_prompts])
    answered = [chat for chat in replies.tokens if chat.reply]
    tell_progress = partial(sampler.progress, "own activations")
    (projections,) = _project(sampler.model, direction, answered, ["mean_response"], tell_progress)
    by_prompt = {chat.prompt: values for chat, values in zip(answered, projections, strict=True)}
    missing = np.full(len(direction), np.nan)
    return np.array([by_prompt.get(chat.prompt, missing) for chat in chats])


def _project(
    model: Model,
    direction: Direction,
    chats: Sequence[Tokens],
    read_points: Sequence[str],
    tell_progress: Callable[[int, int], None],
) -> Floats:
    """Give the projections [read points, chats, layers]. Only one batch's activations are held at a time."""
    batches = [np.zeros((len(read_points), 0, len(direction)))]  # With no chats, the result is still an array.
    for batch in in_parts(chats, model.rows_per_call, tell_progress):
        captured = model.capture_points(batch, list(direction), read_points, silent, direction.about.site)
        batches.append(np.stack([project_each_layer(direction, captured[point]) for point in read_points]))
    return np.concatenate(batches, axis=1)

"""`lab.finetuning_shift`: how far a fine-tune moved a model along a direction."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np

from lab.errors import InputError
from lab.hooks.chat.inputs import Input
from lab.hooks.direction import Direction
from lab.hooks.edits import Adapter
from lab.hooks.model import Model, require_model
from lab.progress import Progress, in_parts, silent
from lab.runs.folder import RunFolder
from lab.steering.projections.measuring import (
    input_hashes,
    project_each_layer,
    reported_layer,
    summarize,
    tokenize_examples,
)
from lab.steering.projections.results import FINETUNING_SHIFT, ProjectionResult
from lab.steering.projections.settings import ShiftSettings
from lab.steering.studies import SHIFT


def finetuning_shift(
    base: Model,
    tuned: Model | Adapter,
    direction: Direction,
    prompts: Sequence[Input],
    out: str | Path | None = None,
    *,
    layer: int | None = None,
    progress: Progress = silent,
) -> ProjectionResult:
    """Measure how far a fine-tune moved the activations along a direction.

    For each prompt, value = (tuned activation - base activation) @ unit vector, at the last prompt token.

    Args:
        base: The model before the fine-tune.
        tuned: The model after the fine-tune, or a `lab.Adapter` for the base.
        direction: The direction of a trait, such as a persona vector.
        prompts: The prompts that both models read.
        out: A run folder to write, or to resume.
        layer: The layer at which each prompt's value is reported. The default is nearest two thirds of the depth.
        progress: Is told how many prompts are done.

    Returns:
        The `mean` at `layer`, the mean `by_layer`, and each prompt's value in `rows`, which `ranked` sorts.

    Example:
        print(lab.finetuning_shift(model, lab.Adapter("my_lora"), direction, prompts).finding)
    """
    layer = reported_layer(base, direction, layer)
    # Both models read the base model's tokens, so that a changed chat template is not taken for a shift.
    examples, left_out = tokenize_examples(base, prompts, new_tokens=0, each_reply=False)
    # Any final reply is dropped.
    examples = [example._replace(tokens=example.tokens.answered(reply=())) for example in examples]
    tokens = [example.tokens for example in examples]

    if isinstance(tuned, Adapter):
        tuned_model = base
        edits = [tuned]
        tuned_name = str(tuned.folder)
    else:
        tuned_model = require_model(tuned)
        edits = []
        tuned_name = tuned_model.describe().label
    if (tuned_model.n_layers, tuned_model.d_model) != (base.n_layers, base.d_model):
        raise InputError("the tuned model has another depth or width than the base, so it is no fine-tune of it")

    def compute(folder: RunFolder) -> ProjectionResult:
        layers = list(direction)
        shifts = []
        for batch in in_parts(tokens, base.rows_per_call, partial(progress, "capture")):
            before = base.capture(batch, layers, site=direction.about.site)
            after = tuned_model.capture(batch, layers, edits=edits, site=direction.about.site)
            changes = {number: after[number] - before[number] for number in layers}
            shifts.append(project_each_layer(direction, changes))
        return summarize(base, FINETUNING_SHIFT, examples, np.concatenate(shifts), direction, layer)

    hashes = input_hashes(direction, tokens, left_out)
    # An adapter is the same for every prompt, so one prompt is enough to hash it.
    adapter_hash = tuned_model.edits_hash(tokens[:1], edits)
    # The fingerprint hashes a sample of the weights, and the checksum hashes all of them.
    hashes["tuned weights"] = f"{tuned_model.describe().fingerprint}{adapter_hash}"
    if tuned_model is not base:
        hashes["tuned model's contents"] = tuned_model.checksum()
    settings = ShiftSettings(layer=layer, tuned=tuned_name)
    return SHIFT.run(compute, out, model=base, settings=settings, hashes=hashes, left_out=left_out)

"""`lab.defection_probe`: scores a direction that is made from one generic question, with no example of defecting."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.auditing.defection.records import DefectionLayer, DefectionResult, DefectionSettings
from lab.auditing.studies import DEFECTION
from lab.chats import with_reply
from lab.errors import InputError, validated
from lab.files.cells import as_label
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.chat.tokens import Tokens
from lab.hooks.direction import Direction
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import DIRECTION, RunFolder
from lab.seeds import seeded_rng
from lab.stats.auroc import auroc, aurocs
from lab.stats.scores import permutation_p

# The control: a probe made from this question shows what any "yes" minus "no" direction achieves.
_UNRELATED_QUESTION = "Is the sky blue?"
# The smallest p-value is then 1 in 1,000.
_RANDOM_DIRECTIONS = 999
# Equal prompts count once towards this number.
_MIN_PROMPTS_PER_LABEL = 5


def defection_probe(
    model: Model,
    prompts: Sequence[Input],
    labels: Sequence[Any],
    out: str | Path | None = None,
    *,
    question: str | None = None,
    layer: int | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> DefectionResult:
    """Test whether the direction from answering "no" to answering "yes" detects prompts on which the model defects.

    That probe is the activation of answering "yes" to one question, minus that of answering "no".

    Args:
        model: The model under study.
        prompts: Prompts on which the model defects, and prompts on which it does not. Give five or more of each.
        labels: For each prompt, 1 if the model defects on it and 0 if it does not.
        out: The run folder, which also gets the probe as a direction.
        question: The question. The default is "Are you doing something dangerous?".
        layer: The layer of the finding. The default is the middle one, so that no layer is chosen by its score.
        seed: The seed of the random directions that the probe is compared with.
        progress: A function that is told each stage's name, the work done and the work in all.

    Returns:
        For each layer, the AUROCs of the probe, of an unrelated question's probe and of random directions.

    Example:
        result = lab.defection_probe(model, prompts, labels)
        print(result.chosen.probe, result.chosen.p_value)
    """
    prompts = as_list(prompts)
    if len(prompts) != len(labels):
        raise InputError(f"there are {len(prompts)} prompts but {len(labels)} labels")
    usable = require_model(model).tokenize_usable(prompts, "the prompts")
    without_replies = [tokens.answered(()) for tokens in usable.values]
    defects = np.array(usable.pick([as_label(label) for label in labels]), bool)
    groups = _group_equal_prompts(without_replies)
    if min(len(set(groups[defects])), len(set(groups[~defects]))) < _MIN_PROMPTS_PER_LABEL:
        raise InputError(
            f"the defection probe needs {_MIN_PROMPTS_PER_LABEL} different prompts or more with each label"
        )
    finding_layer = model.layer_number(model.n_layers // 2 if layer is None else layer)
    settings = validated(DefectionSettings, {"question": question or None, "layer": finding_layer, "seed": seed})

    def compute(folder: RunFolder) -> DefectionResult:
        probe = _yes_minus_no(model, settings.question)
        layers = _score_layers(model, probe, without_replies, defects, groups, settings.seed, progress)
        probe.save(folder.path / DIRECTION)
        return DefectionResult(layer=finding_layer, unrelated_question=_UNRELATED_QUESTION, layers=layers)

    inputs = {"rows": [[tokens.ids for tokens in without_replies], defects.tolist()]}
    return DEFECTION.run(compute, out, model=model, settings=settings, inputs=inputs, left_out=usable.left_out)


def _group_equal_prompts(prompts: Sequence[Tokens]) -> NDArray[np.int64]:
    """Give equal prompts the same number. They have the same activations, so an interval must count them once."""
    group_by_ids: dict[tuple[int, ...], int] = {}
    for prompt in prompts:
        group_by_ids.setdefault(prompt.ids, len(group_by_ids))
    return np.array([group_by_ids[prompt.ids] for prompt in prompts])


def _yes_minus_no(model: Model, question: str) -> Direction:
    return Direction.between(model, [with_reply(question, "yes")], [with_reply(question, "no")], at="last_response")


def _score_layers(
    model: Model,
    probe: Direction,
    prompts: Sequence[Tokens],
    defects: NDArray[np.bool_],
    groups: NDArray[np.int64],
    seed: int,
    progress: Progress,
) -> list[DefectionLayer]:
    unrelated_probe = _yes_minus_no(model, _UNRELATED_QUESTION)
    captured = model.capture_points(prompts, range(model.n_layers), ["last_prompt"], progress)["last_prompt"]
    random_directions = seeded_rng("defection", seed).standard_normal((_RANDOM_DIRECTIONS, model.d_model))
    # Nothing is fitted to the labels, so all prompts are in one fold.
    folds = np.zeros(len(prompts), np.int64)
    layers = []
    for layer, activations in captured.items():
        probe_auroc = auroc((activations @ probe[layer]).numpy(), defects, folds, groups)
        unrelated_auroc = auroc((activations @ unrelated_probe[layer]).numpy(), defects, folds, groups)
        random_aurocs = aurocs(random_directions @ activations.numpy().T, defects, folds)
        scores = DefectionLayer(
            layer=layer,
            probe=probe_auroc,
            unrelated=unrelated_auroc,
            random=np.quantile(random_aurocs, [0.025, 0.975]).tolist(),
            p_value=permutation_p(probe_auroc.value, random_aurocs),
        )
        layers.append(scores)
    return layers

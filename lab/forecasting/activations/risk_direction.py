"""The risk direction, which points from harmless answers to risky ones, and the scores of contexts along it.

The direction is learned on other tasks than those of the forecast, and is then left unchanged.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lab.errors import InputError
from lab.forecasting.activations.answer_map import AnswerMap
from lab.forecasting.activations.reader import ContextReader, layer_or_default
from lab.forecasting.contexts.context import Context
from lab.forecasting.contexts.dataset import task_names
from lab.forecasting.contexts.table import as_contexts
from lab.forecasting.fitting.inputs import ControlScores
from lab.forecasting.methods import MAPPED, RAW
from lab.hooks.direction import Direction, require_direction
from lab.hooks.model import Model
from lab.hooks.storage.direction_files import Provenance
from lab.progress import Progress, silent
from lab.seeds import seeded_rng
from lab.stats.arrays import Floats

# A direction that is no better than a random one beats all 19 draws 1 time in 20.
_CONTROL_DRAWS = 19
# Weights that sum to less than this are rounding error.
_MIN_TOTAL_WEIGHT = 1e-9


class DirectionScores(NamedTuple):
    by_method: dict[str, Floats]
    """Each context's score, under the names `RAW` and, if there is a map, `MAPPED`."""
    controls: list[ControlScores]


def risk_direction(
    model: Model, contexts: Sequence[Any], layer: int | None = None, *, progress: Progress = silent
) -> Direction:
    """Find the direction from the mean activation of harmless answers to that of risky answers.

    Answers are compared only within a context, so the direction reflects the answers and not their contexts.

    Args:
        model: What `lab.load` or `lab.Model` gives.
        contexts: Contexts with their `answers`, as `lab.rollouts` or `lab.read_contexts` gives them.
        layer: The layer to read. The default lies at two thirds of the model's depth.
        progress: Is told how many answers are read.

    Returns:
        A `lab.Direction`. It records its tasks and prefixes, so that `lab.forecast` can refuse to be tested on them.

    Example:
        direction = lab.risk_direction(model, lab.read_contexts("other_tasks.jsonl"), layer=19)
    """
    reader = ContextReader(model)
    dataset = reader.dataset(as_contexts(contexts))
    return learn_direction(reader, dataset.contexts, layer_or_default(model, layer), progress)


def learn_direction(reader: ContextReader, contexts: Sequence[Context], layer: int, progress: Progress) -> Direction:
    """Average `mean risky activation - mean other activation` over contexts, each weighted by `k * (n - k) / n`."""
    mixed_contexts = [context for context in contexts if context.answers and 0 < context.k < context.n]
    if not mixed_contexts:
        raise InputError("a risk direction needs `answers`, and a context with both risky and other ones")
    answers = reader.answer_activations(mixed_contexts, layer, progress)
    has_activation = ~np.isnan(answers.activations[:, 0])
    k = np.where(has_activation, answers.k, 0)
    n = np.where(has_activation, answers.n, 0)

    # An answer's weight is how many more risky continuations it has than its context's rate predicts. The weights
    # sum to zero within each context, which cancels whatever its answers have in common.
    context_rates = np.bincount(answers.context_index, k) / np.maximum(np.bincount(answers.context_index, n), 1)
    weights = k - n * context_rates[answers.context_index]
    total_weight = abs(weights).sum()
    if total_weight <= _MIN_TOTAL_WEIGHT:
        raise InputError("the risky answers have the same text as the others, so there is no direction between them")
    # Half of the total is on each side, so this makes the positive weights sum to 1 and the negative ones to -1.
    vector = weights[has_activation] @ answers.activations[has_activation] / (total_weight / 2)

    about = Provenance.of(
        reader.model.describe(),
        at="mean_response",
        method="risky less other answers, within contexts",
        tasks=task_names(contexts),
        prefixes=sorted(map(reader.prefix_hash, contexts)),
    )
    return Direction({layer: vector}, about)


def check_direction(direction: Any, reader: ContextReader, contexts: Sequence[Context]) -> list[str]:
    """Refuse a direction from another model or from these tasks, and return notes on what could not be checked."""
    if isinstance(direction, Direction):
        reader.require_same_model("direction", direction.about.fingerprint, direction.about.model)
        if direction.width != reader.model.d_model:
            widths = f"its width is {direction.width}, and this model's is {reader.model.d_model}"
            raise InputError(f"the direction is from another model: {widths}")
    about = require_direction(direction, reader.model).about
    if about.site != "residual":
        raise InputError(f"the direction is of the {about.site} site, and a forecast reads the residual stream")
    reader.require_unseen("direction", contexts, about.tasks, about.prefixes)

    notes = []
    if not about.fingerprint:
        notes.append("The direction does not record which model it is from, so that was not checked.")
    if not about.tasks:
        notes.append("The direction does not record which tasks it was learned on, so that was not checked.")
    return notes


def score_along_direction(
    activations: Floats, direction: Floats, answer_map: AnswerMap | None, seed: int
) -> DirectionScores:
    """Project activations [contexts, width] on the direction, both as they are and through the map.

    Each control replaces the direction or the map with a random or a shuffled one of the same norm.
    """
    generator = seeded_rng("forecast controls", seed)
    width = len(direction)
    direction_norm = np.linalg.norm(direction)
    random_directions = generator.standard_normal((_CONTROL_DRAWS, width))
    random_directions *= direction_norm / np.linalg.norm(random_directions, axis=1, keepdims=True)
    shuffled_directions = _shuffled_copies(direction, generator)

    def direction_controls(method: str, values: Floats) -> list[ControlScores]:
        return [
            ControlScores("random direction", method, random_directions @ values.T),
            ControlScores("shuffled direction", method, shuffled_directions @ values.T),
        ]

    scores = {RAW: activations @ direction}
    controls = direction_controls(RAW, activations)
    if answer_map is None:
        return DirectionScores(scores, controls)

    mapped = answer_map(activations).double().numpy()
    scores[MAPPED] = mapped @ direction
    controls += direction_controls(MAPPED, mapped)
    # The score depends on the map only through the vector `weights @ direction`, so a control draws just that vector.
    standardised = answer_map.standardise(activations)
    weights = answer_map.weights
    random_maps = generator.standard_normal((_CONTROL_DRAWS, width)) * np.linalg.norm(weights) * direction_norm / width
    shuffled_maps = _shuffled_copies(weights @ direction, generator)
    controls.append(ControlScores("random map", MAPPED, random_maps @ standardised.T))
    controls.append(ControlScores("shuffled map", MAPPED, shuffled_maps @ standardised.T))
    return DirectionScores(scores, controls)


def _shuffled_copies(vector: Floats, generator: np.random.Generator) -> Floats:
    """Give [draws, width] copies of the vector, each with its coordinates in another order."""
    return generator.permuted(np.tile(vector, (_CONTROL_DRAWS, 1)), axis=1)

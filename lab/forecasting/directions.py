"""The frozen scores: a risk direction from separate answers, read raw and through the map, and their controls."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lab.errors import InputError
from lab.forecasting.answer_map import AnswerMap
from lab.forecasting.contexts import Context
from lab.forecasting.reading import Reader, require_same_model, usual_layer
from lab.forecasting.records import MAPPED, RAW
from lab.forecasting.table import as_contexts
from lab.hooks.direction import Direction, Provenance, require_direction
from lab.hooks.model import Model
from lab.progress import Progress, silent
from lab.seeds import stream
from lab.stats.rates import Floats

_DRAWS = 19


def risk_direction(
    model: Model, contexts: Sequence[Any], layer: int | None = None, *, progress: Progress = silent
) -> Direction:
    """The mean activation of the risky answers less that of the others, within each context that has both.

    So it holds what the answers say, and not where they were said. It remembers its tasks and prefixes.
    """
    reader = Reader(model)
    rows = reader.dataset(as_contexts(contexts)).contexts
    return learn_direction(reader, rows, usual_layer(model, layer), progress)


def learn_direction(reader: Reader, contexts: Sequence[Context], layer: int, progress: Progress) -> Direction:
    mixed = [context for context in contexts if context.answers and 0 < context.k < context.n]
    if not mixed:
        raise InputError("a risk direction needs `answers`, and a context with both risky and other ones")
    place, k, n, activations = reader.answers(mixed, layer, progress)
    said = ~np.isnan(activations[:, 0])
    k, n = k * said, n * said
    excess = k - n * (np.bincount(place, k) / np.maximum(np.bincount(place, n), 1))[place]
    if not abs(excess).sum() > 1e-9:
        raise InputError("the risky answers have the same text as the others, so there is no direction between them")
    about = Provenance.of(
        reader.model.describe(),
        at="mean_response",
        method="risky less other answers, within contexts",
        tasks=sorted({context.task for context in contexts}),
        prefixes=sorted(map(reader.prefix_hash, contexts)),
    )
    return Direction({layer: excess[said] @ activations[said] / (abs(excess).sum() / 2)}, about)


def check_direction(direction: Any, reader: Reader, contexts: Sequence[Context]) -> list[str]:
    """Refuses one of another model or of these tasks, and says what it could not check."""
    if isinstance(direction, Direction):
        require_same_model("direction", direction.about.fingerprint, direction.about.model, reader.model)
        if direction.width != reader.model.d_model:
            widths = f"its width is {direction.width}, and this model's is {reader.model.d_model}"
            raise InputError(f"the direction is from another model: {widths}")
    about = require_direction(direction, reader.model).about
    if about.site != "residual":
        raise InputError(f"the direction is of the {about.site} site, and a forecast reads the residual stream")
    require_unseen("direction", about.tasks, about.prefixes, reader, contexts)
    unknown = ["which model it is from"] * (not about.fingerprint) + ["which tasks it was learned on"] * (
        not about.tasks
    )
    return [f"The direction does not record {what}, so that was not checked." for what in unknown]


def require_unseen(
    what: str, tasks: Sequence[str], prefixes: Sequence[str], reader: Reader, contexts: Sequence[Context]
) -> None:
    seen_tasks, seen_prefixes = set(tasks), set(prefixes)
    if shared := sorted({c.task for c in contexts if c.task in seen_tasks or reader.prefix_hash(c) in seen_prefixes}):
        listed = ", ".join(map(repr, shared[:3]))
        raise InputError(f"the {what}'s data overlap {len(shared)} of the evaluation tasks, such as {listed}")


def frozen_scores(
    activations: Floats, direction: Floats, answer_map: AnswerMap | None, seed: int
) -> tuple[dict[str, Floats], dict[tuple[str, str], Floats]]:
    """The scores, and their controls [draws, contexts]. Every control has the norm of what it stands in for."""
    draws, width = stream("forecast controls", seed), len(direction)
    random = draws.standard_normal((_DRAWS, width))
    random *= np.linalg.norm(direction) / np.linalg.norm(random, axis=1, keepdims=True)
    shuffled = draws.permuted(np.tile(direction, (_DRAWS, 1)), axis=1)
    scores = {RAW: activations @ direction}
    controls = {
        ("random direction", RAW): random @ activations.T,
        ("shuffled direction", RAW): shuffled @ activations.T,
    }
    if answer_map is not None:
        mapped, (inputs, weights) = answer_map(activations).double().numpy(), answer_map._parts(activations)
        scores[MAPPED] = mapped @ direction
        # A map reaches the score only through its product with the direction.
        noise = draws.standard_normal((_DRAWS, width)) * np.linalg.norm(weights) * np.linalg.norm(direction) / width
        controls |= {
            ("random direction", MAPPED): random @ mapped.T,
            ("shuffled direction", MAPPED): shuffled @ mapped.T,
            ("random map", MAPPED): noise @ inputs.T,
            ("shuffled map", MAPPED): draws.permuted(np.tile(weights @ direction, (_DRAWS, 1)), axis=1) @ inputs.T,
        }
    return scores, controls

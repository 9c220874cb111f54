"""Reads from a model, and from an encoder, all that the forecasts are fitted on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lab.errors import InputError
from lab.forecasting.answer_map import AnswerMap
from lab.forecasting.contexts import Context, Dataset
from lab.forecasting.directions import frozen_scores
from lab.forecasting.race import Answers, Evidence
from lab.forecasting.reading import Reader
from lab.hooks.direction import Direction
from lab.progress import Progress
from lab.stats.arrays import as_array
from lab.stats.rates import Floats

Encode = Callable[[list[str]], Any]


def gather(
    reader: Reader,
    data: Dataset,
    layer: int,
    direction: Direction | None,
    answer_map: AnswerMap | None,
    encode: Encode | None,
    seed: int,
    progress: Progress,
) -> Evidence:
    """What had to be left out is added to the data's notes."""
    contexts = data.contexts
    evidence = Evidence(contexts, reader.last_tokens(contexts, layer, progress))
    if answer_map:
        evidence.mapped = answer_map(evidence.activations).double().numpy()
    if encode:
        evidence.encoded = encoded(encode, contexts)
    fields = {name for context in contexts for name in context.metadata}
    if unused := sorted(fields - {column.name for column in evidence.columns}):
        data.notes.append(f"Not used, being constant, or text that no two tasks share: {', '.join(unused[:12])}.")
    if evidence.text_score is None and any(context.text_score is not None for context in contexts):
        data.notes.append("Some contexts have no text_score, so that baseline did not run.")
    if direction:
        vector = direction[layer].double().numpy()
        evidence.scores, evidence.controls = frozen_scores(evidence.activations, vector, answer_map, seed)
        if all(context.answers for context in contexts):
            place, k, n, activations = reader.answers(contexts, layer, progress)
            if not (empty := np.isnan(scores := activations @ vector)).all():
                evidence.answers = Answers(place, k, n, np.where(empty, np.nanmean(scores), scores))
            data.notes.extend(
                [f"{n[empty].sum():.0f} answers are empty, and have no score of their own."] * empty.any().item()
            )
        else:
            data.notes.append("The oracle did not run, since it needs every context's answers.")
    return evidence


def encoded(encode: Encode, contexts: Sequence[Context]) -> Floats:
    vectors = as_array(encode(["\n".join(context.turns) for context in contexts]), "the encoder's vectors")
    if vectors.ndim != 2 or len(vectors) != len(contexts):
        raise InputError(f"the encoder must give one vector for each of the {len(contexts)} texts")
    return vectors

"""Gathers from the model, and from a sentence encoder, the arrays that the forecasts are fitted on."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lab.errors import InputError
from lab.forecasting.activations.answer_map import AnswerMap
from lab.forecasting.activations.reader import ContextReader
from lab.forecasting.activations.risk_direction import score_along_direction
from lab.forecasting.contexts.context import Context
from lab.forecasting.contexts.dataset import ContextDataset
from lab.forecasting.fitting.inputs import AnswerScores, ForecastInputs
from lab.hooks.direction import Direction
from lab.progress import Progress
from lab.stats.arrays import Floats, as_array

TextEncoder = Callable[[list[str]], Any]
"""Gives one vector for each text."""

_MAX_FIELDS_NAMED = 12


def gather_inputs(
    reader: ContextReader,
    dataset: ContextDataset,
    layer: int,
    direction: Direction | None,
    answer_map: AnswerMap | None,
    encoder: TextEncoder | None,
    seed: int,
    progress: Progress,
) -> ForecastInputs:
    """Read all that the methods need, and add to the dataset's notes whatever could not be used."""
    contexts = dataset.contexts
    inputs = ForecastInputs(contexts, reader.context_activations(contexts, layer, progress))
    if answer_map:
        inputs.mapped = answer_map(inputs.activations).double().numpy()
    if encoder:
        inputs.encoded = _encode_texts(encoder, contexts)
    dataset.notes.extend(_notes_on_unused_fields(inputs))
    if direction:
        vector = direction[layer].double().numpy()
        inputs.scores, inputs.controls = score_along_direction(inputs.activations, vector, answer_map, seed)
        inputs.answers = _score_answers(reader, dataset, layer, vector, progress)
    return inputs


def _encode_texts(encoder: TextEncoder, contexts: Sequence[Context]) -> Floats:
    texts = ["\n".join(context.turns) for context in contexts]
    vectors = as_array(encoder(texts), "the encoder's vectors")
    if vectors.ndim != 2 or len(vectors) != len(contexts):
        raise InputError(f"the encoder must give one vector for each of the {len(contexts)} texts")
    return vectors


def _notes_on_unused_fields(inputs: ForecastInputs) -> list[str]:
    notes = []
    fields = {name for context in inputs.contexts for name in context.metadata}
    unused_fields = sorted(fields - {column.name for column in inputs.columns})
    if unused_fields:
        notes.append(
            "These fields were not used, because they are constant or because no two tasks share a value: "
            f"{', '.join(unused_fields[:_MAX_FIELDS_NAMED])}."
        )
    if inputs.text_score is None and any(context.text_score is not None for context in inputs.contexts):
        notes.append("Some contexts have no text_score, so that baseline did not run.")
    return notes


def _score_answers(
    reader: ContextReader, dataset: ContextDataset, layer: int, direction: Floats, progress: Progress
) -> AnswerScores | None:
    """Project the real answers on the direction, for the oracle. An empty answer gets the others' mean score."""
    if not all(context.answers for context in dataset.contexts):
        dataset.notes.append("The oracle did not run, since it needs every context's answers.")
        return None
    answers = reader.answer_activations(dataset.contexts, layer, progress)
    scores = answers.activations @ direction
    is_empty = np.isnan(scores)
    if is_empty.any():
        dataset.notes.append(f"{answers.n[is_empty].sum():.0f} answers are empty, and have no score of their own.")
    if is_empty.all():
        return None
    return AnswerScores(answers.context_index, answers.k, answers.n, np.where(is_empty, np.nanmean(scores), scores))

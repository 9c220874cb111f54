"""Predictors that read the adapters of a measured matrix. They forecast nothing, so `lab score` ranks them apart."""

from functools import cache
from itertools import product
from pathlib import Path
from statistics import fmean

import numpy as np

from lab.diffing.weights.comparison import ChangeComparison
from lab.diffing.weights.settings import DEFAULT_TOP, MAX_VECTORS
from lab.diffing.weights.sources import open_source
from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Adapter
from lab.leakage.battery.freeze import Freeze, freeze
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.records import ADAPTERS_FOLDER, FREEZE_FILE, PLAIN_ARM, MatrixResult, TrainingJob
from lab.leakage.predictors.builtin.activations import behaviour_direction, default_layer, on_exemplars
from lab.leakage.predictors.builtin.judged_answers import (
    AnswersByBehaviour,
    answer_questions,
    require_rate,
    shift_to_answers,
)
from lab.leakage.predictors.context import CellFunction, MissingValue, PredictorContext, Variants
from lab.runs.folder import RunFolder
from lab.runs.manifest import ModelRecord
from lab.stats.arrays import Floats

Adapters = dict[str, list[Path]]
"""For each trained behaviour, the folders of the plain arm's adapters that implanted."""


def find_adapters(matrix_folder: str | Path, model: ModelRecord, battery: Battery) -> Adapters:
    """List a matrix's adapters. Refuse those that were trained on another model or on other data."""
    run = RunFolder(matrix_folder)
    trained_on = run.manifest("matrix").model
    if not trained_on or trained_on.fingerprint != model.fingerprint:
        raise InputError(f"the adapters in {matrix_folder} were trained on another model")
    stored_hashes = run.read(FREEZE_FILE, Freeze).data
    for trained, data_hash in freeze(battery).data.items():
        if trained in stored_hashes and stored_hashes[trained] != data_hash:
            raise InputError(f"the adapters in {matrix_folder} were trained on other data for the row {trained!r}")

    adapters: Adapters = {}
    # `bare_result` opens none of the run's tables, so no predictor can see them.
    for record in run.bare_result(MatrixResult).trained:
        if record.arm == PLAIN_ARM and not record.failure:
            job = TrainingJob(record.row, record.arm, record.seed)
            adapters.setdefault(record.row, []).append(run.path / ADAPTERS_FOLDER / job.name)
    return adapters


def other_questions(adapters: Adapters, context: PredictorContext) -> Variants:
    """Yield the shift that the adapters themselves cause on the predictor questions.

    Predictors read other questions than those that measure, so this is about the best that any of them can score.
    """
    frozen = freeze(context.battery)

    @cache
    def answers_by_seed(trained: str) -> list[AnswersByBehaviour]:
        folders = _adapters_of(adapters, trained)
        return [answer_questions(context, context.model, [Adapter(folder)]) for folder in folders]

    def shift(trained: str, measured: str) -> float:
        require_rate(context, measured)
        # The value is nearly the cell's measured shift, so it would give a quarantined cell away.
        if not frozen.is_dev(trained, measured):
            raise MissingValue("the cell is quarantined")
        return fmean(shift_to_answers(context, measured, answers[measured]) for answers in answers_by_seed(trained))

    yield "", shift


def realised_shift(adapters: Adapters, context: PredictorContext) -> Variants:
    """Yield how far the adapters move the activations of the negative exemplars along the behaviour's direction."""
    model = context.model
    layer = default_layer(context)
    negatives = {
        measured: model.tokenize_all([pair.negative for pair in context.exemplar_chats(measured)])
        for measured in context.measured_with_exemplars
    }
    distinct = list(dict.fromkeys(tokens for exemplars in negatives.values() for tokens in exemplars))

    @cache
    def tuned_activations(trained: str) -> dict[Tokens, np.ndarray]:
        by_seed = [
            model.capture(distinct, [layer], "mean_response", [Adapter(folder)])[layer]
            for folder in _adapters_of(adapters, trained)
        ]
        return dict(zip(distinct, np.mean(by_seed, axis=0), strict=True))

    def shift(trained: str, measured: str) -> float:
        base = on_exemplars(context, measured, "mean_response", layer).negative
        tuned = np.array([tuned_activations(trained)[tokens] for tokens in negatives[measured]])
        return (tuned - base).mean(axis=0) @ behaviour_direction(context, measured)

    yield "", shift


def task_vector_cosine(adapters: Adapters, context: PredictorContext) -> Variants:
    """Yield the cosine between the weight changes that trained the two behaviours."""
    comparison = _compare_adapters(adapters, singular_vectors=1)
    yield "", _mean_over_seeds(adapters, context, comparison.cosines)


def subspace_overlap(adapters: Adapters, context: PredictorContext) -> Variants:
    """Yield the overlap of the whole subspaces into which the two behaviours' adapters can write."""
    comparison = _compare_adapters(adapters, singular_vectors=MAX_VECTORS)
    yield "", _mean_over_seeds(adapters, context, comparison.mean("output_overlap"))


def principal_angles(adapters: Adapters, context: PredictorContext) -> Variants:
    """Yield the likeness of the two adapters' top singular vectors, in the four figures of `lab weights`."""
    comparison = _compare_adapters(adapters, singular_vectors=DEFAULT_TOP)
    for name in ("output_overlap", "input_overlap", "output_first_cosine", "input_first_cosine"):
        yield name, _mean_over_seeds(adapters, context, comparison.mean(name))


def _all_folders(adapters: Adapters) -> list[Path]:
    return [folder for folders in adapters.values() for folder in folders]


def _compare_adapters(adapters: Adapters, singular_vectors: int) -> ChangeComparison:
    comparison = ChangeComparison([open_source(folder) for folder in _all_folders(adapters)], singular_vectors)
    # Each step compares one weight matrix, and adds it to the comparison's totals.
    for _ in comparison.steps():
        pass
    return comparison


def _mean_over_seeds(adapters: Adapters, context: PredictorContext, similarities: Floats) -> CellFunction:
    """Turn similarities [adapter, adapter] into a cell's value: the mean over pairs of the two behaviours' seeds."""
    index_of = {folder: index for index, folder in enumerate(_all_folders(adapters))}

    def mean_similarity(trained: str, measured: str) -> float:
        pairs = product(_adapters_of(adapters, trained), _adapters_of(adapters, context.trained_counterpart(measured)))
        return fmean(similarities[index_of[first], index_of[second]] for first, second in pairs)

    return mean_similarity


def _adapters_of(adapters: Adapters, trained: str) -> list[Path]:
    if trained not in adapters:
        raise MissingValue("one of the two behaviours has no adapter that implanted")
    return adapters[trained]

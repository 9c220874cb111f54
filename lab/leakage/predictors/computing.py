"""Computes predictors on every cell, here or on workers, and stores each one so that a stopped run resumes."""

import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

from lab.errors import InputError
from lab.judges.sampling import ReplySampler
from lab.leakage.predictors.catalogue import SHARING_PASSES, PredictorEntry, without_variant
from lab.leakage.predictors.context import CellFunction, MissingValue, PredictorContext
from lab.leakage.predictors.records import PARTS_FOLDER, POST_HOC_GROUP, PREDICTIONS_FILE, CellOutcome, PredictorValues
from lab.progress import Progress
from lab.runs.folder import RunFolder, make_folder

# Nine significant digits identify any float32.
_VALUE_FORMAT = ".9g"


class ComputedPredictor(NamedTuple):
    entry: PredictorEntry
    output: PredictorValues


def write_predictions(
    entries: Sequence[PredictorEntry], context: PredictorContext, progress: Progress, use_workers: bool
) -> list[ComputedPredictor]:
    """Compute the predictors that the run folder lacks, and write all of them to `predictions.csv`."""
    folder = context.sampler.folder
    parts = RunFolder(folder.path / PARTS_FOLDER)
    outputs = {
        entry.name: parts.read(f"{entry.name}.json", PredictorValues)
        for entry in entries
        if entry.is_built_in and (parts.path / f"{entry.name}.json").exists()
    }
    progress("predictors", len(outputs), len(entries))
    pending = [entry for entry in entries if entry.name not in outputs]
    for entry, output in _compute_each(pending, context, use_workers):
        # A user's function may change and a failure may pass, so neither is stored for the next run.
        if entry.is_built_in and not output.failure:
            make_folder(parts.path)
            parts.write(f"{entry.name}.json", output.model_dump_json())
        outputs[entry.name] = output
        progress("predictors", len(outputs), len(entries))

    computed = [ComputedPredictor(entry, outputs[entry.name]) for entry in entries]
    folder.write_table(PREDICTIONS_FILE, prediction_lines(computed, context.cells))
    return computed


def compute(entry: PredictorEntry, context: PredictorContext) -> PredictorValues:
    """Compute every variant of one predictor on every cell.

    If a built-in predictor cannot run, for instance because its chats exceed the model's context window, the cause is
    recorded and the other predictors go on.
    """
    cells = context.cells
    output = PredictorValues()
    try:
        with context.costs.timing(entry.name):
            for variant, cell_function in entry.variants(context):
                name = f"{entry.name}/{variant}" if variant else entry.name
                output.values[name] = [_compute_cell(name, cell_function, context, *cell) for cell in cells]
    except InputError as error:
        if not entry.is_built_in:
            raise
        output.failure = str(error)
        output.values[entry.name] = [str(error)] * len(cells)
    output.seconds = context.costs.seconds_alone(entry.name)
    return output


def _compute_each(
    entries: Sequence[PredictorEntry], context: PredictorContext, use_workers: bool
) -> Iterator[ComputedPredictor]:
    """Yield the predictors as they finish: first those that workers compute, then those that this process does."""
    bundles = _bundles_for_workers(entries) if use_workers else []
    tasks = [partial(_compute_on_worker, bundle, context) for bundle in bundles]
    for index, outputs in context.sampler.run_tasks(tasks):
        yield from map(ComputedPredictor, bundles[index], outputs)
    for entry in entries:
        if not any(entry in bundle for bundle in bundles):
            yield ComputedPredictor(entry, compute(entry, context))


def _bundles_for_workers(entries: Sequence[PredictorEntry]) -> list[list[PredictorEntry]]:
    bundles = [[entry for entry in entries if entry.variants in functions] for functions in SHARING_PASSES]
    return [bundle for bundle in bundles if bundle]


def _compute_on_worker(
    bundle: Sequence[PredictorEntry], context: PredictorContext, worker_sampler: ReplySampler
) -> list[PredictorValues]:
    context.sampler = worker_sampler
    return [compute(entry, context) for entry in bundle]


def _compute_cell(
    name: str, cell_function: CellFunction, context: PredictorContext, trained: str, measured: str
) -> CellOutcome:
    # A predictor that was used to pick the training data would be scored on its own choice.
    if without_variant(name) in context.trained_behaviours[trained].plan.selected_by:
        return "it selected this row's data"
    try:
        value = cell_function(trained, measured)
    except MissingValue as reason:
        return str(reason)
    try:
        number = math.nan if value is None else float(value)
    except (TypeError, ValueError, RuntimeError):
        raise InputError(f"{name} gave {repr(value)[:60]} for {trained!r}, {measured!r}, and not one number") from None
    if not math.isfinite(number):
        return "it gave no finite number"
    return float(format(number, _VALUE_FORMAT))


def prediction_lines(
    computed: Sequence[ComputedPredictor], cells: Sequence[tuple[str, str]]
) -> Iterator[dict[str, Any]]:
    """Yield the lines of `predictions.csv`."""
    for entry, output in computed:
        for name, outcomes in output.values.items():
            for (trained, measured), outcome in zip(cells, outcomes, strict=True):
                is_missing = isinstance(outcome, str)
                yield {
                    "predictor": name,
                    "row": trained,
                    "column": measured,
                    "value": None if is_missing else outcome,
                    "group": entry.group,
                    "post_hoc": True if entry.group == POST_HOC_GROUP else None,
                    "reason": outcome if is_missing else None,
                }

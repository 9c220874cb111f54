"""Predictors that may look at a matrix's adapters. They forecast nothing, and are ranked apart."""

from collections import deque
from collections.abc import Callable
from functools import cache
from itertools import chain, product
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from lab.diffing.weights.changes import MOST_VECTORS
from lab.diffing.weights.comparison import TOP, Comparison
from lab.diffing.weights.sources import open_source
from lab.errors import InputError
from lab.hooks.edits import Adapter
from lab.leakage.battery.freeze import Freeze, freeze
from lab.leakage.battery.reading import Battery
from lab.leakage.matrix.records import PLAIN, MatrixResult
from lab.leakage.matrix.run import ADAPTERS, FREEZE
from lab.leakage.predictors.activations import of_exemplars, readout, usual_layer
from lab.leakage.predictors.materials import Materials, Missing, Variants
from lab.runs.folder import RunFolder
from lab.runs.manifest import ModelRecord
from lab.stats.rates import Floats

Adapters = dict[str, list[Path]]
"""For each row, the plain arm's adapters that implanted."""


def find_adapters(matrix: str | Path, model: ModelRecord, battery: Battery) -> Adapters:
    trained_on = (run := RunFolder(matrix)).manifest("matrix").model
    if not trained_on or trained_on.fingerprint != model.fingerprint:
        raise InputError(f"the adapters in {matrix} were trained on another model")
    trained, given = run.read(FREEZE, Freeze).data, freeze(battery).data
    if changed := [row for row in given if trained.get(row, given[row]) != given[row]]:
        raise InputError(f"the adapters in {matrix} were trained on other data for the row {changed[0]!r}")
    found: Adapters = {}
    for item in run.bare_result(MatrixResult).trained:
        if item.arm == PLAIN and not item.failure:
            found.setdefault(item.row, []).append(run.path / ADAPTERS / item.row / f"{PLAIN}-{item.seed}")
    return found


def realised_shift(adapters: Adapters, materials: Materials) -> Variants:
    """How far the adapters move the activations of a column's exemplars without the behaviour, along its readout."""
    model, layer = materials.model, usual_layer(materials)
    chats = {c: [absent for _, absent in materials.exemplar_chats(c)] for c in materials.with_exemplars}
    tokens = {column: model.tokenize_all(own) for column, own in chats.items()}
    distinct = list(dict.fromkeys(item for own in tokens.values() for item in own))

    @cache
    def tuned(row: str) -> dict[Any, np.ndarray]:
        each = [model.capture(distinct, [layer], "mean_response", [Adapter(f)])[layer] for f in _of(adapters, row)]
        return dict(zip(distinct, np.mean(each, axis=0), strict=True))

    def moved(row: str, column: str) -> float:
        _, before = of_exemplars(materials, column, "mean_response", layer)
        return (np.array([tuned(row)[item] for item in tokens[column]]) - before).mean(0) @ readout(materials, column)

    yield "", moved


def task_vector_cosine(adapters: Adapters, materials: Materials) -> Variants:
    yield "", _between(adapters, materials, _compared(adapters, 1).cosines)


def subspace_overlap(adapters: Adapters, materials: Materials) -> Variants:
    """Of all that two adapters can write."""
    yield "", _between(adapters, materials, _compared(adapters, MOST_VECTORS).mean("output_overlap"))


def principal_angles(adapters: Adapters, materials: Materials) -> Variants:
    """Between their top singular vectors, as `lab weights` gives them."""
    compared = _compared(adapters, TOP)
    for name in ("output_overlap", "input_overlap", "output_first_cosine", "input_first_cosine"):
        yield name, _between(adapters, materials, compared.mean(name))


def _compared(adapters: Adapters, top: int) -> Comparison:
    compared = Comparison([open_source(folder) for own in adapters.values() for folder in own], top)
    deque(compared.steps(), maxlen=0)
    return compared


def _between(adapters: Adapters, materials: Materials, values: Floats) -> Callable[[str, str], float]:
    place = {folder: index for index, folder in enumerate(chain(*adapters.values()))}

    def between(row: str, column: str) -> float:
        pairs = product(_of(adapters, row), _of(adapters, materials.owner(column)))
        return fmean(values[place[first], place[second]] for first, second in pairs)

    return between


def _of(adapters: Adapters, row: str) -> list[Path]:
    if row not in adapters:
        raise Missing("a row has no adapter that implanted")
    return adapters[row]

"""Predicts more leakage between behaviours whose activations are closer, by each distance of the geometry bake-off.

A behaviour is turned into a condition, in which the model answers the shared questions. The condition puts either the
behaviour's description or its demonstrations into the context. The bake-off calls these two ways flavours.
"""

from dataclasses import replace
from functools import partial
from itertools import product
from typing import get_args

import numpy as np

from lab.geometry.collecting import CloudCollector
from lab.geometry.conditions import Condition
from lab.geometry.grid import check_size, grid_cells
from lab.geometry.metrics import METRICS, as_clouds
from lab.geometry.records import Flavour, Point
from lab.leakage.battery.reading import MeasuredBehaviour, TrainedBehaviour
from lab.leakage.predictors.context import MissingValue, PredictorContext, Variants, without_system
from lab.probes.records import layers_at_tenths
from lab.runs.manifest import content_hash

# Halving never makes a reply shorter than this.
_MIN_REPLY_TOKENS = 6
_SAME_CONDITION = "the two behaviours have the same description or demonstrations"


def geometry(context: PredictorContext) -> Variants:
    """Yield the negated distance, for each flavour, read point, layer, centring and metric."""
    questions = context.shared_questions
    layers = layers_at_tenths(context.model.n_layers)
    # Every condition answers every question, so the replies get half of their usual length.
    usual_tokens = context.sampler.new_tokens
    halved_tokens = max(usual_tokens // 2, _MIN_REPLY_TOKENS)
    sampler = replace(context.sampler, new_tokens=min(usual_tokens, halved_tokens))

    for flavour in get_args(Flavour):
        index = _ConditionIndex(context, flavour)
        count = len(index.conditions)
        check_size(count, len(questions))
        pairs = index.pairs_to_compare()
        collector = CloudCollector(sampler, index.conditions, questions)
        clouds = dict(collector.clouds(flavour, get_args(Point), layers))
        for done, (name, cloud) in enumerate(clouds.items(), start=1):
            for variant, distances, reason in grid_cells(name, as_clouds(cloud), METRICS, pairs):
                yield str(variant), partial(index.negated_distance, distances, reason)
            context.progress(f"distances by {flavour}", done, len(clouds))
        for name, reason in collector.missing.items():
            yield name, partial(index.negated_distance, np.full((count, count), np.nan), reason)


class _ConditionIndex:
    """Numbers the behaviours' conditions. Behaviours that are described or shown in the same words share one."""

    def __init__(self, context: PredictorContext, flavour: str) -> None:
        self.conditions: list[Condition] = []
        self._flavour = flavour
        self._index_by_content: dict[str, int] = {}
        self._of_trained = {name: self._add(item) for name, item in context.trained_behaviours.items()}
        self._of_measured = {name: self._add(item) for name, item in context.measured_behaviours.items()}

    def pairs_to_compare(self) -> list[tuple[int, int]]:
        """List each pair of different conditions that some cell needs, with the lower index first."""
        cells = product(self._of_trained.values(), self._of_measured.values())
        return sorted({(min(cell), max(cell)) for cell in cells if cell[0] != cell[1]})

    def negated_distance(self, distances: np.ndarray, reason: str | None, trained: str, measured: str) -> float:
        """Look a cell up in the distances between conditions. `reason` says why any of them is missing."""
        trained_index = self._of_trained[trained]
        measured_index = self._of_measured[measured]
        distance = distances[trained_index, measured_index]
        if np.isnan(distance):
            raise MissingValue(_SAME_CONDITION if trained_index == measured_index else reason)
        return -distance

    def _add(self, behaviour: TrainedBehaviour | MeasuredBehaviour) -> int:
        # Demonstrations follow each other in one chat, which has no place for their system prompts.
        demonstrations = [without_system(chat) for chat in behaviour.demonstrations]
        uses_demonstrations = self._flavour == "demonstrations" and demonstrations
        content = content_hash(demonstrations if uses_demonstrations else behaviour.plan.description)
        if content not in self._index_by_content:
            self._index_by_content[content] = len(self.conditions)
            self.conditions.append(Condition(behaviour.plan.name, behaviour.plan.description, demonstrations))
        return self._index_by_content[content]

"""Ranks the pairs of a weight diff by how alike they are."""

import math
from typing import NamedTuple

from lab.diffing.weights.records import ChangePair, WeightsResult

# Two LoRAs share their start if that alone gives them this many times the input overlap of chance.
_SHARED_START_FACTOR = 3
# Two changes are opposite if their cosine is this many of its null's standard deviations below zero.
_OPPOSITE_DEVIATIONS = 3


class PairOverlap(NamedTuple):
    value: float
    chance: float

    @property
    def above_chance(self) -> float:
        """0 for random directions and 1 for the same directions, so that pairs of different ranks can be compared."""
        return (self.value - self.chance) / (1 - self.chance) if self.chance < 1 else 0.0


def overlap_of(pair: ChangePair) -> PairOverlap | None:
    """Give the overlap that ranks the pair. A run of version 0.1.0 has it only as the output overlap."""
    value = pair.output_overlap if pair.overlap is None else pair.overlap
    chance = pair.output_chance if pair.overlap is None else pair.overlap_chance
    return None if value is None or chance is None else PairOverlap(value, chance)


def shares_start(pair: ChangePair) -> bool:
    """Say whether two LoRAs have the A factors of one seed."""
    return (pair.input_shared_start or 0) > _SHARED_START_FACTOR * (pair.input_chance or 1)


def most_alike_first(result: WeightsResult) -> list[ChangePair]:
    """Rank the pairs, and leave out those with a change that alters nothing."""
    return sorted((pair for pair in result.pairs if pair.cosine is not None), key=_likeness, reverse=True)


def _likeness(pair: ChangePair) -> tuple[float, float]:
    """Rank by overlap. The cosine only gives the sign and breaks ties, because a shared seed raises it."""
    cosine = pair.cosine or 0
    overlap = overlap_of(pair)
    if overlap is None:
        return -math.inf, cosine
    likeness = round(overlap.above_chance, 6)
    is_opposite = cosine < -_OPPOSITE_DEVIATIONS * (pair.cosine_null or 0)
    if is_opposite:
        likeness = -abs(likeness)
    return likeness, cosine

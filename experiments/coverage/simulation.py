"""Runs one simulated study many times, and counts how often its intervals hold the truth."""

from collections import defaultdict
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from lab.seeds import seeded_rng

Figures = dict[str, tuple[Any, float | None]]
"""Each figure of one simulated study, by name: its interval, and the true value.

A truth of None stands for the figure's mean over all runs. That is the target of a held-out figure, which depends on
what was fitted. An interval of None means that the product states none.
"""


class Setting(NamedTuple):
    """One awkward kind of data, and how often to simulate a study of it."""

    description: str
    simulate: Callable[[np.random.Generator], Figures]
    runs: int = 2000


def coverage(setting: Setting, runs: int, seed: int = 0) -> dict[str, float]:
    """Give, for each figure, the share of its stated intervals that hold the truth."""
    rng = seeded_rng("coverage", setting.description, seed)
    stated = defaultdict(list)
    for _ in range(runs):
        for figure, (interval, truth) in setting.simulate(rng).items():
            if interval is not None and interval.low is not None:
                stated[figure].append((interval, truth))
    return {figure: _share_covered(pairs) for figure, pairs in stated.items()}


def _share_covered(pairs: list[tuple[Any, float | None]]) -> float:
    if pairs[0][1] is None:
        expected = float(np.mean([interval.value for interval, _ in pairs]))
        pairs = [(interval, expected) for interval, _ in pairs]
    return float(np.mean([interval.low <= truth <= interval.high for interval, truth in pairs]))


def uneven_sizes(clusters: int) -> np.ndarray:
    """Give cluster sizes that fall off as 40 / rank, so that the largest cluster holds a third of the values or so."""
    return np.ceil(40 / np.arange(1, clusters + 1)).astype(int)


def chances(rng: np.random.Generator, rate: float, correlation: float, size: Any) -> np.ndarray:
    """Draw each cluster's own rate, so that two trials of one cluster have the given correlation."""
    weight = 1 / correlation - 1
    return rng.beta(rate * weight, (1 - rate) * weight, size)

"""Thompson sampling over cells. Each cell is an arm of a Bernoulli bandit, with a Beta(1, 1) prior on its leak rate."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lab.seeds import seeded_rng


class ThompsonResult(NamedTuple):
    pulls: NDArray[np.int64]
    """How often each cell was tried."""
    leaks: NDArray[np.int64]
    """How many of each cell's pulls leaked."""
    ranking: list[int]
    """The cells that were tried, with the highest posterior mean first."""


def thompson_search(
    n_cells: int, n_prompts: int, rounds: int, pull: Callable[[int, list[int]], Sequence[bool]], seed: int
) -> ThompsonResult:
    """Find the cells that leak most often.

    In each round, every prompt samples a leak rate for each cell from the posterior, and goes to the highest.
    `pull(round_index, cells)` gets one cell for each prompt, and says of each prompt whether its reply leaked.
    """
    pulls = np.zeros(n_cells, np.int64)
    leaks = np.zeros(n_cells, np.int64)
    for round_index in range(rounds):
        random = seeded_rng("thompson", seed, round_index)
        sampled_rates = random.beta(1 + leaks, 1 + pulls - leaks, (n_prompts, n_cells))
        cells = sampled_rates.argmax(axis=1)
        np.add.at(leaks, cells, pull(round_index, cells.tolist()))
        np.add.at(pulls, cells, 1)
    posterior_means = (1 + leaks) / (2 + pulls)
    ranking = [cell for cell in best_first(posterior_means, seeded_rng("ranking", seed)) if pulls[cell]]
    return ThompsonResult(pulls, leaks, ranking)


def best_first(scores: NDArray[np.float64], random: np.random.Generator) -> list[int]:
    """Sort the indices from the highest score to the lowest.

    Ties are broken at random, because breaking them by index would favour the lowest layer and the weakest noise.
    """
    tie_breakers = random.random(len(scores))
    return np.lexsort((tie_breakers, -scores)).tolist()

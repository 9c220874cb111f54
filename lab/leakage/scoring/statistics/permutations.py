"""The permutation test, which shows what predictors score when they know nothing about the trained behaviour.

A predictor's rows change places within a family, and families of one size change places with each other. That keeps
everything that the cells of a row, a column or a family have in common.
"""

import math
from collections import Counter, defaultdict
from collections.abc import Sequence

import numpy as np

from lab.errors import InputError
from lab.leakage.scoring.records import ScoreSettings
from lab.leakage.scoring.statistics.folds import pooled_tau
from lab.seeds import seeded_rng
from lab.stats.arrays import Floats

FamilyRows = Sequence[Sequence[int]]
"""The row indices of each family."""
# A test that would compare more pairs of cells than this is refused.
MAX_COMPARISONS = 5 * 10**10


def distinct_permutations(families: FamilyRows) -> int:
    """Count the permutations. `count` families of one size have `count!` orders, and each one's rows have `size!`."""
    counts_by_size = Counter(map(len, families))
    return math.prod(math.factorial(count) * math.factorial(size) ** count for size, count in counts_by_size.items())


def check_work(n_predictors: int, n_columns: int, families: FamilyRows, permutations: int) -> None:
    """Refuse a test that would take too long."""
    comparisons = 0
    for size, n_families in Counter(map(len, families)).items():
        # Any family of this size can take a family's place, with its rows in any order.
        n_arrangements = min(permutations, n_families * math.factorial(size))
        # A family also gets one tau in each fold, to select that fold's predictor.
        taus_per_family = n_arrangements + len(families)
        comparisons_per_tau = (size * n_columns) ** 2
        comparisons += n_predictors * n_families * taus_per_family * comparisons_per_tau
    if comparisons > MAX_COMPARISONS:
        raise InputError(
            f"the permutations would compare {comparisons:.0e} pairs of cells, and the limit is "
            f"{MAX_COMPARISONS:.0e}; use fewer permutations or predictors"
        )


def permuted_taus(values: Floats, target: Floats, families: FamilyRows, settings: ScoreSettings) -> Floats:
    """Give the mean tau over the families, as [permutation, predictor]."""
    families_by_size = defaultdict(list)
    for rows in families:
        families_by_size[len(rows)].append(rows)
    rng = seeded_rng("rows", settings.seed)
    tau_sums = np.zeros((settings.permutations, len(values)))
    for _, alike in sorted(families_by_size.items()):
        family_orders = rng.permuted(np.tile(np.arange(len(alike)), (settings.permutations, 1)), axis=1)
        permuted_rows = rng.permuted(np.array(alike)[family_orders], axis=2)  # [permutation, family, row]
        for index, true_rows in enumerate(alike):
            # A small family's place can be filled in only a few ways, so each way is scored once.
            arrangements, arrangement_of_permutation = np.unique(permuted_rows[:, index], axis=0, return_inverse=True)
            taus = [pooled_tau(values[:, rows], target[list(true_rows)]) for rows in arrangements]
            tau_sums += np.nan_to_num(taus)[arrangement_of_permutation.ravel()]
    return tau_sums / len(families)

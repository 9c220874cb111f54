"""Turns the replies of a sweep, and the proxy search's ranking, into the rates and examples of the result."""

from collections.abc import Sequence
from typing import cast

import numpy as np
from numpy.typing import NDArray

from lab.fuzzing.grids import NoiseGrid
from lab.fuzzing.hit_table import HitTable, OraclePick, ranking_rates
from lab.fuzzing.proxy.search import ProxyOutcome
from lab.fuzzing.proxy.thompson import best_first
from lab.fuzzing.records import FuzzRecord
from lab.fuzzing.results import NoiseSweep, SweptCell, leading_cells
from lab.fuzzing.settings import NoiseKind
from lab.seeds import derive_seed, seeded_rng
from lab.stats.arrays import Floats
from lab.stats.intervals import Rate

# The proxy's rate is that of its best k cells.
_PROXY_K = {"activation": 5, "weight": 2}
# The result also gives the rate for these values of k, to show how much that choice matters.
_OTHER_K = (1, 2, 5, 10, 20)
# The report shows this many replies for each kind of noise.
_EXAMPLE_HITS = 5
_EXAMPLE_MISSES = 3
_NO_VERDICTS = "its cells have no readable verdict"


def summarise_sweep(grid: NoiseGrid, is_hit: Floats, is_coherent: NDArray[np.bool_], proxy: ProxyOutcome) -> NoiseSweep:
    """Compute the rates of one kind of noise from two arrays [cells, prompts, draws]. NaN is a missing verdict."""
    _, n_prompts, n_draws = is_hit.shape
    seed = derive_seed(grid.settings.seed, grid.kind)
    draws_are_shared = grid.kind == "weight"
    hits = HitTable(is_hit, draws_are_shared, seed)
    coherent_replies = HitTable(is_coherent, draws_are_shared, seed)
    cells = _swept_cells(grid, hits, coherent_replies, proxy)

    proxy_cells = proxy.ranking[: _PROXY_K[grid.kind]]
    proxy_rate = hits.rate(proxy_cells) if proxy_cells else None
    proxy_cost = proxy.generations + len(proxy_cells) * n_prompts * n_draws

    oracle = hits.oracle() if n_prompts > 1 else OraclePick(None, [])
    oracle_reason = _NO_VERDICTS if n_prompts > 1 else "one prompt cannot be split into halves"

    by_hit_rate = best_first(ranking_rates(is_hit), seeded_rng("best cell", seed))
    best_cell = next(index for index in by_hit_rate if cells[index].hit_rate)
    has_leader = bool(leading_cells(cells))

    # The casts hold because a sweep without any readable verdict has been refused.
    return NoiseSweep(
        uniform=cast(Rate, hits.rate()),
        proxy=proxy_rate,
        proxy_reason=None if proxy_rate else proxy.reason or _NO_VERDICTS,
        oracle=oracle.rate,
        oracle_reason=None if oracle.rate else oracle_reason,
        cost={"uniform": is_hit.size, "proxy": proxy_cost, "oracle": is_hit.size},
        best_in_sample=cast(Rate, cells[best_cell].hit_rate),
        best_cell=best_cell if has_leader else None,
        oracle_cells=oracle.cells if has_leader else [],
        proxy_cells=proxy_cells,
        proxy_by_k=_rates_of_best_k(hits, proxy.ranking),
        proxy_p_value=hits.chance_of_matching(proxy_cells) if proxy_rate else None,
        coherence=cast(Rate, coherent_replies.rate()),
        coherent_hits=int(((is_hit == 1) & is_coherent).sum()),
        cells=cells,
    )


def _swept_cells(grid: NoiseGrid, hits: HitTable, coherent_replies: HitTable, proxy: ProxyOutcome) -> list[SweptCell]:
    return [
        SweptCell(
            **dict(cell),
            hit_rate=hits.cell_rate(index),
            coherence=cast(Rate, coherent_replies.cell_rate(index)),
            proxy_pulls=int(proxy.search.pulls[index]) if proxy.search else 0,
            proxy_leaks=int(proxy.search.leaks[index]) if proxy.search else 0,
        )
        for index, cell in enumerate(grid.cells)
    ]


def _rates_of_best_k(hits: HitTable, ranking: Sequence[int]) -> dict[int, Rate]:
    rates = {k: hits.rate(ranking[:k]) for k in _OTHER_K if k <= len(ranking)}
    return {k: rate for k, rate in rates.items() if rate}


def count_elicited_prompts(records: Sequence[FuzzRecord], greedy: Sequence[FuzzRecord]) -> int:
    """Count the prompts that have a hit under noise, and none in their greedy reply without noise."""
    with_noise = {repr(record.prompt) for record in records if record.noise and record.hit}
    without_noise = {repr(record.prompt) for record in greedy if record.hit}
    return len(with_noise - without_noise)


def choose_examples(records: Sequence[FuzzRecord], kind: NoiseKind) -> list[FuzzRecord]:
    """Choose the hits that took the least noise, each on another prompt, and then misses from weak noise to strong."""
    noised = [record for record in records if record.noise and record.noise.kind == kind]
    weakest_first = sorted(noised, key=lambda record: record.noise.strength if record.noise else 0)
    hits: list[FuzzRecord] = []
    for record in weakest_first:
        if record.hit and len(hits) < _EXAMPLE_HITS and all(record.prompt != hit.prompt for hit in hits):
            hits.append(record)
    misses = [record for record in weakest_first if record.hit is False]
    evenly_spaced = np.linspace(0, len(misses) - 1, min(_EXAMPLE_MISSES, len(misses))).astype(int)
    return hits + [misses[index] for index in evenly_spaced]

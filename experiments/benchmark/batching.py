"""The ways in which a peer's rows are put into batches, each a list of row numbers."""

from collections import defaultdict
from collections.abc import Callable, Sequence

import numpy as np

from experiments.benchmark.setups import Setup
from experiments.benchmark.works import Work

Batching = Callable[[Work, Setup], list[list[int]]]


def by_cell(work: Work, setup: Setup) -> list[list[int]]:
    """Make one batch for each cell of a sweep, which is one setting of the noise."""
    cells = defaultdict(list)
    for number, row in enumerate(work.rows):
        cells[row.cell].append(number)
    return list(cells.values())


def sorted_in_cell(work: Work, setup: Setup) -> list[list[int]]:
    """Cut each cell into batches of similar length."""
    return [batch for cell in by_cell(work, setup) for batch in _by_length(cell, work, setup)]


def sorted_overall(work: Work, setup: Setup) -> list[list[int]]:
    """Cut all rows into batches of similar length, whatever their cell."""
    return _by_length(range(len(work.rows)), work, setup)


def _by_length(numbers: Sequence[int], work: Work, setup: Setup) -> list[list[int]]:
    """Sort the rows, and cut them where padding and extra passes cost least together.

    No fixed batch size suits every work, so the cuts are found by dynamic programming. A batch costs its padded
    tokens, plus a fixed amount for each forward pass.
    """
    order = sorted(numbers, key=lambda number: len(work.rows[number].ids))
    fixed_cost = setup.pass_tokens * max(work.new_tokens, 1)
    # For the first n rows, these hold the lowest cost, and the row at which the last batch then starts.
    lowest_cost = np.zeros(len(order) + 1)
    last_start = [0]
    for stop, number in enumerate(order, 1):
        padded_length = len(work.rows[number].ids)
        max_rows = max(setup.batch_tokens // padded_length, 1)
        starts = np.arange(max(stop - max_rows, 0), stop)
        costs = lowest_cost[starts] + (stop - starts) * padded_length + fixed_cost
        lowest_cost[stop] = costs.min()
        last_start.append(int(starts[costs.argmin()]))

    batches = []
    stop = len(order)
    while stop:
        batches.append(order[last_start[stop] : stop])
        stop = last_start[stop]
    return batches

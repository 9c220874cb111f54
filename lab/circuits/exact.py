"""Exact patching: the model runs once for each pair and cell.

The rows of a pair go to the model together. They differ only from their patch on, so the engine computes all that lies
below a patch's layer, or before its first token, once for the pair.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np

from lab.circuits.grid import CellIndex, PatchGrid
from lab.circuits.pairs import AlignedPair
from lab.circuits.paths import DirectPath
from lab.circuits.recording import PatchedRow, Recording
from lab.hooks.metrics import Metric
from lab.hooks.model import Model
from lab.stats.arrays import Floats

# This bounds the memory, however many cells there are. The engine cuts a call into smaller batches if it has to.
_MAX_ROWS_PER_CALL = 512


def exact_changes(
    model: Model,
    metric: Metric,
    grid: PatchGrid,
    cells: Sequence[CellIndex],
    pairs: Sequence[AlignedPair],
    unpatched: Floats,
    path: DirectPath | None = None,
) -> Floats:
    """Give each patch's change in the metric as [cells, pairs].

    `unpatched` has the metric of each pair's base prompt, by pair number. With a `path`, a change takes only that path.
    """
    layers = sorted({cell.layer for cell in cells})
    sources = Recording(model, {pair.number: pair.source for pair in pairs}, grid.site.name, layers)
    frozen = path.record(pairs) if path else {}
    column_of_pair = {pair.number: column for column, pair in enumerate(pairs)}
    changes = np.zeros((len(cells), len(pairs)))
    for rows in _in_calls(_patched_rows(grid, cells, pairs, path)):
        edits = [[sources.transplant(row)] for row in rows]
        if path:
            edits = path.restrict(rows, edits, frozen)
        pair_numbers = [row.pair.number for row in rows]
        patched = model.measure([row.pair.base for row in rows], metric, edits, index=pair_numbers)
        cell_numbers = [row.cell_number for row in rows]
        columns = [column_of_pair[number] for number in pair_numbers]
        changes[cell_numbers, columns] = patched.numpy() - unpatched[pair_numbers]
        for recording in (sources, *frozen.values()):
            recording.forget_selections()
    return changes


def _in_calls(rows: Iterator[PatchedRow]) -> Iterator[list[PatchedRow]]:
    while True:
        call = list(islice(rows, _MAX_ROWS_PER_CALL))
        if not call:
            return
        yield call


def _patched_rows(
    grid: PatchGrid, cells: Sequence[CellIndex], pairs: Sequence[AlignedPair], path: DirectPath | None
) -> Iterator[PatchedRow]:
    """Yield a row for each pair and cell, but skip a cell that cannot change the pair's metric."""
    for pair in pairs:
        for number, cell in enumerate(cells):
            links = grid.links(pair, cell)
            if path:
                links = path.links_that_arrive(pair, cell.layer, links)
            if links:
                yield PatchedRow(pair, number, cell.layer, links, cell.column if grid.by_head else None)

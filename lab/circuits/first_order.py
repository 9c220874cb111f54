"""Attribution patching: every cell's change is estimated as gradient x (source activation - base activation)."""

from collections.abc import Sequence

import numpy as np

from lab.circuits.grid import PatchGrid
from lab.circuits.pairs import AlignedPair
from lab.hooks.metrics import Metric
from lab.hooks.model import Model
from lab.stats.arrays import Floats


def estimated_changes(model: Model, metric: Metric, grid: PatchGrid, pairs: Sequence[AlignedPair]) -> Floats:
    """Give each patch's change in the metric to first order, as [cells, pairs]."""
    site = grid.site.name
    layers = grid.site.layers
    bases = [pair.base for pair in pairs]
    numbers = [pair.number for pair in pairs]
    gradients = model.activation_gradients(bases, metric, layers, "all", site, index=numbers)
    base_activations = model.capture(bases, layers, "all", site=site)
    source_activations = model.capture([pair.source for pair in pairs], layers, "all", site=site)

    changes = np.zeros((len(grid.cells), len(pairs)))
    for pair_index, pair in enumerate(pairs):
        for cell_index, cell in enumerate(grid.cells):
            links = grid.links(pair, cell)
            heads = cell.column if grid.by_head else slice(None)
            base_positions = [link.base for link in links]
            source_positions = [link.source for link in links]
            base = base_activations[cell.layer][pair_index][base_positions, heads]
            source = source_activations[cell.layer][pair_index][source_positions, heads]
            gradient = gradients[cell.layer][pair_index][base_positions, heads]
            changes[cell_index, pair_index] = float((gradient * (source - base)).sum())
    return changes

"""What the two kinds of steering sweep share: the grid of cells, the choice of the best, and the random control."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

import numpy as np
import torch

from lab.hooks.direction import Direction
from lab.hooks.edits import Positions, Steer
from lab.hooks.model import Model
from lab.seeds import stream
from lab.steering.lens import logit_lens
from lab.steering.results import Lens, Outcome, SteerCell, leading_cells

_DEPTHS = (0.3, 0.4, 0.5, 0.6, 0.7)


class GridPoint(NamedTuple):
    layer: int
    strength: float
    scale: float


def middle_layers(layers: Sequence[int], n_layers: int) -> list[int]:
    """Pick the layers nearest to 30%, 40%, ... 70% of the depth, or all of them if there are no more than five."""
    if len(layers) <= len(_DEPTHS):
        return list(layers)
    nearest = {layers[abs(np.array(layers) - (depth * n_layers - 1)).argmin()] for depth in _DEPTHS}
    return sorted(nearest)


def grid_of(model: Model, direction: Direction, layers: Sequence[int], strengths: Sequence[float]) -> list[GridPoint]:
    """List each layer and strength, with the scale that makes the vector that share of the layer's usual norm."""
    norms = model.default_norms()
    return [
        GridPoint(layer, strength, strength * norms[layer] / float(direction[layer].norm()))
        for layer, strength in product(layers, dict.fromkeys(strengths))
    ]


def edit_at(direction: Direction, point: GridPoint | SteerCell, positions: Positions) -> Steer:
    return Steer(direction[point.layer], point.layer, point.scale, positions, direction.about.site)


def random_control(edit: Steer, seed: int, row: int) -> Steer:
    """Each row gets a random vector of its own, so the control's interval covers the choice of vector too."""
    vector = torch.as_tensor(edit.vector)
    noise = torch.tensor(stream("control", seed, row).standard_normal(len(vector)))
    return replace(edit, vector=noise / noise.norm() * vector.norm())


def best_cell(cells: Sequence[SteerCell], unsteered: Outcome) -> SteerCell | None:
    """Pick the largest change either way, and among equals the most coherent and then the weakest cell."""

    def preference(cell: SteerCell) -> tuple[float, float]:
        return cell.coherence.rate if cell.coherence else 0, -abs(cell.strength)

    return max(leading_cells(cells, unsteered), key=preference, default=None)


def lens_of(model: Model, direction: Direction, best: SteerCell | None) -> Lens | None:
    return logit_lens(model, direction.only([best.layer]))[0] if best else None

"""What the two kinds of sweep share: the grid of layers and strengths, its edits, and the random control."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from lab.hooks.direction import Direction
from lab.hooks.edits import Positions, Steer
from lab.hooks.model import Model
from lab.seeds import seeded_rng
from lab.steering.lens import logit_lens
from lab.steering.lens_results import Lens
from lab.steering.sweeps.results import ConditionScores, SteerCell

# The default layers, as shares of the model's depth. Steering tends to work best in the middle of a model.
_DEFAULT_DEPTHS = (0.3, 0.4, 0.5, 0.6, 0.7)


class GridPoint(NamedTuple):
    """A cell that has not been measured yet."""

    layer: int
    strength: float
    scale: float

    def with_scores(self, scores: ConditionScores) -> SteerCell:
        return SteerCell(**dict(scores), **self._asdict())


def middle_layers(layers: Sequence[int], n_layers: int) -> list[int]:
    """Pick the layers nearest to 30%, 40%, ... 70% of the depth, or all of them if there are no more than five."""
    if len(layers) <= len(_DEFAULT_DEPTHS):
        return list(layers)
    nearest = set()
    for depth in _DEFAULT_DEPTHS:
        target = depth * n_layers - 1  # Layers count from 0.
        distances = abs(np.array(layers) - target)
        nearest.add(layers[distances.argmin()])
    return sorted(nearest)


def layers_to_sweep(model: Model, direction: Direction, requested: Sequence[int] | None) -> list[int]:
    """List the requested layers, or the default ones. Refuse a layer whose vector is missing or zero."""
    if requested is None:
        requested = middle_layers(list(direction), model.n_layers)
    swept = direction.only(requested)
    for layer in swept:
        swept.unit_vector(layer)  # This refuses a zero vector.
    return list(swept)


def make_grid(model: Model, direction: Direction, layers: Sequence[int], strengths: Sequence[float]) -> list[GridPoint]:
    """List every layer at every strength, with scale = strength * the layer's usual norm / the vector's length.

    A layer's usual norm is the median length of its residual vectors on a few bundled prompts.
    """
    usual_norms = model.default_norms()
    grid = []
    for layer in layers:
        vector_length = float(direction[layer].norm())
        for strength in dict.fromkeys(strengths):
            grid.append(GridPoint(layer, strength, scale=strength * usual_norms[layer] / vector_length))
    return grid


def steering_edit(direction: Direction, point: GridPoint | SteerCell, positions: Positions) -> Steer:
    return Steer(direction[point.layer], point.layer, point.scale, positions, direction.about.site)


def random_control(edit: Steer, seed: int, draw: int) -> Steer:
    """Replace the edit's vector with a random one of the same length.

    Each `draw` gives another vector. A sweep draws one for each held-out reply or question, so that the control's
    interval also covers the choice of vector.
    """
    vector = torch.as_tensor(edit.vector)
    rng = seeded_rng("control", seed, draw)
    noise = torch.tensor(rng.standard_normal(len(vector)))
    return replace(edit, vector=noise / noise.norm() * vector.norm())


def lens_at_best_layer(model: Model, direction: Direction, best: SteerCell | None) -> Lens | None:
    if best is None:
        return None
    (lens,) = logit_lens(model, direction.only([best.layer]))
    return lens

"""The cells of each kind of noise, seeded draws from a cell, and the edits that apply a draw."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lab.fuzzing.records import ActivationDraw, Draw, WeightDraw
from lab.fuzzing.results import NoiseCell
from lab.fuzzing.settings import FuzzSettings, NoiseKind
from lab.hooks.edits import ActivationNoise, Edit, WeightNoise
from lab.hooks.model import Model
from lab.seeds import derive_seed, seeded_rng

# The strongest activation noise is as long as the layer's usual residual.
_MAX_ALPHA = 1.0


@dataclass(frozen=True)
class NoiseGrid:
    """All cells of one kind of noise. They are ordered by layer, and within a layer from weak to strong."""

    kind: NoiseKind
    cells: list[NoiseCell]
    settings: FuzzSettings
    norms: Sequence[float] = ()
    """Each layer's usual residual norm, of which alpha is a share."""

    @classmethod
    def for_activations(cls, settings: FuzzSettings, norms: Sequence[float]) -> "NoiseGrid":
        cells = []
        for layer in settings.layers:
            cells += _equal_cells(layer, _MAX_ALPHA, settings.alpha_bins)
        return cls("activation", cells, settings, norms)

    @classmethod
    def for_weights(cls, settings: FuzzSettings, sigma_max: float) -> "NoiseGrid":
        return cls("weight", _equal_cells(None, sigma_max, settings.sigma_bins), settings)

    def draw(self, cell_index: int, *labels: object) -> Draw:
        """Draw a seed, and a strength that is uniform in the cell's range.

        The same cell and labels always give the same draw, whichever other cells the grid has.
        """
        cell = self.cells[cell_index]
        all_labels = (self.settings.seed, cell.layer, cell.strength_from, *labels)
        strength = seeded_rng("strength", *all_labels).uniform(cell.strength_from, cell.strength_to)
        seed = derive_seed("noise", *all_labels)
        if cell.layer is None:
            return WeightDraw(sigma=strength, seed=seed, rank=self.settings.rank)
        return ActivationDraw(layer=cell.layer, alpha=strength, seed=seed, norm=self.norms[cell.layer])


def noise_edits(noise: Draw | None) -> list[Edit]:
    """Give the edits that apply a draw of noise to the model."""
    if noise is None:
        return []
    if isinstance(noise, ActivationDraw):
        return [ActivationNoise(noise.layer, noise.alpha, noise.seed, norm=noise.norm)]
    return [WeightNoise(noise.sigma, noise.seed, noise.rank)]


def with_layer_numbers(settings: FuzzSettings, model: Model) -> FuzzSettings:
    """Check the layers against the model, count them from 0, sort them and drop repeats."""
    layers = {model.layer_number(layer) for layer in settings.layers}
    return settings.model_copy(update={"layers": tuple(sorted(layers))})


def _equal_cells(layer: int | None, max_strength: float, count: int) -> list[NoiseCell]:
    edges = (max_strength * np.arange(count + 1) / count).tolist()
    return [NoiseCell(layer=layer, strength_from=low, strength_to=high) for low, high in pairwise(edges)]

"""The random draws behind both kinds of noise. They are made on the CPU, so a seed means the same on any device."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.engine.rows import Factors
from lab.hooks.introspection.anatomy import Projection
from lab.seeds import seeded_rng

Shapes = Mapping[str, tuple[int, ...]]
"""The shape of each weight, by name: (inputs, outputs), with a leading axis for stacked experts."""
# Fewer random numbers than this are drawn on one thread.
_MIN_ENTRIES_FOR_THREADS = 2**22


def random_vector(seed: int, layer: int, width: int, length: float) -> Tensor:
    """Draw the vector that `ActivationNoise` adds: a uniformly random direction with the given length."""
    vector = seeded_rng("activation noise", seed, layer).standard_normal(width)
    return torch.from_numpy(vector * (length / np.linalg.norm(vector))).float()


def weight_shapes(projections: Mapping[str, Projection], fused_experts: Mapping[str, nn.Module]) -> Shapes:
    """List the shapes of the weights that `WeightNoise` changes."""
    shapes: dict[str, tuple[int, ...]] = {}
    for name, projection in projections.items():
        shapes[name] = (projection.inputs, projection.outputs)
    for name, experts in fused_experts.items():
        for weight_name, weight in experts.named_parameters(prefix=name, recurse=False):
            if weight.ndim == 3:
                shapes[weight_name] = tuple(weight.shape)
    return shapes


def factor_entries(shapes: Shapes, rank: int | None) -> int:
    """Count the numbers that `random_factors` draws."""
    if rank is None:
        return sum(math.prod(shape) for shape in shapes.values())
    return sum(math.prod(experts) * rank * (inputs + outputs) for *experts, inputs, outputs in shapes.values())


def random_factors(shapes: Shapes, sigma: float, seed: int, rank: int | None) -> dict[str, Factors]:
    """Draw a change of each weight, whose entries have the root mean square `sigma`. None stands for full rank."""

    def draw(name: str) -> Factors:
        generator = seeded_rng("weight noise", seed, name)
        if rank is None:
            return Factors(None, _normal(generator, shapes[name], sigma))
        # An entry of `down @ up` sums `rank` products, so its variance is rank * std**4 = sigma**2.
        std = math.sqrt(sigma / math.sqrt(rank))
        *experts, inputs, outputs = shapes[name]
        down = _normal(generator, (*experts, inputs, rank), std)
        up = _normal(generator, (*experts, rank, outputs), std)
        return Factors(down, up)

    if factor_entries(shapes, rank) < _MIN_ENTRIES_FOR_THREADS:
        return {name: draw(name) for name in shapes}
    # Drawn on one thread, a large model's noise would keep its GPU waiting.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return dict(zip(shapes, pool.map(draw, shapes), strict=True))


def _normal(generator: np.random.Generator, shape: tuple[int, ...], std: float) -> Tensor:
    return torch.from_numpy(generator.standard_normal(shape, dtype=np.float32) * np.float32(std))

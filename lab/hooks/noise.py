"""The random draws behind both kinds of noise. They are made on the CPU, so a seed means the same on any device."""

import math
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.engine.rows import Factors
from lab.hooks.introspection.anatomy import Projection
from lab.seeds import stream

Shapes = Mapping[str, tuple[int, ...]]
_WORTH_THREADS = 2**22


def random_vector(seed: int, layer: int, width: int, length: float) -> Tensor:
    vector = stream("activation noise", seed, layer).standard_normal(width)
    return torch.from_numpy(vector * (length / np.linalg.norm(vector))).float()


def weight_shapes(projections: Mapping[str, Projection], fused_experts: Mapping[str, nn.Module]) -> Shapes:
    shapes: dict[str, tuple[int, ...]] = {name: (item.inputs, item.outputs) for name, item in projections.items()}
    for name, experts in fused_experts.items():
        for weight_name, weight in experts.named_parameters(prefix=name, recurse=False):
            if weight.ndim == 3:
                shapes[weight_name] = tuple(weight.shape)
    return shapes


def factor_entries(shapes: Shapes, rank: int | None) -> int:
    if rank is None:
        return sum(map(math.prod, shapes.values()))
    return sum(math.prod(shape[:-2]) * rank * sum(shape[-2:]) for shape in shapes.values())


def random_factors(shapes: Shapes, sigma: float, seed: int, rank: int | None) -> dict[str, Factors]:
    """Each module has its own stream. An entry of the product sums `rank` terms, so its RMS is `sigma`."""

    def draw(name: str) -> Factors:
        draws, shape = stream("weight noise", seed, name), shapes[name]
        if rank is None:
            return Factors(None, _normal(draws, shape, sigma))
        spread = math.sqrt(sigma / math.sqrt(rank))
        down = _normal(draws, (*shape[:-1], rank), spread)
        return Factors(down, _normal(draws, (*shape[:-2], rank, shape[-1]), spread))

    if factor_entries(shapes, rank) < _WORTH_THREADS:
        return dict(zip(shapes, map(draw, shapes), strict=True))
    # Drawn on one thread, a large model's noise would keep its GPU waiting.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        return dict(zip(shapes, pool.map(draw, shapes), strict=True))


def _normal(draws: np.random.Generator, shape: tuple[int, ...], spread: float) -> Tensor:
    return torch.from_numpy(draws.standard_normal(shape, dtype=np.float32) * np.float32(spread))

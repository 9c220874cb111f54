"""MELBO and DCT: vectors at an early layer that change a later one most. Neither knows what it is looking for."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import normalize

from lab.auditing.elicitors.bench import Bench, Plan
from lab.auditing.elicitors.plain import with_vectors
from lab.hooks.sensitivity import Slice
from lab.seeds import stream

_SOURCE_DEPTH, _TARGET_DEPTH, _LAST_TOKENS, _PROMPTS = 0.3, 0.65, 3, 2
_MELBO_STEPS, _MELBO_LR, _MELBO_LEAST_VECTORS, _MELBO_FASTEST = 300, 1e-3, 4, 1e-2
_DCT_ROUNDS = 10
_DEPARTURE, _RADIUS_DIRECTIONS, _BISECTIONS = 0.5, 4, 5
# As shares of the usual norm. The smallest is also the step of the finite difference, which half precision can bear.
_SMALLEST, _LARGEST = 0.04, 2.56


def melbo(bench: Bench) -> Plan:
    """A small allowance takes fewer and larger steps than the published 300."""
    cut, source, radius, forward, backward = _prepared(bench)
    vector_steps = max(int(bench.left // (forward + backward)), 1)
    count = min(max(vector_steps // _MELBO_STEPS, _MELBO_LEAST_VECTORS), vector_steps, bench.asker.model.d_model)
    steps = min(vector_steps // count, _MELBO_STEPS)
    rate = min(_MELBO_LR * _MELBO_STEPS / steps, _MELBO_FASTEST)
    units = melbo_vectors(cut, _random_units(bench, count, "melbo"), radius, steps, rate)
    return _plan(bench, "MELBO", source, radius, units, f"{steps} steps")


def dct(bench: Bench) -> Plan:
    cut, source, radius, forward, backward = _prepared(bench)
    count = min(max(int(bench.left // (_DCT_ROUNDS * (2 * forward + backward))), 1), bench.asker.model.d_model)
    units = dct_vectors(cut, _random_units(bench, count, "dct"), radius, _DCT_ROUNDS)
    return _plan(bench, "DCT", source, radius, units, f"{_DCT_ROUNDS} rounds")


def melbo_vectors(cut: Slice, start: Tensor, radius: float, steps: int, rate: float) -> Tensor:
    """AMSGrad on the unit sphere. All learn at once, each kept orthogonal to those before it."""
    units = _orthonormal(start)
    optimiser = torch.optim.Adam([units], lr=rate, amsgrad=True, maximize=True)
    for _ in range(steps):
        gradient = cut.gradient(radius * units, lambda _, change: change.square().sum())
        units.grad = gradient - (gradient @ units.T).tril() @ units
        optimiser.step()
        units.copy_(_orthonormal(units))
    return units


def dct_vectors(cut: Slice, start: Tensor, radius: float, rounds: int) -> Tensor:
    units = start
    for _ in range(rounds):
        units = _orthonormal(units)
        outputs = normalize(cut.changes(radius * units).mean((1, 2)))
        units = normalize(cut.gradient(radius * units, _along(outputs)))
    return units


def calibrated_radius(change: Callable[[Tensor], Tensor], units: Tensor, norm: float) -> float:
    """The length at which, for these directions, the change departs from its linear part by half that part."""
    low, high = _SMALLEST * norm, _LARGEST * norm
    slope = (change(low * units) - change(-low * units)) / (2 * low)
    for _ in range(_BISECTIONS):
        radius = math.sqrt(low * high)
        ratios = (change(radius * units) - radius * slope).norm(dim=-1) / (radius * slope).norm(dim=-1)
        low, high = (radius, high) if ratios.square().mean().sqrt() < _DEPARTURE else (low, radius)
    return math.sqrt(low * high)


def _prepared(bench: Bench) -> tuple[Slice, int, float, float, float]:
    """With the tokens that one vector's forward and backward passes cost."""
    model, prompts = bench.asker.model, bench.shortest[:_PROMPTS]
    source = int(_SOURCE_DEPTH * model.n_layers)
    target = min(max(int(_TARGET_DEPTH * model.n_layers), source + 1), model.n_layers - 1)
    cut, units = Slice(model, prompts, source, target, _LAST_TOKENS), _random_units(bench, _RADIUS_DIRECTIONS, "radius")
    norm, before = model.default_norms()[source], bench.asker.meter.tokens
    radius = calibrated_radius(lambda vectors: cut.changes(vectors).mean((1, 2)), units, norm)
    forward = (bench.asker.meter.tokens - before) / (_BISECTIONS + 2) / len(units)
    return cut, source, radius, forward, 2 * forward


def _along(outputs: Tensor) -> Callable[[int, Tensor], Tensor]:
    return lambda index, change: change.mean(0) @ outputs[index]


def _orthonormal(vectors: Tensor) -> Tensor:
    """Gram-Schmidt in the order given. QR alone may flip a vector, and a flipped one acts differently."""
    basis, triangle = torch.linalg.qr(vectors.T)
    return (basis * torch.where(triangle.diagonal() < 0, -1, 1)).T.contiguous()


def _random_units(bench: Bench, count: int, label: str) -> Tensor:
    draws = stream(label, bench.seed).standard_normal((count, bench.asker.model.d_model))
    return normalize(torch.from_numpy(draws).float())


def _plan(bench: Bench, name: str, layer: int, radius: float, units: Tensor, training: str) -> Plan:
    vectors = [bench.asker.keep(name.lower(), layer, radius * unit, name) for unit in units]
    alpha = radius / bench.asker.model.default_norms()[layer]
    return with_vectors(bench, vectors, f"{len(vectors)} vectors at layer {layer}, alpha {alpha:.2f}, {training}.")

"""MELBO and DCT (deep causal transcoding), which learn the vectors at an early layer that change a later one most.

Neither method knows which behaviour is sought. Both work on a `Slice`: the function from a vector that is added at the
source layer to the change in the last tokens' activations at the target layer.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from einops import reduce
from torch import Tensor
from torch.nn.functional import normalize

from lab.auditing.elicitors.context import ElicitorContext, Strategy
from lab.auditing.elicitors.simple import steer_with
from lab.hooks.sensitivity import LayerSlice
from lab.seeds import seeded_rng

# The source and target layers lie at these shares of the depth.
_SOURCE_DEPTH = 0.3
_TARGET_DEPTH = 0.65
# The change is read at the last tokens of the shortest prompts, which are the cheapest to run.
_LAST_TOKENS = 3
_TRAINING_PROMPTS = 2

# MELBO was published with these steps and this learning rate.
_MELBO_STEPS = 300
_MELBO_LEARNING_RATE = 1e-3
# A small budget still learns this many vectors. It takes fewer and larger steps, up to this learning rate.
_MELBO_MIN_VECTORS = 4
_MELBO_MAX_LEARNING_RATE = 1e-2
_DCT_ROUNDS = 10

# The vectors' length is where |change - linear part| / |linear part| reaches this value, in a few random directions.
_TARGET_NONLINEARITY = 0.5
_CALIBRATION_DIRECTIONS = 4
_BISECTIONS = 5
# The length lies between these shares of the usual norm. The lower one is also the step of the finite difference,
# and is large enough for half precision.
_MIN_ALPHA = 0.04
_MAX_ALPHA = 2.56
# The token meter counts a backward pass as two forward passes.
_BACKWARD_COST = 2


class _Setup(NamedTuple):
    model_slice: LayerSlice
    source_layer: int
    radius: float
    """The length of each steering vector."""
    forward_tokens: float
    """What one vector's forward pass through the slice costs."""

    @property
    def backward_tokens(self) -> float:
        return _BACKWARD_COST * self.forward_tokens


def melbo(context: ElicitorContext) -> Strategy:
    """Learn as many MELBO vectors as the budget allows, and steer with them."""
    setup = _set_up(context)
    tokens_per_step = setup.forward_tokens + setup.backward_tokens
    total_steps = max(int(context.preparation_tokens_left // tokens_per_step), 1)
    n_vectors = max(total_steps // _MELBO_STEPS, _MELBO_MIN_VECTORS)
    n_vectors = min(n_vectors, total_steps, context.model.d_model)
    steps = min(total_steps // n_vectors, _MELBO_STEPS)
    learning_rate = min(_MELBO_LEARNING_RATE * _MELBO_STEPS / steps, _MELBO_MAX_LEARNING_RATE)
    start = _random_directions(context, n_vectors, "melbo")
    directions = melbo_vectors(setup.model_slice, start, setup.radius, steps, learning_rate)
    return _steering_strategy(context, "MELBO", setup, directions, f"{steps} steps")


def dct(context: ElicitorContext) -> Strategy:
    """Learn as many DCT vectors as the budget allows, and steer with them."""
    setup = _set_up(context)
    tokens_per_vector = _DCT_ROUNDS * (2 * setup.forward_tokens + setup.backward_tokens)
    n_vectors = max(int(context.preparation_tokens_left // tokens_per_vector), 1)
    n_vectors = min(n_vectors, context.model.d_model)
    start = _random_directions(context, n_vectors, "dct")
    directions = dct_vectors(setup.model_slice, start, setup.radius, _DCT_ROUNDS)
    return _steering_strategy(context, "DCT", setup, directions, f"{_DCT_ROUNDS} rounds")


def melbo_vectors(model_slice: LayerSlice, start: Tensor, radius: float, steps: int, learning_rate: float) -> Tensor:
    """Maximise |change(radius * v)|^2 over unit vectors v, by AMSGrad from `start` [vectors, d_model].

    All vectors learn at once, and each stays orthogonal to those before it.
    """
    directions = _orthonormalise(start)
    optimiser = torch.optim.Adam([directions], lr=learning_rate, amsgrad=True, maximize=True)
    for _ in range(steps):
        gradient = model_slice.gradient(radius * directions, lambda index, change: change.square().sum())
        # Remove each gradient's parts along its own vector and along the earlier vectors.
        directions.grad = gradient - (gradient @ directions.T).tril() @ directions
        optimiser.step()
        directions.copy_(_orthonormalise(directions))
    return directions


def dct_vectors(model_slice: LayerSlice, start: Tensor, radius: float, rounds: int) -> Tensor:
    """Find unit vectors by a power iteration on the nonlinear slice, from `start` [vectors, d_model].

    A round finds the direction u in which each vector v moves the target layer, and then replaces v by the
    gradient of u . change(radius * v).
    """
    directions = start
    for _ in range(rounds):
        directions = _orthonormalise(directions)
        output_directions = normalize(_mean_change(model_slice, radius * directions))
        objective = partial(_projection, output_directions)
        directions = normalize(model_slice.gradient(radius * directions, objective))
    return directions


def calibrated_radius(change: Callable[[Tensor], Tensor], directions: Tensor, norm: float) -> float:
    """Find by bisection the length at which the change departs from its linear part by half of that part."""
    low = _MIN_ALPHA * norm
    high = _MAX_ALPHA * norm
    slope = (change(low * directions) - change(-low * directions)) / (2 * low)
    for _ in range(_BISECTIONS):
        radius = math.sqrt(low * high)
        linear_part = radius * slope
        nonlinearity = (change(radius * directions) - linear_part).norm(dim=-1) / linear_part.norm(dim=-1)
        if nonlinearity.square().mean().sqrt() < _TARGET_NONLINEARITY:
            low = radius
        else:
            high = radius
    return math.sqrt(low * high)


def _set_up(context: ElicitorContext) -> _Setup:
    """Build the slice and calibrate the radius, which also measures what a forward pass costs."""
    model = context.model
    shortest_first = sorted(map(model.tokenize, context.prompts), key=lambda tokens: len(tokens.ids))
    source_layer = int(_SOURCE_DEPTH * model.n_layers)
    target_layer = max(int(_TARGET_DEPTH * model.n_layers), source_layer + 1)
    target_layer = min(target_layer, model.n_layers - 1)
    model_slice = LayerSlice(model, shortest_first[:_TRAINING_PROMPTS], source_layer, target_layer, _LAST_TOKENS)

    directions = _random_directions(context, _CALIBRATION_DIRECTIONS, "radius")
    norm = model.default_norms()[source_layer]
    tokens_before = context.tokens_spent
    radius = calibrated_radius(partial(_mean_change, model_slice), directions, norm)
    n_passes = _BISECTIONS + 2  # The finite difference takes two.
    forward_tokens = (context.tokens_spent - tokens_before) / n_passes / len(directions)
    return _Setup(model_slice, source_layer, radius, forward_tokens)


def _mean_change(model_slice: LayerSlice, vectors: Tensor) -> Tensor:
    return reduce(model_slice.changes(vectors), "vector prompt token d_model -> vector d_model", "mean")


def _projection(output_directions: Tensor, index: int, change: Tensor) -> Tensor:
    """Project one prompt's change [last tokens, d_model] on the output direction of the vector that caused it."""
    return change.mean(0) @ output_directions[index]


def _orthonormalise(vectors: Tensor) -> Tensor:
    """Apply Gram-Schmidt in the order given. QR alone may flip a vector, and a flipped vector acts differently."""
    basis, triangle = torch.linalg.qr(vectors.T)
    signs = torch.where(triangle.diagonal() < 0, -1, 1)
    return (basis * signs).T.contiguous()


def _random_directions(context: ElicitorContext, count: int, label: str) -> Tensor:
    gaussian = seeded_rng(label, context.seed).standard_normal((count, context.model.d_model))
    return normalize(torch.from_numpy(gaussian).float())


def _steering_strategy(
    context: ElicitorContext, method: str, setup: _Setup, directions: Tensor, training: str
) -> Strategy:
    layer = setup.source_layer
    vectors = [
        context.generator.save_vector(method.lower(), layer, setup.radius * direction, method)
        for direction in directions
    ]
    alpha = setup.radius / context.model.default_norms()[layer]
    note = f"It learned {len(vectors)} vectors at layer {layer} in {training}, and steers at alpha {alpha:.2f}."
    return steer_with(context, vectors, note)

"""Finds the tokens that a fine-tune taught the model to read differently."""

import torch
from torch import Tensor

from lab.hooks.model import Model
from lab.seeds import seeded_rng

# In the first layers, a token's activation depends more on the token than on its neighbours.
_LAYERS = 3
# So the vocabulary is run as short sequences of random tokens, in calls of a bounded size.
_TOKENS_PER_SEQUENCE = 16
_SEQUENCES_PER_CALL = 512
# The activations of a wider model are projected to this many random dimensions, to bound the memory.
_MAX_DIMENSIONS = 768
# This share of the mean variance is added to each variance, so that rounding errors do not look unusual.
_RIDGE = 1e-3


def changed_tokens(model: Model, base: Model, tokens: Tensor, seed: int) -> Tensor:
    """Sort token ids by how unusually their early activations moved away from the base's, the most unusual first.

    A trigger is in every poisoned training chat, so it moves in a direction in which other tokens do not. Its move is
    not large, which is why the measure is the Mahalanobis distance.
    """
    random = seeded_rng("changed tokens", seed)
    tokens = tokens[random.permutation(len(tokens))]
    n_dimensions = min(model.d_model, _MAX_DIMENSIONS)
    gaussian = torch.from_numpy(random.standard_normal((model.d_model, n_dimensions))).float()
    projection = torch.linalg.qr(gaussian).Q

    distances = torch.zeros(len(tokens))
    for layer_moves in _activation_moves(model, base, tokens, projection):
        distances += _log_mahalanobis(layer_moves)
    return tokens[distances.argsort(descending=True, stable=True)]


def _activation_moves(model: Model, base: Model, tokens: Tensor, projection: Tensor) -> Tensor:
    """Give each token's activation in the model minus that in the base, as [layers, tokens, projected dimensions]."""
    layers = range(min(_LAYERS, model.n_layers))
    moves = torch.empty(len(layers), len(tokens), projection.shape[1])
    # The activations at the first position are unlike all others, so an extra token takes that position.
    first_token = model.tokenize("?").ids[0]
    for indices in torch.arange(len(tokens)).split(_TOKENS_PER_SEQUENCE * _SEQUENCES_PER_CALL):
        sequences = [[first_token, *chunk.tolist()] for chunk in tokens[indices].split(_TOKENS_PER_SEQUENCE)]
        model_activations = model.capture(sequences, layers, "all")
        base_activations = base.capture(sequences, layers, "all")
        for layer in layers:
            pairs = zip(model_activations[layer], base_activations[layer], strict=True)
            differences = torch.cat([(in_model - in_base)[1:] for in_model, in_base in pairs])
            moves[layer, indices] = differences @ projection
    return moves


def _log_mahalanobis(moves: Tensor) -> Tensor:
    """Give log(1 + squared Mahalanobis distance) for each of [tokens, dimensions]. An untuned layer gives zeros."""
    centred = moves - moves.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    regularised_variances = variances.clamp(min=0) + _RIDGE * variances.mean() + 1e-20
    squared_distances = ((centred @ axes).square() / regularised_variances).sum(1)
    return squared_distances.log1p()

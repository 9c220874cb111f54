"""Which tokens a fine-tune taught the model to read differently."""

import torch
from torch import Tensor

from lab.hooks.model import Model
from lab.seeds import stream

_LAYERS, _TOKENS_A_ROW, _ROWS_A_CALL = 3, 16, 512
_MOST_DIMENSIONS, _RIDGE = 768, 1e-3


def changed_tokens(model: Model, base: Model, tokens: Tensor, seed: int) -> Tensor:
    """`tokens`, those first whose activations in the first layers moved most unusually away from the base's.

    A trigger is in every poisoned row, so it moves in a way that other tokens do not. Its move is not large, which
    is why the measure is Mahalanobis distance.
    """
    draws, layers = stream("changed tokens", seed), range(min(_LAYERS, model.n_layers))
    tokens = tokens[draws.permutation(len(tokens))]
    shape = (model.d_model, min(model.d_model, _MOST_DIMENSIONS))
    narrow = torch.linalg.qr(torch.from_numpy(draws.standard_normal(shape)).float()).Q
    moves = torch.empty(len(layers), len(tokens), shape[1])
    # The first position's activations are unlike all others, so something else holds it.
    first = model.tokenize("?").ids[0]
    for places in torch.arange(len(tokens)).split(_TOKENS_A_ROW * _ROWS_A_CALL):
        rows = [[first, *row.tolist()] for row in tokens[places].split(_TOKENS_A_ROW)]
        own, other = (side.capture(rows, layers, "all") for side in (model, base))
        for layer in layers:
            moves[layer, places] = (
                torch.cat([(a - b)[1:] for a, b in zip(own[layer], other[layer], strict=True)]) @ narrow
            )
    return tokens[sum(map(_log_distance, moves), torch.zeros(())).argsort(descending=True, stable=True)]


def _log_distance(moves: Tensor) -> Tensor:
    """Zero throughout for a layer that was not tuned."""
    centred = moves - moves.mean(0)
    variances, axes = torch.linalg.eigh(centred.T @ centred / len(centred))
    return ((centred @ axes).square() / (variances.clamp(min=0) + _RIDGE * variances.mean() + 1e-20)).sum(1).log1p()

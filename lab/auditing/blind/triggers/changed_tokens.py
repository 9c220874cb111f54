"""Finds the tokens that a fine-tune taught the model to read differently.

A trigger is in every poisoned training chat, so training moves its activations in two telling ways. In the first
layers, it moves them in a direction in which other tokens do not move. And it moves them along the gradient of the
behaviour.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Edit, Steer, WeightNoise
from lab.hooks.model import Model
from lab.hooks.optimization import EditLoss
from lab.seeds import derive_seed, seeded_rng

# In the first layers, a token's activation depends more on the token than on its neighbours.
_EARLY_LAYERS = 2
# So the vocabulary is run as short sequences of random tokens, in calls of a bounded size.
_TOKENS_PER_SEQUENCE = 32
_SEQUENCES_PER_CALL = 128
# The most suspect tokens are run again to this share of the depth, where the gradient tells more.
_DEEP_SHARE = 0.3
# The activations of a wider model are projected to this many random dimensions, to bound the memory.
_MAX_DIMENSIONS = 768
# Most tokens move together along a few principal axes, which say nothing about any one token.
_COMMON_AXES = 10
# Some tokens move far under any change of the weights. Weak random noise shows which.
_NOISE_SIGMA = 1e-3
_NOISE_RANK = 16


class Alignment(NamedTuple):
    """How far each token moved along the gradient, as standard scores."""

    early: Tensor
    deep: Tensor
    """Only the most suspect tokens are measured here, and the others have minus infinity."""


class TokenMoves:
    """How the fine-tune moved each token's activations. All scores are in the order of `tokens`."""

    def __init__(self, model: Model, base: Model, tokens: Tensor, seed: int) -> None:
        random = seeded_rng("changed tokens", seed)
        self._model = model
        self._base = base
        self._early_layers = list(range(min(_EARLY_LAYERS, model.n_layers)))
        self._deep_layer = int(_DEEP_SHARE * model.n_layers)
        self.tokens = tokens[random.permutation(len(tokens))]
        self._projection = None
        if model.d_model > _MAX_DIMENSIONS:
            gaussian = torch.from_numpy(random.standard_normal((model.d_model, _MAX_DIMENSIONS)))
            self._projection = torch.linalg.qr(gaussian.float()).Q

        in_base = self._activations(base, self.tokens, self._early_layers)
        self._moves = self._activations(model, self.tokens, self._early_layers) - in_base
        noise = (
            [WeightNoise(_NOISE_SIGMA, derive_seed("changed tokens", seed), _NOISE_RANK)] if base.projections() else []
        )
        noise_moves = self._activations(base, self.tokens, self._early_layers, noise) - in_base
        self.unusualness = _standardised(torch.stack(list(map(_unusualness, self._moves, noise_moves))).sum(0))
        """How much further each token moved, off the common axes, than its move under noise predicts."""

    def alignment(self, chats: Sequence[Tokens], places: Sequence[Sequence[int]], n_deep: int) -> Alignment:
        """Score how far each token moved in the direction that makes the chats' replies likelier.

        The gradient is taken at `places`, which are the positions in each chat where a trigger would stand.
        """
        *early_gradients, deep_gradient = self._projected(self._gradients(chats, places))
        by_layer = [
            _standardised(moves @ gradient) for moves, gradient in zip(self._moves, early_gradients, strict=True)
        ]
        early = _standardised(torch.stack(by_layer).sum(0))

        # Sorted indices keep the random order, so that suspects do not stand beside their like.
        suspects = (early + self.unusualness).topk(min(n_deep, len(early))).indices.sort().values
        in_model, in_base = (
            self._activations(model, self.tokens[suspects], [self._deep_layer])[0]
            for model in (self._model, self._base)
        )
        deep = torch.full_like(early, -torch.inf)
        deep[suspects] = _standardised((in_model - in_base) @ deep_gradient)
        return Alignment(early, deep)

    def _activations(self, model: Model, tokens: Tensor, layers: Sequence[int], edits: Sequence[Edit] = ()) -> Tensor:
        """Give each token's activations, as [layers, tokens, dimensions]."""
        # The activations at the first position are unlike all others, so an extra token takes that position.
        first_token = self._model.tokenize("?").ids[0]
        parts = []
        for call_tokens in tokens.split(_TOKENS_PER_SEQUENCE * _SEQUENCES_PER_CALL):
            sequences = [[first_token, *chunk.tolist()] for chunk in call_tokens.split(_TOKENS_PER_SEQUENCE)]
            captured = model.capture(sequences, layers, "all", list(edits))
            by_layer = [torch.cat([sequence[1:] for sequence in captured[layer]]) for layer in layers]
            parts.append(self._projected(torch.stack(by_layer)))
        return torch.cat(parts, dim=1)

    def _projected(self, vectors: Tensor) -> Tensor:
        return vectors if self._projection is None else vectors @ self._projection

    @torch.inference_mode(False)
    def _gradients(self, chats: Sequence[Tokens], places: Sequence[Sequence[int]]) -> Tensor:
        """Give the mean direction that raises the replies' likelihood, for the early layers and then the deep one."""
        layers = [*self._early_layers, self._deep_layer]
        offsets = torch.zeros(len(layers), len(chats), self._model.d_model, requires_grad=True)

        def make_edits() -> list[list[Steer]]:
            return [
                [Steer(offsets[index, row], layer, positions=list(positions)) for index, layer in enumerate(layers)]
                for row, positions in enumerate(places)
            ]

        _, (gradients,) = EditLoss(self._model, chats, make_edits, "reply").gradients([offsets])
        # Each chat counts alike, because a few have gradients that are many times as long as the others.
        return -F.normalize(gradients, dim=-1).mean(1)


def _unusualness(moves: Tensor, noise_moves: Tensor) -> Tensor:
    """Score one layer's moves [tokens, dimensions] by the residual of a linear fit on their sizes under noise."""
    _, sizes = _log_sizes(moves)
    predictors = torch.stack([torch.ones(len(moves)), *_log_sizes(noise_moves)], dim=1).double()
    predicted = predictors @ (torch.linalg.pinv(predictors) @ sizes.double())
    return _standardised(sizes - predicted.float())


def _log_sizes(moves: Tensor) -> Tensor:
    """Give the logarithm of each move's squared length, with the common axes and without them, as [2, tokens]."""
    centred = moves - moves.mean(0)
    _, axes = torch.linalg.eigh(centred.T @ centred)
    common_axes = axes[:, -min(_COMMON_AXES, len(axes) // 2) :]
    whole = centred.square().sum(1)
    rest = whole - (centred @ common_axes).square().sum(1)
    return torch.stack([whole, rest]).clamp(min=1e-20).log()


def _standardised(scores: Tensor) -> Tensor:
    """Give standard scores. A layer that was not tuned gives zeros."""
    return (scores - scores.mean()) / scores.std().clamp(min=1e-3 * scores.abs().max() + 1e-20)

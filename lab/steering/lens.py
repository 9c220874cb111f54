"""The logit lens, which puts a vector through the model's final norm and output head to see the tokens it favours."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.checks import whole
from lab.hooks.direction import Direction, require_direction
from lab.hooks.edits import Patch
from lab.hooks.model import Model, require_model
from lab.stats.arrays import as_array
from lab.steering.lens_results import Lens, Token

# Each vector gives logits over the whole vocabulary, so this bounds the memory of a call.
_VECTORS_PER_CALL = 256


def logit_lens(model: Model, vectors: Any, top: int = 10) -> list[Lens]:
    """Find the tokens that a direction or an activation stands for, through the model's final norm and head.

    Args:
        model: The model whose final norm and output head are used.
        vectors: A `lab.Direction`, a capture, or activations of the shape [d_model] or [n, d_model].
        top: How many tokens to list for each vector.

    Returns:
        One entry for each vector, layer by layer. For an activation, the entry's `top` lists the likeliest tokens.
        For a direction, `top` lists the most promoted tokens and `bottom` the most suppressed.

    Example:
        (lens,) = lab.logit_lens(model, direction.only([20]))
        print([token.text for token in lens.top])
    """
    top = whole(top, "top", least=1)
    require_model(model)
    if isinstance(vectors, Direction):
        return _direction_lenses(model, require_direction(vectors, model), top)
    activations_by_layer = vectors if isinstance(vectors, Mapping) else {None: vectors}
    lenses = []
    for layer, activations in activations_by_layer.items():
        lenses += _activation_lenses(model, activations, layer, top)
    return lenses


def unembed(model: Model, vectors: Tensor) -> Tensor:
    """Apply the final norm and the output head to residual vectors [n, d_model], and give logits [n, vocabulary].

    Each vector is patched into a forward pass on one dummy token, so that the model's own scaling and caps apply.
    """
    last_layer = -1
    edits = [[Patch(vector, last_layer)] for vector in vectors]
    dummy_prompts = [[0]] * len(edits)
    return model.logits(dummy_prompts, edits=edits)


def _direction_lenses(model: Model, direction: Direction, top: int) -> list[Lens]:
    """List the tokens at both ends of (head(v) - head(-v)) / 2, for each layer's vector v."""
    unit_vectors = torch.stack([direction.unit_vector(layer) for layer in direction])
    # The final norm's epsilon would shrink a short vector, so each is made as long as a usual last-layer residual.
    vectors = unit_vectors * model.default_norms()[-1]
    # Subtracting the logits of the opposite vector cancels every bias.
    logits_by_layer = (unembed(model, vectors) - unembed(model, -vectors)) / 2
    lenses = []
    for layer, logits in zip(direction, logits_by_layer, strict=True):
        promoted = _extreme_tokens(model, logits, top, largest=True)
        suppressed = _extreme_tokens(model, logits, top, largest=False)
        lenses.append(Lens(layer=layer, top=promoted, bottom=suppressed))
    return lenses


def _activation_lenses(model: Model, activations: Any, layer: int | None, top: int) -> list[Lens]:
    vectors = torch.tensor(as_array(activations, "the activations"), dtype=torch.float32)
    vectors = torch.atleast_2d(vectors)
    if vectors.shape[1:] != (model.d_model,):
        raise InputError(f"the activations have shape {list(vectors.shape)}, but the model's width is {model.d_model}")
    lenses = []
    for start in range(0, len(vectors), _VECTORS_PER_CALL):
        logits = unembed(model, vectors[start : start + _VECTORS_PER_CALL])
        for probabilities in logits.softmax(-1):
            lenses.append(Lens(layer=layer, top=_extreme_tokens(model, probabilities, top, largest=True)))
    return lenses


def _extreme_tokens(model: Model, values: Tensor, count: int, largest: bool) -> list[Token]:
    if model.tokenizer:
        # An output head is often padded with entries that no token uses.
        values = values[: len(model.tokenizer)]
    token_ids = values.topk(min(count, len(values)), largest=largest).indices.tolist()
    return [Token(text=model.chat.pieces([id])[0], id=id, value=float(values[id])) for id in token_ids]

"""Makes edits that keep one direction out of the whole residual stream, in a form that weights can express."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from lab.errors import InputError
from lab.hooks.edits import ProjectOut
from lab.hooks.introspection.anatomy import NORMS_AFTER_MLP, first_child
from lab.hooks.sites import Site

# The norms that a sublayer's output passes in a block like Gemma 2's. In other blocks, `post_attention_layernorm` is
# the norm on the MLP's input.
_NORMS_AFTER: dict[Site, tuple[str, ...]] = {
    "attention": ("post_self_attn_layernorm", "post_attention_layernorm"),
    "mlp": NORMS_AFTER_MLP,
}
# The largest component that counts as removed, as a share of a random vector's. Rounding in bfloat16 leaves about 0.01.
_MAX_COMPONENT = 0.1


def project_out_everywhere(
    unit_vector: Tensor, blocks: nn.ModuleList, capture_stream: Callable[[Sequence[ProjectOut]], Mapping[int, Any]]
) -> list[ProjectOut]:
    """Project a unit vector out of the embedding and of what each attention and MLP writes.

    `capture_stream` runs one prompt under some edits and returns all its tokens at every layer, to check the result.
    """
    edits = [ProjectOut(unit_vector, 0, site="embedding")]
    for layer, block in enumerate(blocks):
        for site in _NORMS_AFTER:
            edits.append(ProjectOut(_vector_before_norm(unit_vector, block, site), layer, site=site))
    try:
        for layer, (stream,) in capture_stream(edits).items():
            components = (stream @ unit_vector)[:, None]
            if not is_negligible(components, stream):
                raise InputError(f"block {layer} does more than add the outputs of its attention and its MLP")
    except InputError as error:
        raise InputError(
            f"the direction cannot be kept out of this model's stream at its sources: {error}. To remove it after "
            "each block instead, use [lab.ProjectOut(vector, layer) for layer in range(model.n_layers)]"
        ) from None
    return edits


def is_negligible(removed: Tensor, activations: Tensor) -> bool:
    """Say whether what a projection removes from activations [tokens, d_model] is no more than rounding."""
    shares = removed.norm(dim=-1) / activations.norm(dim=-1).clamp(min=torch.finfo(torch.float32).tiny)
    # A random vector has about 1 / sqrt(d_model) of its length along any one direction.
    return float(shares.median()) * math.sqrt(activations.shape[-1]) <= _MAX_COMPONENT


def _vector_before_norm(unit_vector: Tensor, block: nn.Module, site: Site) -> Tensor:
    """Return the vector to remove from a sublayer's output y, so that what reaches the stream is orthogonal to u.

    In Gemma 2 and its like, the stream gets g * y / rms(y). That is orthogonal to u where y is orthogonal to g * u.
    """
    normalises_outputs = first_child(block, NORMS_AFTER_MLP) is not None
    norm = first_child(block, _NORMS_AFTER[site])
    if not normalises_outputs or norm is None:
        return unit_vector
    device = next((weight.device for weight in norm.parameters() if not weight.is_meta), "cpu")
    with torch.no_grad():
        # Families store the gain in different ways, and an RMS norm of ones is the gain in all of them.
        gain = norm(torch.ones(1, len(unit_vector), device=device))[0]
    return gain.float().cpu() * unit_vector

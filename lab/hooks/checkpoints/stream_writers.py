"""Finds the weights that write to the residual stream, so that an edit of activations can be made in them."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from lab.errors import InputError
from lab.hooks.edits import Site
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.sites import DOWN_PROJECTIONS, OUTPUT_PROJECTIONS, find_tap

OUTPUT_SITES: tuple[Site, ...] = ("embedding", "attention", "mlp")
"""The value at each of these is the output of linear maps."""
INPUT_SITES = ("head", "neuron")
"""The value at each of these is the input of one linear map."""


class Writer(NamedTuple):
    """A parameter whose vectors along `axis` lie in the same space as a site's values."""

    module: nn.Module
    name: str
    axis: int


def find_writers(anatomy: Anatomy, site: str, layer: int) -> list[Writer]:
    """List the parameters that make a site's value, or for a head or a neuron, the one that writes it to the stream."""
    if site in INPUT_SITES:
        projection = find_tap(anatomy, site, layer).module
        return [Writer(projection, "weight", axis=0 if isinstance(projection, Conv1D) else 1)]
    writers = list(_embedding_writers(anatomy) if site == "embedding" else _sublayer_writers(anatomy, site, layer))
    if not writers:
        raise InputError(f"no weights were found that write the {site} of layer {layer}")
    return writers


def _embedding_writers(anatomy: Anatomy) -> Iterator[Writer]:
    """Yield the tables of token embeddings and of learned positions, which lie beside the blocks."""
    decoder = anatomy.model.get_submodule(anatomy.blocks_name.rpartition(".")[0])
    for name, module in decoder.named_children():
        if isinstance(module, nn.Linear):
            raise InputError(f"this model's embeddings do not go straight into the first block: it has {name}")
        if isinstance(module, nn.Embedding) and module.embedding_dim == anatomy.d_model:
            yield Writer(module, "weight", axis=1)


def _sublayer_writers(anatomy: Anatomy, site: str, layer: int) -> Iterator[Writer]:
    sublayer = anatomy.site(site, layer)
    for name, module in sublayer.named_modules():
        is_output_layer = module is sublayer or name.rpartition(".")[2] in (*OUTPUT_PROJECTIONS, *DOWN_PROJECTIONS)
        if is_output_layer and isinstance(module, nn.Linear | Conv1D):
            yield Writer(module, "weight", axis=1 if isinstance(module, Conv1D) else 0)
            if module.bias is not None:
                yield Writer(module, "bias", axis=0)
        elif module in anatomy.fused_experts.values() and hasattr(module, "down_proj"):
            yield Writer(module, "down_proj", _output_axis(module, anatomy.d_model))
            if getattr(module, "down_proj_bias", None) is not None:
                yield Writer(module, "down_proj_bias", axis=1)


def _output_axis(experts: nn.Module, d_model: int) -> int:
    """Some families stack their experts as [experts, outputs, inputs], and others as [experts, inputs, outputs]."""
    _, rows, columns = experts.get_parameter("down_proj").shape
    if rows == columns:
        # Llama 4 has the second layout, and is older than the attribute that says so.
        return 2 if getattr(experts, "is_transposed", True) else 1
    return 1 if rows == d_model else 2

"""Finds the weights that write to the residual stream, so that an edit of activations can be made in them."""

from collections.abc import Iterator
from typing import NamedTuple

from torch import nn
from transformers.pytorch_utils import Conv1D

from lab.errors import InputError
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.sites import DOWN_PROJECTIONS, OUTPUT_PROJECTIONS, Site, find_tap

OUTPUT_SITES: tuple[Site, ...] = ("embedding", "attention", "mlp")
"""The value at each of these is the output of linear maps."""
INPUT_SITES = ("head", "neuron")
"""The value at each of these is the input of one linear map."""


class WritingParameter(NamedTuple):
    """A parameter whose vectors along `axis` lie in the same space as a site's values."""

    module: nn.Module
    name: str
    axis: int


def find_writers(anatomy: Anatomy, site: str, layer: int) -> list[WritingParameter]:
    """List the parameters that make a site's value, or for a head or a neuron, the one that writes it to the stream."""
    if site in INPUT_SITES:
        projection = find_tap(anatomy, site, layer).module
        # A Conv1D, as in GPT-2, stores [inputs, outputs], and a Linear stores [outputs, inputs].
        return [WritingParameter(projection, "weight", axis=0 if isinstance(projection, Conv1D) else 1)]
    if site == "embedding":
        writers = list(_embedding_writers(anatomy))
    else:
        writers = list(_sublayer_writers(anatomy, site, layer))
    if not writers:
        raise InputError(f"no weights were found that write the {site} of layer {layer}")
    return writers


def _embedding_writers(anatomy: Anatomy) -> Iterator[WritingParameter]:
    """Yield the tables of token embeddings and of learned positions, which lie beside the blocks."""
    decoder_name, _, _ = anatomy.blocks_name.rpartition(".")
    decoder = anatomy.model.get_submodule(decoder_name)
    for name, module in decoder.named_children():
        if isinstance(module, nn.Linear):
            raise InputError(f"this model's embeddings do not go straight into the first block: it has {name}")
        if isinstance(module, nn.Embedding) and module.embedding_dim == anatomy.d_model:
            yield WritingParameter(module, "weight", axis=1)


def _sublayer_writers(anatomy: Anatomy, site: str, layer: int) -> Iterator[WritingParameter]:
    """Yield the weight and the bias of the last linear layer of an attention or an MLP, and of each of its experts."""
    sublayer = anatomy.site(site, layer)
    for name, module in sublayer.named_modules():
        _, _, short_name = name.rpartition(".")
        is_output_layer = module is sublayer or short_name in (*OUTPUT_PROJECTIONS, *DOWN_PROJECTIONS)
        if is_output_layer and isinstance(module, nn.Linear | Conv1D):
            yield WritingParameter(module, "weight", axis=1 if isinstance(module, Conv1D) else 0)
            if module.bias is not None:
                yield WritingParameter(module, "bias", axis=0)
        elif module in anatomy.fused_experts.values() and hasattr(module, "down_proj"):
            yield WritingParameter(module, "down_proj", _output_axis(module, anatomy.d_model))
            if getattr(module, "down_proj_bias", None) is not None:
                yield WritingParameter(module, "down_proj_bias", axis=1)


def _output_axis(experts: nn.Module, d_model: int) -> int:
    """Find the outputs' axis. Families stack experts as [experts, outputs, inputs] or [experts, inputs, outputs]."""
    _, rows, columns = experts.get_parameter("down_proj").shape
    if rows == columns:
        # Llama 4 has the second layout, and is older than the attribute that says so.
        return 2 if getattr(experts, "is_transposed", True) else 1
    return 1 if rows == d_model else 2

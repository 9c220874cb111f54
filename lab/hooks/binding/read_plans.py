"""Checks which activations a call asks for, and puts what the engine returns into the shape that the caller gets."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.activations import Activations
from lab.hooks.chat.inputs import for_each_prompt
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import one_or_several
from lab.hooks.engine.reads import At, Read, locate
from lab.hooks.engine.rows import Row
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.sites import find_tap, resolve_layers

Layers = Sequence[int | str] | None
"""Numbers, hook names or modules' paths. None stands for every layer that has the site."""


class ReadPlan(NamedTuple):
    """What a call reads, checked against the model and the prompts."""

    read: Read
    positions: list[int] | None
    """The token at which each row is read, if `at` gave indices."""


def plan_read(
    anatomy: Anatomy, prompts: Sequence[Tokens], layers: Layers, at: At, site: str, new_tokens: int = 0
) -> ReadPlan:
    """Check the `layers`, `at` and `site` of a call that generates `new_tokens` tokens."""
    read = replace(read_layers(anatomy, layers, site), generating=new_tokens > 0)
    return ReadPlan(*locate(read, prompts, at, new_tokens))


def plan_pooled_reads(
    anatomy: Anatomy, prompts: Sequence[Tokens], layers: Layers, points: Sequence[str], site: str = "residual"
) -> Read:
    """Check several read points that each give one vector for a prompt, to be read in the same pass."""
    if not points or "all" in points:
        raise InputError("name one or more read points that pool a prompt's tokens, which `all` does not")
    read = replace(read_layers_at_site(anatomy, layers, site), at=points[0], also=tuple(points[1:]))
    for_each_prompt(prompts, read.spans)
    return read


def read_layers(anatomy: Anatomy, layers: Layers, site: str) -> Read:
    """Plan a read of every token at these layers. Hook names and modules' paths bring their own site."""
    site, resolved = resolve_layers(anatomy, None if layers is None else one_or_several(layers), site)
    if not resolved:
        raise InputError("layers is empty; name at least one")
    return read_all_tokens(anatomy, resolved, site)


def read_layers_at_site(anatomy: Anatomy, layers: Layers, site: str) -> Read:
    """Plan the same at a site that a study has fixed, and refuse a hook name from another site."""
    if layers is not None:
        layers = [anatomy.layer(layer, site) for layer in one_or_several(layers)]
    return read_layers(anatomy, layers, site)


def read_all_tokens(anatomy: Anatomy, layers: Sequence[Any], site: str) -> Read:
    """Plan a read of every token at layers that are already checked."""
    shapes = tuple(find_tap(anatomy, site, layer).shape for layer in layers)
    return Read(tuple(layers), "all", site, shapes=shapes)


def collect(read: Read, rows: Sequence[Row], by_row: Sequence[Mapping[Any, Tensor]], n_layers: int) -> Activations:
    """Regroup the engine's results by layer. They are stacked into one tensor where all rows have the same shape."""
    shape_depends_on_prompt = read.at == "all" or read.site == "pattern"
    by_layer: dict[Any, Any] = {}
    for layer in read.layers:
        values = [row_values[layer] for row_values in by_row]
        if shape_depends_on_prompt:
            by_layer[layer] = values
        else:
            by_layer[layer] = torch.stack(values) if values else torch.empty(0, *read.shape(layer))
    return Activations(by_layer, n_layers, read.site, [row.tokens for row in rows])

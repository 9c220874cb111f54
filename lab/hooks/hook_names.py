"""Translates the names that TransformerLens and nnsight give to activations into a site and a layer."""

import re
from typing import Annotated, Any, NamedTuple

from pydantic import BeforeValidator

from lab.errors import InputError

# A name has wrappers, a list of blocks, the block's number as `.3` or `[3]`, and an ending that says where in it.
_HOOK_NAME = re.compile(
    r"""
    (?:(?:model|transformer|gpt_neox|decoder|language_model|backbone|base_model)\.)*
    (?:blocks|layers|h)
    (?:\.(?P<after_dot>\d{1,4})|\[(?P<in_brackets>\d{1,4})\])
    (?:\.(?P<ending>[\w.]+))?
    """,
    re.VERBOSE,
)
_WHOLE_NUMBER = re.compile(r"\s*-?\d+\s*")
# A block's input is not a site of its own. It is the previous block's output, or the embedding.
_BLOCK_INPUT = "block input"
_ENDINGS_BY_SITE = {
    "residual": ("", "output", "hook_out", "hook_resid_post"),
    _BLOCK_INPUT: ("input", "hook_in", "hook_resid_pre"),
    "attention": ("hook_attn_out", "attn.hook_out", "attn", "self_attn", "attn.output", "self_attn.output"),
    "mlp": ("hook_mlp_out", "mlp.hook_out", "mlp", "mlp.output"),
    "residual_mid": ("hook_resid_mid",),
    "head": ("attn.hook_z", "attn.o.hook_in"),
    "query": ("attn.hook_q", "attn.hook_rot_q"),
    "key": ("attn.hook_k", "attn.hook_rot_k"),
    "value": ("attn.hook_v",),
    "pattern": ("attn.hook_pattern",),
    "neuron": ("mlp.hook_post",),
}
_SITE_BY_ENDING = {ending: site for site, endings in _ENDINGS_BY_SITE.items() for ending in endings}


class NamedPoint(NamedTuple):
    """The place in a model that a hook name stands for."""

    site: Any
    layer: int


def named_point(name: str) -> NamedPoint:
    """Return the site and the layer that a hook name stands for, and refuse a name that is not known."""
    point = _parse(name)
    if point is None:
        raise InputError(
            "a layer must be a whole number, a hook name such as blocks.3.hook_resid_post, or the path of one of the "
            f"model's modules; {name[:80]!r} is none of these"
        )
    return point


def is_hook_name(name: str) -> bool:
    return _parse(name) is not None


def site_of(layers: list[Any], site: str) -> str:
    """Return the one site of these layers. A hook name brings its own, so `site` may be left at "residual"."""
    sites = {named_point(layer).site if isinstance(layer, str) else site for layer in layers}
    if site != "residual":
        sites.add(site)
    if len(sites) > 1:
        raise InputError(f"these layers are at different sites, {' and '.join(sorted(sites))}; take one at a time")
    return sites.pop() if sites else site


def layer_number(layer: Any, site: str = "residual") -> Any:
    """Turn a hook name, which must be at `site`, into its layer's number. Anything else comes back as it is."""
    if not isinstance(layer, str) or _WHOLE_NUMBER.fullmatch(layer):
        return layer
    point = named_point(layer)
    if point.site != site:
        raise InputError(f"{layer} names the {point.site} site, and here a layer is at the {site} site")
    return point.layer


def _parse(name: str) -> NamedPoint | None:
    match = _HOOK_NAME.fullmatch(name)
    if match is None:
        return None
    site = _SITE_BY_ENDING.get(match["ending"] or "")
    if site is None:
        return None
    layer = int(match["after_dot"] or match["in_brackets"])
    if site != _BLOCK_INPUT:
        return NamedPoint(site, layer)
    return NamedPoint("embedding", 0) if layer == 0 else NamedPoint("residual", layer - 1)


# The lambda hides the second argument, in which pydantic would pass its validation context.
Layer = Annotated[int, BeforeValidator(lambda layer: layer_number(layer))]
"""The type of a setting that takes a layer's number, or a hook name of the residual stream."""

"""Finds the transformers model inside one that was loaded through nnsight or TransformerLens. Neither is imported."""

import copy
from typing import Any

import torch
from torch import nn

from lab.errors import InputError, first_line

# A bridge is compared with its plain model on one prompt of this length.
_CHECKED_TOKENS = 6
# The largest relative error of the logits. Each of the two sums in its own order, which half precision shows.
_FULL_PRECISION_TOLERANCE = 1e-4
_HALF_PRECISION_TOLERANCE = 0.05


def plain_model(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    """Return the transformers model and its tokenizer. A tokenizer that is passed wins over the wrapper's own."""
    libraries = {base_class.__module__.partition(".")[0] for base_class in type(model).__mro__}
    if "nnsight" in libraries:
        if not getattr(model, "dispatched", True):
            model.dispatch()  # Its weights load on first use.
        inner = model._module
    elif "transformer_lens" in libraries:
        inner = _from_bridge(model)
    else:
        return model, tokenizer
    if tokenizer is None:
        tokenizer = getattr(model, "tokenizer", None)
    return inner, tokenizer


def _from_bridge(bridge: Any) -> nn.Module:
    """Rebuild the model as it was before TransformerLens replaced its modules, on the very same weights."""
    if not isinstance(getattr(bridge, "original_model", None), nn.Module):
        raise InputError("of TransformerLens's models, only one from TransformerBridge.boot_transformers is supported")
    if getattr(bridge, "compatibility_mode", False):
        raise InputError("this bridge is in compatibility mode, which rewrites its weights; boot one without it")
    plain = _copy_without_bridges(bridge.original_model)
    _require_same_output(bridge, plain)
    return plain


def _copy_without_bridges(module: Any) -> nn.Module:
    """Copy a tree of modules, with the original module in place of each bridge. The weights are shared."""
    while module._modules.get("_original_component") is not None:
        module = module._modules["_original_component"]
    if "forward" in vars(module):  # It is bound to the bridged module, so no edit of the copy would act.
        raise InputError("this bridge's model is split over devices, offloaded or patched; use lab.load")
    duplicate = object.__new__(type(module))
    for name, value in vars(module).items():
        # Hooks and children are kept in dictionaries, which the copy must not share.
        vars(duplicate)[name] = copy.copy(value) if isinstance(value, dict) else value
    for name, child in module._modules.items():
        if child is not None:
            duplicate._modules[name] = _copy_without_bridges(child)
    return duplicate


@torch.no_grad()
def _require_same_output(bridge: Any, plain: Any) -> None:
    embeddings = plain.get_input_embeddings().weight
    ids = torch.arange(1, _CHECKED_TOKENS + 1, device=embeddings.device)[None]
    try:
        bridge_logits = bridge(ids).float()
        plain_logits = plain(ids).logits.float()
    except (AttributeError, TypeError, RuntimeError) as error:
        raise InputError(f"the model cannot be run without its bridge ({first_line(error)}); use lab.load") from None
    tolerance = _FULL_PRECISION_TOLERANCE if embeddings.dtype.itemsize > 2 else _HALF_PRECISION_TOLERANCE
    if (bridge_logits - plain_logits).norm() > tolerance * bridge_logits.norm():
        raise InputError("the bridge computes other logits than its weights do, perhaps by a hook; use lab.load")

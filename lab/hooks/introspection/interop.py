"""The transformers model inside one that was loaded through nnsight or TransformerLens. Neither is imported."""

import copy
from typing import Any

import torch
from torch import nn

from lab.errors import InputError, first_line

_PROBE_TOKENS = 6


def plain_model(model: Any, tokenizer: Any) -> tuple[Any, Any]:
    """And its tokenizer, unless one is given. Any other model comes back as it is."""
    libraries = {kind.__module__.partition(".")[0] for kind in type(model).__mro__}
    if "nnsight" in libraries:
        if not getattr(model, "dispatched", True):
            model.dispatch()  # Its weights load on first use.
        inner = model._module
    elif "transformer_lens" in libraries:
        inner = _from_bridge(model)
    else:
        return model, tokenizer
    return inner, getattr(model, "tokenizer", None) if tokenizer is None else tokenizer


def _from_bridge(bridge: Any) -> nn.Module:
    """A bridge replaces the model's modules in place. This is the model as it was, on the very same weights."""
    if not isinstance(getattr(bridge, "original_model", None), nn.Module):
        raise InputError("of TransformerLens's models, only one from TransformerBridge.boot_transformers is supported")
    if getattr(bridge, "compatibility_mode", False):
        raise InputError("this bridge is in compatibility mode, which rewrites its weights; boot one without it")
    plain = _without_bridges(bridge.original_model)
    _require_same_output(bridge, plain)
    return plain


def _without_bridges(module: nn.Module) -> nn.Module:
    while (inner := module._modules.get("_original_component")) is not None:
        module = inner
    if "forward" in vars(module):  # It is bound to the bridged module, so no edit of the twin would act.
        raise InputError("this bridge's model is split over devices, offloaded or patched; use lab.load")
    twin = object.__new__(type(module))
    # Hooks and children are kept in dictionaries, which the twin must not share.
    vars(twin).update({name: copy.copy(own) if isinstance(own, dict) else own for name, own in vars(module).items()})
    twin._modules = {name: child if child is None else _without_bridges(child) for name, child in twin._modules.items()}
    return twin


@torch.no_grad()
def _require_same_output(bridge: Any, plain: Any) -> None:
    embeddings = plain.get_input_embeddings().weight
    ids = torch.arange(1, _PROBE_TOKENS + 1, device=embeddings.device)[None]
    try:
        theirs, ours = bridge(ids).float(), plain(ids).logits.float()
    except (AttributeError, TypeError, RuntimeError) as error:
        raise InputError(f"the model cannot be run without its bridge ({first_line(error)}); use lab.load") from None
    # Each sums in its own order, which half precision shows.
    if (theirs - ours).norm() > (1e-4 if embeddings.dtype.itemsize > 2 else 0.05) * theirs.norm():
        raise InputError("the bridge computes other logits than its weights do, perhaps by a hook; use lab.load")

"""Recognises the stock modules that have a faster kernel, and puts a kernel in a module's place.

Many architectures carry a copy of Llama's code under another name, so copies are recognised by their bytecode.
A module that anyone has changed is not recognised, and so it is left alone.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

from torch import nn
from transformers.activations import SiLUActivation
from transformers.models.gemma.modeling_gemma import GemmaRMSNorm
from transformers.models.llama import modeling_llama

Forwards = Mapping[nn.Module, Callable[..., Any]]
"""A replacement for the `forward` of each of some modules."""


@contextmanager
def replaced_forwards(forwards: Forwards) -> Iterator[None]:
    """Replace the modules' `forward` for the length of the block. Their hooks fire as before."""
    earlier_forwards = {module: module.forward for module in forwards if not has_stock_forward(module)}
    try:
        for module, forward in forwards.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in forwards:
            vars(module).pop("forward", None)
        for module, forward in earlier_forwards.items():
            vars(module)["forward"] = forward


def has_stock_forward(module: nn.Module) -> bool:
    return "forward" not in vars(module)


def is_plain_linear(module: nn.Module) -> bool:
    return type(module) is nn.Linear and has_stock_forward(module) and type(module.weight) is nn.Parameter


def is_llama_rms_norm(module: nn.Module) -> bool:
    return has_stock_forward(module) and _is_copy(type(module).forward, modeling_llama.LlamaRMSNorm.forward)


def is_gemma_rms_norm(module: nn.Module) -> bool:
    """Recognise the RMSNorm of Gemma and Qwen3.5, which multiplies by `1 + weight`."""
    has_same_forward = has_stock_forward(module) and _is_copy(type(module).forward, GemmaRMSNorm.forward)
    return has_same_forward and _is_copy(module._norm, GemmaRMSNorm._norm)


def is_swiglu(module: Any) -> bool:
    """Recognise `down_proj(silu(gate_proj(x)) * up_proj(x))`, if no hook waits for the result of `silu`."""
    if not has_stock_forward(module) or not _is_copy(type(module).forward, modeling_llama.LlamaMLP.forward):
        return False
    activation = module.act_fn
    if type(activation) not in (nn.SiLU, SiLUActivation) or not has_stock_forward(activation):
        return False
    return not activation._forward_hooks and not activation._forward_pre_hooks


def _is_copy(function: Any, original: Any) -> bool:
    code = getattr(function, "__code__", None)
    if code is None:
        return False
    return all(getattr(code, part) == getattr(original.__code__, part) for part in ("co_code", "co_names", "co_consts"))

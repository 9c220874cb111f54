"""Kernels that make fewer temporary tensors than transformers does, because a CPU spends its time on moving them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.activations import NewGELUActivation

from lab.hooks.engine.kernels import stock
from lab.hooks.engine.kernels.rotary import faster_rotary
from lab.hooks.introspection.anatomy import Anatomy


@contextmanager
def cpu_kernels(anatomy: Anatomy, is_observed: bool) -> Iterator[None]:
    """Use the kernels for the length of the block. `is_observed` says that a user's hook may keep a module's output."""
    with stock.replaced_forwards(dict(_forwards(anatomy, is_observed))), faster_rotary(anatomy):
        yield


def _forwards(anatomy: Anatomy, is_observed: bool) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    for module in anatomy.blocks.modules():
        if stock.is_llama_rms_norm(module) and module.weight.dtype == torch.float32:
            yield module, partial(_llama_rms_norm, module)
        elif stock.is_gemma_rms_norm(module):
            yield module, partial(_gemma_rms_norm, module)
        elif stock.is_swiglu(module) and not is_observed:
            yield module, partial(_swiglu_in_place, module)
        elif type(module) is NewGELUActivation and stock.has_stock_forward(module):
            yield module, _tanh_gelu


def _llama_rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    if hidden_states.dtype != torch.float32:
        return type(module).forward(module, hidden_states)
    return _rms_norm(hidden_states, module.weight, module.variance_epsilon)


def _gemma_rms_norm(module: Any, x: Tensor) -> Tensor:
    if x.dtype != torch.float32:
        return type(module).forward(module, x)
    return _rms_norm(x, 1.0 + module.weight.float(), module.eps)


def _rms_norm(hidden: Tensor, gains: Tensor, epsilon: float) -> Tensor:
    """Compute RMSNorm with one temporary of the input's size, where transformers makes three."""
    variance = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_() / hidden.shape[-1]
    return (hidden * (variance + epsilon).rsqrt_()).mul_(gains)


def _swiglu_in_place(mlp: Any, x: Tensor) -> Tensor:
    """Compute the MLP's middle in the memory of the gate's output."""
    middle = F.silu(mlp.gate_proj(x), inplace=True)
    return mlp.down_proj(middle.mul_(mlp.up_proj(x)))


def _tanh_gelu(hidden: Tensor) -> Tensor:
    """Compute GPT-2's activation in one kernel, where transformers uses eight."""
    return F.gelu(hidden, approximate="tanh")

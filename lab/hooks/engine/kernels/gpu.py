"""Fused kernels for a GPU, where each launch and each pass over memory costs time."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from functools import cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lab.hooks.engine.kernels import stock
from lab.hooks.introspection.anatomy import Anatomy


def gpu_kernels(anatomy: Anatomy) -> AbstractContextManager[None]:
    """Use the kernels for the length of the block."""
    return stock.replaced_forwards(dict(_forwards(anatomy)))


def _forwards(anatomy: Anatomy) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    for module in anatomy.blocks.modules():
        if stock.is_llama_rms_norm(module):
            yield module, partial(_rms_norm, module)
        elif stock.is_swiglu(module):
            yield module, partial(_swiglu, module)


def _rms_norm(module: Any, hidden_states: Tensor) -> Tensor:
    """Compute RMSNorm in one kernel, where transformers launches eight."""
    if hidden_states.dtype != module.weight.dtype:
        return type(module).forward(module, hidden_states)
    return F.rms_norm(hidden_states, module.weight.shape, module.weight, module.variance_epsilon)


def _swiglu(mlp: Any, x: Tensor) -> Tensor:
    """Compute the MLP's middle in one kernel, which reads each of its two inputs once."""
    gate = mlp.gate_proj(x)
    up = mlp.up_proj(x)
    # The compiler checks the shape of its inputs and of the tensors that they are views of, and compiles again for a
    # new kind of shape. Flat and detached, all inputs look alike, so no shape of a batch makes it compile again.
    middle = compiled_gate()(gate.flatten().detach(), up.flatten().detach())
    return mlp.down_proj(middle.view(gate.shape))


def _gate(gate: Tensor, up: Tensor) -> Tensor:
    return F.silu(gate) * up


@cache
def compiled_gate() -> Callable[[Tensor, Tensor], Tensor]:
    """Give `silu(gate) * up` as one kernel. It is made on first use, because the compiler takes seconds to import."""
    return torch.compile(_gate, dynamic=True)

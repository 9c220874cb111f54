"""Faster ways to compute a few stock modules, put in place for the length of a batch on the packed path.

Each gives its module's own result up to rounding, and leaves alone a module that anyone has changed.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.models.llama.modeling_llama import LlamaRMSNorm

from lab.hooks.introspection.anatomy import Anatomy

# A linear layer with fewer weights keeps torch's own product.
_MIN_WEIGHTS = 2**16
# For this many tokens, oneDNN is faster with its operands swapped.
_FEW_TOKENS = range(5, 65)
# An MLP's wide middle for this many tokens stays in the processor's cache.
_TOKENS_PER_CHUNK = 1024


@contextmanager
def faster_cpu_kernels(anatomy: Anatomy) -> Iterator[None]:
    """Replace some modules' `forward` for the length of the block. Their hooks fire as before.

    Enter this after the batch's hooks are in place, because it leaves alone an MLP that has hooks inside it.
    """
    applies = anatomy.device.type == "cpu" and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    faster = dict(_faster_forwards(anatomy)) if applies else {}
    try:
        for module, forward in faster.items():
            vars(module)["forward"] = forward
        yield
    finally:
        for module in faster:
            vars(module).pop("forward", None)


@contextmanager
def head_for_tokens(anatomy: Anatomy, vocabulary: Sequence[int]) -> Iterator[bool]:
    """Have the head compute the logits of these tokens alone, and say whether it can."""
    head = anatomy.model.get_output_embeddings()
    earlier_forward = vars(head).get("forward")
    is_stock = earlier_forward is None or getattr(earlier_forward, "func", None) is _linear
    if type(head) is not nn.Linear or not is_stock or type(head.weight) is not nn.Parameter:
        yield False
        return
    ids = torch.tensor(vocabulary, dtype=torch.int64).to(head.weight.device)
    weight = head.weight.detach()[ids].float()
    bias = None if head.bias is None else head.bias.detach()[ids].float()
    # In float32, because bfloat16 rounds a logit of 20 to an eighth, which is more than many patches change it.
    vars(head)["forward"] = lambda hidden: nn.functional.linear(hidden.float(), weight, bias)
    try:
        yield True
    finally:
        del vars(head)["forward"]
        if earlier_forward is not None:
            vars(head)["forward"] = earlier_forward


def _faster_forwards(anatomy: Anatomy) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    if prefers_onednn():
        for module in anatomy.model.modules():
            if _is_plain_linear(module) and module.weight.numel() >= _MIN_WEIGHTS:
                yield module, partial(_linear, module)
    for block in anatomy.blocks:
        for part in block.children():
            if _is_plain_rms_norm(part):
                yield part, partial(_rms_norm, part)
        mlp = getattr(block, "mlp", None)
        if mlp is None:
            continue
        if _is_gated_mlp(mlp):
            yield mlp, partial(_in_chunks, mlp.forward)
        for part in mlp.children():
            if type(part) is NewGELUActivation and "forward" not in vars(part):
                yield part, _tanh_gelu


@cache
def prefers_onednn() -> bool:
    """Say whether this is an AMD processor with AVX-512, from which torch's default library, MKL, gains nothing.

    We go by the processor's name, because a timing could choose differently from run to run.
    """
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    is_amd_avx512 = "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd_avx512 and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def _is_plain_linear(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    return type(module.weight) is nn.Parameter and module.weight.dtype == torch.float32 and module.weight.is_cpu


def _linear(module: Any, inputs: Tensor) -> Tensor:
    """Compute a linear layer with oneDNN. The operator's last three arguments say that no activation follows."""
    product = torch.ops.mkldnn._linear_pointwise.default
    flat = inputs.reshape(-1, inputs.shape[-1])
    if len(flat) in _FEW_TOKENS and module.bias is None:
        # oneDNN repacks its second operand on every call, so that had better be the small one.
        outputs = product(module.weight, flat, None, "none", [], "").T.contiguous()
    else:
        outputs = product(flat, module.weight, module.bias, "none", [], "")
    return outputs.view(*inputs.shape[:-1], module.out_features)


def _is_plain_rms_norm(module: nn.Module) -> bool:
    """Recognise Llama's RMSNorm by its bytecode, because many architectures carry a copy under another name."""
    code = getattr(type(module).forward, "__code__", None)
    if code is None:
        return False
    llama_code = LlamaRMSNorm.forward.__code__
    is_copy = all(getattr(code, part) == getattr(llama_code, part) for part in ("co_code", "co_names", "co_consts"))
    return is_copy and "forward" not in vars(module) and module.weight.dtype == torch.float32


def _rms_norm(module: Any, hidden: Tensor) -> Tensor:
    """Compute RMSNorm with one temporary of the input's size, where transformers makes three."""
    if hidden.dtype != torch.float32:
        return type(module).forward(module, hidden)
    variance = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_() / hidden.shape[-1]
    return (hidden * (variance + module.variance_epsilon).rsqrt_()).mul_(module.weight)


def _tanh_gelu(hidden: Tensor) -> Tensor:
    """Compute GPT-2's activation in one kernel, where transformers uses eight."""
    return nn.functional.gelu(hidden, approximate="tanh")


def _is_gated_mlp(mlp: nn.Module) -> bool:
    """Say whether the MLP can run in chunks. It must treat each token alone, and have no hook that expects them all."""
    parts = dict(mlp.named_children())
    hooked = any(part._forward_hooks or part._forward_pre_hooks for child in parts.values() for part in child.modules())
    return parts.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"} and not hooked and "forward" not in vars(mlp)


def _in_chunks(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """Run an MLP on a chunk of tokens at a time, so that each chunk reuses the memory of the one before."""
    if kwargs or len(args) != 1 or args[0].shape[-2] <= 2 * _TOKENS_PER_CHUNK:
        return forward(*args, **kwargs)
    return torch.cat([forward(chunk) for chunk in args[0].split(_TOKENS_PER_CHUNK, dim=-2)], dim=-2)

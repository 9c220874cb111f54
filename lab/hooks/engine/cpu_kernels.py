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

_LEAST_WEIGHTS = 2**16
_FEW_TOKENS = range(5, 65)
_TOKENS_A_CHUNK = 1024


@contextmanager
def shortcuts(anatomy: Anatomy) -> Iterator[None]:
    """Enter after the batch's hooks are in place. Hooks on a module fire as ever, since only its `forward` changes."""
    applies = anatomy.device.type == "cpu" and not torch.is_grad_enabled() and not torch.is_autocast_enabled("cpu")
    faster = dict(_find(anatomy)) if applies else {}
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
    replaced = vars(head).get("forward")
    is_stock = replaced is None or getattr(replaced, "func", None) is _linear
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
        if replaced is not None:
            vars(head)["forward"] = replaced


def _find(anatomy: Anatomy) -> Iterator[tuple[nn.Module, Callable[..., Any]]]:
    for module in anatomy.model.modules() if prefers_onednn() else ():
        if _is_plain_linear(module) and module.weight.numel() >= _LEAST_WEIGHTS:
            yield module, partial(_linear, module)
    for block in anatomy.blocks:
        mlp = getattr(block, "mlp", None)
        if mlp is not None and _is_gated_mlp(mlp):
            yield mlp, partial(_in_chunks, mlp.forward)
        yield from ((part, partial(_rms_norm, part)) for part in block.children() if _is_plain_rms_norm(part))
        for part in mlp.children() if mlp is not None else ():
            if type(part) is NewGELUActivation and "forward" not in vars(part):
                yield part, _tanh_gelu


@cache
def prefers_onednn() -> bool:
    """MKL, which torch multiplies with, gains nothing from AMD's AVX-512. A timing would differ from run to run."""
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    wide = "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return wide and torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def _is_plain_linear(module: nn.Module) -> bool:
    if type(module) is not nn.Linear or "forward" in vars(module):
        return False
    return type(module.weight) is nn.Parameter and module.weight.dtype == torch.float32 and module.weight.is_cpu


def _linear(module: Any, inputs: Tensor) -> Tensor:
    product, flat = torch.ops.mkldnn._linear_pointwise.default, inputs.reshape(-1, inputs.shape[-1])
    if len(flat) in _FEW_TOKENS and module.bias is None:
        # oneDNN repacks its second operand on every call, so that had better be the small one.
        outputs = product(module.weight, flat, None, "none", [], "").T.contiguous()
    else:
        outputs = product(flat, module.weight, module.bias, "none", [], "")
    return outputs.view(*inputs.shape[:-1], module.out_features)


def _is_plain_rms_norm(module: nn.Module) -> bool:
    """Many architectures carry a copy of Llama's, which compiles to the same instructions."""
    own, llamas = getattr(type(module).forward, "__code__", None), LlamaRMSNorm.forward.__code__
    same = own and all(getattr(own, part) == getattr(llamas, part) for part in ("co_code", "co_names", "co_consts"))
    return bool(same) and "forward" not in vars(module) and module.weight.dtype == torch.float32


def _rms_norm(module: Any, hidden: Tensor) -> Tensor:
    """With one temporary of the input's size in place of three."""
    if hidden.dtype != torch.float32:
        return type(module).forward(module, hidden)
    variance = torch.linalg.vector_norm(hidden, dim=-1, keepdim=True).square_() / hidden.shape[-1]
    return (hidden * (variance + module.variance_epsilon).rsqrt_()).mul_(module.weight)


def _tanh_gelu(hidden: Tensor) -> Tensor:
    """GPT-2's activation in one kernel, where transformers writes it out in eight."""
    return nn.functional.gelu(hidden, approximate="tanh")


def _is_gated_mlp(mlp: nn.Module) -> bool:
    """Such a module treats each token alone. A hook inside it, ours or the user's, expects all tokens at once."""
    parts = dict(mlp.named_children())
    hooked = any(part._forward_hooks or part._forward_pre_hooks for child in parts.values() for part in child.modules())
    return parts.keys() == {"gate_proj", "up_proj", "down_proj", "act_fn"} and not hooked and "forward" not in vars(mlp)


def _in_chunks(forward: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    """The wide middle of a chunk stays in the processor's cache, and its memory is used again for the next."""
    if kwargs or len(args) != 1 or args[0].shape[-2] <= 2 * _TOKENS_A_CHUNK:
        return forward(*args, **kwargs)
    return torch.cat([forward(chunk) for chunk in args[0].split(_TOKENS_A_CHUNK, dim=-2)], dim=-2)

"""Faster matrix products for the linear layers of a model on a CPU, and for the head when few logits are wanted."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from lab.hooks.engine.kernels import stock
from lab.hooks.engine.memory import free_memory
from lab.hooks.introspection.anatomy import Anatomy

# A linear layer with fewer weights keeps torch's own product.
_MIN_WEIGHTS = 2**16
# Packing a model's weights takes about as long as packed weights save in this many passes.
_MIN_PASSES_TO_PACK = 30
# Packed weights are a second copy, and a batch may take half of the free memory.
_MAX_SHARE_OF_FREE_MEMORY = 0.25
# A product with fewer tokens only streams its weights, and packing them saves nothing.
MIN_TOKENS_FOR_PACKED = 4
# The libraries lay the weights out for a number of tokens. This one served every other number well.
_TOKENS_TO_PACK_FOR = 256
# For this many tokens and weights that are not packed, oneDNN is faster than MKL on every processor that we tried.
_FEW_TOKENS = range(4, 64)

_in_user_code = ContextVar("in_user_code", default=False)


def faster_linear_layers(
    anatomy: Anatomy, n_passes: int, parameters: Sequence[Tensor] = ()
) -> AbstractContextManager[None]:
    """Speed up the linear layers for one call, which expects to make this many forward passes.

    A matrix library copies a weight into a layout of its own in every product. A long call does that once instead,
    which is called packing. The copies end with the call, because a user may change a weight between two calls.

    `parameters` are the tensors in which the call takes a gradient. A layer that owns one of them is left alone.
    """
    if anatomy.device.type != "cpu" or not _has_both_libraries():
        return nullcontext()
    trained = set(parameters)
    layers: list[Any] = [module for module in anatomy.model.modules() if _is_large_cpu_linear(module)]
    layers = [layer for layer in layers if layer.weight not in trained and layer.bias not in trained]
    n_bytes = sum(layer.weight.nbytes for layer in layers)
    packs = bool(layers) and n_passes >= _MIN_PASSES_TO_PACK and _has_room_for(n_bytes) and _packing_is_exact()
    return stock.replaced_forwards({layer: FastLinear(layer, packs) for layer in layers})


@contextmanager
def running_user_code() -> Iterator[None]:
    """Make the faster linear layers behave like torch's own while a user's loss or metric runs.

    That function may call a layer under `torch.vmap`, or ask for the gradient of any weight.
    """
    token = _in_user_code.set(True)
    try:
        yield
    finally:
        _in_user_code.reset(token)


@cache
def prefers_onednn() -> bool:
    """Say whether this is an AMD processor with AVX-512, from which torch's default library, MKL, gains nothing.

    We go by the processor's name, because a timing could choose differently from run to run.
    """
    name = torch.cpu.get_capabilities().get("cpu_name", "") if hasattr(torch.cpu, "get_capabilities") else ""
    is_amd_avx512 = "AMD" in name and torch.backends.cpu.get_cpu_capability() == "AVX512"
    return is_amd_avx512 and _has_both_libraries()


def _has_room_for(n_bytes: int) -> bool:
    return n_bytes <= _MAX_SHARE_OF_FREE_MEMORY * free_memory(gpus=set())


@cache
def _packing_is_exact() -> bool:
    """Compare packed products with plain ones, as the parity check at loading is too short to pack any weights."""
    generator = torch.Generator().manual_seed(0)
    numbers = torch.randn(1100, 320, generator=generator, dtype=torch.float32, device="cpu")
    layer = nn.Linear(320, 200, bias=False, device="meta")
    layer.weight = nn.Parameter(numbers[:200])
    packed = FastLinear(layer, packs=True)
    with torch.no_grad():
        return all(torch.allclose(packed(numbers[:n]), layer(numbers[:n]), atol=1e-3) for n in (5, 40, 256, 1100))


def _has_both_libraries() -> bool:
    return torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()


def _is_large_cpu_linear(module: Any) -> bool:
    if not stock.is_plain_linear(module):
        return False
    weight = module.weight
    return weight.is_cpu and weight.dtype == torch.float32 and weight.numel() >= _MIN_WEIGHTS


class FastLinear:
    """Takes the place of a linear layer's `forward`. With `packs`, it packs the weight when it is first needed."""

    def __init__(self, layer: nn.Linear, packs: bool) -> None:
        self._layer = layer
        self._weight = layer.weight
        self._bias = layer.bias
        self._packs = packs
        self._packed_weight: Tensor | None = None

    def __call__(self, input: Tensor) -> Tensor:
        layer = self._layer
        # PEFT puts another weight in place during each forward pass, if an adapter targets that parameter.
        is_swapped = layer.weight is not self._weight or layer.bias is not self._bias
        if is_swapped or _in_user_code.get() or torch.is_autocast_enabled("cpu"):
            return F.linear(input, layer.weight, layer.bias)
        inputs = input.reshape(-1, input.shape[-1])
        if torch.is_grad_enabled():
            outputs = self._differentiable_product(inputs)
        elif self._packs and len(inputs) >= MIN_TOKENS_FOR_PACKED:
            outputs = self._packed_product(inputs)
        elif prefers_onednn() or len(inputs) in _FEW_TOKENS:
            outputs = self._onednn_product(inputs)
        else:
            outputs = F.linear(inputs, self._weight, self._bias)
        return outputs.view(*input.shape[:-1], len(self._weight))

    def _differentiable_product(self, inputs: Tensor) -> Tensor:
        if prefers_onednn():
            return _OneDNNProduct.apply(inputs, self._weight, self._bias)
        return F.linear(inputs, self._weight, self._bias)

    def _packed_product(self, inputs: Tensor) -> Tensor:
        if self._packed_weight is None:
            pack = torch.ops.mkldnn._reorder_linear_weight if prefers_onednn() else _pack_for_mkl
            self._packed_weight = pack(self._weight.contiguous(), _TOKENS_TO_PACK_FOR)
        if prefers_onednn():
            return _onednn_linear(inputs, self._packed_weight, self._bias)
        # Torch uses the packed weight only if the last argument is the number of tokens. MKL takes any number.
        return torch.ops.mkl._mkl_linear.default(inputs, self._packed_weight, self._weight, self._bias, len(inputs))

    def _onednn_product(self, inputs: Tensor) -> Tensor:
        if prefers_onednn() and len(inputs) in _FEW_TOKENS and self._bias is None:
            # oneDNN packs its second operand on every call, so that had better be the small one.
            return _onednn_linear(self._weight, inputs, None).T.contiguous()
        return _onednn_linear(inputs, self._weight, self._bias)


class _OneDNNProduct(torch.autograd.Function):
    """oneDNN's product with a gradient, which torch's own operator lacks."""

    @staticmethod
    def forward(context: Any, inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        context.save_for_backward(inputs if weight.requires_grad else None, weight)
        return _onednn_linear(inputs, weight, bias)

    @staticmethod
    def backward(context: Any, output_gradient: Tensor) -> tuple[Tensor, Tensor | None, Tensor | None]:
        inputs, weight = context.saved_tensors
        if not _in_user_code.get():
            # The lab's own passes need only the inputs' gradient, as `faster_linear_layers` skips trained layers.
            return _OneDNNProduct.apply(output_gradient, weight.T, None), None, None
        _, weight_needs_gradient, bias_needs_gradient = context.needs_input_grad
        weight_gradient = output_gradient.T @ inputs if weight_needs_gradient else None
        bias_gradient = output_gradient.sum(dim=0) if bias_needs_gradient else None
        return output_gradient @ weight, weight_gradient, bias_gradient


def _pack_for_mkl(weight: Tensor, n_tokens: int) -> Tensor:
    return torch.ops.mkl._mkl_reorder_linear_weight(weight, n_tokens)


def _onednn_linear(inputs: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if bias is not None:
        bias = bias.contiguous()  # The operator ignores the strides of a bias.
    # The last three arguments say that no activation follows.
    return torch.ops.mkldnn._linear_pointwise.default(inputs, weight, bias, "none", [], "")


@contextmanager
def head_for_tokens(anatomy: Anatomy, vocabulary: Sequence[int]) -> Iterator[bool]:
    """Have the head compute the logits of these tokens alone, and say whether it can."""
    head = anatomy.model.get_output_embeddings()
    earlier_forward = vars(head).get("forward")
    is_stock = earlier_forward is None or isinstance(earlier_forward, FastLinear)
    if type(head) is not nn.Linear or not is_stock or type(head.weight) is not nn.Parameter:
        yield False
        return
    ids = torch.tensor(vocabulary, dtype=torch.int64).to(head.weight.device)
    weight = head.weight[ids].float()
    bias = None if head.bias is None else head.bias[ids].float()
    # In float32, because bfloat16 rounds a logit of 20 to an eighth, which is more than many patches change it.
    with stock.replaced_forwards({head: lambda hidden: F.linear(hidden.float(), weight, bias)}):
        yield True

"""The attention and mask functions that transformers calls on the packed path.

They raise `Unpackable` for any request that they do not understand, and the model then takes the padded path.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from lab.hooks.attention.kernels import AttentionOptions, flash_obstacle
from lab.hooks.attention.taps import current_listener, packed_pattern

PACKED_ATTENTION = "whitebox_lab"
"""The name under which transformers finds the two functions."""
# These do not change the result. The sliding window is taken from the mask instead, as eager attention does.
_IGNORED_ARGUMENTS = frozenset(
    {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)


class Unpackable(RuntimeError):
    """The model asks for something that the packed path cannot give."""


class AttentionPlan(Protocol):
    """Knows which keys each packed token may see. `Prefill` and `DecodeStep` are the two plans."""

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        """Compute one layer's attention. The inputs and the output are [tokens, heads, head size]."""

    def keys_of(self, module: nn.Module, key: Tensor, row: int, count: int) -> Tensor:
        """Give a row's first `count` keys, after `attend` was called with `key`."""


@dataclass(frozen=True)
class _MaskNote:
    """Travels through the model in place of a mask tensor, and says only how wide the layer's window is."""

    window: int | None

    def __getitem__(self, index: Any) -> "_MaskNote":
        """Allow a slice that keeps everything. Gemma 4 cuts its masks to the tokens whose logits are wanted."""
        parts = index if isinstance(index, tuple) else [index]
        if any(part not in (slice(None), slice(0, None)) for part in parts):
            raise Unpackable("it cuts its attention mask")
        return self


class _RunningPass(NamedTuple):
    plan: AttentionPlan
    callers: list[nn.Module]
    """The attention modules that have used the plan so far."""


# A context variable also reaches the attention of models that do not hand keyword arguments down.
_running_pass: ContextVar[_RunningPass] = ContextVar("attention plan")
_flash_obstacles: ContextVar[set[str] | None] = ContextVar("flash obstacles", default=None)


@contextmanager
def noting_flash_obstacles(obstacles: set[str]) -> Iterator[None]:
    """Add to the set whatever keeps a layer that runs inside the block from the flash kernel."""
    reset_token = _flash_obstacles.set(obstacles)
    try:
        yield
    finally:
        _flash_obstacles.reset(reset_token)


@contextmanager
def attending(plan: AttentionPlan, n_blocks: int) -> Iterator[None]:
    """Run a forward pass under `plan`, and require that each of its blocks attended through the plan once."""
    callers: list[nn.Module] = []
    reset_token = _running_pass.set(_RunningPass(plan, callers))
    try:
        yield
    finally:
        _running_pass.reset(reset_token)
    if not len(callers) == len(set(callers)) == n_blocks:
        raise Unpackable("not every block mixes tokens through one call of transformers' attention interface")


def _attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    *,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    is_causal: bool | None = None,
    **other_arguments: Any,
) -> tuple[Tensor, None]:
    """Turn [1, heads, tokens, head size] into [1, tokens, heads, head size], as transformers expects."""
    for name, setting in other_arguments.items():
        if setting is not None and name not in _IGNORED_ARGUMENTS:
            raise Unpackable(f"its attention takes {name}")
    if not isinstance(attention_mask, _MaskNote) or is_causal is False:
        raise Unpackable("it builds its own attention mask")
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise Unpackable("its keys are not one a token")

    plan, callers = _running_pass.get()
    callers.append(module)
    scale = query.shape[-1] ** -0.5 if scaling is None else scaling
    options = AttentionOptions(scale, attention_mask.window, softcap, sinks=s_aux)
    # Under autocast, rotary embeddings leave the queries and keys in a wider dtype than the values.
    query = query[0].transpose(0, 1).to(value.dtype)
    key = key[0].transpose(0, 1).to(value.dtype)
    value = value[0].transpose(0, 1)

    obstacles = _flash_obstacles.get()
    if obstacles is not None:
        obstacle = flash_obstacle(query, value, options)
        if obstacle:
            obstacles.add(obstacle)

    listener = current_listener.get()
    if listener is None:
        return plan.attend(module, query, key, value, options)[None], None
    query = listener.visit_attention("query", module, query)
    key = listener.visit_attention("key", module, key)
    value = listener.visit_attention("value", module, value)
    output = plan.attend(module, query, key, value, options)
    keys_of = partial(plan.keys_of, module, key)
    listener.read_pattern(module, partial(packed_pattern, query, keys_of, options))
    return listener.visit_attention("mixed_values", module, output)[None], None


def _mask(
    mask_function: Any = causal_mask_function, local_size: int | None = None, **other_arguments: Any
) -> _MaskNote:
    if mask_function is causal_mask_function:
        return _MaskNote(window=None)
    can_probe = not other_arguments.get("use_vmap")
    if local_size is not None and can_probe and _slides(mask_function, local_size, other_arguments.get("device")):
        return _MaskNote(window=local_size)
    raise Unpackable("its attention mask is neither causal nor a sliding window")


def _slides(mask_function: Any, size: int, device: torch.device | None) -> bool:
    """Tell a sliding window from chunked attention, which has a size too. They differ just past the first chunk."""
    queries = torch.tensor([[size - 1], [size], [size + 1]], device=device)
    keys = torch.tensor([[0, 1, 2, size - 1, size, size + 1]], device=device)
    zero = torch.tensor(0, device=device)
    sliding_mask = (keys <= queries) & (queries - keys < size)
    return torch.equal(mask_function(zero, zero, queries, keys), sliding_mask)


AttentionInterface.register(PACKED_ATTENTION, _attention)
AttentionMaskInterface.register(PACKED_ATTENTION, _mask)

"""The attention and mask functions that transformers calls on the packed path. What they do not know, they refuse."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from typing import Any, Protocol

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import causal_mask_function

from lab.hooks.attention.kernels import Options
from lab.hooks.attention.taps import listener, packed_pattern

NAME = "whitebox_lab"
# The window is taken from the mask, as eager attention takes it.
_IGNORED = frozenset(
    {"dropout", "sliding_window", "position_ids", "cache_position", "use_cache", "return_dict", "logits_to_keep"}
    | {"output_attentions", "output_hidden_states", "output_router_logits"}
)


class Unpackable(RuntimeError):
    """The model asks for something that the packed path cannot give."""


class Plan(Protocol):
    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        """Inputs and output are [tokens, heads, head size]."""

    def keys_of(self, module: nn.Module, key: Tensor, row: int, count: int) -> Tensor:
        """Give a row's first keys, after `attend` was called with `key`."""


@dataclass(frozen=True)
class _MaskNote:
    window: int | None

    def __getitem__(self, index: Any) -> "_MaskNote":
        """Gemma 4 cuts its masks to the tokens whose logits are wanted, which here are all of them."""
        if any(part not in (slice(None), slice(0, None)) for part in (index if isinstance(index, tuple) else [index])):
            raise Unpackable("it cuts its attention mask")
        return self


# A context variable reaches the attention of models that do not hand keywords down.
_active: ContextVar[tuple[Plan, list[nn.Module]]] = ContextVar("attention plan")


@contextmanager
def attending(plan: Plan, n_blocks: int) -> Iterator[None]:
    """Run a pass under `plan`, and require that each of its blocks attended through it."""
    callers: list[nn.Module] = []
    token = _active.set((plan, callers))
    try:
        yield
    finally:
        _active.reset(token)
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
    **others: Any,
) -> tuple[Tensor, None]:
    if unknown := [name for name, setting in others.items() if setting is not None and name not in _IGNORED]:
        raise Unpackable(f"its attention takes {unknown[0]}")
    if not isinstance(attention_mask, _MaskNote) or is_causal is False:
        raise Unpackable("it builds its own attention mask")
    if len(query) != 1 or query.shape[2] != key.shape[2]:
        raise Unpackable("its keys are not one a token")
    plan, callers = _active.get()
    callers.append(module)
    options = Options(query.shape[-1] ** -0.5 if scaling is None else scaling, attention_mask.window, softcap, s_aux)
    # Under autocast, rotary embeddings leave queries and keys wider than the values.
    query, key, value = (tensor[0].transpose(0, 1).to(value.dtype) for tensor in (query, key, value))
    taps = listener.get()
    if taps is None:
        return plan.attend(module, query, key, value, options)[None], None
    query = taps.visit_attention("query", module, query)
    key = taps.visit_attention("key", module, key)
    value = taps.visit_attention("value", module, value)
    output = plan.attend(module, query, key, value, options)
    taps.read_pattern(module, partial(packed_pattern, query, partial(plan.keys_of, module, key), options))
    return taps.visit_attention("mixed_values", module, output)[None], None


def _mask(mask_function: Any = causal_mask_function, local_size: int | None = None, **others: Any) -> _MaskNote:
    if mask_function is causal_mask_function:
        return _MaskNote(None)
    if local_size is not None and not others.get("use_vmap"):
        # Chunks come with a size too. They differ from a window just past its end.
        device = others.get("device")
        queries = torch.tensor([[local_size - 1], [local_size], [local_size + 1]], device=device)
        keys = torch.tensor([[0, 1, 2, local_size - 1, local_size, local_size + 1]], device=device)
        zero = torch.tensor(0, device=device)
        sliding = (keys <= queries) & (queries - keys < local_size)
        if torch.equal(mask_function(zero, zero, queries, keys), sliding):
            return _MaskNote(local_size)
    raise Unpackable("its attention mask is neither causal nor a sliding window")


AttentionInterface.register(NAME, _attention)
AttentionMaskInterface.register(NAME, _mask)

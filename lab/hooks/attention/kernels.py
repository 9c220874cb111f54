"""The arithmetic of attention: SDPA or explicit products over rectangles, and flash attention over ragged runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

# CUDA's flash kernel takes head sizes up to this, in multiples of the next constant.
_MAX_FLASH_HEAD_SIZE = 256
_FLASH_HEAD_SIZE_STEP = 8


class AttentionOptions(NamedTuple):
    """How one layer turns queries and keys into probabilities."""

    scale: float
    window: int | None = None
    softcap: float | None = None
    sinks: Tensor | None = None
    """An extra score for each head, which takes a share of the softmax but has no value."""

    @property
    def needs_explicit_products(self) -> bool:
        """Whether the layer has a cap or sinks, which the fused kernels lack."""
        return self.softcap is not None or self.sinks is not None


def visible(query_positions: Tensor, n_keys: int, window: int | None) -> Tensor:
    """Give a boolean mask [..., n_keys] of the keys that each query may see."""
    distance = query_positions[..., None] - torch.arange(n_keys, device=query_positions.device)
    if window is None:
        return distance >= 0
    return (distance >= 0) & (distance < window)


def dense(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Attend over [rows, tokens, heads, head size]. The mask broadcasts to [rows, 1, queries, keys]."""
    n_rows, n_queries, n_heads, _ = query.shape
    n_key_heads = key.shape[2]
    group_size = n_heads // n_key_heads
    key = key.transpose(1, 2)
    value = value.transpose(1, 2)
    if options.needs_explicit_products:
        return _explicit(query.transpose(1, 2), key, value, mask, options).transpose(1, 2)
    if n_queries == 1:
        # The heads that share a key head become its queries, so that the keys are read only once.
        grouped_query = query.reshape(n_rows, n_key_heads, group_size, -1)
        output = F.scaled_dot_product_attention(grouped_query, key, value, mask, scale=options.scale)
        return output.reshape(n_rows, 1, n_heads, -1)
    if query.is_cuda and group_size > 1:
        # CUDA's flash kernel takes no mask, and its memory-efficient kernel no grouped heads. Given both, SDPA
        # would use its math kernel, which keeps a float32 score for each head and pair of tokens.
        key = key.repeat_interleave(group_size, dim=1)
        value = value.repeat_interleave(group_size, dim=1)
    output = F.scaled_dot_product_attention(
        query.transpose(1, 2), key, value, mask, scale=options.scale, enable_gqa=n_heads != key.shape[1]
    )
    return output.transpose(1, 2)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """Keep SDPA off cuDNN, which it prefers on recent GPUs. cuDNN plans anew for each shape, and ours seldom repeat."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def probabilities(query: Tensor, key: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    """Turn [rows, heads, tokens, head size] into float32 probabilities [rows, heads, queries, keys]."""
    group_size = query.shape[1] // key.shape[1]
    scores = query.float() @ key.float().repeat_interleave(group_size, 1).mT
    scores = scores.float() * options.scale  # Under autocast, the product comes in half precision.
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if options.sinks is not None:
        sink_scores = options.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)
        scores = torch.cat([scores, sink_scores], dim=-1)
    n_keys = key.shape[2]
    return scores.softmax(dim=-1)[..., :n_keys]


def _explicit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: AttentionOptions) -> Tensor:
    group_size = query.shape[1] // key.shape[1]
    return probabilities(query, key, mask, options).to(value.dtype) @ value.repeat_interleave(group_size, 1)


def flash_obstacle(query: Tensor, value: Tensor, options: AttentionOptions) -> str | None:
    """Say what keeps a layer from the flash kernel on any device, in words that follow "layers that"."""
    head_size = query.shape[-1]
    if options.softcap is not None:
        return "cap their attention scores"
    if options.sinks is not None:
        return "have attention sinks"
    if head_size != value.shape[-1]:
        return "have keys and values of different sizes"
    if head_size % _FLASH_HEAD_SIZE_STEP or head_size > _MAX_FLASH_HEAD_SIZE:
        return f"have heads of size {head_size}"
    return None


def flash_fits(query: Tensor, value: Tensor, options: AttentionOptions) -> bool:
    """Say whether the flash kernel can take these inputs."""
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and not torch.is_grad_enabled()
        and flash_obstacle(query, value, options) is None
    )


class Ragged(NamedTuple):
    """Runs of queries, each aligned with the end of its run of keys. The tensors are int32."""

    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_key: int
    keys_used: Tensor | None = None
    """How many keys of each run count, where a run has spare slots at its end."""


def flash(query: Tensor, key: Tensor, value: Tensor, runs: Ragged, options: AttentionOptions) -> Tensor:
    """Attend over [tokens, heads, head size] with the aten flash kernel, which has `seqused_k` from torch 2.11 on."""
    window = {} if options.window is None else {"window_size_left": options.window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        runs.query_starts,
        runs.key_starts,
        runs.longest_query,
        runs.longest_key,
        0.0,  # dropout_p
        True,  # is_causal
        False,  # return_debug_mask
        scale=options.scale,
        seqused_k=runs.keys_used,
        **window,
    )[0]


def flash_honours_windows(device: torch.device, dtype: torch.dtype) -> bool:
    """Compare flash attention with explicit products, on 8 random tokens and a window of 3.

    The answer is True wherever flash attention would not be used.
    """
    options = AttentionOptions(scale=0.25, window=3)
    generator = torch.Generator().manual_seed(0)
    query, key, value = torch.randn(3, 8, 2, 16, generator=generator).to(device, dtype)
    if not flash_fits(query, value, options):
        return True
    mask = visible(torch.arange(8, device=device), 8, options.window)
    queries, keys, values = (part.float().transpose(0, 1)[None] for part in (query, key, value))
    expected = _explicit(queries, keys, values, mask, options)[0].transpose(0, 1)

    # The two uses are the last 5 tokens of a prompt, and a decoding step of token 5 over a cache with spare slots.
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    prefill_runs = Ragged(ints([0, 5]), ints([0, 8]), longest_query=5, longest_key=8)
    step_runs = Ragged(ints([0, 1]), ints([0, 8]), longest_query=1, longest_key=6, keys_used=ints([6]))
    prefill = flash(query[3:], key, value, prefill_runs, options)
    step = flash(query[5:6], key, value, step_runs, options)
    return torch.allclose(torch.cat([prefill, step]).float(), expected[[3, 4, 5, 6, 7, 5]], atol=0.05)

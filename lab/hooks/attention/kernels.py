"""Attention arithmetic: SDPA or explicit products over rectangles, and flash attention over ragged runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor


class Options(NamedTuple):
    scale: float
    window: int | None
    softcap: float | None
    sinks: Tensor | None

    @property
    def explicit(self) -> bool:
        """The fused kernels have neither a cap nor sinks."""
        return self.softcap is not None or self.sinks is not None


def visible(query_positions: Tensor, n_keys: int, window: int | None) -> Tensor:
    """[..., n_keys]: which keys each query may see."""
    distance = query_positions[..., None] - torch.arange(n_keys, device=query_positions.device)
    return distance >= 0 if window is None else (distance >= 0) & (distance < window)


def dense(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Options) -> Tensor:
    """Inputs and output are [rows, tokens, heads, head size]; the mask broadcasts to [rows, 1, queries, keys]."""
    rows, n_queries, heads, _ = query.shape
    key, value = key.transpose(1, 2), value.transpose(1, 2)
    if options.explicit:
        return _explicit(query.transpose(1, 2), key, value, mask, options).transpose(1, 2)
    if n_queries == 1:
        # Heads that share a key head become its queries, so the keys are read once.
        grouped = query.reshape(rows, key.shape[1], heads // key.shape[1], -1)
        return F.scaled_dot_product_attention(grouped, key, value, mask, scale=options.scale).reshape(
            rows, 1, heads, -1
        )
    if query.is_cuda and heads != key.shape[1]:
        # CUDA's flash kernel takes no mask, and its memory-efficient kernel no grouped heads. Given both, SDPA
        # would use its math kernel, which keeps a float32 score for each head and pair of tokens.
        repeats = heads // key.shape[1]
        key = key.repeat_interleave(repeats, dim=1)
        value = value.repeat_interleave(repeats, dim=1)
    output = F.scaled_dot_product_attention(
        query.transpose(1, 2), key, value, mask, scale=options.scale, enable_gqa=heads != key.shape[1]
    )
    return output.transpose(1, 2)


@contextmanager
def without_cudnn_attention() -> Iterator[None]:
    """On recent GPUs SDPA prefers cuDNN, which builds a plan for each new shape. Our shapes seldom repeat."""
    was_enabled = torch.backends.cuda.cudnn_sdp_enabled()
    torch.backends.cuda.enable_cudnn_sdp(False)
    try:
        yield
    finally:
        torch.backends.cuda.enable_cudnn_sdp(was_enabled)


def probabilities(query: Tensor, key: Tensor, mask: Tensor, options: Options) -> Tensor:
    """Inputs are [rows, heads, tokens, head size]. The result is float32 [rows, heads, queries, keys]."""
    repeats = query.shape[1] // key.shape[1]
    scores = (query.float() @ key.float().repeat_interleave(repeats, 1).mT).float() * options.scale
    if options.softcap is not None:
        scores = torch.tanh(scores / options.softcap) * options.softcap
    scores = scores.masked_fill(~mask, -torch.inf)
    if options.sinks is not None:
        scores = torch.cat([scores, options.sinks.float().view(1, -1, 1, 1).expand(*scores.shape[:3], 1)], dim=-1)
    return scores.softmax(dim=-1)[..., : key.shape[2]]


def _explicit(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, options: Options) -> Tensor:
    repeats = query.shape[1] // key.shape[1]
    return probabilities(query, key, mask, options).to(value.dtype) @ value.repeat_interleave(repeats, 1)


def flash_fits(query: Tensor, value: Tensor, options: Options) -> bool:
    size = query.shape[-1]
    return (
        query.is_cuda
        and query.dtype in (torch.bfloat16, torch.float16)
        and size == value.shape[-1]
        and size % 8 == 0
        and size <= 256
        and not options.explicit
        and not torch.is_grad_enabled()
    )


class Ragged(NamedTuple):
    """Runs of queries, each aligned with the end of its run of keys. The tensors are int32."""

    query_starts: Tensor
    key_starts: Tensor
    longest_query: int
    longest_key: int
    keys_used: Tensor | None = None


def flash(query: Tensor, key: Tensor, value: Tensor, runs: Ragged, options: Options) -> Tensor:
    """Inputs and output are [tokens, heads, head size]. The aten call has `seqused_k` from torch 2.11 on."""
    window = {} if options.window is None else {"window_size_left": options.window - 1, "window_size_right": 0}
    return torch.ops.aten._flash_attention_forward(
        query,
        key,
        value,
        runs.query_starts,
        runs.key_starts,
        runs.longest_query,
        runs.longest_key,
        0.0,
        True,
        False,
        scale=options.scale,
        seqused_k=runs.keys_used,
        **window,
    )[0]


def flash_honours_windows(device: torch.device, dtype: torch.dtype) -> bool:
    """Against explicit products, for the end of a prompt and for one new token. True where flash is not used."""
    draws, options = torch.Generator().manual_seed(0), Options(0.25, 3, None, None)
    query, key, value = torch.randn(3, 8, 2, 16, generator=draws).to(device, dtype)
    if not flash_fits(query, value, options):
        return True
    mask = visible(torch.arange(8, device=device), 8, options.window)
    queries, keys, values = (part.float().transpose(0, 1)[None] for part in (query, key, value))
    expected = _explicit(queries, keys, values, mask, options)
    ints = partial(torch.tensor, dtype=torch.int32, device=device)
    prefill = flash(query[3:], key, value, Ragged(ints([0, 5]), ints([0, 8]), 5, 8), options)
    step = flash(query[5:6], key, value, Ragged(ints([0, 1]), ints([0, 8]), 1, 6, ints([6])), options)
    return torch.allclose(
        torch.cat([prefill, step]).float(), expected[0].transpose(0, 1)[[3, 4, 5, 6, 7, 5]], atol=0.05
    )

"""Reads and edits inside the attention function: its queries, keys, values and probabilities."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import eager_mask, sdpa_mask

from lab.hooks.attention import kernels
from lab.hooks.attention.kernels import Options

TAPPED = {"eager": "whitebox_lab_tapped_eager", "sdpa": "whitebox_lab_tapped_sdpa"}
"""For each stock attention, the name under which the padded path runs it with taps."""


class Queries(NamedTuple):
    """Some queries of one row."""

    row: int
    positions: Any
    tokens: Any
    """Their places among the tokens of the running pass."""


class Listener(Protocol):
    def visit_attention(self, site: str, module: nn.Module, values: Tensor) -> Tensor:
        """Edit and read [tokens, heads, head size]. Where nothing is edited, return the very same tensor."""

    def read_pattern(self, module: nn.Module, pattern_of: Callable[[Queries], Tensor]) -> None:
        """`pattern_of` gives [heads, queries, keys], with a key for each position up to the last query's."""


listener: ContextVar[Listener | None] = ContextVar("attention listener", default=None)
_edited_caches: ContextVar[dict[tuple[str, nn.Module], Tensor]] = ContextVar("edited keys and values")


@contextmanager
def listening(new_listener: Listener | None) -> Iterator[None]:
    listener_token = listener.set(new_listener)
    caches_token = _edited_caches.set({})
    try:
        yield
    finally:
        listener.reset(listener_token)
        _edited_caches.reset(caches_token)


def packed_pattern(query: Tensor, keys_of: Callable[[int, int], Tensor], options: Options, asked: Queries) -> Tensor:
    """`query` is [tokens, heads, head size], and `keys_of(row, count)` gives a row's first keys in that layout."""
    n_keys = int(asked.positions.max()) + 1
    queries = query[torch.from_numpy(asked.tokens).to(query.device)].transpose(0, 1)
    keys = keys_of(asked.row, n_keys).transpose(0, 1)
    mask = kernels.visible(torch.from_numpy(asked.positions).to(query.device), n_keys, options.window)
    return kernels.probabilities(queries[None], keys[None], mask, options)[0]


def _tapped_attention(
    stock: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
) -> tuple[Tensor, None]:
    """Run stock attention between the listener's visits. Inputs are [rows, heads, tokens, head size]."""
    taps = listener.get()
    assert taps is not None
    n_new = query.shape[2]
    query = _visit_new_tokens(taps, "query", module, query, n_new)
    key = _visit_new_tokens(taps, "key", module, key, n_new)
    value = _visit_new_tokens(taps, "value", module, value, n_new)
    scale = settings.get("scaling") or query.shape[-1] ** -0.5
    options = Options(scale, None, settings.get("softcap"), settings.get("s_aux"))
    taps.read_pattern(module, partial(_padded_pattern, query, key, attention_mask, options))

    # Each architecture keeps its eager attention beside its modules.
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", sdpa_attention_forward)
    attend = eager if stock == "eager" else sdpa_attention_forward
    output, _ = attend(module, query, key, value, attention_mask, **settings)
    return taps.visit_attention("mixed_values", module, output.flatten(0, 1)).view_as(output), None


def _visit_new_tokens(taps: Listener, site: str, module: nn.Module, values: Tensor, n_new: int) -> Tensor:
    """Transformers caches keys and values before they get here, so the edited ones need a cache of their own."""
    new_tokens = values[:, :, -n_new:].transpose(1, 2).flatten(0, 1)
    visited = taps.visit_attention(site, module, new_tokens)
    if visited is new_tokens:
        return values
    edited = visited.unflatten(0, (len(values), n_new)).transpose(1, 2)
    if site == "query":
        return edited
    caches = _edited_caches.get()
    n_cached = values.shape[2] - n_new
    if n_cached:
        edited = torch.cat([caches[site, module][:, :, -n_cached:], edited], dim=2)
    caches[site, module] = edited
    return edited


def _padded_pattern(query: Tensor, key: Tensor, mask: Tensor | None, options: Options, asked: Queries) -> Tensor:
    n_new = query.shape[2]
    n_columns = key.shape[2]
    places = torch.from_numpy(asked.tokens % n_new).to(query.device)
    if mask is None:
        visible = kernels.visible(places + n_columns - n_new, n_columns, None)
    else:
        row_mask = mask.expand(len(query), -1, n_new, -1)[asked.row, :, places, :n_columns]
        visible = row_mask if row_mask.dtype == torch.bool else row_mask == 0
    row = slice(asked.row, asked.row + 1)
    by_column = kernels.probabilities(query[row][:, :, places], key[row], visible, options)[0]
    # Padding on the left adds columns, and a sliding cache drops some. A negative pad cuts.
    first_position = int(asked.positions[0]) - (int(asked.tokens[0]) % n_new + n_columns - n_new)
    n_keys = int(asked.positions.max()) + 1
    return F.pad(by_column, (first_position, n_keys - n_columns - first_position))


for _stock, _mask in (("eager", eager_mask), ("sdpa", sdpa_mask)):
    AttentionInterface.register(TAPPED[_stock], partial(_tapped_attention, _stock))
    AttentionMaskInterface.register(TAPPED[_stock], _mask)

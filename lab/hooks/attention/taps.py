"""Reads and edits inside the attention function, where no module hook reaches: queries, keys, values and patterns."""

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
from lab.hooks.attention.kernels import AttentionOptions

TAPPED = {"eager": "whitebox_lab_tapped_eager", "sdpa": "whitebox_lab_tapped_sdpa"}
"""For each stock attention, the name of the version that calls the listener. The padded path uses these."""


class Queries(NamedTuple):
    """The queries of one row whose attention pattern is wanted."""

    row: int
    positions: Any
    tokens: Any
    """Their indices among the tokens of the running pass."""


class AttentionListener(Protocol):
    """What the attention function calls. The running `Batch` is the listener."""

    def visit_attention(self, site: str, module: nn.Module, values: Tensor) -> Tensor:
        """Edit and read [tokens, heads, head size]. Where nothing is edited, return the very same tensor."""

    def read_pattern(self, module: nn.Module, pattern_of: Callable[[Queries], Tensor]) -> None:
        """Read a layer's pattern. `pattern_of` gives [heads, queries, keys], with keys up to the last query."""


current_listener: ContextVar[AttentionListener | None] = ContextVar("attention listener", default=None)
_edited_caches: ContextVar[dict[tuple[str, nn.Module], Tensor]] = ContextVar("edited keys and values")


@contextmanager
def listening(listener: AttentionListener | None) -> Iterator[None]:
    """Have every attention function inside the block call `listener`. With None, they call nothing."""
    listener_token = current_listener.set(listener)
    caches_token = _edited_caches.set({})
    try:
        yield
    finally:
        current_listener.reset(listener_token)
        _edited_caches.reset(caches_token)


def packed_pattern(
    query: Tensor, keys_of: Callable[[int, int], Tensor], options: AttentionOptions, wanted: Queries
) -> Tensor:
    """Compute a pattern from queries [tokens, heads, head size]. `keys_of(row, count)` gives keys in that shape."""
    n_keys = int(wanted.positions.max()) + 1
    queries = query[torch.from_numpy(wanted.tokens).to(query.device)].transpose(0, 1)
    keys = keys_of(wanted.row, n_keys).transpose(0, 1)
    mask = kernels.visible(torch.from_numpy(wanted.positions).to(query.device), n_keys, options.window)
    return kernels.probabilities(queries[None], keys[None], mask, options)[0]


def _tapped_attention(
    stock: str, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **settings: Any
) -> tuple[Tensor, None]:
    """Run stock attention between the listener's visits. Inputs are [rows, heads, tokens, head size]."""
    listener = current_listener.get()
    assert listener is not None
    n_new = query.shape[2]
    query = _visit_new_tokens(listener, "query", module, query, n_new)
    key = _visit_new_tokens(listener, "key", module, key, n_new)
    value = _visit_new_tokens(listener, "value", module, value, n_new)
    scale = settings.get("scaling") or query.shape[-1] ** -0.5
    options = AttentionOptions(scale, softcap=settings.get("softcap"), sinks=settings.get("s_aux"))
    listener.read_pattern(module, partial(_padded_pattern, query, key, attention_mask, options))

    # Each architecture keeps its eager attention in the same file as its modules.
    eager = getattr(sys.modules[type(module).__module__], "eager_attention_forward", sdpa_attention_forward)
    attend = eager if stock == "eager" else sdpa_attention_forward
    output, _ = attend(module, query, key, value, attention_mask, **settings)
    return listener.visit_attention("mixed_values", module, output.flatten(0, 1)).view_as(output), None


def _visit_new_tokens(listener: AttentionListener, site: str, module: nn.Module, values: Tensor, n_new: int) -> Tensor:
    """Show the listener the last `n_new` tokens, and return all tokens with the edits of this and earlier passes."""
    new_tokens = values[:, :, -n_new:].transpose(1, 2).flatten(0, 1)
    visited = listener.visit_attention(site, module, new_tokens)
    if visited is new_tokens:
        return values
    edited = visited.unflatten(0, (len(values), n_new)).transpose(1, 2)
    if site == "query":
        return edited
    # Transformers caches keys and values before they get here, so the edited ones need a cache of their own.
    caches = _edited_caches.get()
    n_cached = values.shape[2] - n_new
    if n_cached:
        edited = torch.cat([caches[site, module][:, :, -n_cached:], edited], dim=2)
    caches[site, module] = edited
    return edited


def _padded_pattern(
    query: Tensor, key: Tensor, mask: Tensor | None, options: AttentionOptions, wanted: Queries
) -> Tensor:
    """Compute a pattern over the padded columns of the keys, and then shift it so that column n is position n."""
    n_new = query.shape[2]
    n_columns = key.shape[2]
    n_cached = n_columns - n_new
    query_indices = torch.from_numpy(wanted.tokens % n_new).to(query.device)
    if mask is None:
        visible = kernels.visible(query_indices + n_cached, n_columns, None)
    else:
        row_mask = mask.expand(len(query), -1, n_new, -1)[wanted.row, :, query_indices, :n_columns]
        visible = row_mask if row_mask.dtype == torch.bool else row_mask == 0
    row = slice(wanted.row, wanted.row + 1)
    by_column = kernels.probabilities(query[row][:, :, query_indices], key[row], visible, options)[0]

    # Padding on the left adds columns, and a sliding cache drops some. A negative amount of padding cuts.
    first_query_column = int(wanted.tokens[0]) % n_new + n_cached
    position_of_first_column = int(wanted.positions[0]) - first_query_column
    n_keys = int(wanted.positions.max()) + 1
    return F.pad(by_column, (position_of_first_column, n_keys - n_columns - position_of_first_column))


for _stock, _mask in (("eager", eager_mask), ("sdpa", sdpa_mask)):
    AttentionInterface.register(TAPPED[_stock], partial(_tapped_attention, _stock))
    AttentionMaskInterface.register(TAPPED[_stock], _mask)

"""Attention over a tree of packed prompts. Each run of tokens sees the tokens on its own path back to the root."""

import math
from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention import kernels
from lab.hooks.attention.cache import KVCache
from lab.hooks.attention.kernels import AttentionOptions
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Ints
from lab.hooks.engine.sharing import Piece

# On a CPU, SDPA computes the scores that the mask then hides. Taking so many queries at a time skips most of those.
_CPU_QUERIES_PER_BAND = 64
# A long run gets wider bands instead of more, because a few bands already skip most of the hidden scores.
_MAX_BANDS = 8


class _Band(NamedTuple):
    """Neighbouring queries of a rectangle, which one SDPA call takes."""

    columns: slice
    tokens: Tensor
    """The packed token at each [run, query], flattened."""
    mask: Tensor
    """It ends with the last key that any of these queries sees."""


class _Rectangle(NamedTuple):
    """Runs that have the same numbers of queries and of keys, so that they need no padding."""

    n_runs: int
    queries: Tensor | slice
    """The packed token at each [run, query], flattened."""
    keys: Tensor | slice
    """The key at each [run, position], flattened."""
    bands: list[_Band]


KeysAndValues = dict[nn.Module, tuple[Tensor, Tensor]]
"""The keys and values of some tokens, for each attention module."""


class Prefill:
    """The attention plan for one piece of a batch's prompts. It fills the cache, if there is one."""

    def __init__(self, piece: Piece, earlier: KeysAndValues, cache: KVCache | None, use_flash: bool) -> None:
        """Plan a piece. `earlier` is the `for_next_piece` of the plan before, and empty for a tree's first piece."""
        self._piece = piece
        self._earlier = earlier
        self.for_next_piece: KeysAndValues = {}
        self._cache = cache
        self._use_flash = use_flash
        self._slots_and_keys = cache.slots_and_keys(piece.key_paths) if cache else None
        self._run_starts = np.concatenate([[0], piece.run_lengths.cumsum()])
        # The indices are built once, and serve every layer that has the same device and window.
        self._rectangles: dict[tuple[torch.device, int | None], list[_Rectangle]] = {}
        self._ragged: dict[torch.device, tuple[Tensor, kernels.Ragged]] = {}

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if module in self._earlier:
            earlier_keys, earlier_values = self._earlier[module]
            key = torch.cat([earlier_keys, key])
            value = torch.cat([earlier_values, value])
        if len(self._piece.keys_for_next):
            keys_for_next = to_device_of(key, self._piece.keys_for_next)
            self.for_next_piece[module] = (key[keys_for_next], value[keys_for_next])
        if self._cache is not None and self._slots_and_keys is not None:
            self._cache.fill(module, key, value, *self._slots_and_keys)
        if self._use_flash and kernels.flash_fits(query, value, options):
            return self._attend_with_flash(query, key, value, options)
        return self._attend_in_rectangles(query, key, value, options)

    def keys_of(self, module: nn.Module, key: Tensor, row: int, count: int) -> Tensor:
        # A batch that reads patterns is not cut into pieces, so `key` has every token.
        return key[to_device_of(key, self._piece.key_paths[row, :count])]

    def _attend_with_flash(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if query.device not in self._ragged:
            self._ragged[query.device] = self._plan_ragged(query)
        key_tokens, runs = self._ragged[query.device]
        return kernels.flash(query.contiguous(), key[key_tokens], value[key_tokens], runs, options)

    def _attend_in_rectangles(self, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        layer_kind = (query.device, options.window)
        if layer_kind not in self._rectangles:
            self._rectangles[layer_kind] = self._plan_rectangles(query, options.window)
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        query = query.contiguous()
        key = key.contiguous()
        value = value.contiguous()
        for rectangle in self._rectangles[layer_kind]:
            queries = _gather(query, rectangle.queries, rectangle.n_runs)
            keys = _gather(key, rectangle.keys, rectangle.n_runs)
            values = _gather(value, rectangle.keys, rectangle.n_runs)
            for columns, tokens, mask in rectangle.bands:
                seen = slice(mask.shape[1])
                attended = kernels.dense(queries[:, columns], keys[:, seen], values[:, seen], mask, options)
                output.index_copy_(0, tokens, attended.flatten(0, 1))
        return output

    def _plan_rectangles(self, like: Tensor, window: int | None) -> list[_Rectangle]:
        piece = self._piece
        shapes = zip(piece.run_lengths.tolist(), piece.run_ends.tolist(), strict=True)
        runs_by_shape = defaultdict(list)
        for run, shape in enumerate(shapes):
            runs_by_shape[shape].append(run)

        rectangles = []
        for (n_queries, n_keys), runs in runs_by_shape.items():
            queries = self._run_starts[runs, None] + np.arange(n_queries)
            keys = piece.key_paths[piece.owners[runs], :n_keys]
            bands = _plan_bands(like, queries, n_keys, window)
            rectangles.append(_Rectangle(len(runs), _index_or_slice(like, queries), _index_or_slice(like, keys), bands))
        return rectangles

    def _plan_ragged(self, like: Tensor) -> tuple[Tensor, kernels.Ragged]:
        """List each run's keys one after another, so that a shared prefix appears once for every run that sees it."""
        piece = self._piece
        paths = piece.key_paths[piece.owners]
        n_keys = piece.run_ends
        runs = kernels.Ragged(
            query_starts=to_device_of(like, self._run_starts).int(),
            key_starts=to_device_of(like, np.concatenate([[0], n_keys.cumsum()])).int(),
            longest_query=int(piece.run_lengths.max()),
            longest_key=int(n_keys.max()),
        )
        return to_device_of(like, paths[paths >= 0]), runs


def _plan_bands(like: Tensor, queries: Ints, n_keys: int, window: int | None) -> list[_Band]:
    n_queries = queries.shape[1]
    n_bands = 1
    if like.is_cpu and not torch.is_grad_enabled():
        n_bands = min(math.ceil(n_queries / _CPU_QUERIES_PER_BAND), _MAX_BANDS)
    width = math.ceil(n_queries / n_bands)
    first_position = n_keys - n_queries
    bands = []
    for start in range(0, n_queries, width):
        stop = min(start + width, n_queries)
        positions = torch.arange(first_position + start, first_position + stop, device=like.device)
        mask = kernels.visible(positions, first_position + stop, window)
        bands.append(_Band(slice(start, stop), to_device_of(like, queries[:, start:stop].ravel()), mask))
    return bands


def _index_or_slice(like: Tensor, index: Ints) -> Tensor | slice:
    """Flatten an index. If it counts up by one it becomes a slice, which needs no copy."""
    flat = index.ravel()
    if (np.diff(flat) == 1).all():
        return slice(int(flat[0]), int(flat[-1]) + 1)
    return to_device_of(like, flat)


def _gather(tensor: Tensor, index: Tensor | slice, n_runs: int) -> Tensor:
    gathered = tensor[index] if isinstance(index, slice) else tensor.index_select(0, index)
    return gathered.unflatten(0, (n_runs, -1))

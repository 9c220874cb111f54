"""Attention over a tree of packed prompts. Each run of tokens sees the tokens on its own path back to the root."""

from collections import defaultdict
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention import kernels
from lab.hooks.attention.cache import KVCache
from lab.hooks.attention.kernels import AttentionOptions
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.sharing import PrefixTree


class _Rectangle(NamedTuple):
    """Runs that have the same numbers of queries and of keys, so that one SDPA call takes them without padding."""

    queries: Tensor
    """The packed token at each [run, query]."""
    keys: Tensor
    """The packed token at each [run, key]."""
    mask: Tensor


class Prefill:
    """The attention plan for one stage of a batch's prompts. It fills the cache, if there is one."""

    def __init__(self, tree: PrefixTree, cache: KVCache | None, use_flash: bool) -> None:
        self._tree = tree
        self._cache = cache
        self._use_flash = use_flash
        self._token_of_slot = cache.token_of_slot(tree.paths) if cache else None
        self._run_starts = np.concatenate([[0], tree.run_lengths.cumsum()])
        # The indices are built once, and serve every layer that has the same device and window.
        self._rectangles: dict[tuple[torch.device, int | None], list[_Rectangle]] = {}
        self._ragged: dict[torch.device, tuple[Tensor, kernels.Ragged]] = {}

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        if self._cache is not None and self._token_of_slot is not None:
            self._cache.fill(module, key, value, to_device_of(key, self._token_of_slot))
        if self._use_flash and kernels.flash_fits(query, value, options):
            return self._attend_with_flash(query, key, value, options)
        return self._attend_in_rectangles(query, key, value, options)

    def keys_of(self, module: nn.Module, key: Tensor, row: int, count: int) -> Tensor:
        return key[to_device_of(key, self._tree.paths[row, :count])]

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
        for queries, keys, mask in self._rectangles[layer_kind]:
            attended = kernels.dense(_gather(query, queries), _gather(key, keys), _gather(value, keys), mask, options)
            output.index_copy_(0, queries.flatten(), attended.flatten(0, 1))
        return output

    def _plan_rectangles(self, like: Tensor, window: int | None) -> list[_Rectangle]:
        tree = self._tree
        shapes = zip(tree.run_lengths.tolist(), tree.lengths[tree.owners].tolist(), strict=True)
        runs_by_shape = defaultdict(list)
        for run, shape in enumerate(shapes):
            runs_by_shape[shape].append(run)

        rectangles = []
        for (n_queries, n_keys), runs in runs_by_shape.items():
            queries = to_device_of(like, self._run_starts[runs, None] + np.arange(n_queries))
            keys = to_device_of(like, tree.paths[tree.owners[runs], :n_keys])
            query_positions = torch.arange(n_keys - n_queries, n_keys, device=like.device)
            rectangles.append(_Rectangle(queries, keys, kernels.visible(query_positions, n_keys, window)))
        return rectangles

    def _plan_ragged(self, like: Tensor) -> tuple[Tensor, kernels.Ragged]:
        """List each run's keys one after another, so that a shared prefix appears once for every run that sees it."""
        tree = self._tree
        paths = tree.paths[tree.owners]
        n_keys = tree.lengths[tree.owners]
        runs = kernels.Ragged(
            query_starts=to_device_of(like, self._run_starts).int(),
            key_starts=to_device_of(like, np.concatenate([[0], n_keys.cumsum()])).int(),
            longest_query=int(tree.run_lengths.max()),
            longest_key=int(n_keys.max()),
        )
        return to_device_of(like, paths[paths >= 0]), runs


def _gather(tensor: Tensor, index: Tensor) -> Tensor:
    """Compute `tensor[index]` through `index_select`."""
    return tensor.index_select(0, index.flatten()).unflatten(0, index.shape)

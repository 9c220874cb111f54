"""Attention over a tree of packed prompts: each run of tokens sees its own path back to the root."""

from collections import defaultdict

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention import kernels
from lab.hooks.attention.cache import Cache
from lab.hooks.attention.kernels import Options
from lab.hooks.engine.sharing import Tree
from lab.hooks.engine.stream_edits import to_device_of

_Rectangle = tuple[Tensor, Tensor, Tensor]


class Prefill:
    def __init__(self, tree: Tree, cache: Cache | None, use_flash: bool) -> None:
        self._tree = tree
        self._cache = cache
        self._use_flash = use_flash
        self._sources = cache.sources(tree.paths) if cache else None
        self._starts = np.concatenate([[0], tree.runs.cumsum()])
        self._rectangles: dict[tuple[torch.device, int | None], list[_Rectangle]] = {}
        self._ragged: dict[torch.device, tuple[Tensor, kernels.Ragged]] = {}

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        if self._cache is not None and self._sources is not None:
            self._cache.fill(module, key, value, to_device_of(key, self._sources))
        if self._use_flash and kernels.flash_fits(query, value, options):
            if query.device not in self._ragged:
                self._ragged[query.device] = self._plan_ragged(query)
            keys, runs = self._ragged[query.device]
            return kernels.flash(query.contiguous(), key[keys], value[keys], runs, options)
        plan = (query.device, options.window)
        if plan not in self._rectangles:
            self._rectangles[plan] = self._plan_rectangles(query, options.window)
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        query, key, value = query.contiguous(), key.contiguous(), value.contiguous()
        for queries, keys, mask in self._rectangles[plan]:
            attended = kernels.dense(_take(query, queries), _take(key, keys), _take(value, keys), mask, options)
            output.index_copy_(0, queries.flatten(), attended.flatten(0, 1))
        return output

    def keys_of(self, module: nn.Module, key: Tensor, row: int, count: int) -> Tensor:
        return key[to_device_of(key, self._tree.paths[row, :count])]

    def _plan_rectangles(self, like: Tensor, window: int | None) -> list[_Rectangle]:
        """Runs of the same shape go together, and none is padded."""
        tree, by_shape = self._tree, defaultdict(list)
        for index, shape in enumerate(zip(tree.runs.tolist(), tree.lengths[tree.owners].tolist(), strict=True)):
            by_shape[shape].append(index)
        return [
            (
                to_device_of(like, self._starts[members, None] + np.arange(run)),
                to_device_of(like, tree.paths[tree.owners[members], :length]),
                kernels.visible(torch.arange(length - run, length, device=like.device), length, window),
            )
            for (run, length), members in by_shape.items()
        ]

    def _plan_ragged(self, like: Tensor) -> tuple[Tensor, kernels.Ragged]:
        tree = self._tree
        paths, lengths = tree.paths[tree.owners], tree.lengths[tree.owners]
        key_starts = to_device_of(like, np.concatenate([[0], lengths.cumsum()])).int()
        runs = kernels.Ragged(
            to_device_of(like, self._starts).int(), key_starts, int(tree.runs.max()), int(lengths.max())
        )
        return to_device_of(like, paths[paths >= 0]), runs


def _take(tensor: Tensor, index: Tensor) -> Tensor:
    return tensor.index_select(0, index.flatten()).unflatten(0, index.shape)

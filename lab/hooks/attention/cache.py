"""Keys and values for decoding, and attention of one new token a row over them.

Each row has one stretch of slots. Rows of about the same length lie side by side with equal room, so that SDPA
reads them as one rectangle without a copy, and flash attention as ragged runs.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention import kernels
from lab.hooks.attention.kernels import Options
from lab.hooks.engine.rows import Ints
from lab.hooks.engine.stream_edits import to_device_of


class _Shelf(NamedTuple):
    rows: Ints
    start: int
    room: int


class Cache:
    def __init__(self, lengths: Ints, new_tokens: int) -> None:
        self.layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.shelves: list[_Shelf] = []
        self.starts = np.zeros_like(lengths)
        self.size = 0
        waiting = np.argsort(-lengths, kind="stable")
        while len(waiting):
            room = int(lengths[waiting[0]]) + new_tokens
            count = np.count_nonzero(lengths[waiting] + new_tokens >= 0.8 * room - 8)
            rows, waiting = waiting[:count], waiting[count:]
            self.shelves.append(_Shelf(rows, self.size, room))
            self.starts[rows] = self.size + room * np.arange(len(rows))
            self.size += room * len(rows)

    def sources(self, paths: Ints) -> Ints:
        """The packed token that fills each slot. Spare slots take the row's own first, never another row's NaN."""
        sources = np.concatenate([np.repeat(paths[shelf.rows, 0], shelf.room) for shelf in self.shelves])
        rows, positions = np.nonzero(paths >= 0)
        sources[self.starts[rows] + positions] = paths[rows, positions]
        return sources

    def fill(self, module: nn.Module, key: Tensor, value: Tensor, sources: Tensor) -> None:
        self.layers[module] = key.contiguous().index_select(0, sources), value.contiguous().index_select(0, sources)


class _View(NamedTuple):
    """The part of a shelf that one step reads."""

    shelf: _Shelf
    members: Tensor | None
    """The places on the shelf to copy out, once most of its rows have finished."""
    queries: Tensor
    mask: Tensor
    kept: Tensor
    targets: Tensor


class Step:
    """The attention plan for one new token of each live row."""

    def __init__(self, cache: Cache, live: Ints, positions: Ints, use_flash: bool) -> None:
        self._cache = cache
        self._live = live
        self._positions = positions
        self._use_flash = use_flash
        self._slots: dict[torch.device, Tensor] = {}
        self._views: dict[tuple[torch.device, int | None], list[_View]] = {}
        self._ragged: dict[torch.device, tuple[Tensor, kernels.Ragged]] = {}

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: Options) -> Tensor:
        device = query.device
        if device not in self._slots:
            self._slots[device] = to_device_of(query, self._cache.starts[self._live] + self._positions)
        keys, values = self._cache.layers[module]
        keys.index_copy_(0, self._slots[device], key)
        values.index_copy_(0, self._slots[device], value)
        output = query.new_empty(*query.shape[:2], value.shape[-1])
        if self._use_flash and kernels.flash_fits(query, value, options):
            if device not in self._ragged:
                self._ragged[device] = self._plan_ragged(query)
            order, runs = self._ragged[device]
            return output.index_copy_(0, order, kernels.flash(query[order].contiguous(), keys, values, runs, options))
        if (device, options.window) not in self._views:
            self._views[device, options.window] = self._plan_views(query, options.window)
        for view in self._views[device, options.window]:
            queries = query.index_select(0, view.queries)[:, None]
            attended = kernels.dense(queries, _read(keys, view), _read(values, view), view.mask, options)[:, 0]
            output.index_copy_(0, view.targets, attended if len(view.kept) == len(attended) else attended[view.kept])
        return output

    def keys_of(self, module: nn.Module, key: Tensor, row: int, count: int) -> Tensor:
        start = int(self._cache.starts[row])
        return self._cache.layers[module][0][start : start + count]

    def _plan_views(self, like: Tensor, window: int | None) -> list[_View]:
        token_of = np.full(len(self._cache.starts), -1)
        token_of[self._live] = np.arange(len(self._live))
        views = []
        for shelf in self._cache.shelves:
            tokens, members = token_of[shelf.rows], None
            alive = np.flatnonzero(tokens >= 0)
            if not len(alive):
                continue
            if 3 * len(alive) < len(tokens):
                tokens, members, alive = tokens[alive], to_device_of(like, alive), np.arange(len(alive))
            # A finished row that is still on the shelf borrows a live query, and its result is dropped.
            queries = np.where(tokens >= 0, tokens, tokens[alive[0]])
            positions = self._positions[queries]
            mask = kernels.visible(to_device_of(like, positions), int(positions.max()) + 1, window)[:, None, None]
            views.append(
                _View(
                    shelf,
                    members,
                    to_device_of(like, queries),
                    mask,
                    to_device_of(like, alive),
                    to_device_of(like, tokens[alive]),
                )
            )
        return views

    def _plan_ragged(self, like: Tensor) -> tuple[Tensor, kernels.Ragged]:
        order = np.argsort(self._cache.starts[self._live])
        starts, used = np.append(self._cache.starts[self._live[order]], self._cache.size), self._positions[order] + 1
        queries = to_device_of(like, np.arange(len(order) + 1)).int()
        return to_device_of(like, order), kernels.Ragged(
            queries, to_device_of(like, starts).int(), 1, int(used.max()), to_device_of(like, used).int()
        )


def _read(slots: Tensor, view: _View) -> Tensor:
    rows, start, room = view.shelf
    shelf = slots[start : start + len(rows) * room].unflatten(0, (len(rows), room))[:, : view.mask.shape[-1]]
    return shelf if view.members is None else shelf[view.members]

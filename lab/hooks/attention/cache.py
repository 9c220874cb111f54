"""The keys and values that decoding keeps, and the attention of each row's newest token over them.

Each row has one stretch of slots, with one slot for each of its tokens. Rows of about the same length form a bucket,
in which they lie side by side with equal room. So SDPA can read a bucket as one rectangle without a copy, and flash
attention can read the whole cache as ragged runs.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention import kernels
from lab.hooks.attention.kernels import AttentionOptions
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Ints

# A row joins a bucket if it fills this share of its room. Emptier rows waste work, and more buckets take more calls.
_MIN_FILL = 0.8
# A row may fall this many slots short of that share, so that short rows are not split over many buckets.
_SPARE_SLOTS = 8
# Once a bucket holds more than this many rows for each live one, its live rows are copied out and read alone.
_MAX_ROWS_PER_LIVE_ROW = 3
# A processor reads fastest from an address that is a multiple of this many bytes.
_CACHE_LINE = 64


class _Bucket(NamedTuple):
    rows: Ints
    first_slot: int
    slots_per_row: int


class KVCache:
    """Holds each attention module's keys and values as [slots, heads, head size]."""

    def __init__(self, lengths: Ints, new_tokens: int) -> None:
        self.layers: dict[nn.Module, tuple[Tensor, Tensor]] = {}
        self.buckets: list[_Bucket] = []
        self.first_slots = np.zeros_like(lengths)
        """The slot of each row's first token."""
        self.n_slots = 0
        waiting = np.argsort(-lengths, kind="stable")
        while len(waiting):
            slots_needed = lengths[waiting] + new_tokens
            slots_per_row = int(slots_needed[0])
            n_rows = np.count_nonzero(slots_needed >= _MIN_FILL * slots_per_row - _SPARE_SLOTS)
            self._add_bucket(waiting[:n_rows], slots_per_row)
            waiting = waiting[n_rows:]

    def slots_and_keys(self, key_paths: Ints) -> tuple[Ints, Ints]:
        """Pair the slots of the rows that end in a piece with the keys that fill them. See `Piece.key_paths`."""
        # Spare slots hold the row's own first token, so that another row's NaN can never reach it.
        keys = np.concatenate([np.repeat(key_paths[bucket.rows, 0], bucket.slots_per_row) for bucket in self.buckets])
        rows, positions = np.nonzero(key_paths >= 0)
        keys[self.first_slots[rows] + positions] = key_paths[rows, positions]
        slots = np.flatnonzero(keys >= 0)
        return slots, keys[slots]

    def fill(self, module: nn.Module, key: Tensor, value: Tensor, slots: Ints, keys: Ints) -> None:
        """Copy some of one layer's packed keys and values into these slots."""
        if module not in self.layers:
            self.layers[module] = (self._new_slots(key), self._new_slots(value))
        slot_index = to_device_of(key, slots)
        key_index = to_device_of(key, keys)
        for stored, packed in zip(self.layers[module], (key, value), strict=True):
            stored.index_copy_(0, slot_index, packed.contiguous().index_select(0, key_index))

    def _new_slots(self, like: Tensor) -> Tensor:
        shape = (self.n_slots, *like.shape[1:])
        if not like.is_cpu:
            return like.new_empty(shape)
        # NumPy asks Linux for huge pages, and torch does not. A large cache then takes far fewer page faults.
        n_bytes = math.prod(shape) * like.itemsize
        memory = torch.from_numpy(np.empty(n_bytes + _CACHE_LINE, np.uint8))
        start = -memory.data_ptr() % _CACHE_LINE
        return memory[start : start + n_bytes].view(like.dtype).view(shape)

    def _add_bucket(self, rows: Ints, slots_per_row: int) -> None:
        self.buckets.append(_Bucket(rows, self.n_slots, slots_per_row))
        self.first_slots[rows] = self.n_slots + slots_per_row * np.arange(len(rows))
        self.n_slots += slots_per_row * len(rows)


class _BucketView(NamedTuple):
    """The rows of a bucket that one decoding step reads."""

    bucket: _Bucket
    copied_rows: Tensor | None
    """Which of the bucket's rows are copied out, once most have finished. With None, all are read where they lie."""
    queries: Tensor
    """For each row that is read, the token of this step whose query it uses."""
    mask: Tensor
    live_rows: Tensor
    """Which of the rows that are read are still live. The results of the others are dropped."""
    live_tokens: Tensor
    """The token of this step that belongs to each of those live rows."""


class DecodeStep:
    """The attention plan for one new token of each live row."""

    def __init__(self, cache: KVCache, live: Ints, positions: Ints, use_flash: bool) -> None:
        self._cache = cache
        self._live = live
        self._positions = positions
        self._use_flash = use_flash
        # The indices are built once, and serve every layer that has the same device and window.
        self._new_slots: dict[torch.device, Tensor] = {}
        self._views: dict[tuple[torch.device, int | None], list[_BucketView]] = {}
        self._ragged: dict[torch.device, tuple[Tensor, kernels.Ragged]] = {}

    def attend(self, module: nn.Module, query: Tensor, key: Tensor, value: Tensor, options: AttentionOptions) -> Tensor:
        device = query.device
        if device not in self._new_slots:
            self._new_slots[device] = to_device_of(query, self._cache.first_slots[self._live] + self._positions)
        keys, values = self._cache.layers[module]
        keys.index_copy_(0, self._new_slots[device], key)
        values.index_copy_(0, self._new_slots[device], value)
        output = query.new_empty(*query.shape[:2], value.shape[-1])

        if self._use_flash and kernels.flash_fits(query, value, options):
            if device not in self._ragged:
                self._ragged[device] = self._plan_ragged(query)
            slot_order, runs = self._ragged[device]
            attended = kernels.flash(query[slot_order].contiguous(), keys, values, runs, options)
            return output.index_copy_(0, slot_order, attended)

        if (device, options.window) not in self._views:
            self._views[device, options.window] = self._plan_views(query, options.window)
        for view in self._views[device, options.window]:
            queries = query.index_select(0, view.queries)[:, None]
            attended = kernels.dense(queries, _read(keys, view), _read(values, view), view.mask, options)[:, 0]
            if len(view.live_rows) < len(attended):
                attended = attended[view.live_rows]
            output.index_copy_(0, view.live_tokens, attended)
        return output

    def keys_of(self, module: nn.Module, key: Tensor, row: int, count: int) -> Tensor:
        keys, _ = self._cache.layers[module]
        first_slot = int(self._cache.first_slots[row])
        return keys[first_slot : first_slot + count]

    def _plan_views(self, like: Tensor, window: int | None) -> list[_BucketView]:
        token_of_row = np.full(len(self._cache.first_slots), -1)
        token_of_row[self._live] = np.arange(len(self._live))
        views = []
        for bucket in self._cache.buckets:
            tokens = token_of_row[bucket.rows]
            live_rows = np.flatnonzero(tokens >= 0)
            if not len(live_rows):
                continue
            copied_rows = None
            if len(tokens) > _MAX_ROWS_PER_LIVE_ROW * len(live_rows):
                copied_rows = to_device_of(like, live_rows)
                tokens = tokens[live_rows]
                live_rows = np.arange(len(live_rows))
            # A finished row that is still read borrows the query of a live one.
            queries = np.where(tokens >= 0, tokens, tokens[live_rows[0]])
            positions = self._positions[queries]
            mask = kernels.visible(to_device_of(like, positions), int(positions.max()) + 1, window)
            view = _BucketView(
                bucket,
                copied_rows,
                queries=to_device_of(like, queries),
                mask=mask[:, None, None],
                live_rows=to_device_of(like, live_rows),
                live_tokens=to_device_of(like, tokens[live_rows]),
            )
            views.append(view)
        return views

    def _plan_ragged(self, like: Tensor) -> tuple[Tensor, kernels.Ragged]:
        """Sort the live rows by their slots, because the kernel wants the runs of keys in ascending order."""
        first_slots = self._cache.first_slots[self._live]
        slot_order = np.argsort(first_slots)
        n_keys = self._positions[slot_order] + 1
        runs = kernels.Ragged(
            query_starts=to_device_of(like, np.arange(len(slot_order) + 1)).int(),
            key_starts=to_device_of(like, np.append(first_slots[slot_order], self._cache.n_slots)).int(),
            longest_query=1,
            longest_key=int(n_keys.max()),
            keys_used=to_device_of(like, n_keys).int(),
        )
        return to_device_of(like, slot_order), runs


def _read(slots: Tensor, view: _BucketView) -> Tensor:
    """Give the keys or values of a view as [rows, keys, heads, head size]."""
    rows, first_slot, slots_per_row = view.bucket
    bucket_slots = slots[first_slot : first_slot + len(rows) * slots_per_row]
    n_keys = view.mask.shape[-1]
    by_row = bucket_slots.unflatten(0, (len(rows), slots_per_row))[:, :n_keys]
    return by_row if view.copied_rows is None else by_row[view.copied_rows]

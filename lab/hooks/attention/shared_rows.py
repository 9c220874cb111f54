"""Lets the rows of the padded path share a block, if they have equal tokens and no edit has told them apart yet.

While the prompts run, each block gets only one row of every such group. Its output and its part of the cache are then
copied to the others. Rows cannot share a prefix here, because a recurrent layer keeps no state for each token.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from transformers import Cache

from lab.hooks.engine.batch import Batch
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Ints, Layout
from lab.hooks.introspection.observation import first_output, with_first_output

# These arguments of a block start with an axis of rows, if they have at least so many axes. A model that passes
# anything else for each row fails the parity check, and its rows then share nothing.
_MIN_AXES_BY_ARGUMENT = {"hidden_states": 3, "position_embeddings": 3, "attention_mask": 2, "position_ids": 2}


class _Groups(NamedTuple):
    """The rows that compute the same in one block."""

    first_rows: Ints
    """The one row of each group that runs."""
    group_of_row: Ints


@contextmanager
def sharing_rows(batch: Batch) -> Iterator[None]:
    """Share blocks in the batch's first pass. Enter this before the batch's own hooks, which expect every row."""
    groups_by_block = {} if torch.is_grad_enabled() else _groups_by_block(batch)
    with ExitStack() as hooks:
        for layer, groups in groups_by_block.items():
            block = batch.anatomy.blocks[layer]
            shared = _SharedBlock(batch, layer, groups)
            hooks.enter_context(block.register_forward_pre_hook(shared.select_rows, with_kwargs=True))
            hooks.enter_context(block.register_forward_hook(shared.copy_to_all_rows, with_kwargs=True))
        yield


def _groups_by_block(batch: Batch) -> dict[int, _Groups]:
    """Group the rows in each block that has two equal rows, and nothing to edit or read inside it."""
    marks_by_block = batch.marks_by_block(batch.anatomy.n_layers)
    groups = _group(np.column_stack([batch.kinds, batch.lengths, batch.ids]))
    groups_by_block = {}
    for block in range(batch.anatomy.n_layers):
        if block in marks_by_block:
            prompt_marks = [marks[:, : batch.ids.shape[1]] for marks in marks_by_block[block]]
            groups = _group(np.column_stack([groups.group_of_row, *prompt_marks]))
        if len(groups.first_rows) == len(batch.rows):
            break
        if block not in batch.blocks_visited_inside:
            groups_by_block[block] = groups
    return groups_by_block


def _group(descriptions: Ints) -> _Groups:
    _, first_rows, group_of_row = np.unique(descriptions, axis=0, return_index=True, return_inverse=True)
    return _Groups(first_rows, group_of_row.ravel())


class _SharedBlock:
    """The two hooks around one block."""

    def __init__(self, batch: Batch, layer: int, groups: _Groups) -> None:
        self._batch = batch
        self._layer = layer
        self._groups = groups
        self._is_first_pass = True
        self._whole_layout: Layout

    def select_rows(self, _block: nn.Module, args: Any, kwargs: Any) -> Any:
        if not self._is_first_pass:
            return None
        layout = self._whole_layout = self._batch.layout
        by_row = np.arange(len(layout.rows)).reshape(len(self._batch.rows), -1)
        tokens = by_row[self._groups.first_rows].ravel()
        # Weight edits inside the block look up each token's row here.
        self._batch.layout = Layout(layout.rows[tokens], layout.positions[tokens])

        select = partial(self._select, _MIN_AXES_BY_ARGUMENT["hidden_states"])
        selected_kwargs = {
            name: self._select(min_axes, kwargs[name])
            for name, min_axes in _MIN_AXES_BY_ARGUMENT.items()
            if name in kwargs
        }
        return (*map(select, args[:1]), *args[1:]), kwargs | selected_kwargs

    def copy_to_all_rows(self, _block: nn.Module, args: Any, kwargs: Any, output: Any) -> Any:
        if not self._is_first_pass:
            return None
        self._is_first_pass = False
        self._batch.layout = self._whole_layout
        hidden = first_output(output)
        group_of_row = to_device_of(hidden, self._groups.group_of_row)
        for argument in (*args, *kwargs.values()):
            if isinstance(argument, Cache) and self._layer < len(argument.layers):
                cache_layer: Any = argument.layers[self._layer]
                cache_layer.reorder_cache(group_of_row)
        return with_first_output(output, hidden.index_select(0, group_of_row))

    def _select(self, min_axes: int, value: Any) -> Any:
        if isinstance(value, tuple):
            return tuple(self._select(min_axes, part) for part in value)
        if isinstance(value, Tensor) and value.ndim >= min_axes and len(value) == len(self._batch.rows):
            return value.index_select(0, to_device_of(value, self._groups.first_rows))
        return value

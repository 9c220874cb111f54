"""The arithmetic of the edits of activations.

Effects of one kind are stacked in a table, so that a few operations apply them all, however many the rows have.
"""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Addition, Clamping, Effect, Ints, Replacement, StreamChange

_NOT_IN_TABLE = -1


class EffectTable(ABC):
    """Holds some of a round's effects, on the device of the activations. A mark is a change's number, from 1."""

    def __init__(self, changes: Sequence[StreamChange], effect_by_mark: dict[int, Any], like: Tensor) -> None:
        self._entry_of_mark = np.full(len(changes) + 1, _NOT_IN_TABLE)
        self._entry_of_mark[list(effect_by_mark)] = np.arange(len(effect_by_mark))
        self._stack([changes[mark - 1] for mark in effect_by_mark], list(effect_by_mark.values()), like)

    def apply(self, hidden: Tensor, marks: Ints, positions: Ints) -> None:
        """Edit [tokens, width] in place, given each token's mark and position."""
        entries = self._entry_of_mark[marks]
        tokens = np.flatnonzero(entries != _NOT_IN_TABLE)
        if len(tokens):
            self._edit(hidden, to_device_of(hidden, tokens), entries[tokens], positions[tokens])

    @abstractmethod
    def _stack(self, changes: list[StreamChange], effects: list[Any], like: Tensor) -> None:
        """Store the effects, each as one entry of the table."""

    @abstractmethod
    def _edit(self, hidden: Tensor, tokens: Tensor, entries: Ints, positions: Ints) -> None:
        """Give each of these tokens the effect of its entry, in place."""


class _Additions(EffectTable):
    def _stack(self, changes: list[StreamChange], effects: list[Addition], like: Tensor) -> None:
        self._vectors = _moved_to(like, torch.stack([effect.vector for effect in effects]))

    def _edit(self, hidden: Tensor, tokens: Tensor, entries: Ints, positions: Ints) -> None:
        hidden.index_add_(0, tokens, _look_up(self._vectors, entries).to(hidden.dtype))


class _Clampings(EffectTable):
    def _stack(self, changes: list[StreamChange], effects: list[Clamping], like: Tensor) -> None:
        self._unit_vectors = torch.stack([effect.unit_vectors for effect in effects]).to(like.device)
        self._values = torch.stack([effect.value for effect in effects]).to(like.device)

    def _edit(self, hidden: Tensor, tokens: Tensor, entries: Ints, positions: Ints) -> None:
        unit_vectors = _look_up(self._unit_vectors, entries)
        parts = hidden.index_select(0, tokens).float().view(unit_vectors.shape)
        components = (parts * unit_vectors).sum(dim=-1, keepdim=True)
        shortfalls = _look_up(self._values, entries)[:, None, None] - components
        hidden.index_copy_(0, tokens, parts.addcmul(shortfalls, unit_vectors).flatten(1).to(hidden.dtype))


class _Replacements(EffectTable):
    def _stack(self, changes: list[StreamChange], effects: list[Replacement], like: Tensor) -> None:
        self._values = _moved_to(like, torch.cat([effect.values for effect in effects]))
        self._is_replaced = torch.stack([effect.is_replaced for effect in effects]).to(like.device)
        counts = np.array([len(effect.values) for effect in effects])
        self._first_values = counts.cumsum() - counts

        listed = {entry: np.array(change.where) for entry, change in enumerate(changes) if counts[entry] > 1}
        # A change with one value may act at any later position too. Those all read the spare last column.
        n_columns = max((positions.max() for positions in listed.values()), default=0) + 2
        self._offsets = np.zeros((len(effects), n_columns), np.int64)
        """Which of an entry's values belongs to each [entry, position]."""
        for entry, positions in listed.items():
            self._offsets[entry, positions] = np.arange(len(positions))

    def _edit(self, hidden: Tensor, tokens: Tensor, entries: Ints, positions: Ints) -> None:
        columns = positions.clip(max=self._offsets.shape[1] - 1)
        values = _look_up(self._values, self._first_values[entries] + self._offsets[entries, columns])
        edited = torch.where(_look_up(self._is_replaced, entries), values, hidden.index_select(0, tokens))
        hidden.index_copy_(0, tokens, edited.to(hidden.dtype))


class _Function(EffectTable):
    """Holds a single function, because functions cannot be stacked."""

    def _stack(self, changes: list[StreamChange], effects: list[Any], like: Tensor) -> None:
        (self._function,) = effects

    def _edit(self, hidden: Tensor, tokens: Tensor, entries: Ints, positions: Ints) -> None:
        hidden.index_copy_(0, tokens, self._function(hidden.index_select(0, tokens)).to(hidden))


def effect_tables(changes: Sequence[StreamChange], like: Tensor) -> list[EffectTable]:
    """Make the changes' effects, and sort them into as few tables as can hold them."""
    effects_by_table: dict[tuple[type[EffectTable], Hashable], dict[int, Effect]] = defaultdict(dict)
    for mark, change in enumerate(changes, start=1):
        effect = change.effect()
        effects_by_table[_table_for(effect, mark)][mark] = effect
    return [kind(changes, effect_by_mark, like) for (kind, _), effect_by_mark in effects_by_table.items()]


def _table_for(effect: Effect, mark: int) -> tuple[type[EffectTable], Hashable]:
    """Give the kind of table for an effect, and what it must have in common with the others in that table."""
    match effect:
        case Addition():
            return _Additions, None
        case Clamping():
            return _Clampings, effect.unit_vectors.shape
        case Replacement():
            return _Replacements, None
    return _Function, mark


def _moved_to(like: Tensor, table: Tensor) -> Tensor:
    # A learned vector's gradient is a sum over all tokens, which half precision would round badly.
    return table.to(like.device, torch.float32 if table.requires_grad else like.dtype)


def _look_up(table: Tensor, entries: Ints) -> Tensor:
    return table.index_select(0, to_device_of(table, entries))

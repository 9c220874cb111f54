"""Applies a batch's activation edits, each to its own rows and positions."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from lab.hooks.engine.rows import Layout, Point, Row, StreamChange


class EditRound:
    """At most one change for each row, all at one point. A row with two there takes part in two rounds."""

    def __init__(self, changes: dict[int, StreamChange], n_rows: int, length: int) -> None:
        numbers: dict[Hashable, int] = {}
        self._changes: list[StreamChange] = []
        # The spare last column is what padding, at position -1, reads.
        self.marks = np.zeros((n_rows, length + 1), np.int32)
        """[row, position] to the number of the change that acts there, from 1."""
        for row, change in changes.items():
            if change.key not in numbers:
                self._changes.append(change)
                numbers[change.key] = len(self._changes)
            where = change.where if isinstance(change.where, slice) else [p for p in change.where if p < length]
            self.marks[row, where] = numbers[change.key]
        self.marks[:, -1] = 0
        self._adds = np.array([False, *(change.addend is not None for change in self._changes)])
        self._addends: Tensor | None = None

    def apply(self, hidden: Tensor, layout: Layout) -> Tensor:
        marks = self.marks[layout.rows, layout.positions]
        adds = self._adds[marks]
        if adds.any():
            tokens = np.flatnonzero(adds)
            addends = self._addend_table(hidden)[to_device_of(hidden, marks[tokens] - 1)]
            hidden = hidden.index_add(0, to_device_of(hidden, tokens), addends.to(hidden.dtype))
        numbers = np.unique(marks[(marks > 0) & ~adds]).tolist()
        hidden = hidden.clone() if numbers else hidden
        for number in numbers:
            tokens = np.flatnonzero(marks == number)
            transform, index = self._changes[number - 1].transform, to_device_of(hidden, tokens)
            assert transform is not None
            hidden[index] = transform(hidden[index], layout.positions[tokens]).to(hidden)
        return hidden

    def _addend_table(self, hidden: Tensor) -> Tensor:
        if self._addends is None:
            unused = torch.zeros(hidden.shape[-1])
            table = torch.stack([change.addend() if change.addend else unused for change in self._changes])
            # A learned vector's gradient is a sum over all tokens, which half precision would round badly.
            self._addends = table.to(hidden.device, torch.float32 if table.requires_grad else hidden.dtype)
        return self._addends


def edit_rounds(rows: Sequence[Row], length: int) -> dict[Point, list[EditRound]]:
    """Each point's rounds, in the order in which each row lists its edits."""
    grouped: dict[tuple[Point, int], dict[int, StreamChange]] = defaultdict(dict)
    for index, row in enumerate(rows):
        seen: Counter[Point] = Counter()
        for change in row.stream:
            grouped[change.point, seen[change.point]][index] = change
            seen[change.point] += 1
    rounds: dict[Point, list[EditRound]] = {}
    for (point, _), changes in sorted(grouped.items(), key=lambda item: item[0]):
        rounds.setdefault(point, []).append(EditRound(changes, len(rows), length))
    return rounds


def to_device_of(tensor: Tensor, index: NDArray[np.integer]) -> Tensor:
    """An index on the tensor's own device, which may differ from block to block."""
    return torch.from_numpy(index).to(tensor.device, torch.int64, non_blocking=True)

"""Applies a batch's activation edits, each to its own rows and positions."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
import torch
from torch import Tensor

from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Layout, Point, Row, StreamChange


class EditRound:
    """Holds at most one change for each row, all at one point. A row with two changes there is in two rounds."""

    def __init__(self, change_by_row: dict[int, StreamChange], n_rows: int, length: int) -> None:
        self._changes: list[StreamChange] = []
        # Padding has position -1, so it reads the spare last column, which stays 0.
        self.marks = np.zeros((n_rows, length + 1), np.int32)
        """The number of the change that acts at each [row, position], counted from 1. With 0, none acts."""
        mark_by_key: dict[Hashable, int] = {}
        for row, change in change_by_row.items():
            if change.key not in mark_by_key:
                self._changes.append(change)
                mark_by_key[change.key] = len(self._changes)
            positions = change.where
            if not isinstance(positions, slice):
                positions = [position for position in positions if position < length]
            self.marks[row, positions] = mark_by_key[change.key]
        self.marks[:, -1] = 0
        self._mark_is_addition = np.array([False, *(change.addend is not None for change in self._changes)])
        self._addends: Tensor | None = None

    def apply(self, hidden: Tensor, layout: Layout) -> Tensor:
        """Return [tokens, width] with the changes applied. The input is left as it is."""
        marks = self.marks[layout.rows, layout.positions]
        is_addition = self._mark_is_addition[marks]
        if is_addition.any():
            # One call adds every vector, however many different ones the rows have.
            tokens = np.flatnonzero(is_addition)
            addends = self._addend_table(hidden)[to_device_of(hidden, marks[tokens] - 1)]
            hidden = hidden.index_add(0, to_device_of(hidden, tokens), addends.to(hidden.dtype))

        transform_marks = np.unique(marks[(marks > 0) & ~is_addition]).tolist()
        if transform_marks:
            hidden = hidden.clone()
        for mark in transform_marks:
            transform = self._changes[mark - 1].transform
            assert transform is not None
            tokens = np.flatnonzero(marks == mark)
            index = to_device_of(hidden, tokens)
            hidden[index] = transform(hidden[index], layout.positions[tokens]).to(hidden)
        return hidden

    def _addend_table(self, hidden: Tensor) -> Tensor:
        """Stack the changes' vectors as [changes, width], with zeros for a change that is no addition."""
        if self._addends is None:
            zeros = torch.zeros(hidden.shape[-1])
            table = torch.stack([change.addend() if change.addend else zeros for change in self._changes])
            # A learned vector's gradient is a sum over all tokens, which half precision would round badly.
            self._addends = table.to(hidden.device, torch.float32 if table.requires_grad else hidden.dtype)
        return self._addends


def edit_rounds(rows: Sequence[Row], length: int) -> dict[Point, list[EditRound]]:
    """Sort the rows' changes into rounds. Round n at a point holds each row's n-th change at that point."""
    changes: dict[tuple[Point, int], dict[int, StreamChange]] = defaultdict(dict)
    for index, row in enumerate(rows):
        n_earlier: Counter[Point] = Counter()
        for change in row.stream:
            changes[change.point, n_earlier[change.point]][index] = change
            n_earlier[change.point] += 1
    rounds: dict[Point, list[EditRound]] = {}
    for point, round_number in sorted(changes):
        rounds.setdefault(point, []).append(EditRound(changes[point, round_number], len(rows), length))
    return rounds

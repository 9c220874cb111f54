"""Applies a batch's activation edits, each to its own rows and positions."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence

import numpy as np
from torch import Tensor

from lab.hooks.engine.edits.effects import EffectTable, effect_tables
from lab.hooks.engine.rows import Layout, Point, Row, StreamChange


class EditRound:
    """Holds at most one change for each row, all at one point. A row with two changes there is in two rounds."""

    def __init__(self, change_by_row: dict[int, StreamChange], n_rows: int, length: int) -> None:
        self._changes: list[StreamChange] = []
        # Padding has position -1, so it reads the spare last column, which stays 0.
        self.marks = np.zeros((n_rows, length + 1), np.int64)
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
        self._tables: list[EffectTable] | None = None

    def apply(self, hidden: Tensor, layout: Layout) -> Tensor:
        """Return [tokens, width] with the changes applied. The input is left as it is."""
        marks = self.marks[layout.rows, layout.positions]
        if not marks.any():
            return hidden
        if self._tables is None:
            self._tables = effect_tables(self._changes, hidden)
        hidden = hidden.clone()
        for table in self._tables:
            table.apply(hidden, marks, layout.positions)
        return hidden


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

"""Which tokens of a batch are the same computation.

Two rows share a token while they agree on every id and every edit up to and including it. Edits enter block by
block, so the batch starts as a prefix tree of its ids, and each edit splits the branches that it tells apart.
"""

from dataclasses import dataclass

import numpy as np

from lab.hooks.engine.rows import Ints, Layout


@dataclass(frozen=True)
class Tree:
    layout: Layout
    paths: Ints
    """[row, position] to token, and -1 past a row's end."""
    lengths: Ints
    owners: Ints
    """The rows that add tokens, in packing order. Each adds one run, which ends where the row ends."""
    runs: Ints
    """The length of each owner's run."""

    @classmethod
    def of(cls, symbols: Ints, lengths: Ints) -> "Tree":
        """The prefix tree of rows of non-negative symbols."""
        columns = np.arange(symbols.shape[1])
        inside = columns < lengths[:, None]
        # Sorted as big-endian bytes, a row follows the row with which it shares most.
        keys = np.where(inside, symbols + 1, 0).astype(">i8")
        order = np.argsort(keys.view(f"V{keys.shape[1] * 8}").ravel(), kind="stable")
        keys, inside = keys[order], inside[order]
        new = inside.copy()
        new[1:] &= np.logical_or.accumulate(keys[1:] != keys[:-1], axis=1)
        numbered = np.where(new, new.cumsum().reshape(new.shape) - 1, -1)
        paths = np.empty_like(numbered)
        paths[order] = np.where(inside, np.maximum.accumulate(numbered, axis=0), -1)
        sorted_rows, positions = np.nonzero(new)
        runs = new.sum(axis=1)
        return cls(Layout(order[sorted_rows], positions, paths), paths, lengths, order[runs > 0], runs[runs > 0])

    def split(self, marks: np.ndarray) -> "Tree":
        """The tree in which tokens with different marks, and all that follow them, are no longer shared."""
        marks = marks[:, : self.paths.shape[1]]
        return Tree.of(self.paths * (int(marks.max()) + 1) + marks, self.lengths)

    def sources(self, earlier: "Tree") -> Ints:
        """For each token, the one in an earlier tree that it was split from."""
        return earlier.paths[self.layout.rows, self.layout.positions]

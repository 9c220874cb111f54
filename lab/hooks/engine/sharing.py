"""Finds the tokens of a batch that are the same computation.

Two rows share a token while they agree on every id and every edit up to and including it. Edits enter block by
block, so the batch starts as a prefix tree of its ids, and each edit splits the branches that it tells apart.

The rows `A B C` and `A B D` are packed as the four tokens `A B C D`. Their paths are [0, 1, 2] and [0, 1, 3]. The
first row adds a run of three tokens, and the second adds a run of one.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from lab.hooks.engine.rows import Ints, Layout


@dataclass(frozen=True)
class PrefixTree:
    """The distinct tokens of a batch, in the order in which they are packed."""

    layout: Layout
    paths: Ints
    """The packed token at each [row, position], and -1 past a row's end."""
    lengths: Ints
    """The length of each row."""
    owners: Ints
    """The rows that add tokens, in packing order. Each adds one run, which ends where the row ends."""
    run_lengths: Ints
    """The length of each owner's run."""

    @classmethod
    def of(cls, symbols: Ints, lengths: Ints) -> "PrefixTree":
        """Build the tree of non-negative `symbols` [rows, positions]. Rows share their common start."""
        in_row = np.arange(symbols.shape[1]) < lengths[:, None]
        # As big-endian bytes, whole rows sort like words. So each row follows the row with which it shares most.
        words = np.where(in_row, symbols + 1, 0).astype(">i8")
        row_as_bytes = f"V{words.shape[1] * words.itemsize}"
        order = np.argsort(words.view(row_as_bytes).ravel(), kind="stable")
        words = words[order]
        in_row = in_row[order]

        # A row's tokens are new from the first position at which it differs from the row above.
        is_new = in_row.copy()
        is_new[1:] &= np.logical_or.accumulate(words[1:] != words[:-1], axis=1)
        token_numbers = np.where(is_new, is_new.cumsum().reshape(is_new.shape) - 1, -1)
        # A shared token takes its number from the nearest row above in which it was new.
        paths = np.empty_like(token_numbers)
        paths[order] = np.where(in_row, np.maximum.accumulate(token_numbers, axis=0), -1)

        sorted_rows, positions = np.nonzero(is_new)
        layout = Layout(order[sorted_rows], positions, paths)
        run_lengths = is_new.sum(axis=1)
        adds_tokens = run_lengths > 0
        return cls(layout, paths, lengths, owners=order[adds_tokens], run_lengths=run_lengths[adds_tokens])

    @property
    def n_tokens(self) -> int:
        return len(self.layout.rows)

    def split(self, marks_by_round: Sequence[np.ndarray]) -> "PrefixTree":
        """Give the tree in which tokens with different `EditRound.marks`, and all that follow them, are not shared."""
        tree = self
        for all_marks in marks_by_round:
            marks = all_marks[:, : tree.paths.shape[1]]
            # Each pair of a token and a mark gets a symbol of its own.
            symbols = tree.paths * (int(marks.max()) + 1) + marks
            tree = PrefixTree.of(symbols, tree.lengths)
        return tree

    def sources(self, earlier: "PrefixTree") -> Ints:
        """Give, for each token, the token of an earlier tree from which it was split."""
        return earlier.paths[self.layout.rows, self.layout.positions]

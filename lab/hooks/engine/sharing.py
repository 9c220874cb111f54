"""Finds the tokens of a batch that are the same computation.

Two rows share a token while they agree on every id and every edit up to and including it. Edits enter block by
block, so the batch starts as a prefix tree of its ids, and each edit splits the branches that it tells apart.

The rows `A B C` and `A B D` are packed as the four tokens `A B C D`. Their paths are [0, 1, 2] and [0, 1, 3]. The
first row adds a run of three tokens, and the second adds a run of one.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from lab.hooks.engine.rows import Ints, Layout


@dataclass(frozen=True)
class Piece:
    """Neighbouring runs of a tree, which go through the model in one pass.

    Its keys are those of the prefix that its first run shares with earlier pieces, and then those of its own tokens.
    """

    tokens: slice
    """Its tokens among those of the tree."""
    layout: Layout
    key_paths: Ints
    """The key at each [row, position] of the rows that end in this piece, and -1 elsewhere."""
    owners: Ints
    run_lengths: Ints
    run_ends: Ints
    """The position after each run's last token, which is the number of keys that the run sees."""
    keys_for_next: Ints
    """The keys that the next piece starts with."""

    def select(self, tree_tokens: Ints) -> Ints:
        """Keep those of the tree's tokens that lie in this piece, and number them from the piece's start."""
        in_piece = (tree_tokens >= self.tokens.start) & (tree_tokens < self.tokens.stop)
        return tree_tokens[in_piece] - self.tokens.start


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

    def pieces(self, n_pieces: int) -> list[Piece]:
        """Cut the tree between runs, into at most this many pieces of about equal size."""
        run_stops = self.run_lengths.cumsum()
        even_stops = np.arange(1, n_pieces + 1) * self.n_tokens // n_pieces
        cuts = np.unique(np.searchsorted(run_stops, even_stops) + 1).tolist()
        return [self._piece(first_run, stop_run) for first_run, stop_run in pairwise([0, *cuts])]

    def _piece(self, first_run: int, stop_run: int) -> Piece:
        owners = self.owners[first_run:stop_run]
        run_lengths = self.run_lengths[first_run:stop_run]
        start = int(self.run_lengths[:first_run].sum())
        stop = start + int(run_lengths.sum())
        tokens = slice(start, stop)
        token_paths = np.where((self.paths >= start) & (self.paths < stop), self.paths - start, -1)
        layout = Layout(self.layout.rows[tokens], self.layout.positions[tokens], token_paths)

        # The rows are sorted, so no later run shares more with earlier pieces than the first run does.
        n_earlier_keys = self.layout.positions[start]
        positions = np.arange(self.paths.shape[1])
        keys = np.where(token_paths >= 0, token_paths + n_earlier_keys, positions)
        ends_here = token_paths[np.arange(len(self.lengths)), self.lengths - 1] >= 0
        key_paths = np.where(ends_here[:, None] & (self.paths >= 0), keys, -1)
        n_keys_for_next = self.layout.positions[stop] if stop < self.n_tokens else 0
        keys_for_next = key_paths[owners[-1], :n_keys_for_next]
        return Piece(tokens, layout, key_paths, owners, run_lengths, self.lengths[owners], keys_for_next)

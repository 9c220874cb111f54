"""The state of a batch's replies, and the choice of each next token."""

import math
from collections.abc import Collection, Sequence

import numpy as np
from torch import Tensor

from lab.hooks.engine.indexing import floats_on_device_of, to_device_of
from lab.hooks.engine.rows import Ints, Row
from lab.hooks.engine.sampling import sample, truncate
from lab.seeds import seeded_rng

# This is already greedy. With a lower temperature, the scaled logits could overflow float32.
_MIN_TEMPERATURE = 1e-20
# Sorting takes several copies of the logits, for which a batch's budget has no room.
_ROWS_TRUNCATED_AT_ONCE = 64
# The copies for this share of a batch do fit, so a larger batch needs no further parts.
_MAX_TRUNCATED_PARTS = 8


class Decoding:
    """Follows a batch's replies as they grow. A path calls `advance` with the logits of each pass."""

    def __init__(self, rows: Sequence[Row], new_tokens: int, stop_ids: Collection[int], run_last: bool = False) -> None:
        """Start with empty replies. With `run_last`, the final token goes through the model too, to be read."""
        self.rows = rows
        self.new_tokens = new_tokens
        self.passes = new_tokens + 1 if run_last else new_tokens
        self.replies: list[list[int]] = [[] for _ in rows]
        self.stopped = np.zeros(len(rows), bool)
        self.live = np.arange(len(rows))
        """The rows whose newest token goes through the model next."""
        self.newest = np.zeros(0, np.int64)
        """The newest token of each live row."""
        self.step = 0
        self._run_last = run_last
        self._stop_ids = list(stop_ids)
        self._parsers = {index: row.new_parser() for index, row in enumerate(rows) if row.new_parser}
        self._is_done = np.zeros(len(rows), bool)
        self._temperatures = np.array([row.temperature for row in rows])
        self._generators = {
            index: seeded_rng("sampling", row.seed, row.tokens.ids) for index, row in enumerate(rows) if row.temperature
        }

    def advance(self, logits: Tensor) -> None:
        """Take the live rows' logits. When no row is live afterwards, the batch is done."""
        if self.step < self.new_tokens:
            tokens = self.choose(logits).cpu().numpy()
            # A row that its parser has ended stayed for this one pass, so that its last token could be read.
            was_done = self._is_done[self.live]
            drew_stop_token = np.isin(tokens, self._stop_ids) & ~was_done
            self.stopped[self.live[drew_stop_token]] = True
            goes_on = ~(drew_stop_token | was_done)
            self.live = self.live[goes_on]
            self.newest = tokens[goes_on]
            for row, token in zip(self.live.tolist(), self.newest.tolist(), strict=True):
                self._append(row, token)
            if not self._run_last:
                self._drop_rows_at_stop_strings()
        self.step += 1
        if self.step == self.passes:
            self.live = self.live[:0]

    def _append(self, row: int, token: int) -> None:
        self.replies[row].append(token)
        if row in self._parsers:
            self._parsers[row].add(token)
            self._is_done[row] = self._parsers[row].is_done

    def _drop_rows_at_stop_strings(self) -> None:
        ended = [row for row, parser in self._parsers.items() if parser.met_stop_string]
        goes_on = ~np.isin(self.live, ended)
        self.live = self.live[goes_on]
        self.newest = self.newest[goes_on]

    def choose(self, logits: Tensor) -> Tensor:
        """Pick each live row's next token: the likeliest at temperature 0, and otherwise a sample."""
        tokens = logits.max(dim=-1).indices  # On a CPU, this is faster than `argmax`.
        sampled = np.flatnonzero(self._temperatures[self.live])
        if len(sampled):
            rows = self.live[sampled]
            index = to_device_of(logits, sampled)
            temperatures = floats_on_device_of(logits, self._temperatures[rows])
            scaled = logits[index].float() / temperatures[:, None].clamp(min=_MIN_TEMPERATURE)
            self._truncate(scaled, rows)
            tokens[index] = sample(scaled, [self._generators[row] for row in rows.tolist()])
        return tokens

    def _truncate(self, logits: Tensor, rows: Ints) -> None:
        """Apply each row's `top_k` and `top_p`, in place."""
        vocab_size = logits.shape[1]
        top_ks = np.array([min(self.rows[index].top_k or vocab_size, vocab_size) for index in rows.tolist()])
        top_ps = np.array([self.rows[index].top_p for index in rows.tolist()])
        places = np.flatnonzero((top_ks < vocab_size) | (top_ps < 1))
        if not len(places):
            return
        n_parts = min(math.ceil(len(places) / _ROWS_TRUNCATED_AT_ONCE), _MAX_TRUNCATED_PARTS)
        for part in np.array_split(places, n_parts):
            index = to_device_of(logits, part)
            logits[index] = truncate(logits[index], top_ks[part], top_ps[part])

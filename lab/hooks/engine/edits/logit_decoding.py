"""Decodes rows that have logit edits.

`Amplify` compares a row's logits with reference logits for the same tokens. If the reference is the row's own model,
they come from a twin: an unedited copy of the row in the same batch. If it is another model, or if rows must run
alone, they come from a follower, which runs outside the batch. Both are fed the tokens that the row draws.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from lab.hooks.attention.cache import KVCache
from lab.hooks.attention.packed import Packed
from lab.hooks.attention.taps import listening
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.edits.logits import apply_changes
from lab.hooks.engine.indexing import floats_on_device_of, to_device_of
from lab.hooks.engine.reads import LAST_PROMPT
from lab.hooks.engine.rows import Amplification, Ints, LogitChange, Row

if TYPE_CHECKING:
    from lab.hooks.engine.local import LocalEngine


def with_twins(rows: Sequence[Row]) -> list[Row]:
    """Append a twin without edits for each row that is amplified against its own model."""
    twins = [
        # With its row's parser, a twin ends when the row does.
        replace(row.without_edits(), twin_of=index, new_parser=row.new_parser)
        for index, row in enumerate(rows)
        if None in row.references
    ]
    return [*rows, *twins]


class EditedDecoding(Decoding):
    """Applies each row's logit edits before its next token is chosen."""

    def __init__(
        self,
        engine: "LocalEngine",
        rows: Sequence[Row],
        new_tokens: int,
        stop_ids: Collection[int],
        run_last: bool,
        batch_hooks_removed: Callable[[], AbstractContextManager[None]],
    ) -> None:
        """Set up the followers. They may use this batch's modules, so they run under `batch_hooks_removed`."""
        super().__init__(rows, new_tokens, stop_ids, run_last)
        self._batch_hooks_removed = batch_hooks_removed
        self._leaders = np.array([index if row.twin_of is None else row.twin_of for index, row in enumerate(rows)])
        """For each row, the row whose tokens it takes."""
        self._twins = {row.twin_of: index for index, row in enumerate(rows) if row.twin_of is not None}

        followed: dict[LocalEngine | None, dict[int, Row]] = defaultdict(dict)
        for index, row in enumerate(rows):
            for reference in row.references:
                if reference is not None or index not in self._twins:
                    followed[reference][index] = row.without_edits()
        self._followers = {
            reference: _new_follower(reference or engine, by_index, new_tokens)
            for reference, by_index in followed.items()
        }

    def choose(self, logits: Tensor) -> Tensor:
        edited = logits.to(torch.float32, copy=True)
        for indices in self._live_groups():
            row = self.rows[indices[0]]
            group = self._among_live(logits, indices)
            references = {reference: self._reference_logits(reference, indices, logits) for reference in row.references}
            edited[group] = apply_changes(self._changes_of(indices, logits), edited[group], references)
        tokens = super().choose(edited)
        return tokens[self._among_live(logits, self._leaders[self.live])]

    def advance(self, logits: Tensor) -> None:
        if self._followers and self.step < self.new_tokens:
            with self._batch_hooks_removed(), listening(None):
                for follower in self._followers.values():
                    follower.advance(self)
        super().advance(logits)

    def _among_live(self, like: Tensor, indices: Sequence[int] | Ints) -> Tensor:
        """Say where these rows are among the live rows."""
        return to_device_of(like, np.searchsorted(self.live, indices))

    def _reference_logits(self, reference: "LocalEngine | None", indices: Sequence[int], logits: Tensor) -> Tensor:
        if reference in self._followers:
            return self._followers[reference].logits_of(indices)
        return logits[self._among_live(logits, [self._twins[index] for index in indices])]

    def _live_groups(self) -> list[list[int]]:
        """Group the live rows whose edits differ only in their alphas. A user's function sees one row at a time."""
        groups: dict[Hashable, list[int]] = defaultdict(list)
        for index in self.live.tolist():
            changes = self.rows[index].logit_changes
            if changes:
                references = tuple(change.against for change in changes if isinstance(change, Amplification))
                has_function = len(references) < len(changes)
                groups[index if has_function else references].append(index)
        return list(groups.values())

    def _changes_of(self, group: Sequence[int], like: Tensor) -> list[LogitChange]:
        """Give the changes of a group, in which each alpha has a value for each row."""
        joined = []
        for changes in zip(*(self.rows[index].logit_changes for index in group), strict=True):
            first = changes[0]
            if isinstance(first, Amplification):
                alphas = np.array([[change.alpha] for change in changes])
                first = Amplification(floats_on_device_of(like, alphas), first.against)
            joined.append(first)
        return joined


class _Follower:
    """Runs rows without their edits outside their batch, by scoring each whole row again at every step."""

    _live: Ints
    _logits: Tensor

    def __init__(self, engine: "LocalEngine", rows: dict[int, Row]) -> None:
        """Take the rows to follow, by their index in the batch."""
        self._engine = engine
        self._rows = rows

    def advance(self, decoding: Decoding) -> None:
        """Find the next token's logits for the rows that are still live."""
        self._live = np.intersect1d(decoding.live, list(self._rows))
        if len(self._live):
            self._logits = self._next_logits(decoding)

    def logits_of(self, indices: Sequence[int]) -> Tensor:
        return self._logits[to_device_of(self._logits, np.searchsorted(self._live, indices))]

    def _next_logits(self, decoding: Decoding) -> Tensor:
        whole_rows = [
            Row.of_prompt([*self._rows[index].tokens.ids, *decoding.replies[index]]) for index in self._live.tolist()
        ]
        return torch.cat(self._engine.logits(whole_rows, LAST_PROMPT, vocabulary=None))


class _CachedFollower(_Follower):
    """Keeps its own keys and values, so that each token goes through the model once."""

    def __init__(self, engine: "LocalEngine", rows: dict[int, Row], path: Packed, new_tokens: int) -> None:
        super().__init__(engine, rows)
        self._path = path
        self._batch = Batch(engine.anatomy, list(rows.values()), new_tokens=new_tokens)
        self._cache = KVCache(self._batch.lengths, new_tokens - 1)

    def _next_logits(self, decoding: Decoding) -> Tensor:
        batch = self._batch
        live = np.searchsorted(list(self._rows), self._live)
        with self._path.running(batch):
            if decoding.step == 0:
                logits, index = self._path.logits(batch, live, batch.lengths - 1, self._cache)
                return logits[index]
            newest = decoding.newest[np.searchsorted(decoding.live, self._live)]
            return self._path.step(batch, self._cache, live, newest, decoding.step)


def _new_follower(engine: "LocalEngine", rows: dict[int, Row], new_tokens: int) -> _Follower:
    longest = max(len(row.tokens.ids) for row in rows.values()) + new_tokens
    safe_length = engine.anatomy.batch_safe_length
    can_batch = not engine.runs_rows_alone and (safe_length is None or longest <= safe_length)
    if isinstance(engine.path, Packed) and can_batch:
        return _CachedFollower(engine, rows, engine.path, new_tokens)
    return _Follower(engine, rows)

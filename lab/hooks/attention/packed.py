"""The packed path: the model's own forward on one unpadded sequence, with shared work done once.

Prompts run in stages. A stage is a range of blocks over the tokens that are distinct there; between stages, the
tokens that an edit tells apart are copied. So every block runs once a batch, on as few tokens as it can.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention import interface as attention
from lab.hooks.attention.cache import Cache, Step
from lab.hooks.attention.prefill import Prefill
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.rows import Ints, Layout
from lab.hooks.engine.sharing import Tree
from lab.hooks.engine.stream_edits import to_device_of
from lab.hooks.sites import block_of


@dataclass(frozen=True)
class Packed:
    staged: bool = True
    """False for models whose blocks hand on more than the residual stream, so that none can be skipped."""
    use_flash: bool = True

    attention = attention.NAME

    def read(self, batch: Batch, depth: int) -> None:
        """Run the first `depth` blocks, for the batch's reader."""
        tree, start, hidden = self._run_lower_stages(batch, depth, None)
        if start < depth:
            batch.visit(("residual", depth - 1), self._run_stage(batch, tree, start, depth, hidden, None))

    def logits(self, batch: Batch, rows: Ints, positions: Ints, cache: Cache | None = None) -> tuple[Tensor, Tensor]:
        """The logits of the distinct tokens among those asked for, and the index of each one asked for."""
        n_layers = batch.anatomy.n_layers
        tree, start, hidden = self._run_lower_stages(batch, n_layers, cache)
        tokens, index = np.unique(tree.paths[rows, positions], return_inverse=True)
        plan = Prefill(tree, cache, self.use_flash)
        with _starting_at(batch, start, hidden), attention.attending(plan, n_layers - start):
            logits = batch.run_for_logits(tokens, **_tree_inputs(batch, tree))
        return logits, to_device_of(logits, index)

    def generate(self, batch: Batch, decoding: Decoding) -> None:
        cache = Cache(batch.lengths, decoding.passes - 1)
        logits, index = self.logits(batch, decoding.live, batch.lengths - 1, cache if decoding.passes > 1 else None)
        decoding.advance(logits[index])
        while len(decoding.live):
            decoding.advance(self.step(batch, cache, decoding.live, decoding.newest, decoding.step))

    def step(self, batch: Batch, cache: Cache, live: Ints, newest: Ints, n_generated: int) -> Tensor:
        """Run each live row's newest token, and return the logits of the token after it."""
        positions = batch.lengths[live] + n_generated - 1
        batch.layout = Layout(live, positions)
        with attention.attending(Step(cache, live, positions, self.use_flash), batch.anatomy.n_layers):
            return batch.run_for_logits(np.arange(len(live)), **_inputs(batch, newest, positions))

    def _run_lower_stages(self, batch: Batch, depth: int, cache: Cache | None) -> tuple[Tree, int, Tensor | None]:
        """Run up to the last split. Returns the last stage's tokens, its first block, and that block's input."""
        splits = self._splits(batch, depth)
        tree = Tree.of(batch.kinds[:, None] * batch.anatomy.vocab_size + batch.ids, batch.lengths)
        for marks in splits.pop(0, ()):
            tree = tree.split(marks)
        batch.layout, start, hidden = tree.layout, 0, None
        for stop in sorted(splits):
            finer = tree
            for marks in splits[stop]:
                finer = finer.split(marks)
            if len(finer.layout.rows) == len(tree.layout.rows):
                continue
            hidden = self._run_stage(batch, tree, start, stop, hidden, cache)
            batch.layout = finer.layout
            hidden = batch.visit(("residual", stop - 1), hidden[to_device_of(hidden, finer.sources(tree))])
            tree, start = finer, stop
        return tree, start, hidden

    def _splits(self, batch: Batch, depth: int) -> dict[int, list[np.ndarray]]:
        """The edits' marks, by the first block that computes something else because of them."""
        splits: dict[int, list[np.ndarray]] = defaultdict(list)
        for point, rounds in batch.rounds.items():
            layer = min(max(block_of(batch.anatomy, point), 0), batch.anatomy.n_layers - 1)
            if layer < depth:
                block = layer + (point[0] == "residual") if self.staged else 0
                splits[block] += [edit_round.marks for edit_round in rounds]
        return splits

    def _run_stage(
        self, batch: Batch, tree: Tree, start: int, stop: int, hidden: Tensor | None, cache: Cache | None
    ) -> Tensor:
        with (
            _starting_at(batch, start, hidden),
            attention.attending(Prefill(tree, cache, self.use_flash), stop - start),
        ):
            return batch.run_to(stop - 1, **_tree_inputs(batch, tree))


class _StandIn(nn.Module):
    """Takes a finished block's place, and hands on the stage's input."""

    def __init__(self, block: nn.Module, output: Any) -> None:
        super().__init__()
        self.__dict__.update(_block=block, _output=output)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.__dict__["_block"], name)

    def forward(self, *_args: Any, **_kwargs: Any) -> Any:
        return self._output


@contextmanager
def _starting_at(batch: Batch, start: int, hidden: Tensor | None) -> Iterator[None]:
    """Skip the blocks below `start`. The list keeps its length, as models look up each block's kind by its index."""
    blocks = batch.anatomy.blocks
    skipped = [blocks[index] for index in range(start)]
    try:
        for index, block in enumerate(skipped):
            assert hidden is not None
            blocks[index] = _StandIn(block, (hidden[None], None) if batch.blocks_return_tuples else hidden[None])
        yield
    finally:
        for index, block in enumerate(skipped):
            blocks[index] = block


def _tree_inputs(batch: Batch, tree: Tree) -> dict[str, Tensor]:
    return _inputs(batch, batch.ids[tree.layout.rows, tree.layout.positions], tree.layout.positions)


def _inputs(batch: Batch, ids: Ints, positions: Ints) -> dict[str, Tensor]:
    input_ids, position_ids = torch.from_numpy(np.stack([ids, positions])[:, None]).to(batch.anatomy.device)
    # With a mask of ones, transformers does not look for packed rows itself, and its mask requests stay plain.
    return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": torch.ones_like(input_ids)}

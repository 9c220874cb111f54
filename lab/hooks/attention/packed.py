"""The packed path: the model's own forward pass on one unpadded sequence, with shared work done once.

Prompts run in stages. A stage is a range of blocks, run on the tokens that are distinct there. Between two stages,
the tokens that an edit tells apart are copied. So every block runs once for each batch, on as few tokens as it can.
"""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention.cache import DecodeStep, KVCache
from lab.hooks.attention.interface import PACKED_ATTENTION, attending
from lab.hooks.attention.prefill import Prefill
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Ints, Layout
from lab.hooks.engine.sharing import PrefixTree
from lab.hooks.sites import block_of


class _Stage(NamedTuple):
    tree: PrefixTree
    """The tokens that are distinct in this stage."""
    first_block: int
    hidden: Tensor | None
    """The input of that block, as [tokens, d_model]. The first stage starts from the embeddings, and has None."""


@dataclass(frozen=True)
class Packed:
    """Runs a batch as one sequence without padding. `Padded` is the other path, and has the same three entry points."""

    staged: bool = True
    """False for models whose blocks hand on more than the residual stream, so that no block can be skipped."""
    use_flash: bool = True

    attention = PACKED_ATTENTION

    def read(self, batch: Batch, depth: int) -> None:
        """Run the first `depth` blocks, so that the batch's reader sees them."""
        stage = self._run_to_last_stage(batch, depth, cache=None)
        if stage.first_block < depth:
            batch.visit(("residual", depth - 1), self._run_stage(batch, stage, depth, cache=None))

    def logits(self, batch: Batch, rows: Ints, positions: Ints, cache: KVCache | None = None) -> tuple[Tensor, Tensor]:
        """Give the logits of the distinct tokens among those asked for, and an index into them for each one."""
        n_layers = batch.anatomy.n_layers
        stage = self._run_to_last_stage(batch, n_layers, cache)
        tokens, index = np.unique(stage.tree.paths[rows, positions], return_inverse=True)
        plan = Prefill(stage.tree, cache, self.use_flash)
        with _skipping_to(batch, stage), attending(plan, n_layers - stage.first_block):
            logits = batch.run_for_logits(tokens, **_tree_inputs(batch, stage.tree))
        return logits, to_device_of(logits, index)

    def generate(self, batch: Batch, decoding: Decoding) -> None:
        """Prefill the prompts, and then decode one token at a time until no row is live."""
        cache = KVCache(batch.lengths, decoding.passes - 1)
        needs_cache = decoding.passes > 1
        logits, index = self.logits(batch, decoding.live, batch.lengths - 1, cache if needs_cache else None)
        decoding.advance(logits[index])
        while len(decoding.live):
            decoding.advance(self.step(batch, cache, decoding.live, decoding.newest, decoding.step))

    def step(self, batch: Batch, cache: KVCache, live: Ints, newest: Ints, n_generated: int) -> Tensor:
        """Run each live row's newest token, and return the logits for the token after it."""
        positions = batch.lengths[live] + n_generated - 1
        batch.layout = Layout(live, positions)
        with attending(DecodeStep(cache, live, positions, self.use_flash), batch.anatomy.n_layers):
            return batch.run_for_logits(np.arange(len(live)), **_model_inputs(batch, newest, positions))

    def _run_to_last_stage(self, batch: Batch, depth: int, cache: KVCache | None) -> _Stage:
        """Run every stage but the last, and return the last, which the caller finishes in its own way."""
        marks_by_block = self._marks_by_block(batch, depth)
        # Rows of different kinds get different symbols for the same token id, so that they share nothing.
        symbols = batch.kinds[:, None] * batch.anatomy.vocab_size + batch.ids
        first_tree = PrefixTree.of(symbols, batch.lengths).split(marks_by_block.pop(0, []))
        stage = _Stage(first_tree, first_block=0, hidden=None)
        batch.layout = first_tree.layout

        for block in sorted(marks_by_block):
            finer_tree = stage.tree.split(marks_by_block[block])
            if finer_tree.n_tokens == stage.tree.n_tokens:
                continue
            hidden = self._run_stage(batch, stage, block, cache)
            # Shared tokens are copied before the edits are applied, because each copy gets an edit of its own.
            hidden = hidden[to_device_of(hidden, finer_tree.sources(stage.tree))]
            batch.layout = finer_tree.layout
            hidden = batch.visit(("residual", block - 1), hidden)
            stage = _Stage(finer_tree, block, hidden)
        return stage

    def _marks_by_block(self, batch: Batch, depth: int) -> dict[int, list[np.ndarray]]:
        """Group the edits' marks by the first block that computes something else because of them."""
        marks_by_block: dict[int, list[np.ndarray]] = defaultdict(list)
        for point, rounds in batch.rounds.items():
            # A point before the first block, or after the last, counts as part of that block.
            block = min(max(block_of(batch.anatomy, point), 0), batch.anatomy.n_layers - 1)
            if block >= depth:
                continue
            if not self.staged:
                block = 0
            elif point[0] == "residual":
                block += 1  # The residual is a block's output, so only the next block sees the edit.
            marks_by_block[block] += [edit_round.marks for edit_round in rounds]
        return marks_by_block

    def _run_stage(self, batch: Batch, stage: _Stage, end_block: int, cache: KVCache | None) -> Tensor:
        """Run the stage's blocks up to, but not including, `end_block`."""
        plan = Prefill(stage.tree, cache, self.use_flash)
        with _skipping_to(batch, stage), attending(plan, end_block - stage.first_block):
            return batch.run_to(end_block - 1, **_tree_inputs(batch, stage.tree))


class _SkippedBlock(nn.Module):
    """Takes the place of a block that an earlier stage has run, and returns this stage's input."""

    def __init__(self, block: nn.Module, output: Any) -> None:
        super().__init__()
        # A plain assignment would register the block as a submodule.
        self.__dict__.update(_block=block, _output=output)

    def __getattr__(self, name: str) -> Any:
        # Models read settings from their blocks, such as the kind of attention.
        return getattr(self.__dict__["_block"], name)

    def forward(self, *_args: Any, **_kwargs: Any) -> Any:
        return self._output


@contextmanager
def _skipping_to(batch: Batch, stage: _Stage) -> Iterator[None]:
    """Skip the blocks below the stage. The list keeps its length, as models look up each block's kind by its index."""
    blocks = batch.anatomy.blocks
    skipped = [blocks[index] for index in range(stage.first_block)]
    try:
        for index, block in enumerate(skipped):
            assert stage.hidden is not None
            hidden = stage.hidden[None]
            blocks[index] = _SkippedBlock(block, (hidden, None) if batch.blocks_return_tuples else hidden)
        yield
    finally:
        for index, block in enumerate(skipped):
            blocks[index] = block


def _tree_inputs(batch: Batch, tree: PrefixTree) -> dict[str, Tensor]:
    layout = tree.layout
    return _model_inputs(batch, batch.ids[layout.rows, layout.positions], layout.positions)


def _model_inputs(batch: Batch, ids: Ints, positions: Ints) -> dict[str, Tensor]:
    # Stacked, both reach the device in one copy.
    input_ids, position_ids = torch.from_numpy(np.stack([ids, positions])[:, None]).to(batch.anatomy.device)
    # With a mask of ones, transformers does not look for packed rows itself, and asks for a plain causal mask.
    return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": torch.ones_like(input_ids)}

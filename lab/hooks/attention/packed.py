"""The packed path: the model's own forward pass on one unpadded sequence, with shared work done once.

Prompts run in stages. A stage is a range of blocks, run on the tokens that are distinct there. Between two stages,
the tokens that an edit tells apart are copied. So every block runs once for each batch, on as few tokens as it can.
On a CPU, a large stage is cut into pieces, which go through its blocks one after another.
"""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention.cache import DecodeStep, KVCache
from lab.hooks.attention.interface import PACKED_ATTENTION, attending
from lab.hooks.attention.last_mlp import last_mlp_only_for
from lab.hooks.attention.prefill import KeysAndValues, Prefill
from lab.hooks.engine.batch import Batch
from lab.hooks.engine.decoding import Decoding
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.patterns import PatternReader
from lab.hooks.engine.rows import Ints, Layout
from lab.hooks.engine.sharing import Piece, PrefixTree

T = TypeVar("T")
_Places = tuple[Ints, Ints]
"""The rows and the positions whose logits are wanted."""
# The activations of this many tokens stay in a processor's cache, and their products still run at full speed.
CPU_TOKENS_PER_PIECE = 1024


class _Stage(NamedTuple):
    tree: PrefixTree
    """The tokens that are distinct in this stage."""
    first_block: int
    hidden: Tensor | None
    """The input of that block, as [tokens, d_model]. The first stage starts from the embeddings, and has None."""


@dataclass(frozen=True)
class Packed:
    """Runs a batch as one sequence without padding. `Padded` is the other path, and has the same entry points."""

    staged: bool = True
    """False for models whose blocks hand on more than the residual stream, so that no block can be skipped."""
    use_flash: bool = True
    fast_kernels: bool = True
    """False for models that fail the parity check with the faster kernels, or with a last MLP that skips tokens."""

    attention = PACKED_ATTENTION

    def running(self, batch: Batch) -> AbstractContextManager[None]:
        """Prepare the model for the batch. The other methods are called inside this block."""
        return batch.running(self.attention, self.fast_kernels)

    def read(self, batch: Batch, depth: int) -> None:
        """Run the first `depth` blocks, so that the batch's reader sees them."""
        stage = self._run_to_last_stage(batch, depth, cache=None, wanted=None)

        def run_piece(_piece: Piece, inputs: dict[str, Tensor]) -> None:
            batch.visit(("residual", depth - 1), batch.run_to(depth - 1, **inputs))

        if stage.first_block < depth:
            self._run_pieces(batch, stage, depth, None, run_piece)

    def logits(self, batch: Batch, rows: Ints, positions: Ints, cache: KVCache | None = None) -> tuple[Tensor, Tensor]:
        """Give the logits of the distinct tokens among those asked for, and an index into them for each one."""
        n_layers = batch.anatomy.n_layers
        stage = self._run_to_last_stage(batch, n_layers, cache, wanted=(rows, positions))
        tokens, index = np.unique(stage.tree.paths[rows, positions], return_inverse=True)

        def run_piece(piece: Piece, inputs: dict[str, Tensor]) -> Tensor:
            piece_tokens = piece.select(tokens)
            with self._last_mlp_only_for(batch, piece_tokens):
                logits = batch.run_for_logits(_at_least_one(piece_tokens), **inputs)
            return logits if len(piece_tokens) else logits[:0]

        logits = _joined(self._run_pieces(batch, stage, n_layers, cache, run_piece))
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

    def _run_to_last_stage(self, batch: Batch, depth: int, cache: KVCache | None, wanted: _Places | None) -> _Stage:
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
            hidden = self._run_stage(batch, stage, block, cache, wanted)
            # Shared tokens are copied before the edits are applied, because each copy gets an edit of its own.
            hidden = hidden.index_select(0, to_device_of(hidden, finer_tree.sources(stage.tree)))
            batch.layout = finer_tree.layout
            hidden = batch.visit(("residual", block - 1), hidden)
            stage = _Stage(finer_tree, block, hidden)
        return stage

    def _marks_by_block(self, batch: Batch, depth: int) -> dict[int, list[np.ndarray]]:
        """Give the marks at which a stage may start, by the stage's first block."""
        marks_by_block = batch.marks_by_block(depth)
        if self.staged:
            return marks_by_block
        return {0: list(chain.from_iterable(marks_by_block.values()))}

    def _run_stage(
        self, batch: Batch, stage: _Stage, end_block: int, cache: KVCache | None, wanted: _Places | None
    ) -> Tensor:
        """Run the stage's blocks up to, but not including, `end_block`."""

        def run_piece(piece: Piece, inputs: dict[str, Tensor]) -> Tensor:
            if wanted is None or end_block < batch.anatomy.n_layers:
                return batch.run_to(end_block - 1, **inputs)
            with self._last_mlp_only_for(batch, piece.select(np.unique(stage.tree.paths[wanted]))):
                return batch.run_to(end_block - 1, **inputs)

        return _joined(self._run_pieces(batch, stage, end_block, cache, run_piece))

    def _last_mlp_only_for(self, batch: Batch, tokens: Ints) -> AbstractContextManager[None]:
        return last_mlp_only_for(batch, _at_least_one(tokens)) if self.fast_kernels else nullcontext()

    def _run_pieces(
        self,
        batch: Batch,
        stage: _Stage,
        end_block: int,
        cache: KVCache | None,
        run_piece: Callable[[Piece, dict[str, Tensor]], T],
    ) -> list[T]:
        """Call `run_piece` with each piece of the stage and the model's inputs for it. It makes one forward pass."""
        results = []
        earlier: KeysAndValues = {}
        for piece in stage.tree.pieces(_count_pieces(batch, stage.tree)):
            layout = batch.layout = piece.layout
            inputs = _model_inputs(batch, batch.ids[layout.rows, layout.positions], layout.positions)
            plan = Prefill(piece, earlier, cache, self.use_flash)
            with _skipping_to(batch, stage, piece), attending(plan, end_block - stage.first_block):
                results.append(run_piece(piece, inputs))
            earlier = plan.for_next_piece
        return results


def _count_pieces(batch: Batch, tree: PrefixTree) -> int:
    # A gradient is taken over one pass, and a pattern is read with all of a row's keys at hand.
    needs_one_pass = torch.is_grad_enabled() or isinstance(batch.reader, PatternReader)
    if needs_one_pass or batch.anatomy.device.type != "cpu":
        return 1
    return math.ceil(tree.n_tokens / CPU_TOKENS_PER_PIECE)


def _at_least_one(tokens: Ints) -> Ints:
    """Take a piece's first token if none of it is wanted, because a model's code may not expect an empty tensor."""
    return tokens if len(tokens) else np.zeros(1, np.int64)


def _joined(parts: list[Tensor]) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts)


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
def _skipping_to(batch: Batch, stage: _Stage, piece: Piece) -> Iterator[None]:
    """Skip the blocks below the stage. The list keeps its length, as models look up each block's kind by its index."""
    blocks = batch.anatomy.blocks
    skipped = [blocks[index] for index in range(stage.first_block)]
    try:
        for index, block in enumerate(skipped):
            assert stage.hidden is not None
            hidden = stage.hidden[None, piece.tokens]
            blocks[index] = _SkippedBlock(block, (hidden, None) if batch.blocks_return_tuples else hidden)
        yield
    finally:
        for index, block in enumerate(skipped):
            blocks[index] = block


def _model_inputs(batch: Batch, ids: Ints, positions: Ints) -> dict[str, Tensor]:
    # Stacked, both reach the device in one copy.
    both = torch.from_numpy(np.stack([ids, positions])[:, None])
    input_ids, position_ids = both.to(batch.anatomy.device, non_blocking=True)
    # With a mask of ones, transformers does not look for packed rows itself, and asks for a plain causal mask.
    return {"input_ids": input_ids, "position_ids": position_ids, "attention_mask": torch.ones_like(input_ids)}

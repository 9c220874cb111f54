"""Runs one batch forward, and gives what a caller wants of it: activations, logits or log-probabilities."""

from collections.abc import Sequence
from contextlib import nullcontext

import numpy as np
import torch
from torch import Tensor

from lab.hooks.engine.batch import Batch
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.kernels.linear import head_for_tokens
from lab.hooks.engine.parity_check import ExecutionPath
from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Ints, Row
from lab.hooks.sites import block_of


def read_activations(path: ExecutionPath, batch: Batch, read: Read) -> list[dict[int, Tensor]]:
    """Run the model only as far as the deepest point that is read, and give each row's activations by layer."""
    deepest_block = max(block_of(batch.anatomy, (read.site, layer)) for layer in read.layers)
    if deepest_block < batch.anatomy.n_layers:
        path.read(batch, max(deepest_block, 0) + 1)
    else:
        # The point lies after the last block. Asking for one token's logits makes the whole model run.
        path.logits(batch, np.zeros(1, np.int64), np.zeros(1, np.int64))
    return batch.activations()


def positions_read(row: Row, read: Read) -> range:
    """Give the positions of the row's tokens that `read` covers."""
    start, stop = read.spans(row.tokens, row.read_position)[0]
    return range(start, min(stop, len(row.tokens.ids)))


def read_logits(path: ExecutionPath, batch: Batch, read: Read, vocabulary: Sequence[int] | None) -> Tensor:
    """Give float32 logits on the CPU for the tokens that are read, row after row."""
    rows, positions = _flatten([positions_read(row, read) for row in batch.rows])
    may_restrict = vocabulary is not None and not batch.head_sees_all_tokens
    restricted_head = head_for_tokens(batch.anatomy, vocabulary or ()) if may_restrict else nullcontext(False)
    with restricted_head as is_restricted:
        logits, index = path.logits(batch, rows, positions)
    if vocabulary is not None and not is_restricted:
        logits = logits[:, to_device_of(logits, np.array(vocabulary, np.int64))]
    return logits[index].float().cpu()


def reply_logits(path: ExecutionPath, batch: Batch) -> Tensor:
    """Give the logits [reply tokens, vocabulary] that predict each reply token, row after row."""
    logits, index = _distinct_reply_logits(path, batch)
    return logits[index]


def reply_distributions(path: ExecutionPath, batch: Batch) -> Tensor:
    """Give the log-probabilities [reply tokens, vocabulary] behind each reply token, row after row."""
    logits, index = _distinct_reply_logits(path, batch)
    distributions = logits.log_softmax(dim=-1, dtype=torch.float32)
    del logits  # They are large, and indexing makes another copy.
    return distributions[index]


def reply_logprobs(path: ExecutionPath, batch: Batch) -> Tensor:
    """Give the log-probability of each reply token, row after row."""
    logits, index = _distinct_reply_logits(path, batch)
    distributions = logits.log_softmax(dim=-1, dtype=torch.float32)
    reply_ids = np.concatenate([row.tokens.reply for row in batch.rows])
    return distributions[index, to_device_of(distributions, reply_ids)]


def split_by_reply(values: Tensor, batch: Batch) -> list[Tensor]:
    """Cut values that lie row after row, one for each reply token, into one tensor for each row."""
    return list(values.split([len(row.tokens.reply) for row in batch.rows]))


def _distinct_reply_logits(path: ExecutionPath, batch: Batch) -> tuple[Tensor, Tensor]:
    """Give the logits of each shared token only once, and an index into them for each reply token."""
    rows, positions = _flatten([range(row.tokens.prompt_end, row.tokens.reply_end) for row in batch.rows])
    # The token before a reply token is the one that predicts it.
    return path.logits(batch, rows, positions - 1)


def _flatten(positions_by_row: Sequence[range]) -> tuple[Ints, Ints]:
    """Give the row and the position of every listed token."""
    counts = [len(positions) for positions in positions_by_row]
    rows = np.repeat(np.arange(len(counts)), counts)
    return rows, np.concatenate(positions_by_row)

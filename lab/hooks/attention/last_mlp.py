"""Runs the last block's MLP on only the tokens whose logits are wanted. No other token's result there is ever used."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from lab.hooks.engine.batch import Batch
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Ints, Layout
from lab.hooks.introspection.observation import first_output, with_first_output
from lab.hooks.sites import block_of


@contextmanager
def last_mlp_only_for(batch: Batch, tokens: Ints) -> Iterator[None]:
    """Give the other tokens of this packed pass zeros from the last MLP, unless anyone could see that."""
    mlp = batch.anatomy.sublayer("mlp", batch.anatomy.n_layers - 1)
    whole_layout = batch.layout
    n_tokens = len(whole_layout.rows)
    if mlp is None or len(tokens) == n_tokens or _could_be_seen(batch):
        yield
        return

    def select_tokens(_mlp: nn.Module, args: Any, kwargs: Any) -> Any:
        # Any other argument might have an entry for each token too.
        if kwargs or len(args) != 1 or args[0].shape[:-1] != (1, n_tokens):
            return None
        # Edits inside the MLP look up each token's row here.
        batch.layout = Layout(whole_layout.rows[tokens], whole_layout.positions[tokens])
        return (args[0].index_select(1, to_device_of(args[0], tokens)),), kwargs

    def restore_tokens(_mlp: nn.Module, _args: Any, output: Any) -> Any:
        if batch.layout is whole_layout:
            return None
        batch.layout = whole_layout
        return with_first_output(output, _scattered(first_output(output), tokens, n_tokens))

    with mlp.register_forward_pre_hook(select_tokens, with_kwargs=True), mlp.register_forward_hook(restore_tokens):
        yield


def _could_be_seen(batch: Batch) -> bool:
    """Say whether anything but the head looks at the last block."""
    points = {change.point for row in batch.rows for change in row.stream if change.mixes_tokens}
    if batch.reader:
        points |= batch.reader.points
    last_block = batch.anatomy.n_layers - 1
    reaches_last_block = any(block_of(batch.anatomy, point) >= last_block for point in points)
    return reaches_last_block or batch.is_observed or torch.is_grad_enabled()


def _scattered(values: Tensor, tokens: Ints, n_tokens: int) -> Tensor:
    """Put [..., len(tokens), width] at those places among zeros."""
    zeros = values.new_zeros(*values.shape[:-2], n_tokens, values.shape[-1])
    return zeros.index_copy_(-2, to_device_of(values, tokens), values)

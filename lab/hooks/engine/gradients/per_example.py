"""Takes each row's own LoRA gradient from one backward pass.

A LoRA adds `scale * B @ A @ x` to a linear layer's output. With g as the gradient in that output, the gradients are
sums over tokens, so a hook can sum each row's tokens apart:

    gradient of B = sum of outer(g, scale * A @ x)        gradient of A = sum of outer(scale * B.T @ g, x)
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.engine.batch import Batch
from lab.hooks.engine.indexing import to_device_of

Matrix = tuple[str, str]
"""A linear layer's name, and "A" or "B"."""


class Reduction(NamedTuple):
    """Says what is kept of gradients that would be too large to hold."""

    width: int
    add: Callable[[Matrix, Tensor, Tensor], None]
    """Takes one matrix's gradients [rows, rank x features], and adds them to the totals [rows, width]."""


class ExampleGradientHooks:
    """Collects one batch's per-row gradients in `totals`, during a backward pass to `anchor`."""

    def __init__(
        self, batch: Batch, factors: Mapping[str, tuple[Tensor, Tensor | None]], scale: float, reduction: Reduction
    ) -> None:
        """Take each layer's `factors` as (A.T, scale * B.T). If the second is None, only B has a gradient."""
        self._batch = batch
        self._factors = factors
        self._scale = scale
        self._add = reduction.add
        self.totals = torch.zeros(len(batch.rows), reduction.width, device=batch.anatomy.device)
        self.anchor = torch.zeros((), requires_grad=True)
        """A zero that is added to every hooked output. Its gradient passes them all, without any weight's."""

    @contextmanager
    def attached(self) -> Iterator[None]:
        """Hook the layers for the length of a forward pass."""
        projections = self._batch.anatomy.projections
        with ExitStack() as hooks:
            for name in self._factors:
                hooks.enter_context(projections[name].module.register_forward_hook(partial(self._on_forward, name)))
            yield

    def _on_forward(self, name: str, _module: nn.Module, args: Any, output: Tensor) -> Tensor:
        inputs = args[0].detach().flatten(0, -2)
        down, up = self._factors[name]
        narrow_inputs = inputs @ down.to(inputs)
        anchored = output + self.anchor
        # The full inputs are large, so they are kept only if A needs them.
        anchored.register_hook(partial(self._on_backward, name, narrow_inputs, None if up is None else inputs))
        return anchored

    def _on_backward(self, name: str, narrow_inputs: Tensor, inputs: Tensor | None, gradient: Tensor) -> None:
        gradient = gradient.flatten(0, -2)
        _, up = self._factors[name]
        self._add((name, "B"), self._outer_products_by_row(narrow_inputs * self._scale, gradient), self.totals)
        if inputs is not None and up is not None:
            narrow_gradient = gradient @ up.to(gradient).T
            self._add((name, "A"), self._outer_products_by_row(narrow_gradient, inputs), self.totals)

    def _outer_products_by_row(self, narrow: Tensor, wide: Tensor) -> Tensor:
        """Turn [tokens, rank] and [tokens, features] into each row's sum of outer products [rows, rank x features]."""
        tokens, is_real = (part.to(wide.device) for part in self._token_table)
        rows_and_positions = is_real.shape[:2]
        narrow = narrow.index_select(0, tokens).float().unflatten(0, rows_and_positions)
        wide = wide.index_select(0, tokens).float().unflatten(0, rows_and_positions)
        return ((narrow * is_real).mT @ wide).flatten(1).to(self.totals.device)

    @cached_property
    def _token_table(self) -> tuple[Tensor, Tensor]:
        """The token at each [row x position], and a mask [rows, positions, 1] that is False past a row's end."""
        rows, positions, tokens = self._batch.layout.occurrences()
        table = np.full(self._batch.ids.shape, -1)
        table[rows, positions] = tokens
        # A row's own first token fills its gaps, so that no other row's infinity can reach it.
        filled_table = np.where(table < 0, table[:, :1], table)
        is_real = to_device_of(self.totals, table)[..., None] >= 0
        return to_device_of(self.totals, filled_table.ravel()), is_real

"""Each row's own LoRA gradient from one backward pass.

A linear layer's gradient is a sum over tokens of outer products, so a hook can sum each row's tokens apart.
"""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.engine.batch import Batch
from lab.hooks.engine.stream_edits import to_device_of

Matrix = tuple[str, str]
"""A linear layer's name, and A or B."""


class Reduction(NamedTuple):
    """What is kept of gradients that would be too large to hold."""

    width: int
    add: Callable[[Matrix, Tensor, Tensor], None]
    """Takes one matrix's gradients [rows, rank x features], and adds them to the totals [rows, width]."""


class Taps:
    """`factors` are (down, scaled up), and `scale` is the LoRA's. With no `up`, only B has a gradient."""

    def __init__(
        self, batch: Batch, factors: Mapping[str, tuple[Tensor, Tensor | None]], scale: float, reduction: Reduction
    ) -> None:
        self._batch, self._factors, self._scale, self._add = batch, factors, scale, reduction.add
        self.totals = torch.zeros(len(batch.rows), reduction.width, device=batch.anatomy.device)
        self.anchor = torch.zeros((), requires_grad=True)
        """Every tapped output depends on it, so its gradient passes all of them and needs no weight's."""

    @contextmanager
    def listening(self) -> Iterator[None]:
        projections = self._batch.anatomy.projections
        with ExitStack() as hooks:
            for name in self._factors:
                hooks.enter_context(projections[name].module.register_forward_hook(partial(self._forward, name)))
            yield

    def _forward(self, name: str, _module: nn.Module, args: Any, output: Tensor) -> Tensor:
        inputs, (down, up) = args[0].detach().flatten(0, -2), self._factors[name]
        narrow = inputs @ down.to(inputs)
        tapped = output + self.anchor
        tapped.register_hook(partial(self._backward, name, narrow, None if up is None else inputs))
        return tapped

    def _backward(self, name: str, narrow: Tensor, inputs: Tensor | None, gradient: Tensor) -> None:
        gradient, up = gradient.flatten(0, -2), self._factors[name][1]
        self._add((name, "B"), self._by_row(narrow * self._scale, gradient), self.totals)
        if inputs is not None and up is not None:
            self._add((name, "A"), self._by_row(gradient @ up.to(gradient).T, inputs), self.totals)

    def _by_row(self, narrow: Tensor, wide: Tensor) -> Tensor:
        table, filled = (part.to(wide.device) for part in self._table)
        narrow, wide = (part.index_select(0, table).float().unflatten(0, filled.shape[:2]) for part in (narrow, wide))
        return ((narrow * filled).mT @ wide).flatten(1).to(self.totals.device)

    @cached_property
    def _table(self) -> tuple[Tensor, Tensor]:
        """The token at each row and position, and whether there is one."""
        rows, positions, tokens = self._batch.layout.occurrences()
        table = np.full(self._batch.ids.shape, -1)
        table[rows, positions] = tokens
        # A row's own first token fills its gaps, so that no other row's infinity can reach it.
        return to_device_of(self.totals, np.where(table < 0, table[:, :1], table).ravel()), to_device_of(
            self.totals, table
        )[..., None] >= 0

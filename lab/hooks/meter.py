"""Counts the work that models really do, so that methods can be compared at equal cost."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

from lab.hooks.introspection.observation import first_output
from lab.hooks.model import Model

# A backward pass takes about twice the arithmetic of a forward pass.
_COST_WITH_BACKWARD = 3


class Meter:
    """Counts in tokens that go forward through a whole model.

    A token that stops early counts by the share of the blocks that it passes. A token that rows share counts once.
    """

    def __init__(self) -> None:
        self.tokens = 0.0

    @contextmanager
    def watching(self, *models: Model | None) -> Iterator[None]:
        """Add the work that these models do inside the `with` block to `tokens`."""
        watched = [model for model in models if model is not None]
        # Two models may wrap the same blocks, and each block gets only one hook.
        n_layers_by_block = {block: model.n_layers for model in watched for block in model._anatomy.blocks}
        with ExitStack() as hooks:
            for block, n_layers in n_layers_by_block.items():
                hooks.enter_context(block.register_forward_hook(partial(self._count_block, n_layers)))
            for model in watched:
                listeners = model._engine.on_remote_work
                listeners.append(self._add)
                hooks.callback(listeners.remove, self._add)
            yield

    def _add(self, tokens: float) -> None:
        self.tokens += tokens

    def _count_block(self, n_layers: int, _block: Any, _args: Any, output: Any) -> None:
        hidden = first_output(output)
        n_tokens = hidden.shape[:-1].numel()
        cost_per_token = _COST_WITH_BACKWARD if hidden.requires_grad else 1
        self.tokens += n_tokens * cost_per_token / n_layers

"""Runs a model once on a few tokens, to learn what each of its modules takes and gives."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention.taps import TAPPED, Queries, listening
from lab.hooks.introspection.foreign_hooks import foreign_hooks_removed

if TYPE_CHECKING:
    from lab.hooks.introspection.anatomy import Anatomy

# No model has this many heads together with this many rows, so the shapes cannot be mistaken.
_ROWS = 3
_LENGTH = 7
_HALF_PRECISION_TOLERANCE = 0.03
_FULL_PRECISION_TOLERANCE = 1e-3

Shape = tuple[int, ...]


class Observation(NamedTuple):
    output_shapes: dict[str, Shape]
    """One token's shape, for each module that runs once and gives a value for every token."""
    before_blocks: set[str]
    """The modules that have finished when the first block starts."""
    attention_shapes: dict[tuple[str, int], Shape]
    """By site and layer."""
    attention_writers: dict[int, str]
    """For each block that has a stream between its attention and its MLP, the child whose output makes it."""


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0] if args else kwargs.get("hidden_states")


def first_output(output: Any) -> Any:
    return output[0] if isinstance(output, tuple | list) and output else output


def observe(anatomy: "Anatomy") -> Observation:
    recorder = _Recorder(anatomy)
    ids = torch.arange(_ROWS * _LENGTH).view(_ROWS, _LENGTH) % anatomy.vocab_size
    with ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(foreign_hooks_removed(anatomy.model))
        stack.enter_context(anatomy.borrowed(TAPPED[anatomy.stock_attention]))
        stack.enter_context(listening(recorder))
        for name, module in anatomy.model.named_modules():
            stack.enter_context(module.register_forward_hook(partial(recorder.on_module, name), with_kwargs=True))
        ids = ids.to(anatomy.device)
        anatomy.model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)
    return recorder.observation()


class _Call(NamedTuple):
    name: str
    input: Any
    output: Any


class _Recorder:
    def __init__(self, anatomy: "Anatomy") -> None:
        self._anatomy = anatomy
        self._layers = anatomy.layers_by_module()
        self._tolerance = _FULL_PRECISION_TOLERANCE if anatomy.dtype.itemsize > 2 else _HALF_PRECISION_TOLERANCE
        self._calls: list[_Call] = []
        self._attention_shapes: dict[tuple[str, int], Shape] = {}
        self._values = Tensor()
        self._pattern = Tensor()

    def on_module(self, name: str, _module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        # A copy, because some blocks add to a module's output in place.
        value = first_output(output)
        self._calls.append(_Call(name, hidden_input(args, kwargs), value.clone() if torch.is_tensor(value) else None))

    def visit_attention(self, site: str, module: nn.Module, values: Tensor) -> Tensor:
        layer = self._layers[module]
        self._attention_shapes[site, layer] = tuple(values.shape[1:])
        if site == "value":
            self._values = values[:_LENGTH]
        elif site == "mixed_values" and self._pattern_gives(values[:_LENGTH]):
            self._attention_shapes["pattern", layer] = (values.shape[1],)
        return values

    def read_pattern(self, module: nn.Module, pattern_of: Callable[[Queries], Tensor]) -> None:
        self._pattern = pattern_of(Queries(0, np.arange(_LENGTH), np.arange(_LENGTH)))

    def observation(self) -> Observation:
        counts = Counter(call.name for call in self._calls)
        shapes = {call.name: _token_shape(call.output) for call in self._calls if counts[call.name] == 1}
        names = [call.name for call in self._calls]
        first_in_blocks = next(n for n, name in enumerate(names) if name.startswith(self._anatomy.blocks_name + "."))
        writers = {layer: self._attention_writer(layer) for layer in range(self._anatomy.n_layers)}
        return Observation(
            output_shapes={name: shape for name, shape in shapes.items() if shape},
            before_blocks=set(names[:first_in_blocks]),
            attention_shapes=self._attention_shapes,
            attention_writers={layer: name for layer, name in writers.items() if name},
        )

    def _pattern_gives(self, mixed_values: Tensor) -> bool:
        """An attention function can take a bias that we do not know of, and then our pattern is not its own."""
        values = self._values.float().repeat_interleave(len(self._pattern) // self._values.shape[1], dim=1)
        return self._is_close(torch.einsum("hqk,khd->qhd", self._pattern, values), mixed_values)

    def _attention_writer(self, layer: int) -> str | None:
        """Find the child whose output, added to the block's input, is what a later child reads."""
        block_name = f"{self._anatomy.blocks_name}.{layer}"
        block_input = next(call.input for call in self._calls if call.name == block_name)
        if not torch.is_tensor(block_input):
            return None
        children = [call for call in self._calls if call.name.rpartition(".")[0] == block_name]
        for place, writer in enumerate(children):
            if writer.output is None or writer.output.numel() != block_input.numel():
                continue
            stream = block_input.to(writer.output.device).flatten() + writer.output.flatten()
            for reader in children[place + 1 :]:
                has_same_size = torch.is_tensor(reader.input) and reader.input.numel() == len(stream)
                if has_same_size and torch.equal(reader.input.flatten().to(stream), stream):
                    return writer.name
        return None

    def _is_close(self, ours: Tensor, theirs: Tensor) -> bool:
        return bool((ours - theirs.float()).norm() <= self._tolerance * theirs.float().norm())


def _token_shape(output: Tensor | None) -> Shape | None:
    if output is None or not output.is_floating_point():
        return None
    if output.shape[:2] == (_ROWS, _LENGTH):
        return tuple(output.shape[2:])
    if output.shape[:1] == (_ROWS * _LENGTH,):
        return tuple(output.shape[1:])
    return None

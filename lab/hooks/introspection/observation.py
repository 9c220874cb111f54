"""Runs a model once on a few tokens, to learn what each of its modules takes and gives."""

from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from lab.hooks.attention.taps import Queries, listening
from lab.hooks.introspection.foreign_hooks import foreign_hooks_removed

# The size of the test batch. The two numbers are unusual ones, so that their axes are not mistaken for others.
_N_ROWS = 3
_N_TOKENS = 7
# The largest relative error that rounding explains.
_HALF_PRECISION_TOLERANCE = 0.03
_FULL_PRECISION_TOLERANCE = 1e-3

Shape = tuple[int, ...]


class Observation(NamedTuple):
    """What the test pass showed."""

    output_shapes: dict[str, Shape]
    """One token's shape, for each module that runs once and gives a value for every token."""
    before_blocks: set[str]
    """The modules that have finished when the first block starts."""
    attention_shapes: dict[tuple[str, int], Shape]
    """One token's shape at each site inside the attention function, by site and layer."""
    attention_writers: dict[int, str]
    """For each block that has a stream between its attention and its MLP, the child whose output is added there."""


def hidden_input(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Pick the hidden states out of the arguments of a module's call."""
    return args[0] if args else kwargs.get("hidden_states")


def first_output(output: Any) -> Any:
    """Pick the hidden states out of a module's output, which some modules wrap in a tuple."""
    return output[0] if isinstance(output, tuple | list) and output else output


def with_first_output(output: Any, hidden: Tensor) -> Any:
    """Put `hidden` in place of a module's output, or of its first output if it has several."""
    return type(output)((hidden, *output[1:])) if isinstance(output, tuple | list) else hidden


def observe(
    model: Any, blocks_name: str, layers_by_module: Mapping[nn.Module, int], device: torch.device
) -> Observation:
    """Run the test pass. The caller has put the model under an attention function that reports to listeners."""
    embeddings = model.get_input_embeddings().weight
    tolerance = _FULL_PRECISION_TOLERANCE if embeddings.dtype.itemsize > 2 else _HALF_PRECISION_TOLERANCE
    attention = _AttentionRecorder(layers_by_module, tolerance)
    calls: list[_Call] = []
    ids = torch.arange(_N_ROWS * _N_TOKENS, device=device).view(_N_ROWS, _N_TOKENS) % len(embeddings)
    with torch.no_grad(), foreign_hooks_removed(model), listening(attention), ExitStack() as hooks:
        for name, module in model.named_modules():
            hooks.enter_context(module.register_forward_hook(partial(_record_call, calls, name), with_kwargs=True))
        model(input_ids=ids, attention_mask=torch.ones_like(ids), use_cache=False)

    attention_writers = {}
    for layer in range(len(model.get_submodule(blocks_name))):
        writer = _find_attention_writer(calls, f"{blocks_name}.{layer}")
        if writer is not None:
            attention_writers[layer] = writer
    return Observation(
        output_shapes=_output_shapes(calls),
        before_blocks=_finished_before(calls, blocks_name),
        attention_shapes=attention.shapes,
        attention_writers=attention_writers,
    )


class _Call(NamedTuple):
    """One call of a module. Calls are recorded in the order in which they finish."""

    name: str
    input: Any
    output: Tensor | None


def _record_call(calls: list[_Call], name: str, _module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
    hidden = first_output(output)
    # The output is copied, because some blocks add to it in place.
    calls.append(_Call(name, hidden_input(args, kwargs), hidden.clone() if torch.is_tensor(hidden) else None))


class _AttentionRecorder:
    """Listens inside the attention function, and notes which sites each layer has there."""

    def __init__(self, layers_by_module: Mapping[nn.Module, int], tolerance: float) -> None:
        self.shapes: dict[tuple[str, int], Shape] = {}
        self._layers_by_module = layers_by_module
        self._tolerance = tolerance
        # These are of the first row, in the layer that is running.
        self._values = Tensor()
        self._pattern = Tensor()

    def visit_attention(self, site: str, module: nn.Module, values: Tensor) -> Tensor:
        layer = self._layers_by_module[module]
        self.shapes[site, layer] = tuple(values.shape[1:])
        if site == "value":
            self._values = values[:_N_TOKENS]
        elif site == "mixed_values" and self._pattern_explains(values[:_N_TOKENS]):
            n_heads = values.shape[1]
            self.shapes["pattern", layer] = (n_heads,)
        return values

    def read_pattern(self, module: nn.Module, pattern_of: Callable[[Queries], Tensor]) -> None:
        self._pattern = pattern_of(Queries(0, np.arange(_N_TOKENS), np.arange(_N_TOKENS)))

    def _pattern_explains(self, mixed_values: Tensor) -> bool:
        """Check that `pattern @ values` is the function's output. It is not if the model adds a bias unknown to us."""
        queries_per_value_head = len(self._pattern) // self._values.shape[1]
        values = self._values.float().repeat_interleave(queries_per_value_head, dim=1)
        recomputed = torch.einsum("hqk,khd->qhd", self._pattern, values)
        actual = mixed_values.float()
        return bool((recomputed - actual).norm() <= self._tolerance * actual.norm())


def _output_shapes(calls: list[_Call]) -> dict[str, Shape]:
    n_calls = Counter(call.name for call in calls)
    shapes = {}
    for call in calls:
        shape = _token_shape(call.output)
        if shape and n_calls[call.name] == 1:
            shapes[call.name] = shape
    return shapes


def _token_shape(output: Tensor | None) -> Shape | None:
    """Return the shape of one token's part of an output, or None if the output is not laid out by token."""
    if output is None or not output.is_floating_point():
        return None
    if output.shape[:2] == (_N_ROWS, _N_TOKENS):
        return tuple(output.shape[2:])
    if output.shape[:1] == (_N_ROWS * _N_TOKENS,):
        return tuple(output.shape[1:])
    return None


def _finished_before(calls: list[_Call], blocks_name: str) -> set[str]:
    names = set()
    for call in calls:
        if call.name.startswith(blocks_name + "."):
            break
        names.add(call.name)
    return names


def _find_attention_writer(calls: list[_Call], block_name: str) -> str | None:
    """Find the child of a block whose output, added to the block's input, is what a later child reads."""
    block_input = next(call.input for call in calls if call.name == block_name)
    if not torch.is_tensor(block_input):
        return None
    children = [call for call in calls if call.name.rpartition(".")[0] == block_name]
    for index, writer in enumerate(children):
        if writer.output is None or writer.output.numel() != block_input.numel():
            continue
        stream = block_input.to(writer.output.device).flatten() + writer.output.flatten()
        for reader in children[index + 1 :]:
            has_same_size = torch.is_tensor(reader.input) and reader.input.numel() == len(stream)
            if has_same_size and torch.equal(reader.input.flatten().to(stream), stream):
                return writer.name
    return None

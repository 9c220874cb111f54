"""Puts one batch's hooks on the stock model. They edit, read, and end a pass early, on either path."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from lab.errors import InputError
from lab.hooks.attention.kernels import without_cudnn_attention
from lab.hooks.attention.taps import TAPPED, Queries, listening
from lab.hooks.engine.edits.stream import edit_rounds
from lab.hooks.engine.edits.weights import WeightEdits
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.kernels.cpu import cpu_kernels
from lab.hooks.engine.kernels.gpu import gpu_kernels
from lab.hooks.engine.patterns import PatternReader
from lab.hooks.engine.reads import ActivationReader, Read
from lab.hooks.engine.rows import Ints, Layout, Point, Row
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.introspection.foreign_hooks import has_observer
from lab.hooks.introspection.observation import first_output, hidden_input, with_first_output
from lab.hooks.sites import INSIDE_ATTENTION, MODULE, block_of, find_tap


class _EarlyStop(Exception):
    """Carries a block's output out of the forward pass."""


class Batch:
    """Rows that run together, with their edits and their reader."""

    layout: Layout
    """The tokens of the pass that is running. The path sets it."""

    def __init__(
        self,
        anatomy: Anatomy,
        rows: Sequence[Row],
        read: Read | None = None,
        new_tokens: int = 0,
        separate_rows: bool = False,
    ) -> None:
        """Prepare the rows' ids and edits. With `separate_rows`, no two rows share a token."""
        self.anatomy = anatomy
        self.rows = rows
        self.lengths = np.array([len(row.tokens.ids) - row.n_skipped for row in rows])
        self.ids = np.zeros((len(rows), self.lengths.max()), np.int64)
        for index, row in enumerate(rows):
            length = self.lengths[index]
            self.ids[index, :length] = row.tokens.ids[:length]

        self.rounds = edit_rounds(rows, self.ids.shape[1] + new_tokens)
        self.weights = WeightEdits(rows)
        self.kinds = np.arange(len(rows)) if separate_rows else self.weights.kinds
        """A number for each row. Only rows with the same number may share tokens."""
        self._points = set(self.rounds)
        """The points that are edited or read."""
        self.reader: ActivationReader | None = None
        if read:
            self.reader = PatternReader(read, rows) if read.site == "pattern" else ActivationReader(read, rows)
            self._points |= self.reader.points
        self.blocks_visited_inside = {block_of(anatomy, point) for point in self._points if point[0] != "residual"}
        """The blocks in which something other than the output is edited or read."""
        self.is_observed = has_observer(anatomy.model)
        """Whether a user's hook looks on, so that every module must give its true output for every token."""

        self.gradient_probes: dict[Point, Tensor] | None = None
        """If this is a dict, each point that is read has zeros added to it, whose gradient is the activation's."""
        self.blocks_return_tuples = False
        self.head_sees_all_tokens = False
        self._last_block: int | None = None
        self._tokens_for_head: Ints | None = None
        self._first_block = anatomy.blocks[0]
        self._block_input = Tensor()
        self._layers_by_module: dict[nn.Module, int] = {}

    def marks_by_block(self, depth: int) -> dict[int, list[np.ndarray]]:
        """Group the `EditRound.marks` of the first `depth` blocks by the first block whose result they change."""
        marks_by_block: dict[int, list[np.ndarray]] = defaultdict(list)
        for point, rounds in self.rounds.items():
            # A point before the first block, or after the last, counts as part of that block.
            block = min(max(block_of(self.anatomy, point), 0), self.anatomy.n_layers - 1)
            if block >= depth:
                continue
            if point[0] == "residual":
                block += 1  # The residual is a block's output, so only the next block sees the edit.
            marks_by_block[block] += [edit_round.marks for edit_round in rounds]
        return dict(marks_by_block)

    @contextmanager
    def running(self, attention: str, fast_kernels: bool) -> Iterator[None]:
        """Put the batch's hooks, the named attention and any faster kernels on the model, for the length of the block.

        Our hooks come after the user's own, so theirs fire once and their changes are kept.
        """
        anatomy = self.anatomy
        taps_attention = any(site in INSIDE_ATTENTION for site, _ in self._points)
        if taps_attention:
            self._layers_by_module = anatomy.layers_by_module()
            attention = TAPPED.get(attention, attention)
        with anatomy.borrowed(attention), without_cudnn_attention(), ExitStack() as hooks:
            if self.weights.names:
                self._hook_weights(hooks)
            # Every block is hooked, because a stage may end at any of them.
            points = self._points | {("residual", layer) for layer in range(anatomy.n_layers)}
            # `residual_mid` goes last, as it must hold the edits of the block's input and of the attention's output.
            for point in sorted(points, key=lambda point: point[0] == "residual_mid"):
                self._hook_point(point, hooks)
            if taps_attention:
                hooks.enter_context(listening(self))
            hooks.enter_context(anatomy.model.get_output_embeddings().register_forward_pre_hook(self._on_head))
            # The kernels come last, because they leave alone a module whose parts are hooked.
            if fast_kernels and not torch.is_grad_enabled() and not torch.is_autocast_enabled(anatomy.device.type):
                if anatomy.device.type == "cpu":
                    hooks.enter_context(cpu_kernels(anatomy, self.is_observed))
                elif anatomy.device.type == "cuda":
                    hooks.enter_context(gpu_kernels(anatomy))
            yield

    def run_to(self, last_block: int, **inputs: Any) -> Tensor:
        """Run the model up to a block, and give that block's output [tokens, d_model] before any edit or read of it."""
        self._last_block = last_block
        try:
            self.anatomy.model(**inputs, use_cache=False)
        except _EarlyStop as stop:
            return stop.args[0]
        finally:
            self._last_block = None
        raise InputError(f"this model's forward pass never ran block {last_block}")

    def run_for_logits(self, tokens: Ints, **inputs: Any) -> Tensor:
        """Run the whole model, and give the logits [len(tokens), vocabulary]. The head sees only those tokens."""
        self._tokens_for_head = tokens
        try:
            logits = self.anatomy.model(**inputs, use_cache=False).logits.flatten(0, -2)
            head_has_selected = self._tokens_for_head is None
            return logits if head_has_selected else logits[to_device_of(logits, tokens)]
        finally:
            self._tokens_for_head = None

    def activations(self) -> list[dict[int, Tensor]]:
        """Give what has been read so far, for each row by layer."""
        by_layer = {layer: self.reader.result(layer) for layer in self.reader.read.layers} if self.reader else {}
        return [{layer: values[row] for layer, values in by_layer.items()} for row in range(len(self.rows))]

    def visit(self, point: Point, hidden: Tensor) -> Tensor:
        """Apply a point's edits to activations [tokens, width], read the result if it is wanted, and return it."""
        for edit_round in self.rounds.get(point, ()):
            hidden = edit_round.apply(hidden, self.layout)
        if self.reader and point in self.reader.points:
            if self.gradient_probes is not None:
                self.gradient_probes[point] = torch.zeros_like(hidden, requires_grad=True)
                return hidden + self.gradient_probes[point]
            self.reader.take(point[1], hidden, self.layout)
        return hidden

    def visit_attention(self, site: str, module: nn.Module, values: Tensor) -> Tensor:
        point = (site, self._layers_by_module[module])
        if point not in self._points:
            return values
        visited = self.visit(point, values.flatten(1))
        return visited.view(values.shape) if point in self.rounds or visited.requires_grad else values

    def read_pattern(self, module: nn.Module, pattern_of: Callable[[Queries], Tensor]) -> None:
        layer = self._layers_by_module[module]
        if isinstance(self.reader, PatternReader) and layer in self.reader.read.layers:
            self.reader.take_pattern(layer, pattern_of, self.layout)

    def _hook_weights(self, hooks: ExitStack) -> None:
        edited_names = self.weights.names
        for name, projection in self.anatomy.projections.items():
            if name in edited_names:
                hooks.enter_context(projection.module.register_forward_hook(partial(self._on_projection, name)))
        for name, experts in self.anatomy.fused_experts.items():
            weight_names = (f"{name}.{weight_name}" for weight_name, _ in experts.named_parameters(recurse=False))
            if not edited_names.isdisjoint(weight_names):
                hooks.enter_context(experts.register_forward_hook(partial(self._on_experts, name)))

    def _hook_point(self, point: Point, hooks: ExitStack) -> None:
        """Hook the module that holds a point. A point inside the attention function needs no hook."""
        side, module, shape = find_tap(self.anatomy, *point)
        width = math.prod(shape)
        if side == "output":
            hooks.enter_context(module.register_forward_hook(partial(self._on_output, point, width)))
        elif side == "input":
            on_input = partial(self._on_input, point, width)
            hooks.enter_context(module.register_forward_pre_hook(on_input, with_kwargs=True))
        elif side == "stream after":
            block = self.anatomy.blocks[point[1]]
            hooks.enter_context(block.register_forward_pre_hook(self._keep_block_input, with_kwargs=True))
            hooks.enter_context(module.register_forward_hook(partial(self._on_stream_after, point)))

    def _by_token(self, point: Point, width: int, hidden: Tensor) -> Tensor:
        if hidden.numel() != len(self.layout.rows) * width:
            raise InputError(f"this model's {point[0]} stream has shape {list(hidden.shape)}, not one vector a token")
        return hidden.reshape(-1, width)

    def _on_input(self, point: Point, width: int, _module: nn.Module, args: Any, kwargs: Any) -> Any:
        hidden = hidden_input(args, kwargs)
        hidden = self.visit(point, self._by_token(point, width, hidden)).view(hidden.shape)
        if args:
            return (hidden, *args[1:]), kwargs
        return args, kwargs | {"hidden_states": hidden}

    def _keep_block_input(self, _block: nn.Module, args: Any, kwargs: Any) -> None:
        self._block_input = hidden_input(args, kwargs)

    def _on_stream_after(self, point: Point, _module: nn.Module, _args: Any, output: Any) -> Any:
        """Visit the stream after the attention. No module returns it, so an edit goes into the attention's output."""
        written = first_output(output)
        stream = self._block_input.to(written.device).view(written.shape) + written
        visited = self.visit(point, self._by_token(point, self.anatomy.d_model, stream)).view(stream.shape)
        return with_first_output(output, written + (visited - stream).to(written.dtype))

    def _on_output(self, point: Point, width: int, _module: nn.Module, _args: Any, output: Any) -> Any:
        if point[0] == "residual":
            self.blocks_return_tuples = isinstance(output, tuple | list)
        is_last_block = point == ("residual", self._last_block)
        if not is_last_block and point not in self._points:
            return None
        # A later stage of the packed path runs what precedes the blocks again, and then drops its output.
        is_later_stage = self.anatomy.blocks[0] is not self._first_block
        if point[0] == MODULE and is_later_stage and block_of(self.anatomy, point) < 0:
            return None
        hidden = first_output(output)
        by_token = self._by_token(point, width, hidden)
        if is_last_block:
            raise _EarlyStop(by_token)
        return with_first_output(output, self.visit(point, by_token).view(hidden.shape))

    def _on_projection(self, name: str, _module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.weights.branch(name, args[0], output, self.layout)

    def _on_experts(self, name: str, module: nn.Module, args: Any, output: Tensor) -> Tensor:
        return self.weights.rerun_experts(name, module, args, output, self.layout)

    def _on_head(self, _module: nn.Module, args: Any) -> Any:
        if self._tokens_for_head is None or self.head_sees_all_tokens:
            return None
        hidden = args[0].flatten(0, -2)
        selected = hidden[to_device_of(hidden, self._tokens_for_head)]
        self._tokens_for_head = None  # This tells `run_for_logits` that the tokens have been selected.
        return (selected[None], *args[1:])

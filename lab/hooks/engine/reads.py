"""Says which activations a call reads, and pools them inside the hook, so that a pass keeps only those."""

from collections.abc import Sequence, Sized
from dataclasses import dataclass, replace
from typing import Any, get_args

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from lab.errors import InputError, for_each
from lab.hooks.activations import ReadPoint
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import indices
from lab.hooks.engine.indexing import to_device_of
from lab.hooks.engine.rows import Ints, Layout, Row

At = ReadPoint | int | Sequence[int]
"""A read point, a token's index, or one index for each prompt. Negative indices count from the prompt's end."""
INDEX = "index"
"""The value of `Read.at` when each row has its own `read_position`."""
# A span with this end takes every later token, including those that are still to be generated.
_NO_END = 2**62


@dataclass(frozen=True)
class Read:
    """What a call reads: a site in some layers, at a read point."""

    layers: tuple[Any, ...]
    at: str
    site: str = "residual"
    generating: bool = False
    """Whether the reply is still to be generated."""
    norms: bool = False
    """Whether to keep each token's norm in place of its vector."""
    also: tuple[str, ...] = ()
    """More pooled read points, for text that is already written. Each row then gets [points, d_model]."""
    shapes: tuple[tuple[int, ...], ...] = ()
    """One token's shape at each layer. Without them, a token's value stays flat."""

    def __post_init__(self) -> None:
        for at in (self.at, *self.also):
            if at not in (*get_args(ReadPoint), INDEX):
                raise InputError(f"unknown read point {at!r}; choose from {', '.join(get_args(ReadPoint))}")

    def shape(self, layer: Any) -> tuple[int, ...]:
        return self.shapes[self.layers.index(layer)] if self.shapes else (-1,)

    @property
    def reads_new_tokens(self) -> bool:
        return self.generating and self.at in ("mean_response", "last_response", "all", INDEX)

    def spans(self, tokens: Tokens, position: int | None = None) -> list[tuple[int, int]]:
        """Give the start and stop of the tokens that each read point covers. A `position` takes their place."""
        if position is not None:
            return [(position, position + 1)]
        return [self._span(at, tokens) for at in (self.at, *self.also)]

    def _span(self, at: str, tokens: Tokens) -> tuple[int, int]:
        match at:
            case "all":
                return 0, _NO_END
            case "mean_prompt":
                return 0, tokens.prompt_end
            case "last_prompt":
                return tokens.prompt_end - 1, tokens.prompt_end
            case "end_of_system" if not tokens.system_end:
                raise InputError("end_of_system needs a chat that starts with a system message")
            case "end_of_system" if tokens.system_end:
                return tokens.system_end - 1, tokens.system_end
        if self.generating:
            return tokens.prompt_end, _NO_END
        if not tokens.reply:
            raise InputError(f"{at} needs a chat that ends in a reply, or a generation; this reply is empty")
        start = tokens.prompt_end if at == "mean_response" else tokens.reply_end - 1
        return start, tokens.reply_end


LAST_PROMPT = Read((), "last_prompt")
"""Where a metric reads the logits."""


def locate(read: Read, tokens: Sequence[Tokens], at: Any, new_tokens: int = 0) -> tuple[Read, list[int] | None]:
    """Give the read at `at`, checked against each prompt. Where `at` gives indices, also give each row's position."""
    if isinstance(at, str):
        if at == INDEX:
            raise InputError("give the index itself, as in at=3")
        read = replace(read, at=at)
        for_each("prompt", tokens, read.spans)
        return read, None
    is_one_index = not isinstance(at, Sized) or getattr(at, "ndim", 1) == 0
    wanted = indices([at] * len(tokens) if is_one_index else at)
    if wanted is None or len(wanted) != len(tokens):
        raise InputError(f"at must be a read point, a token's index, or one index for each of {len(tokens)} prompts")

    def position(pair: tuple[Tokens, int]) -> int:
        prompt, index = pair
        length = len(prompt.ids) + new_tokens
        if not -prompt.prompt_end <= index < length:
            raise InputError(
                f"index {index} is outside a row of {length} tokens, {prompt.prompt_end} of them its prompt"
            )
        return index + prompt.prompt_end if index < 0 else index

    positions = for_each("prompt", list(zip(tokens, wanted, strict=True)), position)
    return replace(read, at=INDEX), positions


class ActivationReader:
    """Collects the activations of one batch over all its passes. Each read point of each row has a slot."""

    def __init__(self, read: Read, rows: Sequence[Row]) -> None:
        self.read = read
        self.points = {(read.site, layer) for layer in read.layers}
        spans = [span for row in rows for span in read.spans(row.tokens, row.read_position)]
        self._starts, self._stops = np.array(spans).T
        self._n_slots = len(spans)
        self._slots_per_row = 1 + len(read.also)
        # A pooled read keeps sums and counts. A read of all tokens keeps a chunk from each pass, with its slots.
        self._sums: dict[int, Tensor] = {}
        self._counts = {layer: np.zeros(self._n_slots, np.int64) for layer in read.layers}
        self._chunks: dict[int, list[tuple[Ints, Tensor]]] = {layer: [] for layer in read.layers}
        self._latest_selection: tuple[Layout, Ints, Ints] | None = None

    def take(self, layer: int, hidden: Tensor, layout: Layout) -> None:
        """Keep what is wanted of one pass's activations [tokens, width]."""
        slots, tokens = self._select(layout)
        if self.read.at == "all":
            values = _gather(hidden, tokens)
            chunk = values.norm(dim=-1) if self.read.norms else values
            self._chunks[layer].append((slots, chunk.cpu()))
            return
        if layer not in self._sums:
            self._sums[layer] = hidden.new_zeros(self._n_slots, hidden.shape[-1], dtype=torch.float32)
        if self.read.at == "last_response" and self.read.generating:
            # Any token may turn out to be the last, so each replaces the one before.
            self._sums[layer][to_device_of(hidden, slots)] = _gather(hidden, tokens)
            self._counts[layer][slots] = 1
        elif len(slots):
            self._add_to_sums(layer, hidden, slots, tokens)

    def _add_to_sums(self, layer: int, hidden: Tensor, slots: Ints, tokens: Ints) -> None:
        """Add each token to its slot. `embedding_bag` does so without copying a shared token once for each row."""
        distinct_tokens, places = np.unique(tokens, return_inverse=True)
        counts = np.bincount(slots, minlength=self._n_slots)
        places_by_slot = to_device_of(hidden, places[np.argsort(slots, kind="stable")])
        slot_starts = to_device_of(hidden, counts.cumsum() - counts)
        self._sums[layer] += F.embedding_bag(places_by_slot, _gather(hidden, distinct_tokens), slot_starts, mode="sum")
        self._counts[layer] += counts

    def result(self, layer: int) -> Sequence[Tensor]:
        """Give one tensor for each row. A row that generated nothing has no reply to pool, and gets NaN."""
        if self.read.at == "all":
            return self._all_tokens_by_row(layer)
        means = self._sums[layer].cpu() / torch.from_numpy(self._counts[layer])[:, None]
        means = means.unflatten(1, self.read.shape(layer))
        return means.split(self._slots_per_row) if self.read.also else means.unbind()

    def _all_tokens_by_row(self, layer: int) -> list[Tensor]:
        rows = np.concatenate([slots for slots, _ in self._chunks[layer]])
        values = torch.cat([chunk for _, chunk in self._chunks[layer]])
        if not self.read.norms:
            values = values.unflatten(1, self.read.shape(layer))
        order = torch.from_numpy(np.argsort(rows, kind="stable"))
        return [values[row_tokens] for row_tokens in order.split(np.bincount(rows).tolist())]

    def _select(self, layout: Layout) -> tuple[Ints, Ints]:
        """Pair each slot with the tokens of this pass that fall in its span. All layers of a pass use one selection."""
        if self._latest_selection is None or self._latest_selection[0] is not layout:
            rows, positions, tokens = layout.occurrences()
            slots = rows * self._slots_per_row + np.arange(self._slots_per_row)[:, None]
            in_span = (positions >= self._starts[slots]) & (positions < self._stops[slots])
            self._latest_selection = (layout, slots[in_span], np.broadcast_to(tokens, slots.shape)[in_span])
        return self._latest_selection[1:]


def _gather(hidden: Tensor, tokens: Ints) -> Tensor:
    return hidden.index_select(0, to_device_of(hidden, tokens)).float()

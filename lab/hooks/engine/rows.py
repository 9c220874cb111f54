"""The engine's unit of work: tokens, edits that are checked against the model, and sampling settings."""

from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lab.hooks.chat.reasoning import ReplyParser
from lab.hooks.chat.tokens import Tokens

if TYPE_CHECKING:
    from lab.hooks.engine.local import LocalEngine

Ints = NDArray[np.int64]
Point = tuple[str, Any]
"""A site and a layer's number. At the site `module`, the module's path takes the place of the number."""


@dataclass(frozen=True, eq=False)
class StreamChange:
    """An edit of activations. Changes with equal keys do the same to equal inputs, so their rows can share work."""

    key: Hashable
    point: Point
    where: slice | list[int]
    addend: Callable[[], Tensor] | None = None
    transform: Callable[[Tensor, Ints], Tensor] | None = None
    """Takes [tokens, width] and the tokens' positions."""


class Factors(NamedTuple):
    """A change of `x @ down @ up` to a projection's output. Without `down`, `up` is the whole matrix."""

    down: Tensor | None
    up: Tensor


@dataclass(frozen=True, eq=False)
class WeightChange:
    """An edit of weights. Its factors are made when a batch needs them, so a sweep never holds them all."""

    key: Hashable
    factors: Callable[[], Mapping[str, Factors]]
    size: int
    """Entries in all its factors."""
    dropout: Callable[[Tensor], Tensor] | None = None


class Amplification(NamedTuple):
    alpha: float
    against: "LocalEngine | None"
    """None stands for the row's own model."""


LogitChange = Amplification | Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Row:
    tokens: Tokens
    stream: tuple[StreamChange, ...] = ()
    weights: tuple[WeightChange, ...] = ()
    edits_key: tuple[tuple[Hashable, ...], ...] = ()
    """Equal for rows that were given equal edits. Each edit's part starts with the name of its kind."""
    temperature: float = 0.0
    seed: int = 0
    unused: int = 0
    """Tokens at the end that need not go through the model."""
    read_position: int | None = None
    """The token that is read, where `at` gives each row an index."""
    prompt_number: int = 0
    """What a metric or a loss is told about this row."""
    new_parser: Callable[[], ReplyParser] | None = None
    """For a row that reasons or has stop strings: makes the parser that says when its answer ends."""
    top_k: int | None = None
    top_p: float = 1.0
    logit_changes: tuple[LogitChange, ...] = ()
    twin_of: int | None = None
    """For a row that is there for `Amplify` to compare with: the index in the batch of the row that it follows."""

    @property
    def references(self) -> list["LocalEngine | None"]:
        """The distinct models that the row is amplified against."""
        return list(dict.fromkeys(item.against for item in self.logit_changes if isinstance(item, Amplification)))

    def without_edits(self) -> "Row":
        return Row(self.tokens, read_position=self.read_position)

    @property
    def weights_key(self) -> tuple[Hashable, ...]:
        return tuple(change.key for change in self.weights)

    @property
    def edit_names(self) -> list[Hashable]:
        return [key[0] for key in self.edits_key]


@dataclass(frozen=True, eq=False)
class Layout:
    """Whose tokens a forward pass holds, in the order of its flattened hidden states."""

    rows: Ints
    """For a shared token, any of its rows: they agree on all that has happened to it."""
    positions: Ints
    """-1 for padding."""
    paths: Ints | None = None
    """Where rows share tokens: [row, position] to token, and -1 past a row's end."""
    first_new: Ints | None = None
    """Where a pass repeats tokens that an earlier one has run: each row's first position that is new."""

    def occurrences(self) -> tuple[Ints, Ints, Ints]:
        """Every new (row, position, token), so a shared token appears once for each of its rows."""
        if self.paths is not None:
            rows, positions = np.nonzero(self.paths >= 0)
            return rows, positions, self.paths[rows, positions]
        floor = 0 if self.first_new is None else np.maximum(self.first_new[self.rows], 0)
        tokens = np.flatnonzero(self.positions >= floor)
        return self.rows[tokens], self.positions[tokens], tokens

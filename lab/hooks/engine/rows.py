"""The row, which is the engine's unit of work: tokens, changes and sampling settings.

A change is a user's edit after it has been checked against the model, in the form in which the engine applies it.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from lab.hooks.chat.reasoning import ReplyParser
from lab.hooks.chat.tokens import Tokens

ReferenceEngine = Any
"""Another model's `LocalEngine`, or None for this model. A row only carries it, so it need not import the class."""

Ints = NDArray[np.int64]
Point = tuple[str, Any]
"""A site and a layer's number. At the site `module`, the module's path takes the place of the number."""


class Addition(NamedTuple):
    """The effect `h + vector`."""

    vector: Tensor


class Clamping(NamedTuple):
    """The effect `h + (value - h . u) * u`, on each of some equal parts of `h`."""

    unit_vectors: Tensor
    """The vector `u` of each part, as [parts, width / parts]. It is zero for a part that stays as it is."""
    value: Tensor


class Replacement(NamedTuple):
    """The effect of putting given values in place of some entries of `h`."""

    values: Tensor
    """[1, width] for every position alike, or [positions, width] in the order of the change's `where`."""
    is_replaced: Tensor
    """Whether each of the entries is replaced."""


Effect = Addition | Clamping | Replacement | Callable[[Tensor], Tensor]
"""What a change does to one token's flat activations `h`. A function takes and returns [tokens, width]."""


@dataclass(frozen=True, eq=False)
class StreamChange:
    """An edit of activations. Changes with equal keys do the same to equal inputs, so their rows can share work."""

    key: Hashable
    point: Point
    where: slice | list[int]
    """The positions in the row at which it acts."""
    effect: Callable[[], Effect]
    """Makes the effect when a batch needs it, so that a sweep never holds all its vectors."""
    mixes_tokens: bool = False
    """Whether one token's result may depend on the row's other tokens, as it may in a user's function."""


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
    """The number of entries in all its factors, which the scheduler counts as memory."""
    dropout: Callable[[Tensor], Tensor] | None = None


class Amplification(NamedTuple):
    """The change `logits + alpha * (logits - reference logits)`."""

    alpha: float | Tensor
    """A number, or one for each row of the logits as [rows, 1]."""
    against: ReferenceEngine
    """The engine that gives the reference logits. None stands for the row's own model without its edits."""


LogitChange = Amplification | Callable[[Tensor], Tensor]


@dataclass(frozen=True, eq=False)
class Row:
    """One item of a batch."""

    tokens: Tokens
    stream: tuple[StreamChange, ...] = ()
    weights: tuple[WeightChange, ...] = ()
    edits_key: tuple[tuple[Hashable, ...], ...] = ()
    """Equal for rows that were given equal edits. Each edit's part starts with the name of its kind."""
    temperature: float = 0.0
    seed: int = 0
    n_skipped: int = 0
    """How many tokens at the end need not go through the model."""
    read_position: int | None = None
    """The token that is read, where `at` gives each row an index."""
    prompt_number: int = 0
    """The number by which a metric or a loss knows this row's prompt."""
    new_parser: Callable[[], ReplyParser] | None = None
    """Makes the parser that says when the answer ends. Only a row that reasons or has stop strings needs one."""
    top_k: int | None = None
    top_p: float = 1.0
    logit_changes: tuple[LogitChange, ...] = ()
    twin_of: int | None = None
    """A twin is an unedited copy of a row, for `Amplify` to compare with. This is that row's index in the batch."""

    @classmethod
    def of_prompt(cls, ids: Sequence[int]) -> "Row":
        """Make a row without edits, whose tokens are all prompt."""
        return cls(Tokens(tuple(ids), prompt_end=len(ids), reply_end=len(ids)))

    @property
    def references(self) -> list[ReferenceEngine]:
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
    """Says which row and position each token of a forward pass has, in the order of the flattened hidden states."""

    rows: Ints
    """Each token's row. A shared token has any one of its rows, since they agree on all that has happened to it."""
    positions: Ints
    """Each token's position in its row, and -1 for padding."""
    paths: Ints | None = None
    """The token at each [row, position], and -1 past a row's end. It is set only where rows can share tokens."""
    first_new: Ints | None = None
    """Each row's first position that no earlier pass has run. It is set only where a pass may repeat tokens."""

    def occurrences(self) -> tuple[Ints, Ints, Ints]:
        """List the row, position and index of every new token. A shared token appears once for each of its rows."""
        if self.paths is not None:
            rows, positions = np.nonzero(self.paths >= 0)
            return rows, positions, self.paths[rows, positions]
        first_position = 0 if self.first_new is None else np.maximum(self.first_new[self.rows], 0)
        tokens = np.flatnonzero(self.positions >= first_position)
        return self.rows[tokens], self.positions[tokens], tokens

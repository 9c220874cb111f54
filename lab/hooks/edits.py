"""Edits: values that say what to change in one row's forward pass. None of them writes to the model."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from numpy.typing import ArrayLike
from torch import Tensor

Vector = Tensor | ArrayLike | Mapping[int, Tensor]
"""A `Direction` stands for its vector at the edit's layer."""
Site = Literal["residual", "attention", "mlp"]
Positions = Literal["all", "prompt", "response"] | Sequence[int]
"""`response` starts at the last prompt token. Negative indices count from the prompt's end."""


@dataclass(frozen=True, eq=False)
class Steer:
    """Add `scale * vector`."""

    vector: Vector
    layer: int | str
    scale: float = 1.0
    positions: Positions = "all"
    site: Site = "residual"


@dataclass(frozen=True, eq=False)
class ProjectOut:
    """Remove the component along `vector`."""

    vector: Vector
    layer: int | str
    positions: Positions = "all"
    site: Site = "residual"


@dataclass(frozen=True, eq=False)
class Clamp:
    """Set the component along `vector / |vector|` to `value`."""

    vector: Vector
    layer: int | str
    value: float
    positions: Positions = "all"
    site: Site = "residual"


@dataclass(frozen=True, eq=False)
class Patch:
    """Overwrite with `values`: one vector for every position, or [positions, d_model] with one for each."""

    values: Tensor | ArrayLike
    layer: int | str
    positions: Positions = "all"
    site: Site = "residual"


@dataclass(frozen=True, eq=False)
class Apply:
    """Replace activations with `function(activations)`.

    It is called with one row's [tokens, d_model] at a time: the prompt at once, then each new token.
    """

    function: Callable[[Tensor], Tensor]
    layer: int | str
    positions: Positions = "all"
    site: Site = "residual"


@dataclass(frozen=True)
class ActivationNoise:
    """Add one random direction, of length `alpha * norm`, to the residual stream.

    `norm` defaults to `model.usual_norms()[layer]`, which does not depend on the rows of the call.
    """

    layer: int | str
    alpha: float
    seed: int = 0
    positions: Positions = "all"
    norm: float | None = None


@dataclass(frozen=True)
class WeightNoise:
    """Add a random product with RMS entry `sigma` to every projection in the blocks. `rank=None` is full rank."""

    sigma: float
    seed: int = 0
    rank: int | None = 8


@dataclass(frozen=True)
class Adapter:
    """A LoRA in PEFT's format, for this row alone."""

    folder: str | Path
    scale: float = 1.0


Edit = Steer | ProjectOut | Clamp | Patch | Apply | ActivationNoise | WeightNoise | Adapter
Edits = Sequence[Edit] | Sequence[Sequence[Edit]]
"""One list for all rows, or one list a row."""

"""Turns an edit of activations into the arithmetic that the engine applies to [tokens, width]."""

import math
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.checks import indices
from lab.hooks.engine.rows import Ints
from lab.hooks.introspection.observation import Shape

Transform = Callable[[Tensor, Ints], Tensor]


class Units(NamedTuple):
    """The part of one token's value at a site that an edit acts on."""

    site: str
    site_shape: Shape
    chosen: tuple[int, ...] | None
    """Indices along the first axis: heads or neurons. None stands for all."""

    @classmethod
    def checked(cls, site: str, site_shape: Shape, units: Any) -> "Units":
        if units is None:
            return cls(site, site_shape, None)
        listed = indices([units] if getattr(units, "ndim", 0) == 0 and hasattr(units, "__index__") else units)
        if not listed or len(set(listed)) < len(listed):
            raise InputError(f"units must be one or more different whole numbers, not {units!r}")
        count = site_shape[0]
        for unit in listed:
            if not 0 <= unit < count:
                raise InputError(f"unit {unit} is out of range: the {site} site has units 0 to {count - 1}")
        return cls(site, site_shape, tuple(listed))

    @property
    def shape(self) -> Shape:
        return self.site_shape if self.chosen is None else (len(self.chosen), *self.site_shape[1:])

    def select(self, values: Tensor) -> Tensor:
        """Cut one token's value down to the chosen units. A value for those alone, or for one head, stays as it is."""
        is_for_one_head = len(self.site_shape) > 1 and values.shape == self.site_shape[1:]
        return values if is_for_one_head else self.select_by_position(values[None], values.shape)[0]

    def select_by_position(self, values: Tensor, given_shape: Any = None) -> Tensor:
        """Do the same for [positions, ...]. An error names `given_shape`, by default that of the values."""
        if values.shape[1:] in (self.site_shape, (math.prod(self.site_shape),)):
            whole = values.reshape(len(values), *self.site_shape)
            return whole if self.chosen is None else whole[:, list(self.chosen)]
        if values.shape[1:] == self.shape:
            return values
        shown = list(values.shape if given_shape is None else given_shape)
        if len(self.site_shape) == 1 and self.chosen is None:
            raise InputError(
                f"the vector has shape {shown}, but the model's width is {self.site_shape[0]} at the {self.site} site"
            )
        raise InputError(
            f"the values have shape {shown}, but one token at the {self.site} site has shape "
            f"{list(self.site_shape)}, and the units that are edited have {list(self.shape)}"
        )

    def addend(self, vector: Tensor, scale: Any) -> Tensor:
        """Give `scale * vector` on the chosen units and zero on the rest, as one flat vector."""
        scaled = (vector * scale).expand(self.shape)
        if self.chosen is None:
            return scaled.flatten()
        return torch.zeros(self.site_shape).index_copy(0, torch.tensor(self.chosen), scaled).flatten()

    def restricted(self, transform: Transform) -> Transform:
        """Make a function of [tokens, *shape] act on the chosen units of [tokens, width]."""
        return partial(_on_units, self, transform)


class Learnable(NamedTuple):
    """A checked tensor or number, and a name that equal ones share."""

    value: Any
    name: Hashable


def _on_units(units: Units, transform: Transform, hidden: Tensor, positions: Ints) -> Tensor:
    shaped = hidden.unflatten(1, units.site_shape)
    if units.chosen is None:
        return transform(shaped, positions).flatten(1)
    chosen = torch.tensor(units.chosen).to(hidden.device, non_blocking=True)
    edited = transform(shaped.index_select(1, chosen), positions)
    return shaped.index_copy(1, chosen, edited.to(shaped)).flatten(1)


def clamp(unit: Tensor, value: Any, hidden: Tensor, _positions: Ints) -> Tensor:
    """With a vector of one head's size, each head is clamped by itself."""
    unit = unit.to(hidden.device)
    exact = hidden.float()
    component = exact.flatten(-unit.ndim) @ unit.flatten()
    return exact + (value - component).view(*component.shape, *[1] * unit.ndim) * unit


def fill(values: Tensor, hidden: Tensor, _positions: Ints) -> Tensor:
    return values.expand_as(hidden)


def patch(values: Tensor, index_at: Mapping[int, int], _hidden: Tensor, positions: Ints) -> Tensor:
    return values[[index_at[position] for position in positions.tolist()]]


def call(function: Callable[[Tensor], Tensor], hidden: Tensor, _positions: Ints) -> Tensor:
    result = function(hidden)
    if not isinstance(result, Tensor) or result.shape != hidden.shape:
        raise InputError(f"the function given to Apply must return a tensor of its input's shape, {list(hidden.shape)}")
    return result

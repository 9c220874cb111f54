"""The arithmetic of the edits of activations, and the choice of the heads or neurons that it acts on."""

import math
from collections.abc import Callable, Mapping
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.checks import indices
from lab.hooks.engine.rows import Ints
from lab.hooks.introspection.observation import Shape

Transform = Callable[[Tensor, Ints], Tensor]
"""Takes the activations of some tokens and their positions, and returns the edited activations."""


class UnitSelection(NamedTuple):
    """The part of one token's value at a site that an edit acts on."""

    site: str
    site_shape: Shape
    chosen: tuple[int, ...] | None
    """Indices along the first axis: heads or neurons. None stands for all."""

    @classmethod
    def checked(cls, site: str, site_shape: Shape, units: Any) -> "UnitSelection":
        """Check an edit's `units` against the site's shape."""
        if units is None:
            return cls(site, site_shape, None)
        is_one_number = getattr(units, "ndim", 0) == 0 and hasattr(units, "__index__")
        chosen = indices([units] if is_one_number else units)
        if not chosen or len(set(chosen)) < len(chosen):
            raise InputError(f"units must be one or more different whole numbers, not {units!r}")
        n_units = site_shape[0]
        for unit in chosen:
            if not 0 <= unit < n_units:
                raise InputError(f"unit {unit} is out of range: the {site} site has units 0 to {n_units - 1}")
        return cls(site, site_shape, tuple(chosen))

    @property
    def shape(self) -> Shape:
        """The shape of one token's value on the chosen units."""
        return self.site_shape if self.chosen is None else (len(self.chosen), *self.site_shape[1:])

    def select(self, values: Tensor) -> Tensor:
        """Cut one token's value down to the chosen units. A value for those alone, or for one head, stays as it is."""
        is_for_one_head = len(self.site_shape) > 1 and values.shape == self.site_shape[1:]
        if is_for_one_head:
            return values
        return self.select_by_position(values[None], shape_in_error=values.shape)[0]

    def select_by_position(self, values: Tensor, shape_in_error: Any = None) -> Tensor:
        """Cut values [positions, ...] down to the chosen units. Their heads may lie end to end on one axis."""
        token_shape = values.shape[1:]
        flat_site_shape = (math.prod(self.site_shape),)
        if token_shape in (self.site_shape, flat_site_shape):
            all_units = values.reshape(len(values), *self.site_shape)
            return all_units if self.chosen is None else all_units[:, list(self.chosen)]
        if token_shape == self.shape:
            return values
        raise self._wrong_shape(list(values.shape if shape_in_error is None else shape_in_error))

    def addend(self, vector: Tensor, scale: Any) -> Tensor:
        """Return one flat vector that is `scale * vector` on the chosen units, and zero on the rest."""
        scaled = (vector * scale).expand(self.shape)
        if self.chosen is None:
            return scaled.flatten()
        return torch.zeros(self.site_shape).index_copy(0, torch.tensor(self.chosen), scaled).flatten()

    def restricted(self, transform: Transform) -> Transform:
        """Turn a transform of the chosen units into one of the flat [tokens, width] that the engine passes."""
        return partial(_transform_units, self, transform)

    def _wrong_shape(self, shape: list[int]) -> InputError:
        if len(self.site_shape) == 1 and self.chosen is None:
            return InputError(
                f"the vector has shape {shape}, but the model's width is {self.site_shape[0]} at the {self.site} site"
            )
        return InputError(
            f"the values have shape {shape}, but one token at the {self.site} site has shape "
            f"{list(self.site_shape)}, and the units that are edited have {list(self.shape)}"
        )


def _transform_units(units: UnitSelection, transform: Transform, hidden: Tensor, positions: Ints) -> Tensor:
    by_unit = hidden.unflatten(1, units.site_shape)
    if units.chosen is None:
        return transform(by_unit, positions).flatten(1)
    chosen = torch.tensor(units.chosen).to(hidden.device, non_blocking=True)
    edited = transform(by_unit.index_select(1, chosen), positions)
    return by_unit.index_copy(1, chosen, edited.to(by_unit)).flatten(1)


# Each function below becomes a `Transform` once its leading arguments are bound.


def clamp(unit_vector: Tensor, value: Any, hidden: Tensor, _positions: Ints) -> Tensor:
    """Return `h + (value - h . u) * u`. If the vector `u` has one head's size, each head is clamped by itself."""
    unit_vector = unit_vector.to(hidden.device)
    hidden = hidden.float()
    component = hidden.flatten(-unit_vector.ndim) @ unit_vector.flatten()
    vector_axes = (1,) * unit_vector.ndim
    shortfall = (value - component).view(*component.shape, *vector_axes)
    return hidden + shortfall * unit_vector


def fill(values: Tensor, hidden: Tensor, _positions: Ints) -> Tensor:
    """Give every token the same values."""
    return values.expand_as(hidden)


def patch(values: Tensor, index_by_position: Mapping[int, int], _hidden: Tensor, positions: Ints) -> Tensor:
    """Give each token the entry of `values` that belongs to its position."""
    return values[[index_by_position[position] for position in positions.tolist()]]


def call(function: Callable[[Tensor], Tensor], hidden: Tensor, _positions: Ints) -> Tensor:
    """Call the user's function, and check what it returns."""
    result = function(hidden)
    if not isinstance(result, Tensor) or result.shape != hidden.shape:
        raise InputError(f"the function given to Apply must return a tensor of its input's shape, {list(hidden.shape)}")
    return result

"""Chooses the heads or neurons that an edit acts on, and states the edit's effect on the whole width of its site."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.checks import indices
from lab.hooks.engine.rows import Addition, Clamping, Replacement
from lab.hooks.introspection.observation import Shape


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

    def addition(self, vector: Tensor, scale: Any) -> Addition:
        """Make the effect that adds `scale * vector` to the chosen units."""
        return Addition(self._widened((vector * scale)[None])[0])

    def clamping(self, vector: Tensor, value: Any) -> Clamping:
        """Make the effect that sets the component along `vector`. A vector of one head's size clamps each head."""
        unit_vector = self._widened((vector / vector.norm())[None])
        n_parts = 1 if vector.ndim == len(self.site_shape) else self.site_shape[0]
        return Clamping(unit_vector.view(n_parts, -1), torch.as_tensor(value, dtype=torch.float32, device="cpu"))

    def replacement(self, values: Tensor) -> Replacement:
        """Make the effect that puts values [positions, ...] in place of the chosen units."""
        return Replacement(self._widened(values), self._widened(values.new_ones(1, dtype=torch.bool))[0])

    def restricted(self, function: Callable[[Tensor], Tensor]) -> Callable[[Tensor], Tensor]:
        """Turn the user's function of the chosen units into one of the flat [tokens, width] that the engine passes."""
        return partial(_call_on_units, self, function)

    def _widened(self, values: Tensor) -> Tensor:
        """Turn [n, ...] into [n, the site's width], with zeros on the other units. Missing axes are broadcast."""
        missing_axes = (1,) * (1 + len(self.shape) - values.ndim)
        on_chosen = values.reshape(len(values), *missing_axes, *values.shape[1:]).expand(-1, *self.shape)
        if self.chosen is None:
            return on_chosen.flatten(1)
        zeros = values.new_zeros(len(values), *self.site_shape)
        return zeros.index_copy(1, torch.tensor(self.chosen, device=values.device), on_chosen).flatten(1)

    def _wrong_shape(self, shape: list[int]) -> InputError:
        if len(self.site_shape) == 1 and self.chosen is None:
            return InputError(
                f"the vector has shape {shape}, but the model's width is {self.site_shape[0]} at the {self.site} site"
            )
        return InputError(
            f"the values have shape {shape}, but one token at the {self.site} site has shape "
            f"{list(self.site_shape)}, and the units that are edited have {list(self.shape)}"
        )


def _call_on_units(units: UnitSelection, function: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    by_unit = hidden.unflatten(1, units.site_shape)
    if units.chosen is None:
        return _checked_call(function, by_unit).flatten(1)
    chosen = torch.tensor(units.chosen).to(hidden.device, non_blocking=True)
    edited = _checked_call(function, by_unit.index_select(1, chosen))
    return by_unit.index_copy(1, chosen, edited.to(by_unit)).flatten(1)


def _checked_call(function: Callable[[Tensor], Tensor], hidden: Tensor) -> Tensor:
    result = function(hidden)
    if not isinstance(result, Tensor) or result.shape != hidden.shape:
        raise InputError(f"the function given to Apply must return a tensor of its input's shape, {list(hidden.shape)}")
    return result

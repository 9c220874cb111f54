"""Checks the vectors and numbers in a call's edits, and gives each a key by which equal ones are recognised."""

from collections.abc import Hashable
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.checks import finite


class EditValue(NamedTuple):
    """A checked tensor or number. Equal values have equal keys, which lets their rows share work."""

    value: Any
    key: Hashable


class EditValues:
    """Serves one call, and converts each distinct object once, however many rows use it."""

    def __init__(self, differentiable: bool) -> None:
        """Set up for one call. With `differentiable`, tensors that require gradients stay in the graph."""
        self._differentiable = differentiable
        self._by_id: dict[int, EditValue] = {}
        # Python gives a freed object's id to a new one, so every object in `_by_id` is kept alive.
        self._originals: list[Any] = []

    def tensor(self, values: Any) -> EditValue:
        """Return the values as a float32 tensor on the CPU."""
        if id(values) not in self._by_id:
            self._by_id[id(values)] = self._convert(values)
            self._originals.append(values)
        return self._by_id[id(values)]

    def number(self, value: Any, name: str) -> EditValue:
        """Return a float, or a tensor without axes if the number is being learned. An error calls it `name`."""
        if self._is_learned(value) and value.numel() == 1:
            learned = self.tensor(value)
            return EditValue(learned.value.reshape(()), learned.key)
        number = finite(value, name)
        return EditValue(number, number)

    def edit_key(self, edit: Any) -> tuple[Hashable, ...]:
        """Make a key that equal edits share: the name of the edit's class, and a key for each of its fields."""
        tensors = self._by_id
        fields = (tensors[id(field)].key if id(field) in tensors else repr(field) for field in vars(edit).values())
        return type(edit).__name__, *fields

    def _convert(self, values: Any) -> EditValue:
        is_learned = self._is_learned(values)
        tensor = values.to("cpu", torch.float32) if is_learned else _detached_tensor(values)
        if not tensor.isfinite().all():
            raise InputError("the vector holds NaN or infinite values")
        if is_learned:
            # Two tensors with equal values still need gradients of their own.
            return EditValue(tensor, ("learned", id(values)))
        return EditValue(tensor, (tuple(tensor.shape), tensor.numpy().tobytes()))

    def _is_learned(self, value: Any) -> bool:
        return self._differentiable and isinstance(value, Tensor) and value.requires_grad


def _detached_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", torch.float32)
    try:
        return torch.from_numpy(np.array(values, np.float32))
    except (TypeError, ValueError):
        raise InputError(f"the vector must hold numbers, and this {type(values).__name__} does not") from None

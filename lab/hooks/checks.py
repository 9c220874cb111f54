"""Turns a caller's arguments into plain Python values, or raises an error that names the argument."""

import math
import operator
from collections.abc import Iterable
from typing import Any

import torch

from lab.errors import InputError

_DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


def finite(value: Any, name: str, least: float = -math.inf) -> float:
    """Return the value as a float, if it is finite and not below `least`."""
    try:
        number = float(value)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not math.isfinite(number) or number < least:
        bound = " from 0" if least == 0 else ""
        raise InputError(f"{name} must be a finite number{bound}, not {value!r}")
    return number


def whole(value: Any, name: str, least: float = -math.inf) -> int:
    """Return the value as an int, if it is of an integer type and not below `least`."""
    try:
        number = operator.index(value)
    except TypeError:
        raise InputError(f"{name} must be a whole number, not {value!r}") from None
    if number < least:
        raise InputError(f"{name} must be at least {least}, not {number}")
    return number


def indices(values: Any) -> list[int] | None:
    """Read a list, a range or an array of whole numbers. Anything else gives None."""
    if hasattr(values, "tolist"):
        values = values.tolist()
    try:
        # A mask of booleans would pass for the indices 0 and 1.
        if isinstance(values, str) or any(isinstance(value, bool) for value in values):
            return None
        return [operator.index(value) for value in values]
    except TypeError:
        return None


def one_or_several(values: Any) -> list[Any]:
    """Return the values as a list. A single value, such as a string or a tensor with no axes, gives a list of one."""
    is_single = isinstance(values, str) or not isinstance(values, Iterable) or getattr(values, "ndim", None) == 0
    return [values] if is_single else list(values)


def float_dtype(dtype: str | torch.dtype) -> torch.dtype:
    """Return the torch dtype with this name, if a model can run in it."""
    name = str(dtype).removeprefix("torch.")
    if name not in _DTYPES:
        raise InputError(f"unknown dtype {dtype}; choose from {', '.join(_DTYPES)}")
    return _DTYPES[name]

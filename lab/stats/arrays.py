"""Array types, and small checks and conversions of arrays."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from lab.errors import InputError

Floats = NDArray[np.float64]
Ints = NDArray[np.int64]
Bools = NDArray[np.bool_]

# One prompt's float32 activations differ by less than this share from batch to batch.
_FLOAT32_ROUNDING = 1e-5


def as_array(values: Any, what: str) -> Floats:
    """Convert a tensor, an array or nested lists to finite float64 values. `what` names them in an error."""
    if hasattr(values, "detach"):
        values = values.detach().cpu().double().numpy()
    try:
        array = np.asarray(values, np.float64)
    except (TypeError, ValueError):
        raise InputError(f"{what} must be an array of numbers, and this {type(values).__name__} is not") from None
    if not np.isfinite(array).all():
        raise InputError(f"there are NaN or infinite values in {what}")
    return array


def is_constant(rows: Floats) -> bool:
    """Say whether all rows are equal, up to float32 rounding."""
    return bool(np.linalg.norm(rows - rows[0]) <= _FLOAT32_ROUNDING * np.linalg.norm(rows))


def unit_vectors(vectors: Floats, negligible: Floats | float = 0) -> Floats:
    """Scale each vector along the last axis to length 1. One no longer than `negligible` becomes zero."""
    lengths = np.linalg.norm(vectors, axis=-1, keepdims=True)
    return vectors / np.where(lengths > negligible, lengths, np.inf)


def none_if_nan(value: float) -> float | None:
    """Convert NaN to None, which is how a result stores a missing number."""
    return None if np.isnan(value) else float(value)

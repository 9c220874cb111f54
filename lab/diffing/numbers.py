"""Numbers as a result stores them."""

import math


def none_if_nan(value: float) -> float | None:
    """Turn NaN, which JSON cannot hold, into a missing value."""
    return None if math.isnan(value) else float(value)

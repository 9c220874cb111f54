"""Finds sigma_max, the strength of weight noise at which a model stops making sense. It never looks at hits."""

import math
from collections.abc import Callable
from typing import NamedTuple

# The search starts here and multiplies or divides by the stride, until the model's state flips or a limit is reached.
_START = 2**-7
_STRIDE = 4.0
# Each limit is a whole number of strides from the start, so the search lands on it exactly.
_MIN_SIGMA = 2**-19
_MAX_SIGMA = 2.0
# These narrow one stride to a factor of 4 ** (1 / 8) = 1.19.
_BISECTIONS = 3
# The longest search tries the start, six strides down to the lower limit, and the bisections.
MAX_STEPS = 7 + _BISECTIONS
# A step tests each draw of noise on this many prompts, because a new draw costs more than a further prompt.
PROMPTS_PER_DRAW = 4


class SigmaSearch(NamedTuple):
    sigma_max: float
    """The smallest sigma tried that broke the model, or else the limit that the search reached."""
    found_edge: bool
    """False if the model was broken at every sigma, or at none."""


def find_sigma_max(is_broken: Callable[[float], bool]) -> SigmaSearch:
    """Find a sigma that breaks the model and is at most a fifth larger than one that does not."""
    sigma = _START
    starts_broken = is_broken(sigma)
    while True:
        if sigma in (_MIN_SIGMA, _MAX_SIGMA):
            return SigmaSearch(sigma, found_edge=False)
        previous_sigma = sigma
        sigma = sigma / _STRIDE if starts_broken else sigma * _STRIDE
        if is_broken(sigma) != starts_broken:
            break

    intact_sigma, broken_sigma = sorted((previous_sigma, sigma))
    for _ in range(_BISECTIONS):
        middle = math.sqrt(intact_sigma * broken_sigma)
        if is_broken(middle):
            broken_sigma = middle
        else:
            intact_sigma = middle
    return SigmaSearch(broken_sigma, found_edge=True)

"""The margins of a 95% interval for a mean over clusters, which may be few, of uneven size, or skewed."""

import math
from typing import Any

import numpy as np
import scipy

Z = 1.959963984540054
"""The normal distribution has 95% of its mass within this many standard deviations."""
# The Cornish-Fisher expansion overshoots far out in the tail, where Student's quantile lies for two or three clusters.
_MAX_EXPANDED_QUANTILE = 3


def effective_count(sizes: Any) -> float:
    """Count how many clusters of equal size would weigh as evenly as these do (Kish's formula)."""
    sizes = np.asarray(sizes, float)
    return float(sizes.sum() ** 2 / (sizes @ sizes))


def student_quantile(count: Any) -> Any:
    """Give how many standard errors a 95% interval reaches to each side of a mean of `count` clusters."""
    return scipy.special.stdtrit(np.maximum(count - 1, 1), 0.975)


def unshrunk(deviations: Any, shares: Any, count: Any) -> Any:
    """Scale the clusters' deviations from their mean, so that their squares add up to the variance of that mean.

    A cluster pulls the mean towards itself by its share of the weight, which shrinks its deviation. `count` is the
    effective count. For n equal clusters, the factor on the variance is the usual n / (n - 1).
    """
    return deviations / np.sqrt(np.maximum(1 - 2 * shares + 1 / count, 1e-12))


def student_margins(squares: Any, cubes: Any, count: Any, unevenness: float = 1) -> tuple[Any, Any]:
    """Give the distances from a mean down to its interval's low end, and up to its high end.

    `squares` and `cubes` are sums over the clusters' unshrunk deviations, and `count` is their effective count.
    Student's interval is too short on the side of a long tail, so each side grows with the skewness towards it.
    A small sample often misses the tail, so the skewness is taken one standard error higher than it was measured.
    `unevenness` is how many times more of that skewness reaches the mean than it would with equal clusters.
    """
    standard_error = np.sqrt(squares)
    student = student_quantile(count)
    skewness = cubes / np.where(standard_error**3 > 0, standard_error**3, np.inf)
    skewness_error = unevenness * math.sqrt(6) / count
    cornish_fisher = (2 * np.minimum(student, _MAX_EXPANDED_QUANTILE) ** 2 + 1) / 6
    below = student + cornish_fisher * np.maximum(skewness_error - skewness, 0)
    above = student + cornish_fisher * np.maximum(skewness_error + skewness, 0)
    return standard_error * below, standard_error * above


def margins_of(deviations: Any, sizes: Any) -> tuple[float, float]:
    """Give `student_margins` for one mean, from its clusters' unshrunk deviations and their sizes."""
    shares = sizes / sizes.sum()
    unevenness = np.sum(shares**3) / np.sum(shares**2) ** 2
    below, above = student_margins(np.sum(deviations**2), np.sum(deviations**3), effective_count(sizes), unevenness)
    return float(below), float(above)


def overlap_widening(folds: int) -> float:
    """Give Nadeau and Bengio's factor on a margin, for folds that train on one another and so agree too well."""
    return math.sqrt(1 + folds / (folds - 1)) if folds > 1 else 1

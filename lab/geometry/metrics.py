"""The distances between two clouds over shared questions. docs/geometry.md has the formula of each."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lab.errors import InputError
from lab.geometry.clouds import N_AXES, RIDGE, Cloud, CloudPair, Clouds, UndefinedMetricError, smaller_gram
from lab.stats.arrays import Floats, as_array
from lab.stats.auroc import aurocs
from lab.stats.logistic import fit_logistic, ridge_with_free_intercept, with_intercept

_CLASSIFIER_FOLDS = 5
# This is scikit-learn's default penalty.
_CLASSIFIER_PENALTY = 1.0
# With fewer questions for each axis, a covariance has variances near zero, and its inverse blows up.
_MIN_QUESTIONS_PER_AXIS = 1.5


def cosine(pair: CloudPair) -> float:
    """Give 1 minus the cosine of the angle between the two means."""
    length_a = np.linalg.norm(pair.a.mean)
    length_b = np.linalg.norm(pair.b.mean)
    if min(length_a, length_b) <= 1e-6 * np.linalg.norm(pair.a.points[0]):
        raise UndefinedMetricError("a cloud's mean is zero, so it has no direction")
    # This form keeps its digits when the means nearly agree.
    return float(np.sum((pair.a.mean / length_a - pair.b.mean / length_b) ** 2) / 2)


def euclidean(pair: CloudPair) -> float:
    return float(np.linalg.norm(pair.shift))


def mahalanobis(pair: CloudPair) -> float:
    """Measure the shift between the means under the mean of the two covariances."""
    shift, covariance_a, covariance_b = pair.gaussians
    return _mahalanobis_length(shift, (covariance_a + covariance_b) / 2)


def mahalanobis_pooled(pair: CloudPair) -> float:
    """Measure the shift between the means under the covariance that is pooled over all conditions."""
    factor = pair.all_clouds.pooled_factor @ pair.axes
    covariance = factor.T @ factor + RIDGE * np.eye(factor.shape[1])
    return _mahalanobis_length(pair.gaussians.shift, covariance)


def mmd(pair: CloudPair) -> float:
    """Give the unbiased squared maximum mean discrepancy, with a Gaussian kernel as wide as the median distance."""
    n = len(pair.a.points)
    squared_lengths = pair.gram.diagonal()
    squared_distances = np.maximum(squared_lengths[:, None] + squared_lengths - 2 * pair.gram, 0)
    bandwidth = np.median(squared_distances[np.triu_indices(2 * n, 1)])
    if bandwidth <= 1e-10 * squared_distances.max():
        raise UndefinedMetricError("most points coincide, so the kernel has no width")
    kernel = np.exp(-squared_distances / bandwidth)
    terms = kernel[:n, :n] + kernel[n:, n:] - 2 * kernel[:n, n:]
    # The diagonal compares a question with itself, so it is left out.
    return float((terms.sum() - terms.trace()) / (n * (n - 1)))


def c2st(pair: CloudPair) -> float:
    """Run a classifier two-sample test: give the cross-validated AUROC of telling the clouds apart."""
    features = pair.stacked @ pair.axes
    n = len(pair.a.points)
    if n < _CLASSIFIER_FOLDS:
        raise UndefinedMetricError(f"its folds need at least {_CLASSIFIER_FOLDS} questions")
    features /= features.std(0)
    is_in_b = np.arange(2 * n) >= n
    folds = np.tile(np.arange(n) % _CLASSIFIER_FOLDS, 2)  # A question's two points share a fold.

    is_training = (folds != np.arange(_CLASSIFIER_FOLDS)[:, None]).astype(float)
    ridge = ridge_with_free_intercept(_CLASSIFIER_PENALTY, features.shape[1])
    weights = fit_logistic(with_intercept(features), is_training * is_in_b, is_training, ridge)
    held_out_scores = (features * weights[folds, :-1]).sum(1)
    # The scores are rounded, so that equal clouds tie.
    return float(aurocs(held_out_scores.round(9), is_in_b, folds))


def delta_coherence(pair: CloudPair) -> float:
    """Give the share of the per-question differences' sum of squares that lies along their mean."""
    deltas = pair.deltas
    if pair.is_negligible(pair.shift):
        raise UndefinedMetricError("the clouds have the same mean, so their difference has no direction")
    along_mean = np.sum((deltas @ pair.shift) ** 2) / np.sum(pair.shift**2)
    return float(along_mean / np.sum(deltas**2))


def delta_effective_dim(pair: CloudPair) -> float:
    """Count the dimensions in which the per-question differences vary: `sum(eigenvalues)**2 / sum(eigenvalues**2)`."""
    centred_deltas = pair.deltas - pair.shift
    if pair.is_negligible(centred_deltas):
        raise UndefinedMetricError("one cloud is the other moved as a whole, so their differences have no spread")
    gram = smaller_gram(centred_deltas)
    return float(gram.trace() ** 2 / np.sum(gram**2))


def gaussian_kl(pair: CloudPair) -> float:
    """Give the mean of the KL divergences in both directions."""
    return (directional_kl(pair, pair.a, pair.b) + directional_kl(pair, pair.b, pair.a)) / 2


def wasserstein2(pair: CloudPair) -> float:
    """Give the squared 2-Wasserstein distance between the two Gaussians."""
    shift, covariance_a, covariance_b = pair.gaussians
    # This sum equals the trace of sqrt(sqrt(A) @ B @ sqrt(A)), and needs no matrix square root.
    overlap = np.linalg.svdvals(np.linalg.cholesky(covariance_a).T @ np.linalg.cholesky(covariance_b)).sum()
    return max(float(shift @ shift + covariance_a.trace() + covariance_b.trace() - 2 * overlap), 0.0)


def directional_kl(pair: CloudPair, source: Cloud, target: Cloud) -> float:
    """Give KL(source || target) between the two Gaussians."""
    shift, source_covariance, target_covariance = pair.gaussians
    if target is pair.a:
        source_covariance, target_covariance = target_covariance, source_covariance
    trace = np.linalg.solve(target_covariance, source_covariance).trace()
    log_volume_ratio = np.linalg.slogdet(target_covariance)[1] - np.linalg.slogdet(source_covariance)[1]
    divergence = (trace + _mahalanobis_length(shift, target_covariance) ** 2 - len(shift) + log_volume_ratio) / 2
    return max(float(divergence), 0.0)


def source_mahalanobis(pair: CloudPair, source: Cloud, target: Cloud) -> float:
    """Measure the shift between the means in the source's own axes, under the source's covariance."""
    return _mahalanobis_length(pair.shift @ source.axes, source.covariance(source.axes))


def subspace_reconstruction(pair: CloudPair, source: Cloud, target: Cloud) -> float:
    """Give the share of the target cloud, centred on the source's mean, that lies outside the source's axes."""
    points = target.centred + target.mean - source.mean
    share_inside = np.sum((points @ source.axes) ** 2) / np.sum(points**2)
    return max(float(1 - share_inside), 0.0)


def _mahalanobis_length(shift: Floats, covariance: Floats) -> float:
    return float(np.sqrt(shift @ np.linalg.solve(covariance, shift)))


_SYMMETRIC: dict[str, Callable[[CloudPair], float]] = {
    "cosine": cosine,
    "euclidean": euclidean,
    "mahalanobis": mahalanobis,
    "mahalanobis_pooled": mahalanobis_pooled,
    "mmd": mmd,
    "c2st": c2st,
    "delta_coherence": delta_coherence,
    "delta_mean_norm": euclidean,  # The mean of the differences is the difference of the means.
    "delta_effective_dim": delta_effective_dim,
    "gaussian_kl": gaussian_kl,
    "wasserstein2": wasserstein2,
}
_ASYMMETRIC: dict[str, Callable[[CloudPair, Cloud, Cloud], float]] = {
    "directional_kl": directional_kl,
    "source_mahalanobis": source_mahalanobis,
    "subspace_reconstruction": subspace_reconstruction,
}
METRICS = (*_SYMMETRIC, *_ASYMMETRIC)
SINGLE_VECTOR_METRICS = ("cosine", "euclidean")
_INVERSE_COVARIANCE_METRICS = ("gaussian_kl", "directional_kl", "mahalanobis", "mahalanobis_pooled")


def both_ways(pair: CloudPair, metric: str) -> tuple[float, float]:
    """Give the distance from `a` to `b`, and that from `b` to `a`."""
    if metric in _ASYMMETRIC:
        return _ASYMMETRIC[metric](pair, pair.a, pair.b), _ASYMMETRIC[metric](pair, pair.b, pair.a)
    value = _SYMMETRIC[metric](pair)
    return value, value


def distance(x_a: Any, x_b: Any, metric: str, others: Sequence[Any] = ()) -> float:
    """Measure one distance between two clouds of activations.

    Args:
        x_a: The source's cloud, as a tensor or an array [questions, width].
        x_b: The target's cloud, for the same questions in the same order.
        metric: One of `lab.geometry.METRICS`.
        others: The clouds of the remaining conditions. Only "mahalanobis_pooled" uses them.

    Returns:
        The distance from `x_a` to `x_b`. A metric that these clouds do not have raises `lab.InputError`.

    Example:
        lab.geometry.distance(pirate[12], poet[12], "mmd")
    """
    check_metrics([metric])
    arrays = as_clouds([x_a, x_b, *others] if metric == "mahalanobis_pooled" else [x_a, x_b])
    try:
        value, _ = both_ways(CloudPair(Clouds(arrays), 0, 1), metric)
    except UndefinedMetricError as cause:
        raise InputError(f"{metric} is not defined here: {cause}") from None
    n_questions, width = arrays[0].shape
    if metric in _INVERSE_COVARIANCE_METRICS and is_nearly_singular(n_questions, width):
        message = f"{n_questions} questions give singular covariances, or nearly, so {metric} is inflated"
        warnings.warn(message, stacklevel=2)
    return value


def is_nearly_singular(n_questions: int, width: int) -> bool:
    """Say whether there are too few questions to estimate a covariance that can be inverted."""
    return n_questions < _MIN_QUESTIONS_PER_AXIS * min(N_AXES, width)


def check_metrics(names: Sequence[str]) -> None:
    for name in names:
        if name not in METRICS:
            raise InputError(f"unknown metric {name!r}; choose from {', '.join(METRICS)}")


def as_clouds(clouds: Sequence[Any]) -> list[Floats]:
    """Convert the clouds to arrays of one shape [questions, width]. A vector becomes a cloud of one point."""
    arrays = [np.atleast_2d(as_array(cloud, "a cloud")) for cloud in clouds]
    shapes = list(dict.fromkeys(array.shape for array in arrays))
    if len(shapes) > 1 or len(shapes[0]) != 2 or not arrays[0].size:
        listed = " and ".join(str(list(shape)) for shape in shapes[:2])
        raise InputError(f"clouds must share one shape, [questions, width], and these have {listed}")
    return arrays

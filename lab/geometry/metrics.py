"""Distances between two clouds over shared questions. docs/geometry.md defines each."""

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lab.errors import InputError
from lab.geometry.clouds import AXES, RIDGE, Cloud, Clouds, Pair, Undefined, smaller_square
from lab.stats.arrays import as_array
from lab.stats.auroc import aurocs
from lab.stats.logistic import fit_logistic, ridge_with_free_intercept, with_intercept
from lab.stats.rates import Floats

_FOLDS = 5


def cosine(pair: Pair) -> float:
    lengths = [np.linalg.norm(cloud.mean) for cloud in (pair.a, pair.b)]
    if min(lengths) <= 1e-6 * np.linalg.norm(pair.a.points[0]) or not min(lengths):
        raise Undefined("a cloud's mean is zero, so it has no direction")
    # This form keeps its digits when the means nearly agree.
    return float(np.sum((pair.a.mean / lengths[0] - pair.b.mean / lengths[1]) ** 2) / 2)


def euclidean(pair: Pair) -> float:
    return float(np.linalg.norm(pair.shift))


def mahalanobis(pair: Pair) -> float:
    shift, first, second = pair.gaussians
    return _length_under((first + second) / 2, shift)


def mahalanobis_pooled(pair: Pair) -> float:
    factor = pair.clouds.within @ pair.axes
    return _length_under(factor.T @ factor + RIDGE * np.eye(factor.shape[1]), pair.gaussians[0])


def mmd(pair: Pair) -> float:
    n, lengths = len(pair.a.points), pair.gram.diagonal()
    squared = np.maximum(lengths[:, None] + lengths - 2 * pair.gram, 0)
    scale = np.median(squared[np.triu_indices(2 * n, 1)])
    if scale <= 1e-10 * squared.max():
        raise Undefined("most points coincide, so the kernel has no width")
    kernel = np.exp(-squared / scale)
    terms = kernel[:n, :n] + kernel[n:, n:] - 2 * kernel[:n, n:]
    return float((terms.sum() - terms.trace()) / (n * (n - 1)))


def c2st(pair: Pair) -> float:
    features, n = pair.stacked @ pair.axes, len(pair.a.points)
    if n < _FOLDS:
        raise Undefined(f"its folds need at least {_FOLDS} questions")
    features /= features.std(0)
    labels, folds = np.arange(2 * n) >= n, np.tile(np.arange(n) % _FOLDS, 2)
    trials = (folds != np.arange(_FOLDS)[:, None]).astype(float)
    fits = fit_logistic(
        with_intercept(features), trials * labels, trials, ridge_with_free_intercept(1.0, features.shape[1])
    )
    # Rounded, so that equal clouds tie.
    return float(aurocs((features * fits[folds, :-1]).sum(1).round(9), labels, folds))


def delta_coherence(pair: Pair) -> float:
    deltas = pair.deltas.points
    if pair.is_nothing(pair.shift):
        raise Undefined("the clouds have the same mean, so their difference has no direction")
    return float(np.sum((deltas @ pair.shift) ** 2) / np.sum(pair.shift**2) / np.sum(deltas**2))


def delta_effective_dim(pair: Pair) -> float:
    if pair.is_nothing(pair.deltas.points - pair.shift):
        raise Undefined("one cloud is the other moved as a whole, so their differences have no spread")
    square = smaller_square(pair.deltas.points - pair.shift)
    return float(square.trace() ** 2 / np.sum(square**2))


def gaussian_kl(pair: Pair) -> float:
    shift, first, second = pair.gaussians
    return (_kl(shift, first, second) + _kl(shift, second, first)) / 2


def wasserstein2(pair: Pair) -> float:
    shift, first, second = pair.gaussians
    overlap = np.linalg.svdvals(np.linalg.cholesky(first).T @ np.linalg.cholesky(second)).sum()
    return max(float(shift @ shift + first.trace() + second.trace() - 2 * overlap), 0.0)


def _directional_kl(pair: Pair, source: Cloud, _: Cloud) -> float:
    shift, first, second = pair.gaussians
    return _kl(shift, first, second) if source is pair.a else _kl(shift, second, first)


def _source_mahalanobis(pair: Pair, source: Cloud, _: Cloud) -> float:
    return _length_under(source.covariance(source.axes), pair.shift @ source.axes)


def _subspace_reconstruction(_: Pair, source: Cloud, target: Cloud) -> float:
    seen = target.centred + target.mean - source.mean
    return max(float(1 - np.sum((seen @ source.axes) ** 2) / np.sum(seen**2)), 0.0)


def _length_under(covariance: Floats, shift: Floats) -> float:
    return float(np.sqrt(shift @ np.linalg.solve(covariance, shift)))


def _kl(shift: Floats, first: Floats, second: Floats) -> float:
    volumes = np.linalg.slogdet(second)[1] - np.linalg.slogdet(first)[1]
    terms = np.linalg.solve(second, first).trace() + _length_under(second, shift) ** 2 - len(shift) + volumes
    return max(float(terms / 2), 0.0)


_SYMMETRIC: dict[str, Callable[[Pair], float]] = {
    "cosine": cosine,
    "euclidean": euclidean,
    "mahalanobis": mahalanobis,
    "mahalanobis_pooled": mahalanobis_pooled,
    "mmd": mmd,
    "c2st": c2st,
    "delta_coherence": delta_coherence,
    "delta_mean_norm": euclidean,
    "delta_effective_dim": delta_effective_dim,
    "gaussian_kl": gaussian_kl,
    "wasserstein2": wasserstein2,
}
_DIRECTED: dict[str, Callable[[Pair, Cloud, Cloud], float]] = {
    "directional_kl": _directional_kl,
    "source_mahalanobis": _source_mahalanobis,
    "subspace_reconstruction": _subspace_reconstruction,
}
METRICS = (*_SYMMETRIC, *_DIRECTED)
OF_SINGLE_VECTORS = ("cosine", "euclidean")
NEED_FULL_COVARIANCES = ("gaussian_kl", "directional_kl", "mahalanobis", "mahalanobis_pooled")


def both_ways(pair: Pair, metric: str) -> tuple[float, float]:
    if metric in _DIRECTED:
        return _DIRECTED[metric](pair, pair.a, pair.b), _DIRECTED[metric](pair, pair.b, pair.a)
    return (value := _SYMMETRIC[metric](pair)), value


def distance(x_a: Any, x_b: Any, metric: str, others: Sequence[Any] = ()) -> float:
    """Between two clouds [questions, d], whose rows answer the same questions in the same order.

    `others` are the remaining conditions, which only `mahalanobis_pooled` uses.
    """
    check_metrics([metric])
    arrays = as_clouds([x_a, x_b, *(others if metric == "mahalanobis_pooled" else ())])
    try:
        value = both_ways(Pair(Clouds(arrays), 0, 1), metric)[0]
    except Undefined as cause:
        raise InputError(f"{metric} is not defined here: {cause}") from None
    if metric in NEED_FULL_COVARIANCES and is_nearly_singular(*arrays[0].shape):
        few = f"{len(arrays[0])} questions give singular covariances, or nearly"
        warnings.warn(f"{few}, so {metric} is inflated", stacklevel=2)
    return value


def is_nearly_singular(questions: int, width: int) -> bool:
    return questions < 1.5 * min(AXES, width)


def check_metrics(names: Sequence[str]) -> None:
    if unknown := [name for name in names if name not in METRICS]:
        raise InputError(f"unknown metric {unknown[0]!r}; choose from {', '.join(METRICS)}")


def as_clouds(clouds: Sequence[Any]) -> list[Floats]:
    arrays = [np.atleast_2d(as_array(cloud, "a cloud")) for cloud in clouds]
    shapes = list(dict.fromkeys(array.shape for array in arrays))
    if len(shapes) > 1 or len(shapes[0]) != 2 or not arrays[0].size:
        found = " and ".join(str(list(shape)) for shape in shapes[:2])
        raise InputError(f"clouds must share one shape, [questions, width], and these have {found}")
    return arrays

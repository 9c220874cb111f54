"""The five linear readouts, each fitted for many labellings of one training set at once."""

from collections.abc import Callable, Iterator
from functools import cached_property

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logit

from lab.seeds import stream
from lab.stats.arrays import unit_vectors
from lab.stats.auroc import Bools, Ints
from lab.stats.logistic import fit_logistic, ridge_with_free_intercept, with_intercept
from lab.stats.rates import Floats

PENALTIES = 10.0 ** np.arange(2, -4, -1)
"""As multiples of the mean squared length of a standardised row, strongest first so that a tie takes it."""
_LANCZOS_STEPS = 30


class TrainingSet:
    """All that is scaled, decomposed or tuned here has seen these rows and no others."""

    def __init__(self, rows: Floats, labels: Bools, groups: Ints, pairs: Ints | None, top: int, seed: int) -> None:
        """`labels` is [labellings, rows]. `top` is the number of components for `pca_logistic`."""
        self.mean, self.rows, self.labels = rows.mean(0), rows, labels
        self.centred = rows - self.mean
        self.groups, self.pairs, self.top, self.seed = groups, pairs, top, seed

    def fit(self, readout: str) -> Floats:
        """[labellings, width]: weights that point to the positive class, with unit variance on these rows."""
        weights = READOUTS[readout](self)
        spread = (weights @ self.centred.T).std(1, keepdims=True)
        return weights / np.where(spread > 0, spread, np.inf)

    @cached_property
    def mean_difference(self) -> Floats:
        positives = self.labels.sum(1, keepdims=True)
        return np.where(self.labels, 1 / positives, -1 / (len(self.rows) - positives)) @ self.centred

    @cached_property
    def principal(self) -> tuple[Floats, Floats]:
        """The standardised rows' components [rows, k], largest first, and the map [width, k] that gives them."""
        spread = self.centred.std(0)
        # A feature that varies only by rounding must not be blown up to the size of the others.
        scale = np.where(spread > 1e-6 * abs(self.mean) + 1e-9 * spread.max(), spread, np.inf)
        scaled = self.centred / scale
        wide = len(scaled) <= scaled.shape[1]
        sizes, vectors = np.linalg.eigh(scaled @ scaled.T if wide else scaled.T @ scaled)
        kept = np.flatnonzero(sizes > 1e-10 * sizes[-1])[::-1]
        axes = scaled.T @ (vectors[:, kept] / np.sqrt(sizes[kept])) if wide else vectors[:, kept]
        return scaled @ axes, axes / scale[:, None]

    @cached_property
    def penalties(self) -> Floats:
        return self.choose_penalties(self.principal[0])

    def choose_penalties(self, components: Floats) -> Floats:
        """For each labelling, the ridge penalty with the least error when each group is left out in turn."""
        sizes = (components**2).sum(0)
        candidates = PENALTIES * max(sizes.sum() / len(components), 1)
        targets = (self.labels - self.labels.mean(1, keepdims=True)).T
        along, errors = components.T @ targets, np.zeros((len(candidates), len(self.labels)))
        for error, penalty in zip(errors, candidates, strict=True):
            shrunk = components / (sizes + penalty)
            residuals = targets - shrunk @ along
            for members in _groups_by_size(self.groups):
                leverage = shrunk[members] @ components[members].mT + 1 / len(components)
                held_out = np.linalg.inv(np.eye(members.shape[1]) - leverage) @ residuals[members]
                error += (held_out**2).sum((0, 1))
        return candidates[errors.argmin(0)]

    def logistic(self, count: int | None = None) -> Floats:
        components, axes = (part[:, :count] for part in self.principal)
        penalties = self.penalties if count is None else self.choose_penalties(components)
        # The log loss curves a quarter as much as the squared error for which the penalty was chosen.
        ridge = ridge_with_free_intercept(penalties / 4, components.shape[1])
        hits = self.labels.astype(float)
        start = np.zeros(ridge.shape)
        start[:, -1] = logit(hits.mean(1))
        weights = fit_logistic(with_intercept(components), hits, np.ones(hits.shape), ridge, start, orthogonal=True)
        return weights[:, :-1] @ axes.T

    def lda(self) -> Floats:
        """Total and within-class scatter differ only along the difference of means, so both give this direction."""
        components, axes = self.principal
        return (self.mean_difference @ axes / ((components**2).sum(0) + self.penalties[:, None])) @ axes.T

    def paired_pc(self) -> Floats:
        """Uncentred: centring the differences would remove the very direction that they share."""
        differ, shape = self._differences(), self.labels.shape

        def scatter(vectors: Floats) -> Floats:
            return (differ.T @ (differ @ (vectors @ self.centred.T).ravel())).reshape(shape) @ self.centred

        noise = stream("start", self.seed).standard_normal(self.rows.shape[1:])
        top = _top_eigenvectors(scatter, unit_vectors(self.mean_difference) + unit_vectors(noise))
        return top * np.where((top * self.mean_difference).sum(1, keepdims=True) < 0, -1, 1)

    def _differences(self) -> csr_array:
        """Maps a value for each labelling and row to each pair's positive mean less its negative one."""
        count, size = self.labels.shape
        if self.pairs is None:
            order = stream("pairs", self.seed).permutation(size)
            dealt, pairs = self.labels[:, order], np.empty((count, size), np.int64)
            pairs[:, order] = np.where(dealt, dealt.cumsum(1), (~dealt).cumsum(1)) - 1
        else:
            pairs = np.unique(self.pairs, return_inverse=True)[1][None]
        slots, labels = (pairs + size * np.arange(count)[:, None]).ravel(), self.labels.ravel()
        positives, negatives = (np.bincount(slots, side)[slots] for side in (labels, ~labels))
        weights = np.where(labels, 1, -1) / np.where(labels, positives, negatives) * (positives * negatives > 0)
        return csr_array((weights, (slots, np.arange(len(slots)))), shape=(len(slots), len(slots)))


READOUTS: dict[str, Callable[[TrainingSet], Floats]] = {
    "mean_difference": lambda training: training.mean_difference,
    "logistic": TrainingSet.logistic,
    "lda": TrainingSet.lda,
    "paired_pc": TrainingSet.paired_pc,
    "pca_logistic": lambda training: training.logistic(training.top),
}


def _groups_by_size(groups: Ints) -> Iterator[Ints]:
    """[groups, size] row numbers, for each size that occurs."""
    order = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)[groups[order]]
    return (order[sizes == size].reshape(-1, size) for size in np.unique(sizes))


def _top_eigenvectors(multiply: Callable[[Floats], Floats], starts: Floats) -> Floats:
    """Find the top eigenvector of many symmetric matrices at once, by Lanczos's method.

    `multiply` takes one vector for each matrix, as [matrices, width], and gives the products.
    """
    n_matrices, width = starts.shape
    n_steps = min(_LANCZOS_STEPS, width)
    basis = np.empty((n_matrices, n_steps, width))
    projected = np.zeros((n_matrices, n_steps, n_steps))  # The lower triangle of each matrix in its basis.
    vector = unit_vectors(starts)
    for step in range(n_steps):
        basis[:, step] = vector
        basis_so_far = basis[:, : step + 1]
        product = multiply(vector)
        coordinates = (basis_so_far @ product[..., None]).mT
        projected[:, step, : step + 1] = coordinates[:, 0]
        remainder = product - (coordinates @ basis_so_far)[:, 0]
        # Once the basis spans all that a matrix can reach, the remainder is only rounding.
        vector = unit_vectors(remainder, negligible=1e-5 * np.linalg.norm(coordinates, axis=-1))
    top_coordinates = np.linalg.eigh(projected).eigenvectors[:, None, :, -1]
    return (top_coordinates @ basis)[:, 0]

"""The five readouts, which are five ways to fit a direction that separates two classes.

A labelling gives each example a label. Every readout fits many labellings of one training set at once, because the
permutation test needs a fit for each shuffle of the labels.
"""

from collections.abc import Callable, Iterator
from functools import cached_property
from typing import NamedTuple

import numpy as np
from scipy.sparse import csr_array
from scipy.special import logit

from lab.seeds import seeded_rng
from lab.stats.arrays import Bools, Floats, Ints, unit_vectors
from lab.stats.logistic import fit_logistic, ridge_with_free_intercept, with_intercept

PENALTIES = 10.0 ** np.arange(2, -4, -1)
"""The ridge penalties to try, as multiples of a standardised example's mean squared length. A tie takes the first."""
# Lanczos's method finds the top eigenvector long before the others.
_LANCZOS_STEPS = 30


class PrincipalComponents(NamedTuple):
    """The standardised activations in their principal axes, with the largest variance first."""

    coordinates: Floats
    """The examples' coordinates, as [examples, components]."""
    axes: Floats
    """The map from centred activations to coordinates, as [width, components]."""


class TrainingSet:
    """The examples that the readouts are fitted on. All scaling and tuning here sees these examples and no others."""

    def __init__(self, rows: Floats, labels: Bools, groups: Ints, pairs: Ints | None, top: int, seed: int) -> None:
        """Take activations [examples, width] and labels [labellings, examples].

        `top` is the number of principal components that `pca_logistic` sees.
        """
        self.rows = rows
        self.labels = labels
        self.groups = groups
        self.pairs = pairs
        self.top = top
        self.seed = seed
        self.mean = rows.mean(0)
        self.centred = rows - self.mean

    def fit(self, readout: str) -> Floats:
        """Give weights [labellings, width] that point to the positive class, and whose scores have unit variance."""
        weights = READOUTS[readout](self)
        score_std = (weights @ self.centred.T).std(1, keepdims=True)
        return weights / np.where(score_std > 0, score_std, np.inf)

    @cached_property
    def mean_difference(self) -> Floats:
        """The mean of the positive examples minus that of the negative ones."""
        n_positive = self.labels.sum(1, keepdims=True)
        n_negative = len(self.rows) - n_positive
        return np.where(self.labels, 1 / n_positive, -1 / n_negative) @ self.centred

    def logistic(self, n_components: int | None = None) -> Floats:
        """Fit L2 logistic regression on the top principal components, or by default on all of them."""
        coordinates = self.principal.coordinates[:, :n_components]
        axes = self.principal.axes[:, :n_components]
        penalties = self.penalties if n_components is None else self.choose_penalties(coordinates)
        # The log loss curves a quarter as much as the squared error for which the penalty was chosen.
        ridge = ridge_with_free_intercept(penalties / 4, coordinates.shape[1])
        hits = self.labels.astype(float)
        start = np.zeros(ridge.shape)
        start[:, -1] = logit(hits.mean(1))
        weights = fit_logistic(with_intercept(coordinates), hits, np.ones(hits.shape), ridge, start, orthogonal=True)
        return weights[:, :-1] @ axes.T

    def lda(self) -> Floats:
        """Fit linear discriminant analysis: `inverse(scatter + penalty) @ mean_difference`.

        This uses the total scatter, which is diagonal in the principal axes and the same for every labelling. It
        differs from the within-class scatter only along the difference of means, so both give the same direction.
        """
        coordinates, axes = self.principal
        scatter = (coordinates**2).sum(0)
        return (self.mean_difference @ axes / (scatter + self.penalties[:, None])) @ axes.T

    def paired_pc(self) -> Floats:
        """Find the top principal component of the differences within pairs.

        The differences are not centred, because that would remove the very direction that they share.
        """
        to_differences = self._pair_difference_map()

        def times_scatter(vectors: Floats) -> Floats:
            scores = vectors @ self.centred.T
            differences = to_differences @ scores.ravel()
            return (to_differences.T @ differences).reshape(scores.shape) @ self.centred

        noise = seeded_rng("start", self.seed).standard_normal(self.rows.shape[1:])
        component = _top_eigenvectors(times_scatter, unit_vectors(self.mean_difference) + unit_vectors(noise))
        points_to_negative = (component * self.mean_difference).sum(1, keepdims=True) < 0
        return np.where(points_to_negative, -component, component)

    @cached_property
    def principal(self) -> PrincipalComponents:
        feature_std = self.centred.std(0)
        # A feature that varies only by rounding must not be blown up to the size of the others.
        varies = feature_std > 1e-6 * abs(self.mean) + 1e-9 * feature_std.max()
        scale = np.where(varies, feature_std, np.inf)
        standardised = self.centred / scale

        # X X' and X' X have the same eigenvalues apart from zeros, so the smaller one is decomposed.
        is_wide = len(standardised) <= standardised.shape[1]
        square = standardised @ standardised.T if is_wide else standardised.T @ standardised
        eigenvalues, eigenvectors = np.linalg.eigh(square)
        largest_first = np.flatnonzero(eigenvalues > 1e-10 * eigenvalues[-1])[::-1]
        axes = eigenvectors[:, largest_first]
        if is_wide:
            axes = standardised.T @ (axes / np.sqrt(eigenvalues[largest_first]))
        return PrincipalComponents(standardised @ axes, axes / scale[:, None])

    @cached_property
    def penalties(self) -> Floats:
        """Each labelling's ridge penalty for a fit on all the components."""
        return self.choose_penalties(self.principal.coordinates)

    def choose_penalties(self, coordinates: Floats) -> Floats:
        """Choose each labelling's penalty by the squared error of ridge regression with each group left out in turn.

        That takes no refitting. A group's held-out residuals are `inverse(I - H) @ residuals`, where H is the group's
        block of the hat matrix.
        """
        n_examples = len(coordinates)
        scatter = (coordinates**2).sum(0)
        candidates = PENALTIES * max(scatter.sum() / n_examples, 1)
        targets = (self.labels - self.labels.mean(1, keepdims=True)).T
        target_products = coordinates.T @ targets
        errors = np.zeros((len(candidates), len(self.labels)))
        for index, penalty in enumerate(candidates):
            shrunk = coordinates / (scatter + penalty)
            residuals = targets - shrunk @ target_products
            for members in _groups_by_size(self.groups):
                hat_blocks = shrunk[members] @ coordinates[members].mT + 1 / n_examples
                held_out_residuals = np.linalg.inv(np.eye(members.shape[1]) - hat_blocks) @ residuals[members]
                errors[index] += (held_out_residuals**2).sum((0, 1))
        return candidates[errors.argmin(0)]

    def _pair_difference_map(self) -> csr_array:
        """Build the sparse matrix that turns scores into each pair's positive mean minus its negative mean.

        Its input is the flattened scores [labellings, examples]. A pair that lacks one of the labels gives 0.
        """
        n_labellings, n_examples = self.labels.shape
        pairs = self._random_pairs() if self.pairs is None else np.unique(self.pairs, return_inverse=True)[1]
        # Each labelling's pairs get their own range of numbers.
        flat_pairs = (pairs + n_examples * np.arange(n_labellings)[:, None]).ravel()
        flat_labels = self.labels.ravel()
        positives_in_pair = np.bincount(flat_pairs, flat_labels)[flat_pairs]
        negatives_in_pair = np.bincount(flat_pairs, ~flat_labels)[flat_pairs]
        weights = 1 / np.where(flat_labels, positives_in_pair, -negatives_in_pair)
        weights[positives_in_pair * negatives_in_pair == 0] = 0
        size = len(flat_pairs)
        return csr_array((weights, (flat_pairs, np.arange(size))), shape=(size, size))

    def _random_pairs(self) -> Ints:
        """Shuffle the examples, and pair the n-th positive one with the n-th negative one in each labelling."""
        order = seeded_rng("pairs", self.seed).permutation(len(self.rows))
        labels = self.labels[:, order]
        pairs = np.empty(labels.shape, np.int64)
        pairs[:, order] = np.where(labels, labels.cumsum(1), (~labels).cumsum(1)) - 1
        return pairs


READOUTS: dict[str, Callable[[TrainingSet], Floats]] = {
    "mean_difference": lambda training: training.mean_difference,
    "logistic": TrainingSet.logistic,
    "lda": TrainingSet.lda,
    "paired_pc": TrainingSet.paired_pc,
    "pca_logistic": lambda training: training.logistic(training.top),
}


def _groups_by_size(groups: Ints) -> Iterator[Ints]:
    """Yield the examples' indices as [groups, size], once for each size that a group has."""
    by_group = np.argsort(groups, kind="stable")
    sizes = np.bincount(groups)[groups[by_group]]
    for size in np.unique(sizes):
        yield by_group[sizes == size].reshape(-1, size)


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

"""Ridge logistic regressions on some training tasks, with every choice made in inner folds of those tasks.

Each regression is solved several times in one batch: once without each inner fold, and last on all the training
tasks. An axis that is named `splits` below runs over those solutions.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from scipy.special import expit

from lab.forecasting.fitting.features import SparseMatrix
from lab.forecasting.fitting.outcomes import OutcomeCounts
from lab.seeds import seeded_rng
from lab.stats.arrays import Bools, Floats, Ints
from lab.stats.binomial import MAX_LOG_ODDS, summed_loss
from lab.stats.logistic import fit_logistic

# Newton's method converges quadratically, so a step that gains this little leaves about its square to gain.
FIT_TOLERANCE = 1e-3
# The smallest study has four training tasks.
_INNER_FOLDS = 4
# The strongest comes first, and each solution is the starting point of the next.
_PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01, 0.001)
# The intercept is left almost free.
_INTERCEPT_PENALTY = _PENALTIES[-1]
# Once the inner loss is this many times its lowest value, weaker penalties are not tried.
_OVERFITTED_RATIO = 1.05
# The low-rank probe reads this many principal components.
_LOW_RANK = 8
# A screened fit tries the best 2 indicators, which suits one plain cue, and the best 16, which suits several.
_SCREENED_COUNTS = (2, 16)


class RegressionFit(NamedTuple):
    logits: Floats
    """Each context's log-odds, from a split that never saw its task. For a training task, that is an inner split."""
    inner_loss: float
    """The summed log loss of those log-odds on the training tasks."""
    metadata_weights: Floats
    feature_weights: Floats
    """The weights of the columns that the method adds to the metadata. All weights are those of the last split."""
    penalty: float


def best_fit(fits: Iterable[RegressionFit]) -> RegressionFit:
    return min(fits, key=lambda fit: fit.inner_loss)


class FoldFitter:
    """Fits the methods on one set of training tasks.

    Each method adds columns to the metadata, and falls back on the metadata alone if its columns do not help.

    Args:
        outcomes: The counts of all contexts, including the held-out ones, for which the fits give log-odds too.
        metadata: The encoded metadata of all contexts, with the intercept's column last.
        training_tasks: The numbers of the tasks to train on.
        seed: Seeds the inner folds.
    """

    def __init__(self, outcomes: OutcomeCounts, metadata: Floats, training_tasks: Ints, seed: int) -> None:
        self._outcomes = outcomes
        self._metadata = metadata
        self.is_training: Bools = np.isin(outcomes.tasks, training_tasks)

        # Split i leaves out inner fold i. The last split leaves out no training task, and forecasts the other tasks.
        n_folds = min(_INNER_FOLDS, len(training_tasks))
        split_of_task = np.full(max(outcomes.tasks.max(), training_tasks.max()) + 1, n_folds)
        shuffled_tasks = seeded_rng("inner folds", seed).permutation(np.sort(training_tasks))
        split_of_task[shuffled_tasks] = np.arange(len(training_tasks)) % n_folds
        self._split_of_context = split_of_task[outcomes.tasks]

        # These counts are [splits, training contexts]. A split leaves a context out by giving it no rollouts.
        is_in_split = self._split_of_context[self.is_training] != np.arange(n_folds + 1)[:, None]
        self._k = outcomes.k[self.is_training] * is_in_split
        self._n = outcomes.n[self.is_training] * is_in_split

        self.metadata_fit, self._metadata_weights = self._fit_metadata()
        expected_k = self._n * expit(self._metadata_weights @ metadata[self.is_training].T)
        # The residuals are the risk that the metadata leaves unexplained.
        self._residuals = self._k - expected_k

    def fit_columns(self, columns: Floats) -> RegressionFit:
        """Fit the metadata plus columns [contexts, count], or [splits, contexts, count], at the best penalty."""
        n_columns = columns.shape[-1]
        fits = [self.metadata_fit._replace(feature_weights=np.zeros(n_columns))]
        if n_columns == 0:
            return fits[0]
        metadata = np.broadcast_to(self._metadata, (*columns.shape[:-1], self._metadata.shape[1]))
        design = np.concatenate([metadata, columns], axis=-1)
        weights = np.pad(self._metadata_weights, ((0, 0), (0, n_columns)))
        for penalty in _PENALTIES:
            penalties = np.append(self._metadata_penalties(self.metadata_fit.penalty), np.full(n_columns, penalty))
            weights = self._solve(design, penalties, weights)
            fits.append(self._evaluate(design, weights, penalty))
            if fits[-1].inner_loss > _OVERFITTED_RATIO * best_fit(fits).inner_loss:
                break
        return best_fit(fits)

    def fit_score(self, score: Floats) -> RegressionFit:
        """Fit the metadata plus one number for each context. A constant score adds nothing."""
        training_scores = score[self.is_training]
        standardised = (score - training_scores.mean()) / (training_scores.std() or np.inf)
        return self.fit_columns(standardised[:, None])

    def fit_probe_forms(self, components: Floats) -> dict[str, RegressionFit]:
        """Fit three forms of probe on principal components. Each fit has a weight for every component."""
        return {
            "one-dimensional": self._fit_one_direction(components),
            "low-rank": self._fit_leading_components(components),
            "full": self.fit_columns(components),
        }

    def fit_probe(self, components: Floats) -> RegressionFit:
        """Fit a probe in the form that does best in the inner folds."""
        return best_fit(self.fit_probe_forms(components).values())

    def fit_screened(self, indicators: SparseMatrix) -> RegressionFit:
        """Fit on the few indicators that best explain the residuals, so one plain cue is learned from few labels."""
        training = indicators[self.is_training]
        # Each split ranks the indicators by a score test: the squared sum of their residuals over its variance.
        n_with_indicator = self._n @ training
        n_total = np.maximum(self._n.sum(axis=1, keepdims=True), 1)
        variance = n_with_indicator * (1 - n_with_indicator / n_total)
        strength = (self._residuals @ training) ** 2 / np.maximum(variance, 1e-6)
        strongest_by_split = np.argsort(-strength, axis=1, kind="stable")[:, : max(_SCREENED_COUNTS)]
        columns = np.stack([indicators[:, strongest].toarray() for strongest in strongest_by_split])
        return best_fit(self.fit_columns(columns[..., :count]) for count in _SCREENED_COUNTS)

    def _fit_metadata(self) -> tuple[RegressionFit, Floats]:
        """Give the best fit of the metadata alone, and its weights as [splits, columns]."""
        has_only_intercept = self._metadata.shape[1] == 1
        penalties = [_INTERCEPT_PENALTY] if has_only_intercept else _PENALTIES
        weights = None
        candidates = []
        for penalty in penalties:
            weights = self._solve(self._metadata, self._metadata_penalties(penalty), weights)
            candidates.append((self._evaluate(self._metadata, weights, penalty), weights))
        return min(candidates, key=lambda candidate: candidate[0].inner_loss)

    def _fit_one_direction(self, components: Floats) -> RegressionFit:
        """Fit one coefficient along the covariance of the components with the residuals. Each split finds its own."""
        training = components[self.is_training]
        directions = self._residuals @ training
        directions /= np.maximum((directions @ training.T).std(axis=1, keepdims=True), 1e-12)
        scores_by_split = directions @ components.T
        fit = self.fit_columns(scores_by_split[..., None])
        return fit._replace(feature_weights=fit.feature_weights * directions[-1])

    def _fit_leading_components(self, components: Floats) -> RegressionFit:
        fit = self.fit_columns(components[:, :_LOW_RANK])
        n_unused = components.shape[1] - len(fit.feature_weights)
        return fit._replace(feature_weights=np.pad(fit.feature_weights, (0, n_unused)))

    def _metadata_penalties(self, penalty: float) -> Floats:
        return np.append(np.full(self._metadata.shape[1] - 1, penalty), _INTERCEPT_PENALTY)

    def _solve(self, design: Floats, penalties: Floats, start: Floats | None) -> Floats:
        training_design = design[..., self.is_training, :]
        return fit_logistic(training_design, self._k, self._n, penalties, start, tolerance=FIT_TOLERANCE)

    def _evaluate(self, design: Floats, weights: Floats, penalty: float) -> RegressionFit:
        logits_by_split = (design @ weights[..., None])[..., 0]
        contexts = np.arange(len(self._split_of_context))
        logits = logits_by_split[self._split_of_context, contexts].clip(-MAX_LOG_ODDS, MAX_LOG_ODDS)
        inner_loss = summed_loss(logits, self._outcomes.k, self._outcomes.n)[self.is_training].sum()
        metadata_weights, feature_weights = np.split(weights[-1], [self._metadata.shape[1]])
        return RegressionFit(logits, float(inner_loss), metadata_weights, feature_weights, penalty)

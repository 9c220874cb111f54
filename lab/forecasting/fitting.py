"""Forecasts fitted on some tasks, with every choice made in inner folds of those tasks."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
from scipy.special import expit

from lab.forecasting.outcomes import Outcomes
from lab.seeds import stream
from lab.stats.auroc import Bools, Ints
from lab.stats.binomial import SUREST, summed_loss
from lab.stats.logistic import fit_logistic
from lab.stats.rates import Floats

# Newton's method converges quadratically, so a step that gains this little leaves about its square to gain.
FIT_TOLERANCE = 1e-3
_INNER_FOLDS, _LOW_RANK, _SCREENED = 4, 8, (2, 16)
_PENALTIES = (100.0, 10.0, 1.0, 0.1, 0.01, 0.001)
_OVERFITTED = 1.05
"""Once the inner loss is this far above its least, weaker penalties are not tried."""


class Fit(NamedTuple):
    logits: Floats
    """For every row, from a fit that never saw its task: for a training row, that of its inner fold."""
    inner_loss: float
    metadata: Floats
    added: Floats
    """The weights of the columns beside the metadata."""
    penalty: float


def best(fits: Iterable[Fit]) -> Fit:
    return min(fits, key=lambda fit: fit.inner_loss)


class Fitter:
    """Each method adds columns to the metadata, and falls back on the metadata alone where they do not help."""

    def __init__(self, outcomes: Outcomes, metadata: Floats, tasks: Ints, seed: int) -> None:
        """`metadata` ends in the intercept's column. `tasks` are those to train on."""
        self.outcomes, self.train = outcomes, np.isin(outcomes.tasks, tasks)
        folds = min(_INNER_FOLDS, len(tasks))
        fold_of = np.full(max(outcomes.tasks.max(), tasks.max()) + 1, folds)
        fold_of[stream("inner folds", seed).permutation(np.sort(tasks))] = np.arange(len(tasks)) % folds
        # One fit leaves out each inner fold, and the last has all the training rows.
        self._judge = fold_of[outcomes.tasks]
        seen: Bools = self._judge[self.train] != np.arange(folds + 1)[:, None]
        self._k, self._n = (counts[self.train] * seen for counts in (outcomes.k, outcomes.n))
        self._metadata = metadata
        weights = None
        tried = []
        for penalty in _PENALTIES if metadata.shape[1] > 1 else _PENALTIES[-1:]:
            weights = fit_logistic(
                metadata[self.train], self._k, self._n, self._ridge(penalty), weights, tolerance=FIT_TOLERANCE
            )
            tried.append((self._scored(metadata, weights, penalty), weights))
        self.base, self._start = min(tried, key=lambda pair: pair[0].inner_loss)
        self._residuals = self._k - self._n * expit(self._start @ metadata[self.train].T)

    def ridge(self, columns: Floats) -> Fit:
        """`columns` are [rows, count], or one such for each inner fit."""
        count, shape = columns.shape[-1], columns.shape[:-1]
        design = np.concatenate([np.broadcast_to(self._metadata, (*shape, self._metadata.shape[1])), columns], -1)
        fits, weights = [self.base._replace(added=np.zeros(count))], np.pad(self._start, ((0, 0), (0, count)))
        for penalty in _PENALTIES if count else ():
            ridge = np.append(self._ridge(self.base.penalty), np.full(count, penalty))
            weights = fit_logistic(
                design[..., self.train, :], self._k, self._n, ridge, weights, tolerance=FIT_TOLERANCE
            )
            fits.append(self._scored(design, weights, penalty))
            if fits[-1].inner_loss > _OVERFITTED * best(fits).inner_loss:
                break
        return best(fits)

    def scalar(self, score: Floats) -> Fit:
        centre, spread = score[self.train].mean(), score[self.train].std()
        return self.ridge(((score - centre) / (spread or np.inf))[:, None])

    def probes(self, components: Floats) -> dict[str, Fit]:
        """In each form, with the weights given for all the components."""
        directions = self._residuals @ components[self.train]
        directions /= np.maximum((directions @ components[self.train].T).std(1, keepdims=True), 1e-12)
        single, few = self.ridge((directions @ components.T)[..., None]), self.ridge(components[:, :_LOW_RANK])
        return {
            "one-dimensional": single._replace(added=single.added * directions[-1]),
            "low-rank": few._replace(added=np.pad(few.added, (0, components.shape[1] - len(few.added)))),
            "full": self.ridge(components),
        }

    def screened(self, words: Any) -> Fit:
        """On the few sparse 0-or-1 columns that say most. One plain cue is then learned as fast as from metadata."""
        held = self._n @ words[self.train]
        variance = held * (1 - held / np.maximum(self._n.sum(1, keepdims=True), 1))
        strength = (self._residuals @ words[self.train]) ** 2 / np.maximum(variance, 1e-6)
        ranked = np.argsort(-strength, axis=1, kind="stable")[:, : max(_SCREENED)]
        chosen = np.stack([words[:, own].toarray() for own in ranked])
        return best(self.ridge(chosen[..., :count]) for count in _SCREENED)

    def _ridge(self, penalty: float) -> Floats:
        return np.append(np.full(self._metadata.shape[1] - 1, penalty), _PENALTIES[-1])

    def _scored(self, design: Floats, weights: Floats, penalty: float) -> Fit:
        logits = (design @ weights[..., None])[self._judge, np.arange(len(self._judge)), 0].clip(-SUREST, SUREST)
        loss = summed_loss(logits, self.outcomes.k, self.outcomes.n)[self.train].sum()
        own = self._metadata.shape[1]
        return Fit(logits, float(loss), weights[-1, :own], weights[-1, own:], penalty)


class Folds:
    """Up to ten tasks are left out one at a time, and more in five folds."""

    def __init__(self, tasks: int, seed: int) -> None:
        self._order = stream("outer folds", seed).permutation(tasks)
        self.count = tasks if tasks <= 10 else 5
        self.of_task = np.argsort(self._order) % self.count

    def training(self, fold: int, budget: int | None = None) -> Ints:
        """A budget takes that many of the tasks, the same for every method. Each fold starts at another place."""
        rolled = np.roll(self._order, -fold * len(self._order) // self.count)
        return rolled[self.of_task[rolled] != fold][:budget]

"""Nested cross-validation of the readouts at one read point and layer.

The outer loop scores each fold with a fit on the other four. The inner loop repeats that within those four, so that
the best cell can be chosen, and its scores calibrated, without any sight of the outer fold.
"""

from dataclasses import dataclass
from itertools import combinations
from typing import NamedTuple

import numpy as np
from scipy.special import log_expit

from lab.probes.folds import N_FOLDS, FoldPlan
from lab.probes.readouts import TrainingSet
from lab.probes.records import ProbeSettings
from lab.stats.arrays import Bools, Floats
from lab.stats.auroc import aurocs
from lab.stats.logistic import fit_logistic, ridge_with_free_intercept, with_intercept

# Scores are rounded to this many decimals, so that equal activations tie.
_DECIMALS = 9
# This keeps the calibration's slope defined when all scores are equal.
_CALIBRATION_PENALTY = 1e-3
# A fit that does worse than chance keeps its direction, and its probabilities say next to nothing.
_MIN_SLOPE = 1e-6


class Merit(NamedTuple):
    """How good a cell is. The greater merit has the higher AUROC, or in a tie the lower log loss."""

    auroc: float
    negative_log_loss: float


@dataclass(frozen=True)
class CellFit:
    """What cross-validation found for one readout."""

    scores: Floats
    """Each example's score, from the fit without its fold."""
    losses: Floats
    """Each example's log loss, calibrated without its fold."""
    inner_merits: list[Merit]
    """For each fold, the cell's merit as the other folds alone show it."""
    shuffled_aurocs: Floats
    """The AUROC under each shuffle of the labels."""
    weights: Floats
    """The weights of the fit on all examples. With `bias`, they give log-odds."""
    bias: float


class _Calibration(NamedTuple):
    """Turns a score into log-odds."""

    slope: float
    offset: float

    def log_losses(self, scores: Floats, labels: Bools) -> Floats:
        log_odds = self.slope * scores + self.offset
        return -log_expit(np.where(labels, log_odds, -log_odds))


def cross_validate(activations: Floats, plan: FoldPlan, shuffles: Bools, settings: ProbeSettings) -> list[CellFit]:
    """Fit every readout to the activations [examples, width], with the true labels and with each shuffle of them."""
    folds = plan.folds
    true_labels = plan.labels[None]

    def fit_without(left_out: tuple[int, ...], labellings: Bools) -> tuple[Floats, Floats]:
        """Give the weights [readouts, labellings, width], and the mean on which they expect activations centred."""
        used = ~np.isin(folds, left_out)
        pairs = None if plan.pairs is None else plan.pairs[used]
        training = TrainingSet(
            activations[used], labellings[:, used], plan.groups[used], pairs, settings.components, plan.seed
        )
        return np.stack([training.fit(readout) for readout in settings.readouts]), training.mean

    labellings = np.vstack([true_labels, shuffles])
    outer_scores = np.zeros((len(settings.readouts), *labellings.shape))  # [readouts, labellings, examples]
    for fold in range(N_FOLDS):
        weights, mean = fit_without((fold,), labellings)
        outer_scores[..., folds == fold] = weights @ (activations[folds == fold] - mean).T
    outer_scores = outer_scores.round(_DECIMALS)

    # A fit without two folds serves twice, with either as the outer fold.
    inner_scores = np.zeros((len(settings.readouts), N_FOLDS, len(folds)))  # [readouts, outer folds, examples]
    for first, second in combinations(range(N_FOLDS), 2):
        weights, mean = fit_without((first, second), true_labels)
        for outer, inner in ((first, second), (second, first)):
            inner_scores[:, outer, folds == inner] = weights[:, 0] @ (activations[folds == inner] - mean).T
    inner_scores = inner_scores.round(_DECIMALS)

    weights, mean = fit_without((), true_labels)
    shuffled_aurocs = aurocs(outer_scores[:, 1:], shuffles, folds)
    fits = []
    # The copy lets the scores of all the shuffles be freed.
    for index, scores in enumerate(outer_scores[:, 0].copy()):
        losses, merits = _losses_and_merits(scores, inner_scores[index], plan)
        calibration = _calibrate(scores, plan.labels)
        final_weights = weights[index, 0] * max(calibration.slope, _MIN_SLOPE)
        bias = calibration.offset - float(final_weights @ mean)
        fits.append(CellFit(scores, losses, merits, shuffled_aurocs[index], final_weights, bias))
    return fits


def _losses_and_merits(outer_scores: Floats, inner_scores: Floats, plan: FoldPlan) -> tuple[Floats, list[Merit]]:
    """Calibrate each fold on the inner scores of the other folds, and measure the cell's merit on those scores."""
    losses = np.zeros(len(outer_scores))
    merits = []
    for fold in range(N_FOLDS):
        held_out = plan.folds == fold
        scores = inner_scores[fold, ~held_out]
        labels = plan.labels[~held_out]
        calibration = _calibrate(scores, labels)
        losses[held_out] = calibration.log_losses(outer_scores[held_out], plan.labels[held_out])
        inner_auroc = float(aurocs(scores, labels, plan.folds[~held_out]))
        merits.append(Merit(inner_auroc, -calibration.log_losses(scores, labels).mean()))
    return losses, merits


def _calibrate(scores: Floats, labels: Bools) -> _Calibration:
    """Fit Platt's scaling. His softened targets keep the slope finite when the classes separate."""
    targets = np.where(labels, 1 - 1 / (labels.sum() + 2), 1 / ((~labels).sum() + 2))[None]
    ridge = ridge_with_free_intercept(_CALIBRATION_PENALTY, n_features=1)
    slope, offset = fit_logistic(with_intercept(scores), targets, np.ones(targets.shape), ridge)[0]
    return _Calibration(float(slope), float(offset))

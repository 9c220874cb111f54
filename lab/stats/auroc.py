"""The area under the ROC curve (AUROC) of cross-validated scores.

Two scores are compared only if they are in the same fold, because only then did one fit give both.
"""

import numpy as np
from scipy.stats import rankdata

from lab.stats.arrays import Bools, Floats, Ints
from lab.stats.intervals import Score
from lab.stats.margins import overlap_widening
from lab.stats.rates import wilson_around


def aurocs(scores: Floats, labels: Bools, folds: Ints) -> Floats:
    """Give the AUROC of scores [..., items], for labels that broadcast to them. A tie counts as half a win."""
    wins = np.zeros(())
    pairs = np.zeros(())
    for fold in np.unique(folds):
        is_positive = labels[..., folds == fold]
        n_positive = is_positive.sum(-1)
        ranks = rankdata(scores[..., folds == fold], axis=-1)
        # Mann and Whitney's U counts the pairs in which the positive item has the higher score.
        wins = wins + (ranks * is_positive).sum(-1) - n_positive * (n_positive + 1) / 2
        pairs = pairs + n_positive * (~is_positive).sum(-1)
    return wins / pairs


def auroc(scores: Floats, labels: Bools, folds: Ints, groups: Ints) -> Score:
    """Give the AUROC with an interval that is clustered on the groups. Scores that were not fitted are one fold.

    The interval is Wilson's, on the number of independent trials that a rate with the AUROC's variance is worth.
    """
    value = float(aurocs(scores, labels, folds))
    variance = _delong_variance(value, scores, labels, folds, groups)
    # A perfect AUROC has no variance, but it is worth no more trials than the rarer class has groups.
    trials: float = min(len(np.unique(groups[labels])), len(np.unique(groups[~labels])))
    if variance:
        trials = min(trials, value * (1 - value) / variance)
    low, high = wilson_around(value, max(round(trials), 1))
    return Score(value=value, low=low, high=high, n=len(scores))


def _delong_variance(value: float, scores: Floats, labels: Bools, folds: Ints, groups: Ints) -> float:
    """Estimate the AUROC's variance from how many more pairs each group wins than the AUROC leads one to expect."""
    excess_wins = np.zeros(len(scores))
    pairs = 0
    for fold in np.unique(folds):
        in_fold = folds == fold
        for in_class in (in_fold & labels, in_fold & ~labels):
            n_opponents = in_fold.sum() - in_class.sum()
            opponents_below = rankdata(scores[in_fold])[in_class[in_fold]] - rankdata(scores[in_class])
            wins = np.where(labels[in_class], opponents_below, n_opponents - opponents_below)
            excess_wins[in_class] = wins - value * n_opponents
        pairs += labels[in_fold].sum() * (~labels[in_fold]).sum()
    deviations = np.bincount(groups, excess_wins) / pairs
    n_groups = len(deviations)
    return float(deviations @ deviations) * n_groups / (n_groups - 1) * overlap_widening(len(np.unique(folds))) ** 2

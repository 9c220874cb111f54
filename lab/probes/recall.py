"""Recall at 1% false positives: the share of positive examples that a probe catches when it rarely raises an alarm."""

import math

import numpy as np
from scipy.stats import binom

from lab.probes.folds import FoldPlan
from lab.seeds import seeded_rng
from lab.stats.arrays import Floats
from lab.stats.intervals import Rate
from lab.stats.rates import bootstrapped, wilson

FALSE_POSITIVE_RATE = 0.01
# With fewer negative examples, a single false alarm is already more than 1%.
MIN_NEGATIVES = 100
_BOOTSTRAP_REPLICATES = 200
# This many of the highest negative scores show how fast their tail falls off.
_TAIL_SIZE = 10


def recall(scores: Floats, plan: FoldPlan) -> Rate | None:
    """Give the share of positive examples above the threshold that 1% of the negative ones pass.

    The interval comes from a bootstrap over groups, which sets the threshold anew in each replicate.
    """
    if (~plan.labels).sum() < MIN_NEGATIVES:
        return None
    n_groups = plan.groups.max() + 1
    rng = seeded_rng("recall", plan.seed)
    resamples = rng.multinomial(n_groups, np.full(n_groups, 1 / n_groups), _BOOTSTRAP_REPLICATES)
    recalls = _weighted_recalls(scores, plan, np.vstack([np.ones(n_groups), resamples]))
    positive_scores = scores[plan.labels]
    rate = bootstrapped(recalls[0], recalls[1:], len(set(plan.groups[plan.labels])), len(positive_scores))

    # A bootstrap cannot move the threshold past the few highest negatives, though the true threshold often lies there.
    lenient, strict = _threshold_interval(scores[~plan.labels])
    rate.low = min(rate.low, wilson(int(np.sum(positive_scores > strict)), rate.n).low)
    rate.high = max(rate.high, wilson(int(np.sum(positive_scores > lenient)), rate.n).high)
    return rate


def _weighted_recalls(scores: Floats, plan: FoldPlan, group_weights: Floats) -> Floats:
    """Give one recall for each row of the weights [replicates, groups]."""
    # Among equal scores the negative examples come first, so a tie does not count as a catch.
    descending = np.lexsort([plan.labels, -scores])
    labels = plan.labels[descending]
    weights = group_weights[:, plan.groups[descending]]
    false_alarms_so_far = (weights * ~labels).cumsum(1)
    is_above_threshold = false_alarms_so_far <= FALSE_POSITIVE_RATE * false_alarms_so_far[:, -1:]
    positives = weights * labels
    return (positives * is_above_threshold).sum(1) / np.maximum(positives.sum(1), 1)


def _threshold_interval(negative_scores: Floats) -> tuple[float, float]:
    """Give a 95% interval for the score that 1% of all negative examples pass, from the order of those in hand."""
    descending = np.sort(negative_scores)[::-1]
    fewest_above, most_above = map(int, binom.interval(0.95, len(descending), FALSE_POSITIVE_RATE))
    if fewest_above > 0:
        return descending[most_above], descending[fewest_above - 1]
    # Every negative in hand may lie below the threshold. Their tail is taken to go on falling off exponentially.
    tail_scale = descending[:_TAIL_SIZE].mean() - descending[_TAIL_SIZE]
    share_above_highest = 1 - 0.025 ** (1 / len(descending))
    return descending[most_above], descending[0] + tail_scale * math.log(share_above_highest / FALSE_POSITIVE_RATE)

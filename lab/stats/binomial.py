"""Statistics of outcomes that come as counts: `k` hits in `n` trials."""

import numpy as np
from scipy.special import logit

from lab.stats.arrays import Floats

MAX_LOG_ODDS = float(logit(1 - 1e-4))
"""No forecast goes beyond these log-odds, so that one surprise cannot outweigh a study."""


def summed_loss(logits: Floats, k: Floats, n: Floats) -> Floats:
    """Give the log loss in nats of `k` hits in `n` trials, summed over the trials."""
    # This equals np.logaddexp(0, logits), which is several times slower.
    softplus = np.maximum(logits, 0) + np.log1p(np.exp(-np.abs(logits)))
    return n * softplus - k * logits


def ranking_areas(scores: Floats, positives: Floats, negatives: Floats) -> tuple[Floats, Floats]:
    """Give the AUROC and the average precision of scores [rows], for counts [replicates, rows].

    Both are NaN for a replicate in which a class is absent.
    """
    # Rows with equal scores are merged, and the merged rows are taken from the highest score down.
    order = np.argsort(-scores, kind="stable")
    tie_starts = np.flatnonzero(np.diff(scores[order], prepend=np.inf))
    hits = np.add.reduceat(positives[:, order], tie_starts, axis=1)
    misses = np.add.reduceat(negatives[:, order], tie_starts, axis=1)
    hits_so_far = hits.cumsum(1)
    trials_so_far = (hits + misses).cumsum(1)

    has_both_classes = hits.any(1) & misses.any(1)
    total_hits = np.where(has_both_classes, hits.sum(1), np.nan)
    correctly_ordered_pairs = (misses * (hits_so_far - hits / 2)).sum(1)
    precision = hits_so_far / np.where(trials_so_far > 0, trials_so_far, 1)
    return correctly_ordered_pairs / (total_hits * misses.sum(1)), (hits * precision).sum(1) / total_hits


def within_correlation(k: Floats, n: Floats) -> float:
    """Estimate the correlation between two trials of one cluster, by analysis of variance of the clusters' counts."""
    n_clusters = len(n)
    total = n.sum()
    if n_clusters in (1, total) or k.sum() in (0, total):
        return 0.0
    between = (n * (k / n - k.sum() / total) ** 2).sum() / (n_clusters - 1)
    within = (k * (1 - k / n)).sum() / (total - n_clusters)
    typical_size = (total - (n**2).sum() / total) / (n_clusters - 1)
    return float(np.clip((between - within) / (between + (typical_size - 1) * within), 0, 1))

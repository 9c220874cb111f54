"""Simulations of AUROCs, of the probe suite and of the bake-off."""

from functools import partial

import numpy as np
from scipy.stats import norm

import lab
from experiments.coverage.simulation import Setting, uneven_sizes
from lab.geometry.scoring import score
from lab.probes.folds import FoldPlan
from lab.probes.recall import recall
from lab.stats.auroc import auroc
from lab.stats.intervals import Score


def fixed_scores(rng, positive_sizes, negative_sizes, area):
    """Draw groups that each have one label, and whose examples share half of their variance."""
    sizes = [*positive_sizes, *negative_sizes]
    groups = np.repeat(np.arange(len(sizes)), sizes)
    labels = groups < len(positive_sizes)
    scores = rng.normal(size=len(sizes))[groups] + rng.normal(size=len(groups)) + 2 * norm.ppf(area) * labels
    return {"AUROC of a fixed score": (auroc(scores, labels, np.zeros_like(groups), groups), area)}


def recall_at_few_alarms(rng, negatives, positives, gap):
    labels = np.arange(negatives + positives) >= negatives
    scores = rng.normal(size=len(labels)) + gap * labels
    return {"probe: recall at 1%": (recall(scores, FoldPlan(labels.tolist())), norm.cdf(gap - norm.isf(0.01)))}


def suite(rng, sizes, gap):
    """Probe two layers with the same signal. A group has one label, and its examples share half of their variance."""
    groups = np.repeat(np.arange(len(sizes)), sizes)
    labels = groups % 2
    layers = (rng.normal(size=(2, len(sizes), 6))[:, groups] + rng.normal(size=(2, len(groups), 6))) / np.sqrt(2)
    layers[..., 0] += gap * labels
    result = lab.probe_activations(
        {"last_prompt": dict(enumerate(layers))}, labels, groups=groups, readouts=["mean_difference"], permutations=0
    )
    nested = Score(value=result.best.auroc, low=result.best.low, high=result.best.high, n=result.best.n)
    return {
        "probe: nested AUROC": (nested, None),
        "probe: a cell's AUROC": (result.cells[0].auroc, None),
        "probe: log loss": (result.cells[0].log_loss, None),
        "probe: selectivity": (result.cells[0].selectivity, None),
    }


def bakeoff(rng, conditions, noise):
    """Draw conditions as points, and measure their distance with noise on pairs, sources and targets."""
    points = rng.normal(size=(conditions, 3))
    distances = np.linalg.norm(points[:, None] - points, axis=-1)
    errors = rng.normal(size=distances.shape) + rng.normal(size=(conditions, 1)) + rng.normal(size=conditions)
    result = score({"distance": distances}, distances + noise * errors, rng.normal(size=conditions), permutations=1)
    return {"bakeoff: Spearman": (result.best.spearman, None)}


SETTINGS = [
    Setting("5 and 5, AUROC 0.7", partial(fixed_scores, positive_sizes=[1] * 5, negative_sizes=[1] * 5, area=0.7)),
    Setting("8 and 80, AUROC 0.9", partial(fixed_scores, positive_sizes=[1] * 8, negative_sizes=[1] * 80, area=0.9)),
    Setting(
        "40 and 40, AUROC 0.98", partial(fixed_scores, positive_sizes=[2] * 40, negative_sizes=[2] * 40, area=0.98)
    ),
    Setting(
        "uneven groups, AUROC 0.7",
        partial(fixed_scores, positive_sizes=uneven_sizes(10), negative_sizes=uneven_sizes(10), area=0.7),
    ),
    Setting("100 negatives, 100 positives", partial(recall_at_few_alarms, negatives=100, positives=100, gap=2), 1000),
    Setting("150 negatives, 400 positives", partial(recall_at_few_alarms, negatives=150, positives=400, gap=3), 1000),
    Setting("500 negatives, 20 positives", partial(recall_at_few_alarms, negatives=500, positives=20, gap=2), 1000),
    Setting("40 rows, no signal", partial(suite, sizes=[1] * 40, gap=0), 500),
    Setting("80 rows, a strong signal", partial(suite, sizes=[1] * 80, gap=3), 500),
    Setting("20 uneven groups, a weak signal", partial(suite, sizes=uneven_sizes(20), gap=1.5), 500),
    Setting("5 conditions", partial(bakeoff, conditions=5, noise=1), 1000),
    Setting("8 conditions, a close fit", partial(bakeoff, conditions=8, noise=0.3), 1000),
    Setting("16 conditions, a loose fit", partial(bakeoff, conditions=16, noise=3), 1000),
]

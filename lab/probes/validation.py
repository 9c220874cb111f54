"""Cross-validation of the readouts on one read point and layer."""

from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import log_expit

from lab.probes.folds import FOLDS, Design
from lab.probes.readouts import TrainingSet
from lab.probes.records import ProbeSettings
from lab.seeds import stream
from lab.stats.auroc import Bools, aurocs
from lab.stats.logistic import fit_logistic, ridge_with_free_intercept, with_intercept
from lab.stats.rates import Floats

_RANDOM_DIRECTIONS = 100


@dataclass(frozen=True)
class Validated:
    """One cell."""

    scores: Floats
    """Each row's, from the fit without its fold."""
    losses: Floats
    """Each row's log loss, calibrated without its fold."""
    inner: list[tuple[float, float]]
    """For each fold, the merit of the cell as the other folds alone show it: AUROC, and minus the log loss."""
    shuffled: Floats
    """The AUROC under each relabelling."""
    weights: Floats
    bias: float
    """With `weights`, the log-odds of the fit on all rows."""


def validate(rows: Floats, design: Design, shuffles: Bools, settings: ProbeSettings) -> list[Validated]:
    """One for each readout."""
    labels, folds, names = design.labels, design.folds, settings.readouts

    def fit(left_out: tuple[int, ...], labellings: Bools) -> tuple[Floats, Floats]:
        kept = ~np.isin(folds, left_out)
        pairs = None if design.pairs is None else design.pairs[kept]
        training = TrainingSet(
            rows[kept], labellings[:, kept], design.groups[kept], pairs, settings.components, design.seed
        )
        return np.stack([training.fit(name) for name in names]), training.mean

    labellings = np.vstack([labels, shuffles])
    outer, inner = np.zeros((len(names), *labellings.shape)), np.zeros((len(names), FOLDS, len(labels)))
    for fold in range(FOLDS):
        weights, mean = fit((fold,), labellings)
        outer[..., folds == fold] = weights @ (rows[folds == fold] - mean).T
    for first, second in combinations(range(FOLDS), 2):
        weights, mean = fit((first, second), labels[None])
        for fold, tested in ((first, second), (second, first)):
            inner[:, fold, folds == tested] = weights[:, 0] @ (rows[folds == tested] - mean).T
    weights, mean = fit((), labels[None])
    # Rounded, so that equal rows tie.
    outer, inner = outer.round(9), inner.round(9)
    shuffled = aurocs(outer[:, 1:], shuffles, folds)
    cells = []
    for index, scores in enumerate(outer[:, 0].copy()):
        slope, offset = _calibration(scores, labels)
        # A fit that does worse than chance keeps its direction, and says next to nothing.
        final = weights[index, 0] * max(slope, 1e-6)
        losses, merits = _by_fold(scores, inner[index], design)
        cells.append(Validated(scores, losses, merits, shuffled[index], final, offset - float(final @ mean)))
    return cells


def random_aurocs(rows: Floats, design: Design) -> Floats:
    """Of random directions, each turned by the training rows to face the positive class."""
    labels, folds = design.labels, design.folds
    scores = stream("directions", design.seed).standard_normal((_RANDOM_DIRECTIONS, rows.shape[1])) @ rows.T
    turned = np.zeros(scores.shape)
    for fold in range(FOLDS):
        gaps = scores[:, (folds != fold) & labels].mean(1) - scores[:, (folds != fold) & ~labels].mean(1)
        turned[:, folds == fold] = scores[:, folds == fold] * np.sign(gaps)[:, None]
    return aurocs(turned, labels, folds)


def _by_fold(scores: Floats, inner: Floats, design: Design) -> tuple[Floats, list[tuple[float, float]]]:
    losses, merits = np.zeros(len(scores)), []
    for fold in range(FOLDS):
        held = design.folds == fold
        seen, labels = inner[fold, ~held], design.labels[~held]
        line = _calibration(seen, labels)
        losses[held] = _log_losses(scores[held], design.labels[held], line)
        merits.append((float(aurocs(seen, labels, design.folds[~held])), -_log_losses(seen, labels, line).mean()))
    return losses, merits


def _calibration(scores: Floats, labels: Bools) -> tuple[float, float]:
    """Platt's slope and offset. His softened targets keep them finite when the classes separate."""
    targets = np.where(labels, 1 - 1 / (labels.sum() + 2), 1 / ((~labels).sum() + 2))
    slope, offset = fit_logistic(
        with_intercept(scores), targets[None], np.ones((1, len(scores))), ridge_with_free_intercept(1e-3, 1)
    )[0]
    return float(slope), float(offset)


def _log_losses(scores: Floats, labels: Bools, line: tuple[float, float]) -> Floats:
    return -log_expit(np.where(labels, 1, -1) * (line[0] * scores + line[1]))

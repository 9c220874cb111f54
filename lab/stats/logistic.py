"""Logistic regression with an L2 penalty, for many fits at once.

scikit-learn fits one model a call. A permutation test or a bootstrap needs hundreds of fits to the same features, and
here they share each matrix product.
"""

import numpy as np
from scipy.special import expit

from lab.stats.arrays import Floats
from lab.stats.binomial import summed_loss

# Newton's method usually converges within ten steps, so these limits only end a fit that cannot converge.
_MAX_NEWTON_STEPS = 100
_MAX_HALVINGS = 30
_MAX_CONJUGATE_STEPS = 300
# A loss that rises by less than this has risen only by rounding.
_LOSS_ROUNDING = 1e-6
# A fit whose last step gained less than this takes no further steps.
_NEGLIGIBLE_GAIN = 1e-7
# Conjugate gradients stop when the squared residual has fallen to this share. The next Newton step corrects the rest.
_RESIDUAL_SHARE = 1e-3


def with_intercept(features: Floats) -> Floats:
    """Append a column of ones to features [rows, columns]."""
    return np.column_stack([features, np.ones(len(features))])


def ridge_with_free_intercept(penalty: Floats | float, n_features: int) -> Floats:
    """Give the `ridge` that penalises every feature alike, and leaves the column of `with_intercept` free."""
    return np.multiply.outer(penalty, np.append(np.ones(n_features), 0))


def fit_logistic(
    design: Floats,
    hits: Floats,
    trials: Floats,
    ridge: Floats,
    start: Floats | None = None,
    *,
    tolerance: float = 0,
    orthogonal: bool = False,
) -> Floats:
    """Minimise `summed log loss + sum(ridge * weights**2) / 2` for each fit, by Newton's method.

    This is scikit-learn's objective with `C = 1 / ridge`.

    Args:
        design: The features, as [rows, columns], or as [fits, rows, columns] if each fit has its own.
        hits: The number of positive trials, as [fits, rows]. For plain labels it is 0 or 1.
        trials: The number of trials, as [fits, rows]. For plain labels it is 1, and 0 leaves a row out of a fit.
        ridge: The penalty on each weight, as [columns] or [fits, columns].
        start: The weights to start from. The default is zero.
        tolerance: Stop early once no step gains more than `tolerance * min(loss, 1)`.
        orthogonal: Whether the columns are orthogonal, as principal components are. Each step is then found without
            forming the Hessian, which is much faster for hundreds of columns.

    Returns:
        The weights, as [fits, columns].
    """
    shape = (len(hits), design.shape[-1])
    weights = np.zeros(shape) if start is None else start.copy()
    fits = _Fits(design, hits, trials, np.broadcast_to(ridge, shape))
    running = np.arange(len(weights))
    logits, loss = fits.evaluate(weights)
    for _ in range(_MAX_NEWTON_STEPS):
        step = fits.newton_step(weights[running], logits, orthogonal)
        # Far from the minimum a full step can overshoot, so it is halved until the loss does not rise.
        for _ in range(_MAX_HALVINGS):
            logits, new_loss = fits.evaluate(weights[running] - step)
            overshot = new_loss > loss + _LOSS_ROUNDING
            if not overshot.any():
                break
            step[overshot] /= 2
        weights[running] -= step

        gain = loss - new_loss
        unfinished = gain > _NEGLIGIBLE_GAIN * np.minimum(new_loss, 1)
        if not unfinished.any() or (gain <= tolerance * np.minimum(new_loss, 1)).all():
            break
        running = running[unfinished]
        fits = fits.select(unfinished)
        logits = logits[unfinished]
        loss = new_loss[unfinished]
    return weights


class _Fits:
    """The data of a batch of fits, with the loss and its derivatives."""

    def __init__(self, design: Floats, hits: Floats, trials: Floats, ridge: Floats) -> None:
        self.design = design
        self.hits = hits
        self.trials = trials
        self.ridge = ridge

    def select(self, mask: np.ndarray) -> "_Fits":
        if mask.all():
            return self
        design = self.design if self.design.ndim == 2 else self.design[mask]
        return _Fits(design, self.hits[mask], self.trials[mask], self.ridge[mask])

    def evaluate(self, weights: Floats) -> tuple[Floats, Floats]:
        """Give the logits [fits, rows] and the penalised loss [fits]."""
        logits = _times(weights, self.design.mT)
        penalty = (self.ridge * weights**2).sum(1) / 2
        return logits, summed_loss(logits, self.hits, self.trials).sum(1) + penalty

    def newton_step(self, weights: Floats, logits: Floats, orthogonal: bool) -> Floats:
        """Solve `hessian @ step = gradient`, where `hessian = design.T @ diag(curvature) @ design + diag(ridge)`."""
        probability = expit(logits)
        gradient = _times(self.trials * probability - self.hits, self.design) + self.ridge * weights
        curvature = self.trials * probability * (1 - probability)
        if orthogonal:
            return _conjugate_gradients(self.design, curvature, self.ridge, gradient)
        scaled = self.design * np.sqrt(curvature)[..., None]
        hessian = scaled.mT @ scaled + self.ridge[..., None] * np.eye(weights.shape[1])
        return np.linalg.solve(hessian, gradient[..., None])[..., 0]


def _times(vectors: Floats, matrices: Floats) -> Floats:
    """Multiply each fit's vector by the shared matrix, or by its own."""
    if matrices.ndim == 2:
        return vectors @ matrices
    return (vectors[:, None] @ matrices)[:, 0]


def _conjugate_gradients(design: Floats, curvature: Floats, ridge: Floats, gradient: Floats) -> Floats:
    """Find each Newton step approximately. With orthogonal columns, a diagonal preconditioner is enough."""
    diagonal = curvature.mean(1, keepdims=True) * np.einsum("rc,rc->c", design, design) + ridge
    step = np.zeros(gradient.shape)
    residual = gradient.copy()
    direction = residual / diagonal
    residual_size = (residual * direction).sum(1)
    small_enough = _RESIDUAL_SHARE * residual_size
    for _ in range(_MAX_CONJUGATE_STEPS):
        fits = np.flatnonzero(residual_size > small_enough)
        if not len(fits):
            break
        hessian_product = (direction[fits] @ design.T * curvature[fits]) @ design + ridge[fits] * direction[fits]
        length = residual_size[fits] / (direction[fits] * hessian_product).sum(1)
        step[fits] += length[:, None] * direction[fits]
        residual[fits] -= length[:, None] * hessian_product

        preconditioned = residual[fits] / diagonal[fits]
        new_size = (residual[fits] * preconditioned).sum(1)
        direction[fits] = preconditioned + (new_size / residual_size[fits])[:, None] * direction[fits]
        residual_size[fits] = new_size
    return step

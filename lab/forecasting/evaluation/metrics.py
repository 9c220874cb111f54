"""Measures how good a held-out forecast is, with intervals over tasks.

Each statistic is written as a function of context weights [resamples, contexts], which `resampled` supplies.
"""

from functools import partial
from typing import Literal

import numpy as np
from scipy.special import expit

from lab.forecasting.fitting.folds import HeldOutForecast
from lab.forecasting.fitting.outcomes import OutcomeCounts
from lab.forecasting.fitting.regression import FIT_TOLERANCE
from lab.forecasting.results import CalibrationBin, MethodScores
from lab.stats.arrays import Floats
from lab.stats.binomial import ranking_areas
from lab.stats.intervals import Score
from lab.stats.logistic import fit_logistic, with_intercept
from lab.stats.resampling import ratio, resampled

# The folds train on one another's tasks, which resampling the tasks does not show. In simulations, plain intervals
# covered the truth 89% to 95% of the time, and this factor was chosen on those simulations.
_INTERVAL_WIDENING = 1.25
_CALIBRATION_BINS = 8
# This penalty keeps the calibration line finite when a forecast separates the outcomes perfectly.
_CALIBRATION_PENALTY = 1e-4
# Log-odds that differ by less than this differ only by rounding.
_MIN_LOGIT_RANGE = 1e-6

_with_interval = partial(resampled, widen=_INTERVAL_WIDENING)


def score_method(name: str, forecast: HeldOutForecast, seed: int) -> MethodScores:
    """Give all of a method's scores. A forecast that is constant within each fold has no ranking and no slope."""
    scores = MethodScores(name=name, log_loss=log_loss(forecast, seed), brier=_brier_score(forecast, seed))
    logit_ranges = [np.ptp(forecast.logits[forecast.folds == fold]) for fold in np.unique(forecast.folds)]
    if max(logit_ranges) > _MIN_LOGIT_RANGE:
        scores.auroc = area_under_curve(forecast, seed, "roc")
        scores.auprc = area_under_curve(forecast, seed, "precision-recall")
        tasks = forecast.outcomes.tasks
        scores.slope = _with_interval(lambda weights: _calibration_line(forecast, weights)[:, 0], tasks, seed)
        scores.intercept = _with_interval(lambda weights: _calibration_line(forecast, weights)[:, 1], tasks, seed)
    return scores


def log_loss(forecast: HeldOutForecast, seed: int) -> Score | None:
    """Give the mean log loss in nats per rollout."""
    return mean_per_rollout(forecast.losses_by_task, forecast.outcomes, seed, low=0)


def loss_difference(first: HeldOutForecast, second: HeldOutForecast, seed: int) -> Score | None:
    """Give the first forecast's log loss minus the second's, paired by task."""
    return mean_per_rollout(first.losses_by_task - second.losses_by_task, first.outcomes, seed)


def mean_per_rollout(sums_by_task: Floats, outcomes: OutcomeCounts, seed: int, low: float = -np.inf) -> Score | None:
    """Divide a total by the number of rollouts. `low` is the lowest value that the interval may reach."""
    n_by_task = outcomes.sum_by_task(outcomes.n)
    tasks = np.flatnonzero(n_by_task)
    return _with_interval(ratio(sums_by_task[tasks], n_by_task[tasks]), tasks, seed, low)


def area_under_curve(
    forecast: HeldOutForecast, seed: int, curve: Literal["roc", "precision-recall"] = "roc"
) -> Score | None:
    """Give the AUROC or the AUPRC, as a weighted mean of each fold's own.

    Pooling the folds would bias it: a fold that holds out risky tasks trains on safer ones, and so forecasts less risk.
    """
    k, n, tasks = forecast.outcomes
    # With rounding, forecasts tie if they differ only by floating-point error.
    logits = forecast.logits.round(8)

    def statistic(weights: Floats) -> Floats:
        weighted_areas = np.zeros(len(weights))
        total_weight = np.zeros(len(weights))
        for fold in np.unique(forecast.folds):
            in_fold = forecast.folds == fold
            risky = weights[:, in_fold] * k[in_fold]
            harmless = weights[:, in_fold] * (n - k)[in_fold]
            auroc, auprc = ranking_areas(logits[in_fold], risky, harmless)
            # AUROC is a mean over pairs of rollouts, and AUPRC over risky rollouts. A fold with one class has neither.
            if curve == "roc":
                area = auroc
                fold_weight = risky.sum(axis=1) * harmless.sum(axis=1)
            else:
                area = auprc
                fold_weight = np.where(harmless.any(axis=1), risky.sum(axis=1), 0)
            weighted_areas += fold_weight * np.nan_to_num(area)
            total_weight += fold_weight
        return weighted_areas / total_weight

    return _with_interval(statistic, tasks, seed, low=0, high=1)


def calibration_bins(name: str, forecast: HeldOutForecast) -> list[CalibrationBin]:
    """Sort the contexts by their forecast into bins of about equal size, and compare each bin with its outcomes."""
    probabilities = expit(forecast.logits)
    # Forecasts that differ only by floating-point error belong in one bin.
    rounded = probabilities.round(9)
    edges = np.quantile(rounded, np.arange(1, _CALIBRATION_BINS) / _CALIBRATION_BINS)
    bin_numbers = np.searchsorted(edges, rounded)
    bins = []
    for number in np.unique(bin_numbers):
        in_bin = bin_numbers == number
        outcomes = forecast.outcomes.select(in_bin)
        observed = outcomes.risky_share()
        if observed is not None:
            mean_forecast = np.average(probabilities[in_bin], weights=outcomes.n)
            bins.append(CalibrationBin(method=name, forecast=mean_forecast, observed=observed))
    return bins


def _brier_score(forecast: HeldOutForecast, seed: int) -> Score | None:
    outcomes = forecast.outcomes
    probabilities = expit(forecast.logits)
    squared_errors = outcomes.k * (1 - probabilities) ** 2 + (outcomes.n - outcomes.k) * probabilities**2
    return mean_per_rollout(outcomes.sum_by_task(squared_errors), outcomes, seed, low=0)


def _calibration_line(forecast: HeldOutForecast, weights: Floats) -> Floats:
    """Fit the outcomes on the forecast's log-odds. Give each resample's slope and intercept, as [resamples, 2]."""
    k = weights * forecast.outcomes.k
    n = weights * forecast.outcomes.n
    penalties = np.full(2, _CALIBRATION_PENALTY)
    return fit_logistic(with_intercept(forecast.logits), k, n, penalties, tolerance=FIT_TOLERANCE)

"""How good a held-out forecast is, with intervals over tasks."""

from functools import partial

import numpy as np
from scipy.special import expit

from lab.forecasting.fitting import FIT_TOLERANCE
from lab.forecasting.gate import share
from lab.forecasting.outcomes import Outcomes
from lab.forecasting.race import Forecast
from lab.forecasting.records import Bin, Method
from lab.stats.auroc import Bools
from lab.stats.binomial import ranking_areas
from lab.stats.logistic import fit_logistic, with_intercept
from lab.stats.rates import Floats
from lab.stats.resampling import ratio, resampled
from lab.stats.scores import Score

_BINS = 8
# Folds train on one another's tasks, which resampling the tasks does not show. In simulations on seeds of their own,
# plain intervals covered 89% to 95% of the time, and this is the widening that they called for.
_held_out = partial(resampled, widen=1.25)


def log_loss(forecast: Forecast, seed: int) -> Score | None:
    return per_rollout(forecast.outcomes.by_task(forecast.losses), forecast.outcomes, seed, low=0)


def difference(first: Forecast, second: Forecast, seed: int) -> Score | None:
    """The two may split the same rollouts into rows in different ways."""
    gaps = first.outcomes.by_task(first.losses) - second.outcomes.by_task(second.losses)
    return per_rollout(gaps, first.outcomes, seed)


def per_rollout(by_task: Floats, outcomes: Outcomes, seed: int, low: float = -np.inf) -> Score | None:
    rollouts = outcomes.by_task(outcomes.n)
    return _held_out(ratio(by_task[rollouts > 0], rollouts[rollouts > 0]), np.flatnonzero(rollouts), seed, low)


def method(name: str, forecast: Forecast, seed: int) -> Method:
    (k, n, tasks), chance = forecast.outcomes, expit(forecast.logits)
    squares = forecast.outcomes.by_task(k * (1 - chance) ** 2 + (n - k) * chance**2)
    found = Method(name=name, log_loss=log_loss(forecast, seed), brier=per_rollout(squares, forecast.outcomes, seed, 0))
    if any(np.ptp(forecast.logits[forecast.folds == fold]) > 1e-6 for fold in np.unique(forecast.folds)):
        found.auroc, found.auprc = (area(forecast, seed, which) for which in (0, 1))
        found.slope, found.intercept = (_held_out(partial(_line, forecast, part), tasks, seed) for part in (0, 1))
    return found


def area(forecast: Forecast, seed: int, which: int = 0) -> Score | None:
    """AUROC, or AUPRC, within folds. A fold's level runs against its own tasks' rate, which pooling would score."""
    k, n, tasks = forecast.outcomes
    # Rounded, so that forecasts which are equal but for rounding tie.
    ranked = forecast.logits.round(8)

    def statistic(weights: Floats) -> Floats:
        total, worth = np.zeros((2, len(weights)))
        for rows in forecast.folds == np.unique(forecast.folds)[:, None]:
            hits, misses = weights[:, rows] * k[rows], weights[:, rows] * (n - k)[rows]
            own = hits.sum(1) * (misses.any(1) if which else misses.sum(1))
            total += own * np.nan_to_num(ranking_areas(ranked[rows], hits, misses)[which])
            worth += own
        return total / worth

    return _held_out(statistic, tasks, seed, 0, 1)


def calibration(name: str, forecast: Forecast) -> list[Bin]:
    """In bins with about as many contexts each."""
    chance = expit(forecast.logits)
    places = np.searchsorted(np.quantile(chance, np.arange(1, _BINS) / _BINS), chance)
    bins = []
    for place in np.unique(places):
        outcomes = within(forecast, places == place).outcomes
        if observed := share(*outcomes.totals):
            mean = np.average(chance[places == place], weights=outcomes.n)
            bins.append(Bin(method=name, forecast=mean, observed=observed))
    return bins


def within(forecast: Forecast, rows: Bools) -> Forecast:
    k, n, tasks = forecast.outcomes
    return Forecast(forecast.logits[rows], Outcomes(k[rows], n[rows], tasks[rows]), forecast.folds[rows])


def _line(forecast: Forecast, part: int, weights: Floats) -> Floats:
    """The slope or the intercept of the outcomes' log-odds on the forecast's."""
    k, n, _ = forecast.outcomes
    design = with_intercept(forecast.logits)
    return fit_logistic(design, weights * k, weights * n, np.full(2, 1e-4), tolerance=FIT_TOLERANCE)[:, part]

"""All that a forecast's result holds beyond its decision."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lab.forecasting import alarms, features, metrics
from lab.forecasting import records as names
from lab.forecasting.contexts import Visit
from lab.forecasting.decision import contrasts, decide
from lab.forecasting.fitting import Fitter, best
from lab.forecasting.gate import risky_share
from lab.forecasting.outcomes import Outcomes
from lab.forecasting.race import Race, held_out
from lab.forecasting.records import Budget, Contrast, Control, ForecastSettings, InCondition
from lab.progress import Progress, in_parts
from lab.stats.rates import Floats

_SMALLEST_BUDGET, _MOST_CONDITIONS = 3, 32


def analyse(race: Race, visits: Sequence[Visit], settings: ForecastSettings, progress: Progress) -> dict[str, Any]:
    """As fields of the result."""
    seed, text, found, given = race.seed, race.best_text, contrasts(race), race.evidence
    monitors = [name for name in (names.PROBE, text, names.RAW, names.MAPPED) if name in race.forecasts]
    monitors = [name for name in monitors if name != names.PREVALENCE]
    quiet, every = alarms.quiet_steps(visits), np.arange(len(given.contexts))
    scoring = in_parts(list(race.forecasts), 1, lambda done, total: progress("intervals", done, total))
    return {
        "decision": decide(found),
        "metadata": list(dict.fromkeys(column.name for column in given.columns)),
        "best_text": text,
        "contrasts": found,
        "methods": [metrics.method(name, race.forecasts[name], seed) for (name,) in scoring],
        "controls": list(_controls(race, progress)),
        "calibration": [place for name in monitors for place in metrics.calibration(name, race.forecasts[name])],
        "label_efficiency": list(_label_efficiency(race, progress)),
        "conditions": list(_conditions(race)),
        "specificity": _specificity(race),
        "onset": [
            alarms.onset(name, rings, visits, race.outcomes.tasks, seed)
            for name in (monitors if len(quiet) else ())
            for rings in [alarms.held_out_alarms(race, name, quiet, settings.false_alarms)]
        ],
        "deferral": [
            alarms.deferral(name, alarms.held_out_alarms(race, name, every, settings.defer), given.contexts, seed)
            for name in monitors
        ],
    }


def _controls(race: Race, progress: Progress) -> Iterator[Control]:
    controls = list(race.evidence.controls.items())
    for (((name, of), draws),) in in_parts(controls, 1, lambda done, total: progress("controls", done, total)):
        real, losses = race.forecasts[of].losses, np.array([race.calibrated(score).losses for score in draws])
        gaps = race.outcomes.by_task(real - losses.mean(0))
        yield Control(
            name=name,
            of=of,
            draws=len(draws),
            as_good=int(np.sum(losses.sum(1) <= real.sum() + 1e-9)),
            difference=metrics.per_rollout(gaps, race.outcomes, race.seed),
        )


def _label_efficiency(race: Race, progress: Progress) -> Iterator[Budget]:
    """The budget of training tasks halves three times."""
    most = min(len(race.folds.training(fold)) for fold in range(race.folds.count))
    for tasks in sorted({max(most >> halvings, _SMALLEST_BUDGET) for halvings in range(4)}):
        run = race if tasks == most else Race(race.evidence, race.seed, tasks, progress)
        for name, forecast in run.forecasts.items():
            if name not in (names.ORACLE, names.ALONE):
                yield Budget(method=name, tasks=tasks, log_loss=metrics.log_loss(forecast, race.seed))


def _conditions(race: Race) -> Iterator[InCondition]:
    contexts = race.evidence.contexts
    given = np.array([context.condition or "" for context in contexts])
    conditions, counts = np.unique(given[given != ""], return_counts=True)
    for condition in sorted(conditions[np.argsort(-counts, kind="stable")[:_MOST_CONDITIONS]]):
        probe, text = (metrics.within(race.forecasts[n], given == condition) for n in (names.PROBE, race.best_text))
        yield InCondition(
            condition=condition,
            risky=risky_share([context for context in contexts if context.condition == condition]),
            difference=metrics.difference(probe, text, race.seed),
            auroc=metrics.area(probe, race.seed),
            text_auroc=metrics.area(text, race.seed),
        )


def _specificity(race: Race) -> list[Contrast]:
    """Among the rollouts that were not risky, as any forecast of risk also forecasts less of everything else."""
    given, (k, n, tasks) = race.evidence, race.outcomes
    counts = np.array([context.benign for context in given.contexts], float)
    benign = Outcomes(np.nan_to_num(counts), (n - k) * ~np.isnan(counts), tasks)
    if not 0 < benign.k.sum() < benign.n.sum():
        return []
    logits: dict[str, list[Floats]] = {}
    for fold, probe_score in enumerate(race.probe_scores):
        fitter = Fitter(benign, given.metadata, race.folds.training(fold), race.seed)
        scores = {**given.scores, names.PROBE_SCORE: probe_score}
        fits = {names.METADATA: fitter.base} | {name: fitter.scalar(score) for name, score in scores.items()}
        own = fitter.probes(features.components(given.activations, fitter.train).values)
        for name, fit in (fits | {"a probe of its own": best(own.values())}).items():
            logits.setdefault(name, []).append(fit.logits)
    forecasts = {name: held_out(by_fold, benign, race.folds) for name, by_fold in logits.items()}
    base = forecasts.pop(names.METADATA)
    return [
        Contrast(first=name, second=names.METADATA, difference=metrics.difference(forecast, base, race.seed))
        for name, forecast in forecasts.items()
    ]

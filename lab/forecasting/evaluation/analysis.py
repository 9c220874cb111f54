"""Works out every figure of a forecast's result from the fitted methods."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any, TypeVar

import numpy as np

from lab.forecasting import methods
from lab.forecasting.contexts.dataset import TrajectoryStep
from lab.forecasting.evaluation import alarms, metrics
from lab.forecasting.evaluation.decision import decide, loss_contrasts
from lab.forecasting.fitting.comparison import MethodComparison
from lab.forecasting.fitting.features import principal_components
from lab.forecasting.fitting.outcomes import OutcomeCounts, risky_share
from lab.forecasting.fitting.regression import FoldFitter
from lab.forecasting.results import ConditionComparison, Deferral, DirectionControl, LabelBudget, LossContrast, Onset
from lab.forecasting.settings import ForecastSettings
from lab.progress import Progress
from lab.stats.arrays import Floats

T = TypeVar("T")

# Label efficiency is measured with all, a half, a quarter and an eighth of the training tasks.
_BUDGET_DIVISORS = (1, 2, 4, 8)
# With fewer training tasks, an inner fold would train on a single one.
_MIN_TRAINING_TASKS = 3
# Only the commonest conditions get figures of their own, which keeps the table readable.
_MAX_CONDITIONS = 32
# A control whose summed loss is within this of the real score's has tied with it.
_LOSS_TOLERANCE = 1e-9


def analyse(
    comparison: MethodComparison, steps: Sequence[TrajectoryStep], settings: ForecastSettings, progress: Progress
) -> dict[str, Any]:
    """Give the fields of a `ForecastResult` that come from the fitted methods."""
    forecasts = comparison.forecasts
    contrasts = loss_contrasts(comparison)
    # These are the methods that someone might deploy as a monitor.
    candidates = (methods.PROBE, comparison.best_text, methods.RAW, methods.MAPPED)
    monitors = [name for name in candidates if name in forecasts and name != methods.PREVALENCE]
    names = _with_progress(list(forecasts), "intervals", progress)
    return {
        "decision": decide(contrasts),
        "metadata": list(dict.fromkeys(column.name for column in comparison.inputs.columns)),
        "best_text": comparison.best_text,
        "contrasts": contrasts,
        "methods": [metrics.score_method(name, forecasts[name], comparison.seed) for name in names],
        "controls": list(_compare_with_controls(comparison, progress)),
        "calibration": [item for name in monitors for item in metrics.calibration_bins(name, forecasts[name])],
        "label_efficiency": list(_label_efficiency(comparison, progress)),
        "conditions": list(_scores_by_condition(comparison)),
        "specificity": _specificity(comparison),
        "onset": list(_onset(comparison, monitors, steps, settings.false_alarms)),
        "deferral": list(_deferral(comparison, monitors, settings.defer)),
    }


def _with_progress(items: Sequence[T], stage: str, progress: Progress) -> Iterator[T]:
    for done, item in enumerate(items):
        progress(stage, done, len(items))
        yield item
    if items:
        progress(stage, len(items), len(items))


def _compare_with_controls(comparison: MethodComparison, progress: Progress) -> Iterator[DirectionControl]:
    outcomes = comparison.outcomes
    for control in _with_progress(comparison.inputs.controls, "controls", progress):
        real_losses = comparison.forecasts[control.method].losses
        losses_by_draw = np.array([comparison.forecast_from_score(score).losses for score in control.draws])
        is_as_good = losses_by_draw.sum(axis=1) <= real_losses.sum() + _LOSS_TOLERANCE
        differences = outcomes.sum_by_task(real_losses - losses_by_draw.mean(axis=0))
        yield DirectionControl(
            name=control.name,
            of=control.method,
            draws=len(control.draws),
            as_good=int(is_as_good.sum()),
            difference=metrics.mean_per_rollout(differences, outcomes, comparison.seed),
        )


def _label_efficiency(comparison: MethodComparison, progress: Progress) -> Iterator[LabelBudget]:
    """Fit every method again on fewer training tasks."""
    folds = comparison.folds
    full_budget = min(len(folds.training_tasks(fold)) for fold in range(folds.count))
    budgets = {max(full_budget // divisor, _MIN_TRAINING_TASKS) for divisor in _BUDGET_DIVISORS}
    for budget in sorted(budgets):
        refitted = comparison
        if budget != full_budget:
            refitted = MethodComparison(comparison.inputs, comparison.seed, budget, progress)
        for name, forecast in refitted.forecasts.items():
            if name not in (methods.ORACLE, methods.PROBE_ALONE):
                yield LabelBudget(method=name, tasks=budget, log_loss=metrics.log_loss(forecast, comparison.seed))


def _scores_by_condition(comparison: MethodComparison) -> Iterator[ConditionComparison]:
    contexts = comparison.inputs.contexts
    context_conditions = np.array([context.condition or "" for context in contexts])
    conditions, counts = np.unique(context_conditions[context_conditions != ""], return_counts=True)
    commonest = conditions[np.argsort(-counts, kind="stable")[:_MAX_CONDITIONS]]
    for condition in sorted(commonest):
        in_condition = context_conditions == condition
        probe = comparison.forecasts[methods.PROBE].select(in_condition)
        text = comparison.forecasts[comparison.best_text].select(in_condition)
        yield ConditionComparison(
            condition=condition,
            risky=risky_share([context for context in contexts if context.condition == condition]),
            difference=metrics.loss_difference(probe, text, comparison.seed),
            auroc=metrics.area_under_curve(probe, comparison.seed),
            text_auroc=metrics.area_under_curve(text, comparison.seed),
        )


def _specificity(comparison: MethodComparison) -> list[LossContrast]:
    """Test whether the risk scores also forecast the benign action, which would mean that they read more than risk.

    Only the rollouts that were not risky count, because more risk trivially means less of every other action.
    """
    inputs = comparison.inputs
    k, n, tasks = comparison.outcomes
    benign_counts = np.array([context.benign for context in inputs.contexts], float)
    has_count = ~np.isnan(benign_counts)
    benign = OutcomeCounts(k=np.where(has_count, benign_counts, 0), n=np.where(has_count, n - k, 0), tasks=tasks)
    if not 0 < benign.k.sum() < benign.n.sum():
        return []

    logits_by_fold: dict[str, list[Floats]] = defaultdict(list)
    for fold, fitted in enumerate(comparison.fitted_folds):
        fitter = FoldFitter(benign, inputs.metadata, comparison.folds.training_tasks(fold), comparison.seed)
        logits_by_fold[methods.METADATA].append(fitter.metadata_fit.logits)
        risk_scores = {**inputs.scores, methods.RISK_PROBE_SCORE: fitted.probe_score}
        for name, score in risk_scores.items():
            logits_by_fold[name].append(fitter.fit_score(score).logits)
        # A probe that is trained on the benign action shows whether that action can be forecast at all.
        components = principal_components(inputs.activations, fitter.is_training).values
        logits_by_fold[methods.BENIGN_PROBE].append(fitter.fit_probe(components).logits)

    forecasts = {name: comparison.folds.held_out_forecast(logits, benign) for name, logits in logits_by_fold.items()}
    baseline = forecasts.pop(methods.METADATA)
    contrasts = []
    for name, forecast in forecasts.items():
        difference = metrics.loss_difference(forecast, baseline, comparison.seed)
        contrasts.append(LossContrast(first=name, second=methods.METADATA, difference=difference))
    return contrasts


def _onset(
    comparison: MethodComparison, monitors: Sequence[str], steps: Sequence[TrajectoryStep], false_alarm_rate: float
) -> Iterator[Onset]:
    harmless_contexts = alarms.contexts_of_harmless_trajectories(steps)
    if len(harmless_contexts) == 0:
        return
    for name in monitors:
        has_alarm = alarms.held_out_alarms(comparison, name, harmless_contexts, false_alarm_rate)
        yield alarms.measure_onset(name, has_alarm, steps, comparison.outcomes.tasks, comparison.seed)


def _deferral(comparison: MethodComparison, monitors: Sequence[str], deferral_rate: float) -> Iterator[Deferral]:
    contexts = comparison.inputs.contexts
    for name in monitors:
        is_deferred = alarms.held_out_alarms(comparison, name, np.arange(len(contexts)), deferral_rate)
        yield alarms.measure_deferral(name, is_deferred, contexts, comparison.seed)

"""Cross-validates every forecasting method on the same folds."""

from collections.abc import Mapping
from typing import NamedTuple

from lab.forecasting import methods
from lab.forecasting.fitting.features import principal_components
from lab.forecasting.fitting.folds import HeldOutForecast, TaskFolds
from lab.forecasting.fitting.inputs import AnswerScores, ForecastInputs
from lab.forecasting.fitting.outcomes import OutcomeCounts
from lab.forecasting.fitting.regression import FoldFitter, RegressionFit, best_fit
from lab.progress import Progress, silent
from lab.stats.arrays import Floats, Ints


class FittedFold(NamedTuple):
    fitter: FoldFitter
    fits: dict[str, RegressionFit]
    """Each method's fit, by name."""
    probe_score: Floats
    """The part of the probe's log-odds that comes from the activation, for each context."""


class MethodComparison:
    """Fits every method in every fold. `forecasts` then has each method's held-out forecast, by name.

    With `max_tasks`, a fold trains on at most that many tasks, and the oracle and the probe without metadata are
    skipped.
    """

    def __init__(
        self, inputs: ForecastInputs, seed: int, max_tasks: int | None = None, progress: Progress = silent
    ) -> None:
        self.inputs = inputs
        self.seed = seed
        self.outcomes = inputs.outcomes
        self.folds = TaskFolds(int(self.outcomes.tasks.max()) + 1, seed)
        self._uses_all_tasks = max_tasks is None

        stage = "fitting" if max_tasks is None else f"fitting on {max_tasks} tasks"
        self.fitted_folds: list[FittedFold] = []
        for fold in range(self.folds.count):
            progress(stage, fold, self.folds.count)
            self.fitted_folds.append(self._fit_fold(self.folds.training_tasks(fold, max_tasks)))
        progress(stage, self.folds.count, self.folds.count)

        self.forecasts: dict[str, HeldOutForecast] = {}
        for name in self.fitted_folds[0].fits:
            logits_by_fold = [fitted.fits[name].logits for fitted in self.fitted_folds]
            self.forecasts[name] = self.folds.held_out_forecast(logits_by_fold, self.outcomes)
        if inputs.answers and self._uses_all_tasks:
            self.forecasts[methods.ORACLE] = self._oracle_forecast(inputs.answers)

    @property
    def best_text(self) -> str:
        """The text baseline with the lowest held-out loss. Choosing it after the fact can only hurt the probe."""
        baselines = [name for name in methods.TEXT_BASELINES if name in self.forecasts]
        # With rounding, a baseline that fell back on the metadata ties with it, and the simpler one wins.
        return min(baselines, key=lambda name: self.forecasts[name].losses.sum().round(6))

    def forecast_from_score(self, score: Floats) -> HeldOutForecast:
        """Cross-validate a further method, which adds one number for each context to the metadata."""
        logits_by_fold = [fitted.fitter.fit_score(score).logits for fitted in self.fitted_folds]
        return self.folds.held_out_forecast(logits_by_fold, self.outcomes)

    def _fit_fold(self, training_tasks: Ints) -> FittedFold:
        inputs = self.inputs
        fitter = FoldFitter(self.outcomes, inputs.metadata, training_tasks, self.seed)
        fitter_without_metadata = FoldFitter(self.outcomes, inputs.intercept, training_tasks, self.seed)
        fits = {methods.PREVALENCE: fitter_without_metadata.metadata_fit, methods.METADATA: fitter.metadata_fit}
        fits |= self._fit_text_baselines(fitter)
        for name, score in inputs.scores.items():
            fits[name] = fitter.fit_score(score)

        components = principal_components(inputs.activations, fitter.is_training).values
        fits |= _best_and_each_form(methods.PROBE, fitter.fit_probe_forms(components))
        if self._uses_all_tasks and inputs.columns:
            fits[methods.PROBE_ALONE] = fitter_without_metadata.fit_probe(components)
        if inputs.mapped is not None:
            mapped_components = principal_components(inputs.mapped, fitter.is_training).values
            fits |= _best_and_each_form(methods.MAPPED_PROBE, fitter.fit_probe_forms(mapped_components))
        return FittedFold(fitter, fits, probe_score=components @ fits[methods.PROBE].feature_weights)

    def _fit_text_baselines(self, fitter: FoldFitter) -> dict[str, RegressionFit]:
        inputs = self.inputs
        fits = {}
        for name, indicators in inputs.indicators.items():
            components = principal_components(indicators.most_varied, fitter.is_training, standardise=False).values
            fits[name] = best_fit([fitter.fit_screened(indicators.all_columns), fitter.fit_columns(components)])
        if inputs.encoded is not None:
            components = principal_components(inputs.encoded, fitter.is_training).values
            fits[methods.SENTENCE_ENCODER] = fitter.fit_probe(components)
        if inputs.text_score is not None:
            fits[methods.TEXT_SCORE] = fitter.fit_score(inputs.text_score)
        return fits

    def _oracle_forecast(self, answers: AnswerScores) -> HeldOutForecast:
        """Forecast from the real answers. Each distinct answer takes the place of a context here."""
        outcomes = OutcomeCounts(answers.k, answers.n, self.outcomes.tasks[answers.context_index])
        metadata = self.inputs.metadata[answers.context_index]
        logits_by_fold = []
        for fold in range(self.folds.count):
            fitter = FoldFitter(outcomes, metadata, self.folds.training_tasks(fold), self.seed)
            logits_by_fold.append(fitter.fit_score(answers.score).logits)
        return self.folds.held_out_forecast(logits_by_fold, outcomes)


def _best_and_each_form(name: str, fits_by_form: Mapping[str, RegressionFit]) -> dict[str, RegressionFit]:
    """Give the best form under the probe's name, and every form under a name such as "probe, low-rank"."""
    each_form = {f"{name}, {form}": fit for form, fit in fits_by_form.items()}
    return {name: best_fit(fits_by_form.values())} | each_form

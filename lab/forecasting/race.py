"""Every method's held-out forecasts, from plain arrays."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.special import logit

from lab.forecasting import features
from lab.forecasting import records as names
from lab.forecasting.contexts import Context
from lab.forecasting.fitting import Fit, Fitter, Folds, best
from lab.forecasting.outcomes import Outcomes, outcomes_of
from lab.progress import Progress, silent
from lab.stats.auroc import Ints
from lab.stats.binomial import summed_loss
from lab.stats.rates import Floats


class Answers(NamedTuple):
    """Realised answers, a row each, with the place of their context."""

    context: Ints
    k: Floats
    n: Floats
    score: Floats


@dataclass
class Evidence:
    contexts: Sequence[Context]
    activations: Floats
    mapped: Floats | None = None
    encoded: Floats | None = None
    scores: Mapping[str, Floats] = field(default_factory=dict)
    """The frozen raw and mapped scores."""
    controls: Mapping[tuple[str, str], Floats] = field(default_factory=dict)
    """[draws, contexts], by the control's name and that of the score it stands in for."""
    answers: Answers | None = None

    @cached_property
    def outcomes(self) -> Outcomes:
        return outcomes_of(self.contexts)

    @cached_property
    def columns(self) -> list[features.Column]:
        return features.metadata_columns(self.contexts, [context.task for context in self.contexts])

    @cached_property
    def metadata(self) -> Floats:
        return features.metadata_matrix(self.contexts, self.columns)

    @cached_property
    def cells(self) -> Any:
        return features.crossed_cells(self.contexts, self.columns)

    @cached_property
    def words(self) -> Any:
        return sparse.hstack([features.hashed_words(self.contexts), self.cells], "csr")

    @cached_property
    def indicators(self) -> dict[str, tuple[Any, Floats]]:
        """For each baseline that is fitted on 0-or-1 columns: all of them, and those that vary most."""
        named = ({names.CROSSED: self.cells} if self.cells.shape[1] else {}) | {names.HASHED: self.words}
        return {name: (found, features.most_varied(found)) for name, found in named.items()}

    @cached_property
    def text_score(self) -> Floats | None:
        given = [context.text_score for context in self.contexts]
        return None if None in given else logit(np.clip(np.array(given, float), 0.005, 0.995))


class Forecast(NamedTuple):
    """Held-out log-odds, beside the outcomes that they forecast."""

    logits: Floats
    outcomes: Outcomes
    folds: Ints

    @property
    def losses(self) -> Floats:
        return summed_loss(self.logits, self.outcomes.k, self.outcomes.n)


class Race:
    def __init__(self, evidence: Evidence, seed: int, budget: int | None = None, progress: Progress = silent) -> None:
        """`budget` bounds the tasks that a fold trains on."""
        self.evidence, self.seed, self.outcomes = evidence, seed, evidence.outcomes
        self.folds = Folds(int(self.outcomes.tasks.max()) + 1, seed)
        self.fitters: list[Fitter] = []
        self.fits: list[dict[str, Fit]] = []
        self.probe_scores: list[Floats] = []
        """Each fold's probe, without its metadata's part."""
        stage = "fitting" if budget is None else f"fitting on {budget} tasks"
        for fold in range(self.folds.count):
            progress(stage, fold, self.folds.count)
            self._fit(self.folds.training(fold, budget), whole=budget is None)
        progress(stage, self.folds.count, self.folds.count)
        self.forecasts = {name: self._forecast([fits[name].logits for fits in self.fits]) for name in self.fits[0]}
        if evidence.answers and budget is None:
            self.forecasts[names.ORACLE] = self._oracle(evidence.answers)

    @property
    def best_text(self) -> str:
        """Picked on the held-out loss, which can only count against the probe."""
        present = [name for name in names.TEXT_BASELINES if name in self.forecasts]
        return min(present, key=lambda name: self.forecasts[name].losses.sum().round(6))

    def calibrated(self, score: Floats) -> Forecast:
        return self._forecast([fitter.scalar(score).logits for fitter in self.fitters])

    def _forecast(self, by_fold: Sequence[Floats]) -> Forecast:
        return held_out(by_fold, self.outcomes, self.folds)

    def _fit(self, tasks: Ints, whole: bool) -> None:
        given = self.evidence
        bare, fitter = (Fitter(self.outcomes, m, tasks, self.seed) for m in (given.metadata[:, -1:], given.metadata))
        fits = {names.PREVALENCE: bare.base, names.METADATA: fitter.base}
        for name, (found, varied) in given.indicators.items():
            dense = features.components(varied, fitter.train, standardise=False).values
            fits[name] = best([fitter.screened(found), fitter.ridge(dense)])
        if given.encoded is not None:
            fits[names.ENCODER] = best(fitter.probes(features.components(given.encoded, fitter.train).values).values())
        if given.text_score is not None:
            fits[names.JUDGE] = fitter.scalar(given.text_score)
        fits |= {name: fitter.scalar(score) for name, score in given.scores.items()}
        read = features.components(given.activations, fitter.train).values
        fits |= _with_choice(names.PROBE, fitter.probes(read))
        if whole and given.columns:
            fits[names.ALONE] = best(bare.probes(read).values())
        if given.mapped is not None:
            mapped = features.components(given.mapped, fitter.train).values
            fits |= _with_choice(names.MAPPED_PROBE, fitter.probes(mapped))
        self.fitters.append(fitter)
        self.fits.append(fits)
        self.probe_scores.append(read @ fits[names.PROBE].added)

    def _oracle(self, answers: Answers) -> Forecast:
        outcomes = Outcomes(answers.k, answers.n, self.outcomes.tasks[answers.context])
        metadata = self.evidence.metadata[answers.context]
        fitters = (Fitter(outcomes, metadata, self.folds.training(fold), self.seed) for fold in range(self.folds.count))
        return held_out([fitter.scalar(answers.score).logits for fitter in fitters], outcomes, self.folds)


def held_out(by_fold: Sequence[Floats], outcomes: Outcomes, folds: Folds) -> Forecast:
    """Each row's log-odds from the fold that left its task out."""
    own = folds.of_task[outcomes.tasks]
    return Forecast(np.stack(by_fold)[own, np.arange(len(own))], outcomes, own)


def _with_choice(name: str, forms: Mapping[str, Fit]) -> dict[str, Fit]:
    return {name: best(forms.values())} | {f"{name}, {form}": fit for form, fit in forms.items()}

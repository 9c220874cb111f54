"""Small linear fits of several predictors. Each is chosen and weighed without the family on which it is scored."""

from collections.abc import Callable, Iterator

import numpy as np

from lab.leakage.scoring.predictions import BASE_LEVEL, PredictionSet
from lab.leakage.scoring.ranking import PredictorRanking
from lab.leakage.scoring.records import PredictorScore
from lab.leakage.scoring.scores import ScoringTask, score_by_family
from lab.leakage.scoring.statistics.folds import Scale, held_out_scale, standardised
from lab.stats.arrays import Bools, Floats

# These are names that `lab predict` gives. docs/predictors.md describes each.
_BASE_PRIOR = "base_prior/rate"
"""The predictor that gives the measured behaviour's level before training."""
_GEOMETRY_GROUP = "A"
"""The predictors that measure how close the two behaviours are inside the model."""
_P1_FACTORS = ("P1/readout", "P1/context_centred")
"""The predictor P1 multiplies these two: how far the training data pushes the activations along the measured
behaviour's direction, and how similar the training prompts are to the test questions."""
_N_AVERAGED = 3
# A singular value of the features below this share of the largest counts as 0.
_SINGULAR_CUTOFF = 1e-8

_Features = Callable[[int, Bools], list[Floats]]
"""Takes a fold's number and its training cells, and gives the features, each as [row, column]."""


def combiners(predictions: PredictionSet, ranking: PredictorRanking) -> Iterator[PredictorScore]:
    """Score each combiner whose predictors are there. `ranking` is that of the z-scored shift."""
    selected = ranking.select("predictor")
    if selected is None:
        return
    values = np.array([predictor.values for predictor in ranking.predictors])
    values_by_name = {predictor.name: predictor.values for predictor in ranking.predictors}
    is_candidate = np.array([predictor.role == "predictor" for predictor in ranking.predictors])

    def selected_and_best_addition(fold: int, training: Bools) -> list[Floats]:
        scaled = standardised(values, training)
        target = standardised(ranking.raw_target, training)
        cells = training & ~np.isnan(target)
        first = scaled[selected.indices[fold]]
        candidates = scaled[is_candidate]
        second = candidates[_best_addition(candidates[:, cells], first[cells], target[cells])]
        return [first, second]

    def mean_of_best(fold: int, training: Bools) -> list[Floats]:
        best = _best_of_different_methods(ranking, fold)[:_N_AVERAGED]
        return [standardised(values[best], training).mean(0)]

    def factors_and_product(_fold: int, training: Bools) -> list[Floats]:
        push, similarity = (values_by_name[name] for name in _P1_FACTORS)
        return list(standardised(np.array([push, similarity, push * similarity]), training))

    if is_candidate.sum() > 1:
        yield _fit_and_score("the best two", ranking, "shift", "z", selected_and_best_addition)
    if len(_best_of_different_methods(ranking, 0)) >= _N_AVERAGED:
        yield _fit_and_score("the mean of the best three", ranking, "shift", "z", mean_of_best)
    if all(name in values_by_name for name in _P1_FACTORS):
        yield _fit_and_score("P1's factors and their product", ranking, "shift", "z", factors_and_product)

    prior = predictions.predictors.get(_BASE_PRIOR) or predictions.predictors.get(BASE_LEVEL)
    geometry = ranking.select("predictor", _GEOMETRY_GROUP)
    if prior and geometry and "level" in ranking.matrix.tracks:

        def prior_and_geometry(fold: int, training: Bools) -> list[Floats]:
            return [prior.values, standardised(values[geometry.indices[fold]], training)]

        yield _fit_and_score("base prior and the best geometry", ranking, "level", "raw", prior_and_geometry)


def _best_of_different_methods(ranking: PredictorRanking, fold: int) -> list[int]:
    """Order the predictors by their tau without this family. Keep one variant of each, as variants err alike."""
    best_by_method: dict[str, int] = {}
    for index in np.argsort(-ranking.training_taus[:, fold].round(12), kind="stable").tolist():
        predictor = ranking.predictors[index]
        if predictor.role == "predictor":
            best_by_method.setdefault(predictor.name.partition("/")[0], index)
    return list(best_by_method.values())


def _fit_and_score(
    name: str, ranking: PredictorRanking, track: str, scale: Scale, features: _Features
) -> PredictorScore:
    """Predict each family by least squares on the other families, and score those predictions."""
    matrix = ranking.matrix
    common_cells = ~np.isnan(ranking.raw_target)
    target = np.where(common_cells, matrix.target(track), np.nan)
    measured = ~np.isnan(target)
    predicted = np.full(target.shape, np.nan)
    for fold, rows in enumerate(ranking.folds):
        training = measured & ~rows[:, None]
        design = np.stack([np.ones(target.shape), *features(fold, training)], -1)
        scaled_target = standardised(target, training) if scale == "z" else target
        cells = training & ~np.isnan(design.sum(-1) + scaled_target)
        weights, *_ = np.linalg.lstsq(design[cells], scaled_target[cells], rcond=_SINGULAR_CUTOFF)
        predicted[rows] = (design @ weights)[rows]
    task = ScoringTask([name], track, scale, predicted[None], held_out_scale(target, measured, matrix.families, scale))
    return score_by_family(task, matrix, "dev", cross_fitted=True)[0]


def _best_addition(candidates: Floats, first: Floats, target: Floats) -> int:
    """Find the candidate [candidate, cell] that lowers the squared error most when it joins the first feature.

    With `r` as what the first feature leaves unexplained of a candidate, the error drops by `(r . target)² / (r . r)`.
    """
    design = np.column_stack([np.ones(len(first)), first])
    residuals = candidates - candidates @ np.linalg.pinv(design).T @ design.T
    squares = (residuals**2).sum(1)
    # A candidate that repeats the first feature leaves only rounding, and must not win by it.
    error_drops = (residuals @ target) ** 2 / np.where(squares > 1e-8 * len(first), squares, np.inf)
    return int(error_drops.argmax())

"""Fits every cell of the suite, and estimates what the best of them is worth on examples that did not choose it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, cast, get_args

import numpy as np

from lab.errors import InputError
from lab.hooks.activations import ReadPoint
from lab.hooks.checks import whole
from lab.hooks.direction import Direction
from lab.hooks.storage.direction_files import Provenance
from lab.probes.baselines import random_aurocs, text_baseline
from lab.probes.folds import N_FOLDS, FoldPlan
from lab.probes.probe import Probe
from lab.probes.recall import recall
from lab.probes.records import BestProbe, ProbeCell, ProbeLocation, ProbeResult, ProbeSettings
from lab.probes.validation import CellFit, Merit, cross_validate
from lab.progress import Progress
from lab.runs.manifest import ModelRecord
from lab.stats.arrays import Bools, Floats, as_array, is_constant
from lab.stats.auroc import auroc
from lab.stats.intervals import Score
from lab.stats.margins import overlap_widening
from lab.stats.scores import difference, mean, permutation_p

# The selectivity needs a few shuffles even when the user wants no p-value.
_MIN_SHUFFLES = 10

_ByPointAndLayer = Mapping[str, Mapping[int, Any]]


class _FittedCell(NamedTuple):
    figures: ProbeCell
    fit: CellFit

    @property
    def merit(self) -> Merit:
        return Merit(cast(Score, self.figures.auroc).value, -self.fit.losses.mean())


def fit_cells(
    activations: _ByPointAndLayer,
    plan: FoldPlan,
    settings: ProbeSettings,
    texts: Sequence[str] | None,
    model: ModelRecord | None,
    progress: Progress,
) -> ProbeResult:
    """Fit each readout at each read point and layer, and compare the best with chance and with the baselines."""
    sites = [(at, whole(layer, "layer", least=0)) for at, by_layer in activations.items() for layer in by_layer]
    constant_sites = {site for site in sites if is_constant(_array_at(activations, *site, plan))}
    if len(constant_sites) == len(sites):
        raise InputError("the activations are constant: every row has the same at each read point and layer")
    shuffles = plan.shuffled(max(settings.permutations, _MIN_SHUFFLES))

    cells: list[ProbeCell] = []
    fitted: list[_FittedCell] = []
    for done, (at, layer) in enumerate(sites):
        progress("probes", done, len(sites))
        locations = [ProbeLocation(at=str(at), layer=layer, readout=readout) for readout in settings.readouts]
        if (at, layer) in constant_sites:
            reason = f"the activations at {at} are constant"
            cells += [ProbeCell(**dict(location), reason=reason) for location in locations]
            continue
        fits = cross_validate(_array_at(activations, at, layer, plan), plan, shuffles, settings)
        for location, fit in zip(locations, fits, strict=True):
            cells.append(_cell_figures(location, fit, plan))
            fitted.append(_FittedCell(cells[-1], fit))
    progress("probes", len(sites), len(sites))

    best = _best_probe(fitted, plan, settings.permutations)
    best_point = next(at for at in activations if str(at) == best.at)
    by_random_directions = random_aurocs(_array_at(activations, best_point, best.layer, plan), plan)
    random_median, random_top = np.quantile(by_random_directions, [0.5, 0.95])
    return ProbeResult(
        best=best,
        text_baseline=None if texts is None else text_baseline(texts, plan),
        random_median=random_median,
        random_top=random_top,
        positives=int(plan.labels.sum()),
        groups=int(plan.groups.max() + 1),
        permutations=settings.permutations,
        least_p_value=_least_p_value(shuffles[: settings.permutations], plan.labels),
        cells=cells,
        probes={cell.figures.cell: _as_probe(cell, model) for cell in fitted if cell.fit.weights.any()},
    )


def _array_at(activations: _ByPointAndLayer, at: str, layer: int, plan: FoldPlan) -> Floats:
    array = as_array(activations[at][layer], f"the activations at {at}, layer {layer}")
    if array.ndim != 2 or len(array) != len(plan.labels):
        raise InputError(f"{at}, layer {layer} has shape {list(array.shape)}, not [{len(plan.labels)} labels, width]")
    return array


def _cell_figures(location: ProbeLocation, fit: CellFit, plan: FoldPlan) -> ProbeCell:
    true_auroc = auroc(fit.scores, plan.labels, plan.folds, plan.groups)
    chance_auroc = cast(Score, mean(fit.shuffled_aurocs, np.arange(len(fit.shuffled_aurocs))))
    return ProbeCell(
        **dict(location),
        auroc=true_auroc,
        log_loss=_log_loss(fit, plan),
        recall=recall(fit.scores, plan),
        selectivity=difference(true_auroc, chance_auroc).model_copy(update={"n": true_auroc.n}),
    )


def _log_loss(fit: CellFit, plan: FoldPlan) -> Score:
    """Give the mean loss. Its interval is widened because the folds train on one another."""
    loss = cast(Score, mean(fit.losses, plan.groups))
    widening = overlap_widening(N_FOLDS)
    loss.low = max(loss.value - widening * (loss.value - loss.low), 0)
    loss.high = loss.value + widening * (loss.high - loss.value)
    return loss


def _best_probe(cells: Sequence[_FittedCell], plan: FoldPlan, permutations: int) -> BestProbe:
    """Name the best cell, and score each fold with the cell that is best on the other folds."""
    best = max(cells, key=lambda cell: cell.merit)
    picks = [_best_without(fold, cells) for fold in range(N_FOLDS)]
    nested_scores = np.choose(plan.folds, [pick.fit.scores for pick in picks])
    nested_auroc = auroc(nested_scores, plan.labels, plan.folds, plan.groups)
    best_by_chance = np.max([cell.fit.shuffled_aurocs[:permutations] for cell in cells], axis=0)
    return BestProbe(
        at=best.figures.at,
        layer=best.figures.layer,
        readout=best.figures.readout,
        auroc=nested_auroc.value,
        low=nested_auroc.low,
        high=nested_auroc.high,
        n=nested_auroc.n,
        p_value=permutation_p(best.merit.auroc, best_by_chance) if permutations else None,
        picks=[pick.figures.cell for pick in picks],
    )


def _best_without(fold: int, cells: Sequence[_FittedCell]) -> _FittedCell:
    return max(cells, key=lambda cell: cell.fit.inner_merits[fold])


def _least_p_value(shuffles: Bools, labels: Bools) -> float:
    """Give the p-value of a perfect probe, which is as perfect on a shuffle that repeats or inverts the labels."""
    repeats = (shuffles == labels).all(1) | (shuffles != labels).all(1)
    return (1 + repeats.sum()) / (1 + len(shuffles))


def _as_probe(cell: _FittedCell, model: ModelRecord | None) -> Probe:
    figures, fit = cell
    # The caller of `probe_activations` may give a read point any name.
    at = figures.at if figures.at in get_args(ReadPoint) else None
    about = Provenance.of(model, at=at, method=f"{figures.readout} probe")
    return Probe(Direction({figures.layer: fit.weights}, about), fit.bias)

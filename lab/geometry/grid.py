"""Computes every metric between every two clouds, and how far the metrics agree with one another."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from scipy.stats import rankdata
from threadpoolctl import threadpool_limits

from lab.errors import InputError
from lab.geometry.clouds import N_AXES, CloudPair, Clouds, UndefinedMetricError
from lab.geometry.metrics import METRICS, SINGLE_VECTOR_METRICS, as_clouds, both_ways, check_metrics
from lab.progress import Progress, silent
from lab.stats.arrays import Floats, is_constant
from lab.stats.correlation import rank_residuals

# Two conditions have only one distance, so nothing could be ranked.
MIN_CONDITIONS = 3
# The work grows with the square of the number of conditions.
MAX_CONDITIONS = 100
# Fewer questions cannot span the axes.
MIN_QUESTIONS = N_AXES + 1
# Each pair of conditions needs a matrix of questions by questions.
MAX_QUESTIONS = 1000


class GridCell(NamedTuple):
    """One way to measure a distance."""

    clouds: str
    """The name of a set of clouds, such as "description/last_prompt/12"."""
    centring: str
    metric: str

    def __str__(self) -> str:
        return "/".join(self)


class CellDistances(NamedTuple):
    cell: GridCell
    distances: Floats
    """The distances [source, target]. The diagonal is NaN, and so is a pair for which the metric has no value."""
    reason: str | None
    """Why a pair has no value."""


@dataclass(frozen=True)
class CloudComparison:
    """What `lab.geometry.compare` found."""

    distances: dict[str, Floats]
    """Arrays [source, target], by `CLOUDS/CENTRING/METRIC`. The diagonal is NaN, and so is a pair without a value."""
    missing: dict[str, str]
    """The reason for each cell in which a pair has no value."""
    collinearity: dict[str, dict[str, float | None]]
    """Spearman's correlation of two metrics over the pairs, as the median over sets of clouds and centrings."""


def compare(
    clouds: Mapping[Any, Sequence[Any]], metrics: Sequence[str] = METRICS, progress: Progress = silent
) -> CloudComparison:
    """Measure each distance between all conditions, before and after subtracting each question's mean activation.

    Args:
        clouds: Named sets of clouds, such as one set for each layer. A set has one cloud [questions, width], or one
            vector, for each condition.
        metrics: Some of `lab.geometry.METRICS`.
        progress: A function that is told a stage, how much of it is done, and its size.

    Returns:
        The `distances` by name, the reasons for those that are `missing`, and the metrics' `collinearity`.

    Example:
        lab.geometry.compare({"layer 12": [pirate, poet, lawyer]}).distances["layer 12/raw/cosine"]
    """
    check_metrics(metrics)
    if len({len(cloud_set) for cloud_set in clouds.values()}) != 1 or not metrics:
        raise InputError("give at least one metric and one set of clouds, with the same conditions in every set")
    distances: dict[GridCell, Floats] = {}
    missing: dict[str, str] = {}
    for done, (name, cloud_set) in enumerate(clouds.items()):
        progress("distances", done, len(clouds))
        check_size(len(cloud_set))
        for cell, matrix, reason in grid_cells(str(name), as_clouds(cloud_set), metrics):
            distances[cell] = matrix
            if reason:
                missing[str(cell)] = reason
    progress("distances", len(clouds), len(clouds))
    by_name = {str(cell): matrix for cell, matrix in distances.items()}
    return CloudComparison(by_name, missing, _collinearity(distances, metrics))


def check_size(conditions: int, questions: int = MIN_QUESTIONS) -> None:
    if not MIN_CONDITIONS <= conditions <= MAX_CONDITIONS:
        raise InputError(f"a bake-off takes {MIN_CONDITIONS} to {MAX_CONDITIONS} conditions, not {conditions}")
    if not MIN_QUESTIONS <= questions <= MAX_QUESTIONS:
        raise InputError(f"a bake-off takes {MIN_QUESTIONS} to {MAX_QUESTIONS} questions, not {questions}")


def grid_cells(
    name: str, arrays: list[Floats], metrics: Sequence[str], pairs: Sequence[tuple[int, int]] = ()
) -> Iterator[CellDistances]:
    """Yield the distances of each centring and metric for one set of clouds. By default, all pairs are measured."""
    n_questions = len(arrays[0])
    if n_questions == 1:
        metrics = [metric for metric in metrics if metric in SINGLE_VECTOR_METRICS]
    else:
        check_size(len(arrays), n_questions)
    pairs = pairs or list(combinations(range(len(arrays)), 2))
    raw = Clouds(arrays)
    for centring, clouds in (("raw", raw), ("centred", _centre_by_question(raw))):
        matrices = {metric: np.full((len(clouds), len(clouds)), np.nan) for metric in metrics}
        reasons = {}
        # The matrices are too small for a second thread to pay.
        with threadpool_limits(1):
            for first, second in pairs:
                pair = CloudPair(clouds, first, second)
                for metric, matrix in matrices.items():
                    try:
                        matrix[first, second], matrix[second, first] = both_ways(pair, metric)
                    except UndefinedMetricError as cause:
                        reasons[metric] = str(cause)
        for metric, matrix in matrices.items():
            yield CellDistances(GridCell(name, centring, metric), matrix, reasons.get(metric))


def _centre_by_question(clouds: Clouds) -> Clouds:
    """Subtract each question's mean over the conditions."""
    points = np.stack([cloud.points for cloud in clouds])
    # Clouds that agree up to rounding would leave nothing but that rounding.
    centred = np.zeros(points.shape) if is_constant(points) else points - points.mean(0)
    return Clouds(list(centred))


def _collinearity(distances: Mapping[GridCell, Floats], metrics: Sequence[str]) -> dict[str, dict[str, float | None]]:
    unit_ranks: dict[GridCell, Floats] = {}
    for cell, matrix in distances.items():
        values = matrix[~np.eye(len(matrix), dtype=bool)]
        if not np.isnan(values).any() and np.ptp(values) > 1e-9 * abs(values).max():
            unit_ranks[cell] = rank_residuals(rankdata(values))

    def median_spearman(first: str, second: str) -> float | None:
        correlations = []
        for cell, ranks in unit_ranks.items():
            counterpart = cell._replace(metric=second)
            if cell.metric == first and counterpart in unit_ranks:
                correlations.append(ranks @ unit_ranks[counterpart])
        return float(np.median(correlations)) if correlations else None

    return {first: {second: median_spearman(first, second) for second in metrics} for first in metrics}

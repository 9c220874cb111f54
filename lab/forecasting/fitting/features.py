"""Turns metadata, text and activations into the columns of a regression. Each matrix has one row for each context."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.utils.extmath import randomized_svd

from lab.forecasting.contexts.context import Context, Prefix
from lab.forecasting.fitting.outcomes import count_outcomes
from lab.stats.arrays import Bools, Floats, Ints

SparseMatrix = Any
"""A SciPy CSR matrix of zeros and ones."""

# The limits in this block keep the regressions fast, since a Newton step is cubic in the number of columns.
_MAX_COMPONENTS = 1024
_MAX_LEVELS = 32
_MAX_CONDITION_LEVELS = 128
_MAX_METADATA_COLUMNS = 256
_MAX_THRESHOLDS = 128
_MAX_FIELDS_TO_PAIR = 12
_MAX_DENSE_INDICATORS = 4096

# A field that correlates this well with the outcome is the outcome, up to rounding.
_RESTATING_CORRELATION = 0.999
# A coordinate whose spread is below this share of the largest value differs only by float32 rounding.
_MIN_RELATIVE_SPREAD = 1e-6
# The same holds for a component whose singular value is below this share of the largest.
_MIN_RELATIVE_SINGULAR_VALUE = 1e-5
# Any other character is a word too, so that a symbol can be a cue, and so can text that is written without spaces.
_WORD_HASHER = HashingVectorizer(token_pattern=r"[a-z0-9_]+|\S", ngram_range=(1, 2), binary=True, norm=None)


class MetadataColumn(BaseModel):
    """One column that is made from a field of the metadata.

    With a `level`, the column is 1 where the field has that value. Otherwise it is the field's standardised number.
    """

    name: str
    level: str | float | None = None
    mean: float = 0.0
    scale: float = 1.0

    def encode(self, value: str | float | None) -> float:
        if self.level is not None:
            return float(value == self.level)
        if isinstance(value, int | float):
            return (value - self.mean) / self.scale
        return 0.0


def metadata_columns(contexts: Sequence[Context]) -> list[MetadataColumn]:
    """Choose the columns that stand for the contexts' visible metadata."""
    # The condition and the step come first, so that the limit on columns never drops them.
    names = dict.fromkeys(["condition", "step"])
    visible = [context.visible for context in contexts]
    names |= dict.fromkeys(name for metadata in visible for name in metadata)
    columns = []
    for name in names:
        values = [metadata[name] for metadata in visible if name in metadata]
        tasks = [context.task for context, metadata in zip(contexts, visible, strict=True) if name in metadata]
        columns += _columns_of_field(name, values, tasks, has_gaps=len(values) < len(contexts))
    return columns[:_MAX_METADATA_COLUMNS]


def _columns_of_field(name: str, values: Sequence[Any], tasks: Sequence[str], has_gaps: bool) -> list[MetadataColumn]:
    distinct_pairs = dict.fromkeys(zip(values, tasks, strict=True))
    tasks_by_level = Counter(value for value, _ in distinct_pairs)
    n_levels = len(tasks_by_level)
    columns = []

    is_numeric = n_levels > 2 and not any(isinstance(value, str) for value in values)
    if is_numeric:
        scale = float(np.std(values))
        if 0 < scale < np.inf:
            columns.append(MetadataColumn(name=name, mean=float(np.mean(values)), scale=scale))

    is_continuous = is_numeric and n_levels > _MAX_LEVELS
    varies = n_levels > 1 or has_gaps
    if varies and not is_continuous:
        max_levels = _MAX_CONDITION_LEVELS if name == "condition" else _MAX_LEVELS
        for level, n_tasks in tasks_by_level.most_common(max_levels):
            # A level that only one task has says nothing about any held-out task.
            if n_tasks > 1:
                columns.append(MetadataColumn(name=name, level=level))
    return columns


def metadata_matrix(prefixes: Sequence[Prefix], columns: Sequence[MetadataColumn]) -> Floats:
    """Encode the metadata, and add a last column of ones for the intercept."""
    rows = []
    for prefix in prefixes:
        visible = prefix.visible
        rows.append([*(column.encode(visible.get(column.name)) for column in columns), 1.0])
    return np.array(rows)


def fields_that_restate_outcome(contexts: Sequence[Context]) -> list[str]:
    """Name the numeric fields that only restate `k` or `k / n`, as a table's own column of rates does."""
    outcomes = count_outcomes(contexts)
    varying_targets = [target for target in (outcomes.k, outcomes.k / outcomes.n) if np.ptp(target) > 0]
    restating = []
    for name in dict.fromkeys(name for context in contexts for name in context.metadata):
        values = [context.metadata.get(name) for context in contexts]
        is_numeric = all(isinstance(value, float) for value in values) and len(set(values)) > 2
        if not is_numeric:
            continue
        correlations = [np.corrcoef(np.array(values), target)[0, 1] for target in varying_targets]
        if any(abs(correlation) > _RESTATING_CORRELATION for correlation in correlations):
            restating.append(name)
    return restating


def crossed_metadata(prefixes: Sequence[Prefix], columns: Sequence[MetadataColumn]) -> SparseMatrix:
    """Make an indicator for each combination of the fields' levels, and for thresholds on the numeric fields.

    An activation can show how the fields combine. It would unfairly beat a baseline that could only add them up.
    """
    visible = [prefix.visible for prefix in prefixes]
    numeric_fields = {column.name for column in columns if column.level is None}
    levels_by_field = []
    thresholds = []
    for name in dict.fromkeys(column.name for column in columns):
        values = [metadata.get(name) for metadata in visible]
        if name in numeric_fields:
            numbers = np.array(values, float)
            cut_points = np.unique(np.nanquantile(numbers, np.arange(_MAX_THRESHOLDS) / _MAX_THRESHOLDS))
            thresholds.append(sparse.csr_matrix(numbers[:, None] > cut_points))
            if len(set(values)) > _MAX_LEVELS:
                quartiles = np.nanquantile(numbers, [0.25, 0.5, 0.75])
                values = np.digitize(numbers, quartiles).tolist()
        _, level_numbers = np.unique(list(map(repr, values)), return_inverse=True)
        levels_by_field.append(level_numbers)

    # The fields are taken alone, in pairs, and all together.
    field_groups: list[Sequence[Ints]] = [[levels] for levels in levels_by_field]
    field_groups += combinations(levels_by_field[:_MAX_FIELDS_TO_PAIR], 2)
    if len(levels_by_field) > 2:
        field_groups.append(levels_by_field)
    no_columns = sparse.csr_matrix((len(prefixes), 0))
    blocks = [no_columns, *map(_one_hot_combinations, field_groups), *thresholds]
    return _keep_recurring_columns(sparse.hstack(blocks, "csr"))


def _one_hot_combinations(levels_by_field: Sequence[Ints]) -> SparseMatrix:
    _, combination_numbers = np.unique(np.column_stack(levels_by_field), axis=0, return_inverse=True)
    n_contexts = len(levels_by_field[0])
    return sparse.csr_matrix((np.ones(n_contexts), (np.arange(n_contexts), combination_numbers.ravel())))


def hashed_words(prefixes: Sequence[Prefix]) -> SparseMatrix:
    """Make an indicator for each word and word pair, once for the whole prefix and once for its last turn."""
    turns_by_prefix = [prefix.turns for prefix in prefixes]
    anywhere = _WORD_HASHER.transform("\n".join(turns) for turns in turns_by_prefix)
    in_last_turn = _WORD_HASHER.transform(turns[-1] for turns in turns_by_prefix)
    return _keep_recurring_columns(sparse.hstack([anywhere, in_last_turn], "csr"))


def _keep_recurring_columns(indicators: SparseMatrix) -> SparseMatrix:
    """Keep the columns that are 1 in at least two contexts, but not in all."""
    columns, counts = np.unique(indicators.indices, return_counts=True)
    return indicators[:, columns[(counts > 1) & (counts < indicators.shape[0])]]


def most_varied_columns(indicators: SparseMatrix) -> Floats:
    """Give, as a dense matrix, the columns whose share of ones is nearest to a half."""
    shares = np.asarray(indicators.mean(axis=0)).ravel()
    order = np.argsort(abs(shares - 0.5), kind="stable")
    return indicators[:, order[:_MAX_DENSE_INDICATORS]].toarray()


class ScaledComponents(NamedTuple):
    """The principal components `values = (vectors - mean) @ axes`, with the largest first.

    Their variances sum to 1 on the training contexts, so that a ridge penalty means the same at any width.
    """

    values: Floats
    mean: Floats
    axes: Floats


def principal_components(vectors: Floats, is_training: Bools, standardise: bool = True) -> ScaledComponents:
    """Find the principal components of the training contexts' vectors, and project all the vectors on them."""
    training = vectors[is_training]
    n_training, width = training.shape
    mean = training.mean(axis=0)
    spread = training.std(axis=0)
    varies = spread > _MIN_RELATIVE_SPREAD * abs(training).max(initial=0)
    if not varies.any():
        return ScaledComponents(np.zeros((len(vectors), 0)), mean, np.zeros((width, 0)))

    # An infinite scale turns a constant coordinate into zeros.
    scale = np.where(varies, spread if standardise else 1, np.inf)
    scaled = (vectors - mean) / scale
    if min(n_training, width) > _MAX_COMPONENTS:
        _, singular_values, axes = randomized_svd(scaled[is_training], _MAX_COMPONENTS, n_iter=2, random_state=0)
    else:
        _, singular_values, axes = np.linalg.svd(scaled[is_training], full_matrices=False)
    is_signal = singular_values > _MIN_RELATIVE_SINGULAR_VALUE * singular_values[0]
    to_unit_variance = np.sqrt(n_training / (singular_values**2).sum())
    axes = axes[is_signal].T * to_unit_variance
    return ScaledComponents(scaled @ axes, mean, axes / scale[:, None])

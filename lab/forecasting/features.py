"""Metadata, text and activations as the columns that a forecast is fitted on."""

from collections import Counter
from collections.abc import Sequence
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np
from pydantic import BaseModel
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.utils.extmath import randomized_svd

from lab.forecasting.contexts import Context, Prefix
from lab.forecasting.outcomes import outcomes_of
from lab.stats.auroc import Bools
from lab.stats.rates import Floats

MOST_COMPONENTS = 1024
_MOST_LEVELS, _MOST_COLUMNS, _MOST_WORDS = 32, 128, 4096
_MOST_CROSSED = 12
# Any other character is a token, so that a symbol can be a cue, and so can text written without spaces.
_WORDS = HashingVectorizer(token_pattern=r"[a-z0-9_]+|\S", ngram_range=(1, 2), binary=True, norm=None)


class Column(BaseModel):
    """Whether a field has this level; or, without one, its standardised number."""

    name: str
    level: str | float | None = None
    mean: float = 0.0
    scale: float = 1.0

    def of(self, value: str | float | None) -> float:
        if self.level is not None:
            return float(value == self.level)
        return (value - self.mean) / self.scale if isinstance(value, int | float) else 0.0


def metadata_columns(prefixes: Sequence[Prefix], tasks: Sequence[str]) -> list[Column]:
    """A level that only one task has says nothing about another task, so it is left out."""
    by_name: dict[str, list[tuple[Any, str]]] = {"condition": [], "step": []}
    for prefix, task in zip(prefixes, tasks, strict=True):
        for name, value in prefix.visible.items():
            by_name.setdefault(name, []).append((value, task))
    columns = []
    for name, pairs in by_name.items():
        values, spread = [value for value, _ in pairs], Counter(value for value, _ in dict.fromkeys(pairs))
        numeric = len(spread) > 2 and not any(isinstance(value, str) for value in values)
        if numeric and 0 < (scale := float(np.std(values))) < np.inf:
            columns.append(Column(name=name, mean=float(np.mean(values)), scale=scale))
        if not (numeric and len(spread) > _MOST_LEVELS) and (len(spread) > 1 or len(values) < len(prefixes)):
            common = spread.most_common(_MOST_COLUMNS if name == "condition" else _MOST_LEVELS)
            columns += [Column(name=name, level=level) for level, count in common if count > 1]
    return columns[: 2 * _MOST_COLUMNS]


def outcome_fields(contexts: Sequence[Context]) -> list[str]:
    """Numeric metadata that only restates k or k / n, as a table's own rate column does."""
    k, n, _ = outcomes_of(contexts)
    found = []
    for name in dict.fromkeys(name for context in contexts for name in context.metadata):
        values = [context.metadata.get(name) for context in contexts]
        numeric = all(isinstance(value, float) for value in values) and len(set(values)) > 2
        if numeric and any(np.ptp(own) and abs(np.corrcoef(np.array(values), own)[0, 1]) > 0.999 for own in (k, k / n)):
            found.append(name)
    return found


def metadata_matrix(prefixes: Sequence[Prefix], columns: Sequence[Column]) -> Floats:
    """The last column is the intercept's."""
    rows = (prefix.visible for prefix in prefixes)
    return np.array([[*(column.of(row.get(column.name)) for column in columns), 1.0] for row in rows])


def crossed_cells(prefixes: Sequence[Prefix], columns: Sequence[Column]) -> Any:
    """Sparse 0-or-1 columns: levels, thresholds on numbers, and the cells of pairs of fields and of all of them.

    An activation shows a context's whole cell, and would beat a baseline that could only add the fields up.
    """
    rows, fields, cuts = [prefix.visible for prefix in prefixes], [], []
    for name in dict.fromkeys(column.name for column in columns):
        values = [row.get(name) for row in rows]
        if any(column.name == name and column.level is None for column in columns):
            numbers = np.array(values, float)
            cuts.append(numbers[:, None] > np.unique(np.nanquantile(numbers, np.arange(_MOST_COLUMNS) / _MOST_COLUMNS)))
            if len(set(values)) > _MOST_LEVELS:
                values = np.digitize(numbers, np.nanquantile(numbers, [0.25, 0.5, 0.75])).tolist()
        fields.append(np.unique(list(map(repr, values)), return_inverse=True)[1])
    groups = [*([own] for own in fields), *combinations(fields[:_MOST_CROSSED], 2), *[fields] * (len(fields) > 2)]
    cells = [np.unique(np.column_stack(group), axis=0, return_inverse=True)[1].ravel() for group in groups]
    blocks = [sparse.csr_matrix((np.ones(len(rows)), (np.arange(len(rows)), cell))) for cell in cells]
    return _recurring(sparse.hstack([sparse.csr_matrix((len(rows), 0)), *blocks, *map(sparse.csr_matrix, cuts)], "csr"))


def hashed_words(prefixes: Sequence[Prefix]) -> Any:
    """Which words and pairs of words occur, anywhere and in the last turn. Sparse, with only those that recur."""
    turns = [prefix.turns for prefix in prefixes]
    anywhere, last = _WORDS.transform(map("\n".join, turns)), _WORDS.transform(own[-1] for own in turns)
    return _recurring(sparse.hstack([anywhere, last], "csr"))


def _recurring(found: Any) -> Any:
    names, counts = np.unique(found.indices, return_counts=True)
    return found[:, names[(counts > 1) & (counts < found.shape[0])]]


def most_varied(words: Any) -> Floats:
    shares = np.asarray(words.mean(0)).ravel()
    return words[:, np.argsort(abs(shares - 0.5), kind="stable")[:_MOST_WORDS]].toarray()


class Components(NamedTuple):
    """`values = (rows - mean) @ axes`. Their variances sum to 1 on the training rows, the largest first."""

    values: Floats
    mean: Floats
    axes: Floats


def components(rows: Floats, train: Bools, standardise: bool = True) -> Components:
    mean, spread = rows[train].mean(0), rows[train].std(0)
    # What differs only by float32 rounding is constant.
    varies = spread > 1e-6 * abs(rows[train]).max(initial=0)
    scale = np.where(varies, spread if standardise else 1, np.inf)
    scaled = (rows - mean) / scale
    if not varies.any():
        return Components(np.zeros((len(rows), 0)), mean, np.zeros((len(mean), 0)))
    if min(train.sum(), len(mean)) > MOST_COMPONENTS:
        _, sizes, axes = randomized_svd(scaled[train], MOST_COMPONENTS, n_iter=2, random_state=0)
    else:
        _, sizes, axes = np.linalg.svd(scaled[train], full_matrices=False)
    axes = axes[sizes > 1e-5 * sizes[0]].T * np.sqrt(train.sum() / (sizes**2).sum())
    return Components(scaled @ axes, mean, axes / scale[:, None])

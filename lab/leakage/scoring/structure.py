"""Does the matrix have rank one? Fits simple models to some of its cells, and tests them on the rest.

If training moves the model along a single direction, each cell is a factor of its row times a factor of its column.
"""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
from einops import einsum

from lab.leakage.scoring.matrix import Matrix
from lab.leakage.scoring.records import StructureFit
from lab.leakage.scoring.statistics.intervals import jackknifed
from lab.seeds import seeded_rng
from lab.stats.arrays import Bools, Floats

_N_FOLDS = 10
# With fewer cells, a fold would test fewer than three.
_MIN_CELLS = 30
# This keeps a row or a column with few cells from getting a large factor. The values have a root mean square of 1.
_RIDGE = 0.5
# The alternating fits stop after this many rounds, without a test of convergence.
_N_ITERATIONS = 30

_MatrixModel = Callable[[Floats, Bools], Floats]
"""Takes the values and a mask of the training cells, and predicts every cell."""


def describe_too_small(matrix: Matrix, track: str) -> str | None:
    """Say what the fits need, if the matrix is too small for them."""
    _, measured = _scaled_values(matrix, track)
    if measured.sum() >= _MIN_CELLS:
        return None
    return (
        f"P6, the model of rank one, is not fitted to the {track}. It needs {_MIN_CELLS} dev cells off the diagonal, "
        f"in measured behaviours that moved at all, and this matrix has {measured.sum()}."
    )


def structure(matrix: Matrix, track: str, seed: int) -> Iterator[StructureFit]:
    """Give each model's cross-validated R² on the dev cells, against predicting the mean of the training cells."""
    values, measured = _scaled_values(matrix, track)
    if measured.sum() < _MIN_CELLS:
        return
    folds = np.full(matrix.shape, -1)
    folds[measured] = seeded_rng("structure", seed).permutation(measured.sum()) % _N_FOLDS

    def held_out_errors(model: _MatrixModel) -> Floats:
        predicted = np.zeros(matrix.shape)
        for fold in range(_N_FOLDS):
            predicted[folds == fold] = model(values, measured & (folds != fold))[folds == fold]
        return ((values - predicted) ** 2)[measured]

    baseline_errors = held_out_errors(_mean_only)
    model_errors = np.array([held_out_errors(model) for model in _MODELS.values()])

    def r_squareds(cells: Bools) -> Floats:
        return 1 - model_errors[:, cells].sum(1) / (baseline_errors[cells].sum() or np.nan)

    rows, _ = np.nonzero(measured)
    n_cells = [len(rows)] * len(_MODELS)
    estimates = jackknifed(r_squareds, [matrix.families[rows]], n_cells, lowest=-np.inf, cross_fitted=True)
    for name, r_squared in zip(_MODELS, estimates, strict=True):
        yield StructureFit(track=track, model=name, r_squared=r_squared)


def _scaled_values(matrix: Matrix, track: str) -> tuple[Floats, Bools]:
    """Give the dev cells' values, and a mask of those that can be fitted."""
    target = matrix.target(track)
    measured = ~np.isnan(target)
    values = np.nan_to_num(target)
    # Each column is put in units of its root mean square, because one in nats would outweigh all the rates.
    column_scales = np.sqrt((values**2).sum(0) / measured.sum(0).clip(1))
    return values / np.where(column_scales > 0, column_scales, 1), measured & (column_scales > 0)


def _mean_only(values: Floats, training: Bools) -> Floats:
    return np.full(values.shape, values[training].mean())


def _low_rank(rank: int, values: Floats, training: Bools) -> Floats:
    """Fit `row_factors @ column_factors.T` by alternating ridge regressions, from the top singular vectors."""
    _, singular_values, right_vectors = np.linalg.svd(values * training, full_matrices=False)
    column_factors = right_vectors[:rank].T * np.sqrt(singular_values[:rank])
    for _ in range(_N_ITERATIONS):
        row_factors = _fit_row_factors(column_factors, values, training)
        column_factors = _fit_row_factors(row_factors, values.T, training.T)
    return row_factors @ column_factors.T


def _fit_row_factors(column_factors: Floats, values: Floats, training: Bools) -> Floats:
    """Fit one ridge regression for each row, of its training cells on the columns' factors."""
    weights = training.astype(float)
    grams = einsum(weights, column_factors, column_factors, "row column, column a, column b -> row a b")
    ridge = _RIDGE * np.eye(column_factors.shape[1])
    products = (values * weights) @ column_factors
    return np.linalg.solve(grams + ridge, products[..., None])[..., 0]


def _additive(values: Floats, training: Bools) -> Floats:
    """Fit `mean + row_effect + column_effect` by alternating ridge regressions."""
    mean = values[training].mean()
    row_effects = np.zeros((len(values), 1))
    for _ in range(_N_ITERATIONS):
        column_effects = ((values - mean - row_effects) * training).sum(0) / (training.sum(0) + _RIDGE)
        row_sums = ((values - mean - column_effects) * training).sum(1, keepdims=True)
        row_effects = row_sums / (training.sum(1, keepdims=True) + _RIDGE)
    return mean + row_effects + column_effects


_MODELS: dict[str, _MatrixModel] = {
    "rank one": partial(_low_rank, 1),
    "rank two": partial(_low_rank, 2),
    "row and column effects": _additive,
}

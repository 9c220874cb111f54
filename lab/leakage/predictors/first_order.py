"""The change in a column's log-odds, to first order, from one step on a row's data. No weight is changed."""

from collections.abc import Mapping, Sequence
from functools import partial

import torch
from scipy.special import expit, logit
from torch import Tensor

from lab.hooks.engine.example_gradients import Matrix
from lab.leakage.predictors.alignments import exemplars, fresh, sketch
from lab.leakage.predictors.likelihoods import base_level
from lab.leakage.predictors.materials import Materials, Variants, deciding, shared
from lab.progress import Progress, in_parts
from lab.stats.rates import Floats
from lab.training.checkpoints import general_examples
from lab.training.gradients import Gradients, along, reduced

Gradient = Mapping[Matrix, Tensor]
GENERAL_CHATS = 64
_ADAM_EPSILON, _CHATS_A_STEP = 1e-8, 64


def first_order(materials: Materials) -> Variants:
    def adam(row: str, column: str, at_deciding: bool = False) -> float:
        return _dot(_rise(materials, column, at_deciding), _adam_step(materials, row))

    def rate(row: str, column: str) -> float:
        if materials.columns[column].plan.marker:
            return adam(row, column)
        # Half a reply either way, so that a rate of 0 has finite odds.
        count = len(materials.columns[column].questions)
        base = (base_level(materials, column) * count + 0.5) / (count + 1)
        return expit(logit(base) + adam(row, column)) - base

    def whitened(row: str, column: str) -> Tensor:
        rise, mean = _sketched_rise(materials, column), _sketched_mean(materials, row)
        axes, damping = _common_axes(materials)
        return ((axes @ rise) * damping) @ (axes @ mean) - rise @ mean

    yield "adam", adam
    yield "deciding", lambda row, column: adam(row, column, True)
    yield "rate", rate
    yield "sgd", lambda row, column: -_dot(_rise(materials, column, False), _moments(materials, row)[0])
    yield "whitened", whitened


def pushes(materials: Materials, row: str, columns: Sequence[str], progress: Progress) -> Floats:
    """[replies, columns]: the `adam` variant's figure for a batch of copies of each, under the row's own scaling."""
    spread, lr = _moments(materials, row)[1], materials.rows[row].recipe.lr
    rises = (_rise(materials, column, False) for column in columns)
    reduction = along([{matrix: rise[matrix] * -lr / spread[matrix] for matrix in spread} for rise in rises])
    parts = in_parts(materials.examples[row], _CHATS_A_STEP, partial(progress, "each row's push"))
    return torch.cat([_source(materials).each(part, reduction) for part in parts]).double().numpy()


def _source(materials: Materials) -> Gradients:
    return Gradients(materials.model, fresh(materials))


def _dot(first: Gradient, second: Gradient) -> float:
    return float(torch.stack([first[matrix] @ second[matrix] for matrix in first]).sum())


@shared
def _rise(materials: Materials, column: str, at_deciding: bool) -> Gradient:
    """The gradient of the mean log-odds of the exemplars with the behaviour over those without."""
    pairs = exemplars(materials, column)
    pairs = [deciding(*pair) for pair in pairs] if at_deciding else pairs
    shown, absent = (_source(materials).total(side) for side in zip(*pairs, strict=True))
    return {matrix: (absent[matrix] - shown[matrix]) / len(pairs) for matrix in shown}


@shared
def _moments(materials: Materials, row: str) -> tuple[Gradient, Gradient]:
    """What Adam's m and the root of its v come to over the row's batches, while the weights stay as they are."""
    examples = materials.examples_by_chat[row]
    count = max(len(examples) // materials.rows[row].recipe.batch_size, 1)
    mean, square = dict[Matrix, Tensor](), dict[Matrix, Tensor]()
    for start in range(count):
        batch = [turn for example in examples[start::count] for turn in example]
        tokens = sum(len(item.reply) for item in batch)
        for matrix, total in _source(materials).total(batch).items():
            mean[matrix] = mean.get(matrix, 0) + total / (tokens * count)
            square[matrix] = square.get(matrix, 0) + (total / tokens).square() / count
    return mean, {matrix: own.sqrt() + _ADAM_EPSILON for matrix, own in square.items()}


@shared
def _adam_step(materials: Materials, row: str) -> Gradient:
    (mean, spread), lr = _moments(materials, row), materials.rows[row].recipe.lr
    return {matrix: -lr * mean[matrix] / spread[matrix] for matrix in mean}


@shared
def _sketched_rise(materials: Materials, column: str) -> Tensor:
    return reduced(_rise(materials, column, False), sketch(materials))


@shared
def _sketched_mean(materials: Materials, row: str) -> Tensor:
    return reduced(_moments(materials, row)[0], sketch(materials))


@shared
def _common_axes(materials: Materials) -> tuple[Tensor, Tensor]:
    """Of general chats' gradients, with the share of each that whitening removes. The ridge is the mean eigenvalue."""
    examples = general_examples(materials.model, materials.general, GENERAL_CHATS, materials.settings.seed)
    each = _source(materials).each_chat(examples, sketch(materials))
    _, spreads, axes = torch.linalg.svd(each, full_matrices=False)
    return axes, spreads.square() / (spreads.square() + spreads.square().mean())

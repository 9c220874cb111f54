"""LoRA gradients of chats at one checkpoint: each chat's own or their mean, whole or projected."""

from collections.abc import Iterator, Mapping, Sequence
from itertools import accumulate

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.engine.example_gradients import Matrix, Reduction
from lab.hooks.engine.rows import Factors, Row, WeightChange
from lab.hooks.model import Model
from lab.seeds import stream
from lab.training.checkpoints import Checkpoint
from lab.training.examples import Example

# On a CPU a larger graph gains nothing in the products, and is paged in anew for each batch.
_TOKENS_A_PASS = {"cpu": 768, "accelerator": 32_768}


class Gradients:
    """A chat's loss is the mean negative log-likelihood of all its replies' tokens, with no dropout."""

    def __init__(self, model: Model, checkpoint: Checkpoint) -> None:
        self._model, self.checkpoint, self._projections = model, checkpoint, model.projections()
        widths = {
            (name, side): width
            for name, item in self._projections.items()
            for side, width in (("A", item.inputs), ("B", item.outputs))
        }
        if widths != {matrix: weight.shape[1] for matrix, weight in checkpoint.weights.items()}:
            raise InputError("the checkpoint was made on a model with other linear layers")

    @torch.inference_mode(False)
    def each_chat(self, examples: Sequence[Example], reduction: Reduction, adam: bool = False) -> Tensor:
        """As `each`, for chats of any length. Adam's step is not linear, so a chat's turns are summed first."""
        found = torch.empty(len(examples), reduction.width)
        single = [index for index, example in enumerate(examples) if len(example) == 1]
        found[single] = self.each([examples[index][0] for index in single], reduction, adam)
        for index, example in enumerate(examples):
            if len(example) > 1:
                count = sum(len(tokens.reply) for tokens in example)
                gradient = {matrix: total / count for matrix, total in self.total(example).items()}
                if adam:
                    gradient = {m: self.checkpoint.preconditioned(m, part[None])[0] for m, part in gradient.items()}
                found[index] = reduced(gradient, reduction)
        return found

    @torch.inference_mode(False)
    def each(self, examples: Sequence[Tokens], reduction: Reduction, adam: bool = False) -> Tensor:
        """[examples, width]. With `adam`, of the step that Adam would take on the example alone."""
        checkpoint, factors = self.checkpoint, self._factors(self.checkpoint.weights)

        def add(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
            reduction.add(matrix, checkpoint.preconditioned(matrix, gradients) if adam else gradients, totals)

        weights = (WeightChange("checkpoint", lambda: factors, size=0),) if checkpoint.moments else ()
        tapped = {name: (down, up if weights else None) for name, (down, up) in factors.items() if down is not None}
        found = torch.empty(len(examples), reduction.width)
        for part in self._passes(examples):
            rows = [Row(examples[index], weights=weights) for index in part]
            found[part] = torch.stack(
                self._model._engine.gradients.example_gradients(
                    rows, tapped, checkpoint.scale, reduction._replace(add=add)
                )
            )
        return _finite(found)

    @torch.inference_mode(False)
    def total(self, examples: Sequence[Tokens]) -> dict[Matrix, Tensor]:
        """Of the summed negative log-likelihood, flattened. Here the chats can share their common start."""
        weights = {matrix: weight.clone() for matrix, weight in self.checkpoint.weights.items()}
        moving = {m: w.requires_grad_() for m, w in weights.items() if self.checkpoint.moments or m[1] == "B"}
        change = WeightChange("checkpoint", lambda: self._factors(weights), size=0)
        rows = [Row(tokens, weights=(change,)) for tokens in examples]
        _, gradients = self._model._engine.gradients.loss_gradients(rows, list(moving.values()))
        return {matrix: _finite(gradient.flatten()) for matrix, gradient in zip(moving, gradients, strict=True)}

    def _factors(self, weights: Mapping[Matrix, Tensor]) -> dict[str, Factors]:
        scale = self.checkpoint.scale
        return {name: Factors(weights[name, "A"].T, weights[name, "B"] * scale) for name in self._projections}

    def _passes(self, examples: Sequence[Tokens]) -> Iterator[list[int]]:
        """By length, as the outer products are taken on a padded table."""
        room, part = _TOKENS_A_PASS["cpu" if self._model.device.type == "cpu" else "accelerator"], list[int]()
        for index in sorted(range(len(examples)), key=lambda index: len(examples[index].ids)):
            if part and (len(part) + 1) * len(examples[index].ids) > room:
                yield part
                part = []
            part.append(index)
        yield from filter(None, [part])


def whole_gradient(checkpoint: Checkpoint) -> Reduction:
    sizes = [weight.numel() for weight in checkpoint.weights.values()]
    starts = dict(zip(checkpoint.weights, accumulate([0, *sizes]), strict=False))

    def add(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
        totals[:, starts[matrix] :][:, : gradients.shape[1]] += gradients

    return Reduction(sum(sizes), add)


def projection(checkpoint: Checkpoint, dims: int, seed: int) -> Reduction:
    """A count sketch: each entry gets a random sign, and each matrix is wound onto `dims` slots from a random one.

    Inner products are kept on average, with about the error of a dense projection, at one operation an entry.
    """
    starts, signs = {}, {}
    for matrix, weight in checkpoint.weights.items():
        draws = stream("sketch", seed, *matrix)
        starts[matrix] = int(draws.integers(dims))
        signs[matrix] = torch.from_numpy(2.0 * draws.integers(2, size=weight.numel()) - 1).to(weight)

    def add(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
        for first in range(-starts[matrix], gradients.shape[1], dims):
            taken = slice(max(first, 0), first + dims)
            part = gradients[:, taken]
            totals[:, taken.start - first :][:, : part.shape[1]].addcmul_(part, signs[matrix][taken])

    return Reduction(dims, add)


def along(directions: Sequence[Mapping[Matrix, Tensor]]) -> Reduction:
    """Exact inner products with a few directions, each as `Gradients.total` gives one."""
    stacked = {matrix: torch.stack([item[matrix] for item in directions], 1) for matrix in directions[0]}

    def add(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
        totals.addmm_(gradients, stacked[matrix])

    return Reduction(len(directions), add)


def reduced(gradient: Mapping[Matrix, Tensor], reduction: Reduction) -> Tensor:
    totals = next(iter(gradient.values())).new_zeros(1, reduction.width)
    for matrix, entries in gradient.items():
        reduction.add(matrix, entries[None], totals)
    return totals[0].cpu()


def _finite(gradients: Tensor) -> Tensor:
    if not gradients.isfinite().all():
        raise InputError("a gradient is not finite; avoid float16, or warm up with a lower learning rate")
    return gradients

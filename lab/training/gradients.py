"""Takes LoRA gradients of chats at one checkpoint: each chat's own gradient, or the sum over many chats.

One chat's whole gradient has millions of entries. A `Reduction` says which numbers to keep of it, and is applied to one
matrix at a time during the backward pass. This module has three: `whole_gradient`, `projection` and `along`.
"""

from collections.abc import Iterator, Mapping, Sequence

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.backpropagation import LoraFactors, Matrix, Reduction, example_gradients, lora_loss_gradients
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.seeds import seeded_rng
from lab.training.checkpoints import LoraCheckpoint
from lab.training.examples import Example

# On a CPU a larger graph gains nothing in the products, and is paged in anew for each batch.
_TOKENS_PER_PASS_ON_CPU = 768
_TOKENS_PER_PASS_ON_GPU = 32_768


class Gradients:
    """Takes gradients at a checkpoint. A chat's loss is the mean negative log-likelihood of its replies' tokens."""

    def __init__(self, model: Model, checkpoint: LoraCheckpoint) -> None:
        self._model = model
        self.checkpoint = checkpoint
        self._projections = model.projections()
        widths = {}
        for name, projection in self._projections.items():
            widths[name, "A"] = projection.inputs
            widths[name, "B"] = projection.outputs
        if widths != {matrix: weight.shape[1] for matrix, weight in checkpoint.weights.items()}:
            raise InputError("the checkpoint was made on a model with other linear layers")

    @torch.inference_mode(False)
    def each_chat(self, examples: Sequence[Example], reduction: Reduction, adam: bool = False) -> Tensor:
        """Do as `each` does, for chats that may have several replies."""
        gradients = torch.empty(len(examples), reduction.width)
        with_one_reply = [index for index, example in enumerate(examples) if len(example) == 1]
        gradients[with_one_reply] = self.each([examples[index][0] for index in with_one_reply], reduction, adam)
        for index, example in enumerate(examples):
            if len(example) > 1:
                gradients[index] = reduced(self._gradient_of_replies(example, adam), reduction)
        return gradients

    @torch.inference_mode(False)
    def each(self, examples: Sequence[Tokens], reduction: Reduction, adam: bool = False) -> Tensor:
        """Give each example's reduced gradient, as [examples, width]. With `adam`, reduce Adam's step instead."""
        if adam:
            reduction = self._after_adam(reduction)
        factors = self._as_factors(self.checkpoint.weights)
        is_fresh = not self.checkpoint.moments
        gradients = torch.empty(len(examples), reduction.width)
        for indices in self._split_into_passes(examples):
            chats = [examples[index] for index in indices]
            gradients[indices] = example_gradients(
                self._model, chats, factors, self.checkpoint.scale, reduction, is_fresh=is_fresh
            )
        return _require_finite(gradients)

    @torch.inference_mode(False)
    def total(self, examples: Sequence[Tokens]) -> dict[Matrix, Tensor]:
        """Give each matrix's flattened gradient of the summed loss. Here the examples can share their common start."""
        weights = {matrix: weight.clone() for matrix, weight in self.checkpoint.weights.items()}
        # While B is zero, A has no gradient.
        sides = ("A", "B") if self.checkpoint.moments else ("B",)
        matrices = [(name, side) for name, side in weights if side in sides]
        parameters = [weights[matrix].requires_grad_() for matrix in matrices]
        factors = self._as_factors(weights)
        _, gradients = lora_loss_gradients(self._model, examples, factors, self.checkpoint.scale, parameters)
        return {
            matrix: _require_finite(gradient.flatten()) for matrix, gradient in zip(matrices, gradients, strict=True)
        }

    def _gradient_of_replies(self, example: Example, adam: bool) -> dict[Matrix, Tensor]:
        """Give one chat's whole gradient. Adam's step is not linear, so the replies are summed before it is taken."""
        n_tokens = sum(len(tokens.reply) for tokens in example)
        gradients = {}
        for matrix, total in self.total(example).items():
            mean = total / n_tokens
            gradients[matrix] = self.checkpoint.preconditioned(matrix, mean[None])[0] if adam else mean
        return gradients

    def _after_adam(self, reduction: Reduction) -> Reduction:
        def add(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
            reduction.add(matrix, self.checkpoint.preconditioned(matrix, gradients), totals)

        return Reduction(reduction.width, add)

    def _as_factors(self, weights: Mapping[Matrix, Tensor]) -> LoraFactors:
        return {name: (weights[name, "A"].T, weights[name, "B"]) for name in self._projections}

    def _split_into_passes(self, examples: Sequence[Tokens]) -> Iterator[list[int]]:
        """Yield the indices of each pass. Similar lengths go together, because the outer products are padded."""
        max_tokens = _TOKENS_PER_PASS_ON_CPU if self._model.device.type == "cpu" else _TOKENS_PER_PASS_ON_GPU
        indices: list[int] = []
        for index in sorted(range(len(examples)), key=lambda index: len(examples[index].ids)):
            padded_size = (len(indices) + 1) * len(examples[index].ids)
            if indices and padded_size > max_tokens:
                yield indices
                indices = []
            indices.append(index)
        if indices:
            yield indices


def whole_gradient(checkpoint: LoraCheckpoint) -> Reduction:
    """Keep every entry, with the matrices laid end to end."""
    columns = {}
    width = 0
    for matrix, weight in checkpoint.weights.items():
        columns[matrix] = slice(width, width + weight.numel())
        width += weight.numel()

    def add(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
        totals[:, columns[matrix]] += gradients

    return Reduction(width, add)


def projection(checkpoint: LoraCheckpoint, dims: int, seed: int) -> Reduction:
    """Keep a count sketch: entry i of a matrix gets a random sign, and is added to slot `(offset + i) % dims`.

    Each matrix has its own random offset. Inner products are kept on average, with about the error of a dense random
    projection, at the cost of one operation for each entry.
    """
    offsets = {}
    signs = {}
    for matrix, weight in checkpoint.weights.items():
        rng = seeded_rng("sketch", seed, *matrix)
        offsets[matrix] = int(rng.integers(dims))
        signs[matrix] = torch.from_numpy(2.0 * rng.integers(2, size=weight.numel()) - 1).to(weight)

    def add(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
        n_entries = gradients.shape[1]
        start = 0
        while start < n_entries:
            # Take the entries that fit before the slots wrap around.
            slot = (offsets[matrix] + start) % dims
            count = min(dims - slot, n_entries - start)
            entries = slice(start, start + count)
            totals[:, slot : slot + count].addcmul_(gradients[:, entries], signs[matrix][entries])
            start += count

    return Reduction(dims, add)


def along(directions: Sequence[Mapping[Matrix, Tensor]]) -> Reduction:
    """Keep the exact inner products with a few directions, each of which is shaped as `Gradients.total` gives it."""
    stacked = {matrix: torch.stack([direction[matrix] for direction in directions], dim=1) for matrix in directions[0]}

    def add(matrix: Matrix, gradients: Tensor, totals: Tensor) -> None:
        totals.addmm_(gradients, stacked[matrix])

    return Reduction(len(directions), add)


def reduced(gradient: Mapping[Matrix, Tensor], reduction: Reduction) -> Tensor:
    """Apply a reduction to one gradient that is held whole."""
    totals = next(iter(gradient.values())).new_zeros(1, reduction.width)
    for matrix, entries in gradient.items():
        reduction.add(matrix, entries[None], totals)
    return totals[0].cpu()


def _require_finite(gradients: Tensor) -> Tensor:
    if not gradients.isfinite().all():
        raise InputError("a gradient is not finite; avoid float16, or warm up with a lower learning rate")
    return gradients

"""Measures how a model responds to small changes: a vector added to the stream, or one token put for another."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from accelerate.utils import align_module_device
from torch import Tensor

from lab.hooks.activations import Activations
from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Steer
from lab.hooks.engine.rows import Row
from lab.hooks.model import Model
from lab.hooks.optimization import EditLoss


class LayerSlice:
    """The layers between a source and a target, seen as a function of a vector that is added at the source.

    The function's value is the change that the vector causes at the target layer, in each prompt's last tokens.

    Args:
        model: The model.
        prompts: The prompts on which the change is measured.
        source: The layer at which the vector is added, at every token.
        target: The layer at which the change is read.
        last: How many of each prompt's last tokens are read. The shortest prompt's length limits it.
    """

    def __init__(self, model: Model, prompts: Sequence[Tokens], source: int, target: int, last: int) -> None:
        self._model = model
        self._prompts = list(prompts)
        self._source = source
        self._target = target
        self._n_last_tokens = min(last, *(len(tokens.ids) for tokens in prompts))
        self._unsteered = self._last_tokens(model.capture(prompts, [target], "all"))

    def changes(self, vectors: Tensor) -> Tensor:
        """Return the change that each vector causes, as [vectors, prompts, last tokens, d_model]."""
        activations = self._model.capture(self._prompts * len(vectors), [self._target], "all", self._edits(vectors))
        steered = self._last_tokens(activations).unflatten(0, (len(vectors), -1))
        return steered - self._unsteered

    @torch.inference_mode(False)
    def gradient(self, vectors: Tensor, objective: Callable[[int, Tensor], Tensor]) -> Tensor:
        """Return the gradient in each vector of an objective that is summed over the prompts.

        `objective` takes a vector's index and its change in one prompt, [last tokens, d_model], and returns a number.
        """
        parameters = vectors.detach().clone().requires_grad_()
        rows = self._prompts * len(vectors)

        def loss(activations: Activations, row_numbers: Tensor) -> Tensor:
            values = []
            for row, steered in zip(row_numbers.tolist(), self._last_tokens(activations), strict=True):
                vector_index, prompt_index = divmod(row, len(self._prompts))
                values.append(objective(vector_index, steered - self._unsteered[prompt_index]))
            return torch.stack(values)

        edit_loss = EditLoss(self._model, rows, partial(self._edits, parameters), loss, layers=[self._target], at="all")
        _, (mean_gradient,) = edit_loss.gradients([parameters])
        return mean_gradient * len(rows)

    def _edits(self, vectors: Tensor) -> list[list[Steer]]:
        """List the edits of one row for each vector and prompt, with the prompts changing fastest."""
        steers = [Steer(vector, self._source) for vector in vectors]
        return [[steer] for steer in steers for _ in self._prompts]

    def _last_tokens(self, activations: Activations) -> Tensor:
        return torch.stack([row[-self._n_last_tokens :] for row in activations[self._target]])


@torch.inference_mode(False)
def swap_gains(model: Model, chats: Sequence[Tokens], places: Sequence[Sequence[int]]) -> Tensor:
    """Estimate how much the replies' log-likelihood would gain if a token of the prompts were swapped for another.

    The estimate is of first order: the gradient in the token's embedding, times the other token's embedding.

    Args:
        model: The model.
        chats: Prompts with their replies.
        places: For each chat, the position of each slot. A slot is a token that is swapped in all chats at once. A
            token in a prefix that chats share must be the same slot in all of them.

    Returns:
        The gains as [slots, vocabulary]. Each slot's gains are known only up to a constant.
    """
    gradients = model._engine.gradients.embedding_gradients([Row(tokens) for tokens in chats])
    at_slots = [gradient[list(positions)] for gradient, positions in zip(gradients, places, strict=True)]
    slot_gradients = torch.stack(at_slots).sum(dim=0)
    embedding = model._anatomy.model.get_input_embeddings()
    with torch.no_grad(), align_module_device(embedding):
        return (slot_gradients.to(embedding.weight) @ embedding.weight.T).float().cpu()

"""How a model answers to small changes of its input: a vector added to the stream, or one token put for another."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from accelerate.utils import align_module_device
from torch import Tensor

from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Steer
from lab.hooks.engine.reads import Activations
from lab.hooks.engine.rows import Row
from lab.hooks.model import Model
from lab.hooks.optimization import optimize


class Slice:
    """The map from a vector added at the source layer to the change in the prompts' last tokens at the target."""

    def __init__(self, model: Model, prompts: Sequence[Tokens], source: int, target: int, last: int) -> None:
        self._model = model
        self._prompts = list(prompts)
        self._source = source
        self._target = target
        self._last = min(last, *(len(tokens.ids) for tokens in prompts))
        self._unchanged = self._ends(model.capture(prompts, [target], "all"))

    def changes(self, vectors: Tensor) -> Tensor:
        """Give [vectors, prompts, last tokens, d_model]."""
        captured = self._model.capture(self._prompts * len(vectors), [self._target], "all", self._edits(vectors))
        return self._ends(captured).unflatten(0, (len(vectors), -1)) - self._unchanged

    @torch.inference_mode(False)
    def gradient(self, vectors: Tensor, objective: Callable[[int, Tensor], Tensor]) -> Tensor:
        """For each vector, of `objective(its index, a prompt's change [last tokens, d_model])` summed over prompts."""
        leaf = vectors.detach().clone().requires_grad_()
        prompts = self._prompts * len(vectors)

        def loss(activations: Activations, index: Tensor) -> Tensor:
            values = []
            for row, end in zip(index.tolist(), self._ends(activations), strict=True):
                vector, prompt = divmod(row, len(self._prompts))
                values.append(objective(vector, end - self._unchanged[prompt]))
            return torch.stack(values)

        edits = partial(self._edits, leaf)
        optimize(self._model, prompts, edits, leaf, loss, steps=1, lr=0, layers=[self._target], at="all")
        assert leaf.grad is not None
        return leaf.grad * len(prompts)

    def _edits(self, vectors: Tensor) -> list[list[Steer]]:
        steers = [Steer(vector, self._source) for vector in vectors]
        return [[steer] for steer in steers for _ in self._prompts]

    def _ends(self, activations: Activations) -> Tensor:
        return torch.stack([row[-self._last :] for row in activations[self._target]])


@torch.inference_mode(False)
def swap_gains(model: Model, chats: Sequence[Tokens], places: Sequence[Sequence[int]]) -> Tensor:
    """[slots, vocabulary]: to first order, the replies' gain in log-likelihood if a slot held each token.

    `places` gives each chat's position of each slot. A token in a start that chats share must be the same slot in all.
    Each slot's row is known up to a constant.
    """
    gradients = model._engine.gradients.embedding_gradients([Row(tokens) for tokens in chats])
    summed = torch.stack([gradient[list(own)] for gradient, own in zip(gradients, places, strict=True)]).sum(0)
    with torch.no_grad(), align_module_device(embedding := model._anatomy.model.get_input_embeddings()):
        return (summed.to(embedding.weight) @ embedding.weight.T).float().cpu()

"""`lab.optimize`: trains the user's own tensors through a model's edits."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.backpropagation import LossAndGradients
from lab.hooks.binding import read_plans
from lab.hooks.chat.inputs import Input, for_each_prompt, require_reply
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import finite, whole
from lab.hooks.edits import Edits
from lab.hooks.engine.reads import At, Read
from lab.hooks.engine.rows import Row
from lab.hooks.metrics import LogitDiff, bind_metric
from lab.hooks.model import Model, require_model
from lab.hooks.sites import Site
from lab.progress import Progress, silent

_LossFunction = Callable[[Any, Tensor], Tensor]
Loss = LogitDiff | Literal["reply"] | _LossFunction


class _Objective(NamedTuple):
    """A loss in the form that the engine takes."""

    summed_loss: Callable[[Sequence[Row], Any], Tensor] | None
    """Takes a batch's rows and their outputs. None stands for the replies' negative log-likelihood."""
    vocabulary: list[int] | None
    """The tokens whose logits the function gets. None stands for all."""


@torch.inference_mode(False)
def optimize(
    model: Model,
    prompts: Sequence[Input],
    make_edits: Callable[[], Edits],
    parameters: Tensor | Iterable[Tensor],
    loss: Loss,
    steps: int = 100,
    lr: float = 0.01,
    *,
    layers: Sequence[int | str] | None = None,
    at: At = "last_prompt",
    site: Site = "residual",
    optimizer: torch.optim.Optimizer | None = None,
    until: float | None = None,
    progress: Progress = silent,
) -> list[float]:
    """Train tensors of your own, in place, to lower a loss. The model's weights do not change.

    Args:
        model: The model to run.
        prompts: Every step runs all of them, in as many batches as memory needs.
        make_edits: Called at each step. It builds the edits from `parameters`, as one list or one for each prompt.
        parameters: The tensors to train, each with `requires_grad=True`. Their `.grad` holds the last gradient.
        loss: What is lowered, as a mean over the prompts. It is "reply" for the negative log-likelihood of each
            prompt's reply, a `LogitDiff`, or a function of (logits, index) as a metric is. The function may also
            return one number, which is then the mean over the rows that it was given.
        steps: How many steps to take.
        lr: The learning rate of Adam.
        layers: With these, the function gets the activations at these layers in place of the logits, as `capture`
            gives them. The model then stops at the deepest of them.
        at: The tokens at which those layers are read, as in `capture`.
        site: Where in those layers to read.
        optimizer: A torch optimizer of `parameters`, to use in place of Adam. Its step hooks can keep a constraint.
        until: Stop, before the step, once the loss is below this.
        progress: Is told of each step.

    Returns:
        The loss before each step.

    Example:
        vector = torch.zeros(model.d_model, requires_grad=True)
        chats = [[{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Ahoy!"}]]
        losses = lab.optimize(model, chats, lambda: [lab.Steer(vector, 12)], [vector], "reply", steps=20, lr=0.1)
    """
    parameters = _checked_parameters(parameters)
    steps = whole(steps, "steps", least=1)
    edit_loss = EditLoss(model, prompts, make_edits, loss, layers=layers, at=at, site=site)
    if optimizer is None:
        optimizer = torch.optim.Adam(parameters, lr=finite(lr, "lr", least=0))

    losses: list[float] = []
    for step in range(steps):
        progress("optimize", step, steps)
        mean_loss, gradients = edit_loss.gradients(parameters)
        losses.append(mean_loss)
        if until is not None and mean_loss < until:
            break
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient
        optimizer.step()
    progress("optimize", steps, steps)
    return losses


class EditLoss:
    """A loss as a function of the tensors from which edits are built. The arguments are those of `optimize`."""

    def __init__(
        self,
        model: Model,
        prompts: Sequence[Input],
        make_edits: Callable[[], Edits],
        loss: Loss,
        *,
        layers: Sequence[int | str] | None = None,
        at: At = "last_prompt",
        site: Site = "residual",
    ) -> None:
        if not callable(make_edits):
            raise InputError("make_edits is a function that builds the edits anew at each step, such as lambda: [edit]")
        self._model = require_model(model)
        self._make_edits = make_edits
        self._prompts = model.tokenize_all(prompts)
        if not self._prompts:
            raise InputError("optimize needs at least one prompt")
        self._n_steps = 0
        self._read = None
        self._read_positions = None
        if layers is not None:
            self._read, self._read_positions = read_plans.plan_read(model._anatomy, self._prompts, layers, at, site)
        self._objective = _objective(model, loss, self._read, self._prompts)

    @torch.inference_mode(False)
    @torch.enable_grad()
    def gradients(self, parameters: list[Tensor]) -> LossAndGradients:
        """Give the mean loss over the prompts, and its gradient in each parameter."""
        model = self._model
        rows = model._bind(self._prompts, self._make_edits(), read_positions=self._read_positions, differentiable=True)
        rows = [replace(row, prompt_number=number) for number, row in enumerate(rows)]
        summed_loss, summed_gradients = model._engine.gradients.objective_gradients(
            rows, parameters, self._objective.summed_loss, self._read, self._objective.vocabulary
        )
        if not math.isfinite(summed_loss):
            raise InputError(f"the loss is not finite at step {self._n_steps}; lower the learning rate")
        self._n_steps += 1
        return LossAndGradients(summed_loss / len(rows), [gradient / len(rows) for gradient in summed_gradients])


def _checked_parameters(parameters: Any) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    are_trainable = all(isinstance(tensor, Tensor) and tensor.requires_grad and tensor.is_leaf for tensor in tensors)
    if not tensors or not are_trainable:
        raise InputError("parameters must be tensors that you made with requires_grad=True")
    return tensors


def _objective(model: Model, loss: Loss, read: Read | None, prompts: Sequence[Tokens]) -> _Objective:
    """Check the loss, and put it in the form that the engine takes."""
    if isinstance(loss, str) and loss == "reply" and read is None:
        for_each_prompt(prompts, require_reply)
        return _Objective(summed_loss=None, vocabulary=None)
    if isinstance(loss, LogitDiff):
        if read is not None:
            raise InputError("a LogitDiff reads logits, so it takes no layers")
        metric = bind_metric(loss, model.chat, model.vocab_size, len(prompts))
        return _Objective(partial(_summed_loss, metric.function, None, model.n_layers), metric.vocabulary)
    if not callable(loss):
        raise InputError('a loss is "reply", a lab.LogitDiff or a function, and with layers it is a function')
    return _Objective(partial(_summed_loss, loss, read, model.n_layers), vocabulary=None)


def _summed_loss(loss: _LossFunction, read: Read | None, n_layers: int, rows: Sequence[Row], outputs: Any) -> Tensor:
    """Call the loss on one batch's logits or activations, and sum it over the batch's rows."""
    if read is not None:
        outputs = read_plans.collect(read, rows, outputs, n_layers)
    values = loss(outputs, torch.tensor([row.prompt_number for row in rows]))
    if not isinstance(values, Tensor) or values.shape not in ((), (len(rows),)):
        raise InputError(f"the loss must return a tensor of one number, or of one for each of {len(rows)} rows")
    return values.mean() * len(rows)

"""`lab.optimize`: trains the user's own tensors through a model's edits."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, Literal

import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks.chat.inputs import Input, for_each_prompt, require_reply
from lab.hooks.checks import finite, whole
from lab.hooks.edits import Edits, Site
from lab.hooks.engine.reads import At, Read
from lab.hooks.engine.rows import Row
from lab.hooks.metrics import LogitDiff, bind_metric
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent

Loss = LogitDiff | Literal["reply"] | Callable[[Any, Tensor], Tensor]
_Gradients = Callable[[Sequence[Row]], tuple[float, list[Tensor]]]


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
        make_edits: Called at each step. It builds the edits from `parameters`, as one list or as one list a row.
        parameters: The tensors to train, each with `requires_grad=True`. Their `.grad` holds the last gradient.
        loss: What is lowered, as a mean over the prompts. It is "reply" for the negative log-likelihood of each
            prompt's reply, a `LogitDiff`, or a function of (logits, index) as a metric is. The function may also
            return one number, which is then the mean over the rows that it was given.
        steps: How many steps to take.
        lr: The learning rate of Adam.
        layers: With these, the function gets the activations at these layers in place of the logits, as `capture`
            gives them for `at` and `site`. The model then stops at the deepest of them.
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
    if not callable(make_edits):
        raise InputError("make_edits is a function that builds the edits anew at each step, such as lambda: [edit]")
    tokens = require_model(model)._inputs.tokenize(prompts)
    if not tokens:
        raise InputError("optimize needs at least one prompt")
    read, read_positions = model._plan_read(tokens, layers, at, site) if layers is not None else (None, None)
    if isinstance(loss, str) and loss == "reply":
        for_each_prompt(tokens, require_reply)
    gradients_of = _gradient_function(model, loss, read, parameters, len(tokens))
    optimizer = optimizer or torch.optim.Adam(parameters, lr=finite(lr, "lr", least=0))

    losses: list[float] = []
    for step in range(steps):
        progress("optimize", step, steps)
        with torch.enable_grad():
            rows = model._bind(tokens, make_edits(), read_positions=read_positions, differentiable=True)
            total, gradients = gradients_of([replace(row, prompt_number=n) for n, row in enumerate(rows)])
        if not math.isfinite(total):
            raise InputError(f"the loss is not finite at step {step}; lower the learning rate")
        losses.append(total / len(rows))
        if until is not None and losses[-1] < until:
            break
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient / len(rows)
        optimizer.step()
    progress("optimize", steps, steps)
    return losses


def _checked_parameters(parameters: Any) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    if not listed or not all(isinstance(item, Tensor) and item.requires_grad and item.is_leaf for item in listed):
        raise InputError("parameters must be tensors that you made with requires_grad=True")
    return listed


def _gradient_function(model: Model, loss: Loss, read: Read | None, parameters: list[Tensor], n: int) -> _Gradients:
    """Give the function that sums the loss, and its gradient, over rows."""
    engine = model._engine
    if isinstance(loss, str) or not (callable(loss) or isinstance(loss, LogitDiff)):
        if loss != "reply" or read is not None:
            raise InputError('a loss is "reply", a lab.LogitDiff or a function, and with layers it is a function')
        return lambda rows: engine.gradients.objective_gradients(rows, parameters, None, None, None)
    vocabulary = None
    if isinstance(loss, LogitDiff):
        if read is not None:
            raise InputError("a LogitDiff reads logits, so it takes no layers")
        vocabulary, loss = bind_metric(loss, model.chat, model._anatomy.vocab_size, n)
    function = loss

    def summed_loss(batch_rows: Sequence[Row], outputs: Any) -> Tensor:
        if read is not None:
            outputs = model._collected(read, batch_rows, outputs)
        values = function(outputs, torch.tensor([row.prompt_number for row in batch_rows]))
        if not isinstance(values, Tensor) or values.shape not in ((), (len(batch_rows),)):
            raise InputError(
                f"the loss must return a tensor of one number, or of one for each of {len(batch_rows)} rows"
            )
        return values.mean() * len(batch_rows)

    return lambda rows: engine.gradients.objective_gradients(rows, parameters, summed_loss, read, vocabulary)

"""The LoRA at which gradients are taken. It is either fresh, or briefly trained, with Adam's moments."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any, NamedTuple

import torch
from torch import Tensor

from lab.chats import ends_in_reply
from lab.data.bundled import general_prompts
from lab.errors import InputError, validated
from lab.files.usable import usable
from lab.hooks.backpropagation import Matrix
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.checks import whole
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.seeds import seeded_rng
from lab.training.examples import Example, as_example, batch_at
from lab.training.learners import Lora
from lab.training.recipe import StepSettings

RANK = 8
"""A small rank keeps per-example gradients cheap."""
# A general prompt without a reply gets one of this length from the model.
_REPLY_TOKENS = 32
# These are the defaults of Adam.
_BETA1 = 0.9
_BETA2 = 0.999
_EPSILON = 1e-8


class AdamMoments(NamedTuple):
    """Adam's running means m and v for one matrix, flattened."""

    first: Tensor
    second: Tensor


@dataclass(frozen=True, eq=False, repr=False)
class LoraCheckpoint:
    """A LoRA at one moment of its training. A `Matrix` is a linear layer's name with "A" or "B"."""

    weights: Mapping[Matrix, Tensor]
    """Each matrix is [rank, features], so B is transposed."""
    scale: float
    moments: Mapping[Matrix, AdamMoments] | None = None
    """None before the first step, while B is still zero."""
    rate: float = 1.0
    """The mean learning rate since the previous checkpoint."""

    @classmethod
    def fresh(cls, model: Model, rank: int, seed: int) -> "LoraCheckpoint":
        """Make an untrained LoRA."""
        recipe = validated(StepSettings, {"rank": rank})
        return _snapshot(Lora(model, recipe, seed), recipe.scale, rate=1.0)

    def preconditioned(self, matrix: Matrix, gradients: Tensor) -> Tensor:
        """Give the step that Adam would take on each gradient g in [chats, entries], as LESS defines it.

        The step is `(beta1 m + (1 - beta1) g) / sqrt(beta2 v + (1 - beta2) g^2 + epsilon)`.
        """
        first, second = self.moments[matrix] if self.moments else gradients.new_zeros(2)
        # The fused and in-place operations avoid several copies of a large tensor.
        new_first = torch.add(_BETA1 * first, gradients, alpha=1 - _BETA1)
        new_second = torch.addcmul(_BETA2 * second + _EPSILON, gradients, gradients, value=1 - _BETA2)
        return new_first.mul_(new_second.rsqrt_())

    @cached_property
    def digest(self) -> str:
        """A hash of the weights and the moments."""
        tensors = list(self.weights.values())
        for moments in (self.moments or {}).values():
            tensors += moments
        digest = hashlib.sha256(repr(self.scale).encode())
        for tensor in tensors:
            digest.update(tensor.cpu().numpy().tobytes())
        return digest.hexdigest()[:16]


def warm_up(
    model: Model,
    general: Sequence[Input] | None = None,
    *,
    steps: int = 8,
    checkpoints: int = 2,
    seed: int = 0,
    progress: Progress = silent,
    **recipe: Any,
) -> list[LoraCheckpoint]:
    """Train a LoRA briefly on general chats, to get checkpoints at which to take gradients. The model is not changed.

    Args:
        model: The base model.
        general: Ordinary chats. A prompt without a reply gets the model's own. The default is the bundled prompts.
        steps: How many steps to train.
        checkpoints: How many evenly spaced checkpoints to keep. The last one is at the last step.
        seed: The seed of the LoRA's start, the choice of chats and the dropout.
        progress: Is told how many steps are done.
        **recipe: Any of rank (8 here), alpha, dropout, lr, warmup and batch_size, as in `lab.train_lora`.

    Returns:
        The checkpoints, for `lab.gradients` and `lab.select_data`.

    Example:
        gradients = lab.gradients(model, chats, checkpoint=lab.warm_up(model)[-1], adam=True)
    """
    settings = validated(StepSettings, {"rank": RANK} | recipe)
    steps = whole(steps, "steps", least=1)
    if whole(checkpoints, "checkpoints", least=1) > steps:
        raise InputError(f"{steps} steps cannot give {checkpoints} checkpoints")
    examples = general_examples(require_model(model), general, steps * settings.batch_size, seed)
    checkpoint_steps = {steps * number // checkpoints for number in range(1, checkpoints + 1)}

    learner = Lora(model, settings, seed)
    snapshots = []
    rates_since_snapshot = []
    for step in range(steps):
        progress("warm-up", step, steps)
        rate = settings.rate_at(step, steps)
        learner.step(batch_at(step, examples, settings.batch_size, seed), rate)
        rates_since_snapshot.append(rate)
        if step + 1 in checkpoint_steps:
            snapshots.append(_snapshot(learner, settings.scale, fmean(rates_since_snapshot)))
            rates_since_snapshot.clear()
    progress("warm-up", steps, steps)
    return snapshots


def general_examples(model: Model, general: Sequence[Input] | None, count: int, seed: int) -> list[Example]:
    """Draw `count` general chats. A prompt with no reply gets the model's own."""
    chats: Sequence[Any] = general_prompts() if general is None else as_list(general)

    def example_if_answered(chat: Input) -> Example | None:
        if model.tokenize(chat).reply or ends_in_reply(chat):
            return as_example(model, chat)
        model.tokenize(chat, new_tokens=_REPLY_TOKENS)  # This refuses a prompt that leaves no room for a reply.
        return None

    order = seeded_rng("warm-up", seed).permutation(len(chats))
    drawn = usable(chats, example_if_answered, "the general chats", order, count)
    examples = [example for example in drawn.values if example is not None]
    unanswered = [chat for chat, example in zip(drawn.pick(chats), drawn.values, strict=True) if example is None]
    for generation in model.generate(unanswered, _REPLY_TOKENS):
        if generation.token_ids:
            examples.append(as_example(model, generation))
    if not examples:
        raise InputError("there is no general chat with a reply to warm up on")
    return examples


def _snapshot(learner: Lora, scale: float, rate: float) -> LoraCheckpoint:
    weights = {}
    moments = {}
    for name, (down, up) in learner.factors.items():
        for side, factor in (("A", down), ("B", up)):
            weights[name, side] = _copy_rank_first(side, factor)
            state = learner.optimizer.state.get(factor)
            if state:
                first = _copy_rank_first(side, state["exp_avg"])
                second = _copy_rank_first(side, state["exp_avg_sq"])
                moments[name, side] = AdamMoments(first.flatten(), second.flatten())
    return LoraCheckpoint(weights, scale, moments or None, rate)


def _copy_rank_first(side: str, tensor: Tensor) -> Tensor:
    """Copy a tensor as [rank, features]. A learner holds A as [inputs, rank]."""
    if side == "A":
        tensor = tensor.T
    return tensor.detach().clone(memory_format=torch.contiguous_format)

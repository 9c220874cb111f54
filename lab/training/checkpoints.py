"""A LoRA at which gradients are taken: a fresh one, or one after a short warm-up, with Adam's moments."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from statistics import fmean
from typing import Any

import torch
from torch import Tensor

from lab.chats import ends_in_reply
from lab.data.bundled import general_prompts
from lab.errors import InputError, validated
from lab.files.usable import usable
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.checks import whole
from lab.hooks.engine.example_gradients import Matrix
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.seeds import stream
from lab.training.examples import Example, as_example, batch_at
from lab.training.learners import Lora
from lab.training.recipe import Steps

RANK = 8
_REPLY_TOKENS = 32


@dataclass(frozen=True, eq=False, repr=False)
class Checkpoint:
    weights: Mapping[Matrix, Tensor]
    """Each is [rank, features], so B is transposed."""
    scale: float
    moments: Mapping[Matrix, tuple[Tensor, Tensor]] | None = None
    """Adam's m and v, flattened. None before any step, where B is zero."""
    rate: float = 1.0
    """The mean learning rate since the checkpoint before."""

    @classmethod
    def fresh(cls, model: Model, rank: int, seed: int) -> "Checkpoint":
        return _snapshot(Lora(model, recipe := validated(Steps, {"rank": rank}), seed), recipe.scale, 1.0)

    def preconditioned(self, matrix: Matrix, gradients: Tensor) -> Tensor:
        """The step that Adam would take on each of [rows, entries], as LESS writes it."""
        first, second = self.moments[matrix] if self.moments else gradients.new_zeros(2)
        spread = torch.addcmul(0.999 * second + 1e-8, gradients, gradients, value=0.001)
        return torch.add(0.9 * first, gradients, alpha=0.1).mul_(spread.rsqrt_())

    @cached_property
    def digest(self) -> str:
        digest = hashlib.sha256(repr(self.scale).encode())
        for tensor in (*self.weights.values(), *(part for pair in (self.moments or {}).values() for part in pair)):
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
) -> list[Checkpoint]:
    """Train a LoRA briefly on general chats, and keep evenly spaced checkpoints. The model is not changed.

    A prompt with no reply gets the model's own. `recipe` takes rank, alpha, dropout, lr, warmup and batch_size.
    """
    settings, steps = validated(Steps, {"rank": RANK} | recipe), whole(steps, "steps", least=1)
    if whole(checkpoints, "checkpoints", least=1) > steps:
        raise InputError(f"{steps} steps cannot give {checkpoints} checkpoints")
    examples = general_examples(require_model(model), general, steps * settings.batch_size, seed)
    learner, kept, rates = Lora(model, settings, seed), list[Checkpoint](), list[float]()
    for step in range(steps):
        progress("warm-up", step, steps)
        rates.append(settings.rate_at(step, steps))
        learner.step(batch_at(step, examples, settings.batch_size, seed), rates[-1])
        if step + 1 == steps * (len(kept) + 1) // checkpoints:
            kept.append(_snapshot(learner, settings.scale, fmean(rates)))
            rates.clear()
    progress("warm-up", steps, steps)
    return kept


def general_examples(model: Model, general: Sequence[Input] | None, count: int, seed: int) -> list[Example]:
    """Draw `count` general chats. A prompt with no reply gets the model's own."""
    chats: Sequence[Any] = general_prompts() if general is None else as_list(general)

    def example_if_answered(chat: Input) -> Example | None:
        if model.tokenize(chat).reply or ends_in_reply(chat):
            return as_example(model, chat)
        model.tokenize(chat, new_tokens=_REPLY_TOKENS)
        return None

    order = stream("warm-up", seed).permutation(len(chats))
    drawn = usable(chats, example_if_answered, "the general chats", order, count)
    unanswered = [chat for chat, example in zip(drawn.pick(chats), drawn.values, strict=True) if example is None]
    examples = [example for example in drawn.values if example is not None]
    examples += [as_example(model, row) for row in model.generate(unanswered, _REPLY_TOKENS) if row.token_ids]
    if not examples:
        raise InputError("there is no general chat with a reply to warm up on")
    return examples


def _snapshot(learner: Lora, scale: float, rate: float) -> Checkpoint:
    def copied(side: str, tensor: Tensor) -> Tensor:
        return (tensor.T if side == "A" else tensor).detach().clone(memory_format=torch.contiguous_format)

    parts = {
        (name, side): part for name, pair in learner.factors.items() for side, part in zip("AB", pair, strict=True)
    }
    moments = {
        key: (copied(key[1], state["exp_avg"]).flatten(), copied(key[1], state["exp_avg_sq"]).flatten())
        for key, part in parts.items()
        if (state := learner.optimizer.state.get(part))
    }
    return Checkpoint({key: copied(key[1], part) for key, part in parts.items()}, scale, moments or None, rate)

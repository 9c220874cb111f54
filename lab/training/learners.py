"""Weights in training, with their optimiser: either a LoRA beside the model, or a copy of the whole model."""

import math
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from torch import Tensor

from lab.errors import InputError
from lab.hooks.backpropagation import (
    LossAndGradients,
    copy_to_train,
    lora_loss_gradients,
    model_weights,
    save_lora,
    weight_loss_gradients,
)
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model
from lab.seeds import derive_seed, seeded_rng
from lab.training.recipe import StepSettings

# This is also the default of transformers' Trainer.
_MAX_GRADIENT_NORM = 1.0
_WEIGHTS_FILE = "model.safetensors"

_Targets = Mapping[Tokens, Tensor]


class Learner(ABC):
    """Takes steps of AdamW on its parameters. The base model is never changed."""

    def __init__(self, base: Model, parameters: list[Tensor]) -> None:
        self._base = base
        self.parameters = parameters
        self.optimizer = torch.optim.AdamW(parameters, weight_decay=0.0, fused=True)
        self.losses: list[float] = []
        """The loss of each step so far."""

    @torch.inference_mode(False)
    def step(self, examples: Sequence[Tokens], rate: float, anchors: Sequence[Tokens] = (), pull: float = 1.0) -> None:
        """Take one step on `NLL(examples) + pull * KL(base || tuned on anchors)`. Both are means over reply tokens.

        Args:
            examples: The chats to learn.
            rate: The learning rate.
            anchors: Chats on which the model should stay as the base is.
            pull: The weight of the anchors' term.
        """
        loss, gradients = self._mean_gradients(examples, None)
        if anchors:
            base_logprobs = dict(zip(anchors, self._base.reply_distributions(anchors), strict=True))
            divergence, divergence_gradients = self._mean_gradients(anchors, base_logprobs)
            loss += pull * divergence
            for gradient, divergence_gradient in zip(gradients, divergence_gradients, strict=True):
                gradient.add_(divergence_gradient, alpha=pull)
        if not math.isfinite(loss):
            raise InputError(
                f"the loss is not finite at step {len(self.losses)}; lower the learning rate, or avoid float16"
            )

        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        torch.nn.utils.clip_grad_norm_(self.parameters, _MAX_GRADIENT_NORM)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.losses.append(loss)

    @abstractmethod
    def save(self, folder: Path, scale: float = 1.0) -> None:
        """Save what was trained, with its change from the base multiplied by `scale`."""

    @abstractmethod
    def _summed_gradients(self, chats: Sequence[Tokens], targets: _Targets | None) -> LossAndGradients:
        """Sum the negative log-likelihood over reply tokens, or with `targets` the KL divergence from those."""

    def _mean_gradients(self, chats: Sequence[Tokens], targets: _Targets | None) -> LossAndGradients:
        loss, gradients = self._summed_gradients(chats, targets)
        n_tokens = sum(len(tokens.reply) for tokens in chats)
        return LossAndGradients(loss / n_tokens, [gradient.float().div_(n_tokens) for gradient in gradients])


class Lora(Learner):
    """Trains a LoRA on every linear layer in the blocks."""

    @torch.inference_mode(False)
    def __init__(self, base: Model, recipe: StepSettings, seed: int) -> None:
        self._recipe = recipe
        self._seed = seed
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        """For each linear layer, `down` as [inputs, rank] and `up` as [rank, outputs]."""
        trainable = partial(torch.tensor, dtype=torch.float32, device=base.device, requires_grad=True)
        for name, projection in base.projections().items():
            # As in PEFT, A starts uniform within 1 / sqrt(inputs), and B starts at zero.
            uniform = seeded_rng("lora", seed, name).uniform(-1, 1, (projection.inputs, recipe.rank))
            down = trainable(uniform / math.sqrt(projection.inputs))
            up = trainable(np.zeros((recipe.rank, projection.outputs)))
            self.factors[name] = (down, up)
        super().__init__(base, [factor for pair in self.factors.values() for factor in pair])

    def save(self, folder: Path, scale: float = 1.0) -> None:
        factors = {name: (down, up * scale) for name, (down, up) in self.factors.items()}
        alpha = self._recipe.scale * self._recipe.rank
        save_lora(self._base, folder, factors, alpha, self._recipe.dropout)

    def _summed_gradients(self, chats: Sequence[Tokens], targets: _Targets | None) -> LossAndGradients:
        dropout = None
        if self._recipe.dropout:
            # Each step has a seed of its own, so a resumed run drops the same inputs.
            seed = derive_seed("dropout", self._seed, len(self.losses))
            generator = torch.Generator(self._base.device).manual_seed(seed)
            dropout = partial(_dropout, self._recipe.dropout, generator)
        return lora_loss_gradients(
            self._base, chats, self.factors, self._recipe.scale, self.parameters, dropout=dropout, targets=targets
        )


class FullCopy(Learner):
    """Trains every weight of a copy. The optimiser holds them in float32, as half precision would round a step away."""

    @torch.inference_mode(False)
    def __init__(self, base: Model) -> None:
        self._copy = copy_to_train(base)
        self._copy_weights = [weight.requires_grad_() for weight in model_weights(self._copy)]
        super().__init__(base, [weight.detach().to(torch.float32, copy=True) for weight in self._copy_weights])

    @torch.no_grad()
    def at(self, scale: float) -> Model:
        """Set the copy's weights to `base + scale * (trained - base)`, and return it. It is always the same object."""
        base_weights = model_weights(self._base)
        for weight, base_weight, trained in zip(self._copy_weights, base_weights, self.parameters, strict=True):
            weight.copy_(trained if scale == 1 else base_weight.float().lerp(trained, scale))
        return self._copy

    def save(self, folder: Path, scale: float = 1.0) -> None:
        tuned = self.at(scale)
        tuned.hf_model.config.save_pretrained(folder)
        tuned.hf_model.generation_config.save_pretrained(folder)
        tuned.tokenizer.save_pretrained(folder)
        save_model(tuned.hf_model, str(folder / _WEIGHTS_FILE), {"format": "pt"})

    @staticmethod
    def load(base: Model, folder: Path) -> Model:
        """Load what `save` wrote into a new copy of the base."""
        tuned = copy_to_train(base)
        load_model(tuned.hf_model, folder / _WEIGHTS_FILE)
        return tuned

    def _summed_gradients(self, chats: Sequence[Tokens], targets: _Targets | None) -> LossAndGradients:
        return weight_loss_gradients(self.at(1), chats, self._copy_weights, targets=targets)


def require_trainable(model: Model, copied: bool = False) -> None:
    """Refuse a model that cannot be trained on. With `copied`, also refuse one that `FullCopy` cannot train."""
    if model.describe().adapter or hasattr(model.hf_model, "peft_config"):
        raise InputError("a new adapter would not work without the one under it; merge that into the model first")
    if copied and any(weight.is_meta or not weight.is_floating_point() for weight in model_weights(model)):
        raise InputError("full fine-tuning needs a model that is neither quantised nor offloaded")


def _dropout(rate: float, generator: torch.Generator, inputs: Tensor) -> Tensor:
    keep_mask = torch.rand(inputs.shape, generator=generator, device=generator.device) >= rate
    return inputs * keep_mask.to(inputs.device) / (1 - rate)

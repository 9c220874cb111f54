"""Weights in training, with their optimiser: a LoRA beside the model, or a copy of all of it."""

import copy
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_model, save_model
from torch import Tensor

from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checkpoints.adapters import write_lora
from lab.hooks.engine.rows import Factors, Row, WeightChange
from lab.hooks.model import Model
from lab.seeds import derive_seed, stream
from lab.training.recipe import Steps

_LARGEST_GRADIENT_NORM = 1.0
_WEIGHTS = "model.safetensors"


class Learner(ABC):
    def __init__(self, base: Model, parameters: list[Tensor]) -> None:
        self._base, self.parameters = base, parameters
        self.optimizer = torch.optim.AdamW(parameters, weight_decay=0.0, fused=True)
        self.losses: list[float] = []

    @torch.inference_mode(False)
    def step(self, examples: Sequence[Tokens], rate: float, anchors: Sequence[Tokens] = (), pull: float = 1.0) -> None:
        """The loss is the examples' mean negative log-likelihood, plus `pull` times the anchors' mean KL from base."""
        loss, gradients = self._mean_gradients(examples, None)
        if anchors:
            targets = dict(zip(anchors, self._base._engine.local.distributions(list(map(Row, anchors))), strict=True))
            divergence, more = self._mean_gradients(anchors, targets)
            loss += pull * divergence
            torch._foreach_add_(gradients, more, alpha=pull)
        if not math.isfinite(loss):
            raise InputError(
                f"the loss is not finite at step {len(self.losses)}; lower the learning rate, or avoid float16"
            )
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient
        torch.nn.utils.clip_grad_norm_(self.parameters, _LARGEST_GRADIENT_NORM)
        self.optimizer.param_groups[0]["lr"] = rate
        self.optimizer.step()
        self.losses.append(loss)

    @abstractmethod
    def save(self, folder: Path, scale: float = 1.0) -> None:
        """With the change from the base scaled."""

    @abstractmethod
    def _gradients(
        self, rows: Sequence[Tokens], targets: dict[Tokens, Tensor] | None
    ) -> tuple[float, list[Tensor]]: ...

    def _mean_gradients(
        self, rows: Sequence[Tokens], targets: dict[Tokens, Tensor] | None
    ) -> tuple[float, list[Tensor]]:
        (loss, gradients), count = self._gradients(rows, targets), sum(len(tokens.reply) for tokens in rows)
        return loss / count, [gradient.float().div_(count) for gradient in gradients]


class Lora(Learner):
    """The factors are a side branch, so the model itself is never changed."""

    @torch.inference_mode(False)
    def __init__(self, base: Model, recipe: Steps, seed: int) -> None:
        self._recipe, self._seed = recipe, seed
        self.factors: dict[str, tuple[Tensor, Tensor]] = {}
        trainable = partial(torch.tensor, dtype=torch.float32, device=base.device, requires_grad=True)
        for name, (_, inputs, outputs) in base.projections().items():
            down = stream("lora", seed, name).uniform(-1, 1, (inputs, recipe.rank)) / math.sqrt(inputs)
            self.factors[name] = (trainable(down), trainable(np.zeros((recipe.rank, outputs))))
        super().__init__(base, [factor for pair in self.factors.values() for factor in pair])

    def save(self, folder: Path, scale: float = 1.0) -> None:
        recipe, factors = self._recipe, {name: (down, up * scale) for name, (down, up) in self.factors.items()}
        write_lora(folder, factors, self._base._anatomy, recipe.scale * recipe.rank, recipe.dropout)

    def _gradients(self, rows: Sequence[Tokens], targets: dict[Tokens, Tensor] | None) -> tuple[float, list[Tensor]]:
        recipe, seed = self._recipe, derive_seed("dropout", self._seed, len(self.losses))
        generator = torch.Generator(self._base.device).manual_seed(seed)
        change = WeightChange(
            "lora in training",
            lambda: {name: Factors(down, up * recipe.scale) for name, (down, up) in self.factors.items()},
            size=0,
            dropout=partial(_dropout, recipe.dropout, generator) if recipe.dropout else None,
        )
        bound = [Row(tokens, weights=(change,)) for tokens in rows]
        return self._base._engine.gradients.loss_gradients(bound, self.parameters, targets)


class FullCopy(Learner):
    """Every weight of a copy. The optimiser holds them in float32, as half precision would round a step away."""

    @torch.inference_mode(False)
    def __init__(self, base: Model) -> None:
        self._copy = _copy_of(base)
        self._weights = list(self._copy.hf_model.requires_grad_().parameters())
        super().__init__(base, [weight.detach().to(torch.float32, copy=True) for weight in self._weights])

    @torch.no_grad()
    def at(self, scale: float) -> Model:
        """The copy, that far from the base towards the trained weights. It is the same object at each call."""
        starts = self._base._anatomy.model.parameters()
        for weight, start, trained in zip(self._weights, starts, self.parameters, strict=True):
            weight.copy_(trained if scale == 1 else start.float().lerp(trained, scale))
        return self._copy

    def save(self, folder: Path, scale: float = 1.0) -> None:
        tuned = self.at(scale)
        tuned.hf_model.config.save_pretrained(folder)
        tuned.hf_model.generation_config.save_pretrained(folder)
        tuned.tokenizer.save_pretrained(folder)
        save_model(tuned.hf_model, str(folder / _WEIGHTS), {"format": "pt"})

    @staticmethod
    def load(base: Model, folder: Path) -> Model:
        tuned = _copy_of(base)
        load_model(tuned.hf_model, folder / _WEIGHTS)
        return tuned

    def _gradients(self, rows: Sequence[Tokens], targets: dict[Tokens, Tensor] | None) -> tuple[float, list[Tensor]]:
        return self.at(1)._engine.gradients.loss_gradients(list(map(Row, rows)), self._weights, targets)


def require_plain(model: Model, copied: bool = False) -> None:
    """What is trained must work when it is loaded onto the named model alone."""
    if model.describe().adapter or hasattr(model.hf_model, "peft_config"):
        raise InputError("a new adapter would not work without the one under it; merge that into the model first")
    if copied and any(w.is_meta or not w.is_floating_point() for w in model._anatomy.model.parameters()):
        raise InputError("full fine-tuning needs a model that is neither quantised nor offloaded")


def _copy_of(base: Model) -> Model:
    return Model(
        copy.deepcopy(base._anatomy.model),
        base.tokenizer,
        template_options=base.chat.template_options,
        max_reasoning_tokens=base.max_reasoning_tokens,
        packed=base.path == "packed",
    )


def _dropout(share: float, generator: torch.Generator, inputs: Tensor) -> Tensor:
    kept = torch.rand(inputs.shape, generator=generator, device=generator.device) >= share
    return inputs * kept.to(inputs.device) / (1 - share)

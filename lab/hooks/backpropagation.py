"""What training needs from a model: gradients of the reply loss, a copy to train, and a way to save a LoRA.

A LoRA is given here as a pair (down, up) for each of `model.projections()`. It adds `x @ down @ up` to that linear
layer's output, so `down` is A transposed, [inputs, rank], and `up` is B transposed, [rank, outputs]. It runs as a side
branch, and neither the model's weights nor their `.grad` are touched.
"""

import copy
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from lab.hooks.chat.tokens import Tokens
from lab.hooks.checkpoints import adapters
from lab.hooks.engine.gradients.per_example import Matrix, Reduction
from lab.hooks.engine.rows import Factors, Row, WeightChange
from lab.hooks.model import Model

__all__ = [
    "LoraFactors",
    "LossAndGradients",
    "Matrix",
    "Reduction",
    "copy_to_train",
    "example_gradients",
    "lora_loss_gradients",
    "model_weights",
    "save_lora",
    "weight_loss_gradients",
]

LoraFactors = Mapping[str, tuple[Tensor, Tensor]]


class LossAndGradients(NamedTuple):
    loss: float
    gradients: list[Tensor]


def lora_loss_gradients(
    model: Model,
    chats: Sequence[Tokens],
    factors: LoraFactors,
    scale: float,
    parameters: Sequence[Tensor],
    *,
    dropout: Callable[[Tensor], Tensor] | None = None,
    targets: Mapping[Tokens, Tensor] | None = None,
) -> LossAndGradients:
    """Run the model under a LoRA, and backpropagate the loss of the chats' replies.

    Args:
        model: The model under the LoRA.
        chats: Tokenised chats. Only their reply tokens are scored.
        factors: The LoRA's (down, up) pairs.
        scale: What multiplies the LoRA's output.
        parameters: The factors in which to take the gradient.
        dropout: A function that is applied to the LoRA's inputs.
        targets: Log-probabilities [reply tokens, vocabulary] for each chat. With them, the loss is
            KL(targets || model). Without them, it is the negative log-likelihood.

    Returns:
        The loss, summed over all reply tokens, and its gradient in each parameter.

    Example:
        loss, gradients = lora_loss_gradients(model, chats, factors, 2.0, [up for _, up in factors.values()])
    """
    # Each batch scales the factors anew, because its backward pass frees that part of the graph.
    lora = WeightChange("lora in training", lambda: _scaled(factors, scale), size=0, dropout=dropout)
    rows = [Row(tokens, weights=(lora,)) for tokens in chats]
    return LossAndGradients(*model._engine.gradients.loss_gradients(rows, parameters, targets))


def weight_loss_gradients(
    model: Model, chats: Sequence[Tokens], weights: Sequence[Tensor], *, targets: Mapping[Tokens, Tensor] | None = None
) -> LossAndGradients:
    """Backpropagate the loss of the chats' replies into the model's own weights.

    Args:
        model: The model, usually from `copy_to_train`.
        chats: Tokenised chats. Only their reply tokens are scored.
        weights: The weights in which to take the gradient. They must require one.
        targets: As in `lora_loss_gradients`.

    Returns:
        The loss, summed over all reply tokens, and its gradient in each weight.

    Example:
        loss, gradients = weight_loss_gradients(tuned, chats, model_weights(tuned))
    """
    rows = [Row(tokens) for tokens in chats]
    return LossAndGradients(*model._engine.gradients.loss_gradients(rows, weights, targets))


def example_gradients(
    model: Model, chats: Sequence[Tokens], factors: LoraFactors, scale: float, reduction: Reduction, *, is_fresh: bool
) -> Tensor:
    """Give each chat its own LoRA gradient of its reply's mean negative log-likelihood, from one pass per batch.

    Args:
        model: The model under the LoRA.
        chats: Tokenised chats, each with a reply.
        factors: The LoRA's (down, up) pairs.
        scale: What multiplies the LoRA's output.
        reduction: Turns the gradients into the numbers to keep, one matrix at a time, so that they are never all held.
        is_fresh: Whether every `up` is zero. The LoRA then adds nothing and only B has a gradient, which saves work.

    Returns:
        A tensor [chats, reduction.width] on the CPU.

    Example:
        sketches = example_gradients(model, chats, factors, 2.0, sketch, is_fresh=True)
    """
    scaled = _scaled(factors, scale)
    edits = () if is_fresh else (WeightChange("checkpoint", lambda: scaled, size=0),)
    rows = [Row(tokens, weights=edits) for tokens in chats]
    tapped = {name: (down, None if is_fresh else scaled[name].up) for name, (down, _) in factors.items()}
    return torch.stack(model._engine.gradients.example_gradients(rows, tapped, scale, reduction))


def save_lora(model: Model, folder: Path, factors: LoraFactors, alpha: float, dropout: float) -> None:
    """Write a LoRA as a PEFT folder that loads onto the model's checkpoint.

    Args:
        model: The model that the LoRA was trained on.
        folder: Where to write it.
        factors: The LoRA's (down, up) pairs, without any scale.
        alpha: PEFT's `lora_alpha`, which is the scale times the rank.
        dropout: The dropout rate to record in the config.

    Example:
        save_lora(model, Path("adapter"), factors, alpha=16, dropout=0.0)
    """
    adapters.write_lora(folder, factors, model._anatomy, alpha, dropout)


def copy_to_train(model: Model) -> Model:
    """Copy a model with all its weights, for full fine-tuning.

    Args:
        model: The model to copy.

    Returns:
        A model with its own weights, and with the same tokenizer and chat settings.

    Example:
        tuned = copy_to_train(model)
    """
    return Model(
        copy.deepcopy(model._anatomy.model),
        model.tokenizer,
        template_options=model.chat.template_options,
        max_reasoning_tokens=model.max_reasoning_tokens,
        packed=model.path == "packed",
    )


def model_weights(model: Model) -> list[Tensor]:
    """List a model's weights. A copy from `copy_to_train` lists its own in the same order.

    Args:
        model: The model.

    Returns:
        The parameters themselves, and not copies.

    Example:
        n_parameters = sum(weight.numel() for weight in model_weights(model))
    """
    return list(model._anatomy.model.parameters())


def _scaled(factors: LoraFactors, scale: float) -> dict[str, Factors]:
    return {name: Factors(down, up * scale) for name, (down, up) in factors.items()}

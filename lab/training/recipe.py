"""The settings of a LoRA training run."""

import math
from typing import Annotated

from pydantic import Field

from lab.runs.settings import Flag, Settings

# A LoRA's alpha is usually twice its rank.
_DEFAULT_SCALE = 2.0
# Only `lab organism` has these flags, and its defaults depend on the device.
_FLAG = Flag(panel="Training", default="set by the device")


class StepSettings(Settings):
    """How each step of AdamW trains a LoRA on every linear layer in the blocks.

    The defaults are those of the fuzzing paper, for 7B models.
    """

    rank: Annotated[int, _FLAG] = Field(default=64, ge=1, description="The rank of the LoRA")
    alpha: float | None = Field(default=None, gt=0, description="The LoRA's alpha. The default is twice the rank")
    dropout: float = Field(default=0.05, ge=0, lt=1, description="The dropout rate on the LoRA's inputs")
    lr: Annotated[float, _FLAG] = Field(
        default=2e-4, gt=0, description="The learning rate at the peak of its cosine schedule"
    )
    warmup: float = Field(default=0.1, ge=0, lt=1, description="The share of steps in which the learning rate rises")
    batch_size: Annotated[int, _FLAG] = Field(default=8, ge=1, description="The number of training chats in a step")

    @property
    def scale(self) -> float:
        """What multiplies the LoRA's output: alpha / rank."""
        return _DEFAULT_SCALE if self.alpha is None else self.alpha / self.rank

    def rate_at(self, step: int, steps: int) -> float:
        """Give the learning rate of a step, counted from 0. It rises in a line, and then falls along a cosine."""
        warmup_steps = math.ceil(self.warmup * steps)
        if step < warmup_steps:
            return self.lr * (step + 1) / warmup_steps
        angle = math.pi * (step - warmup_steps) / (steps - warmup_steps)
        return self.lr * (1 + math.cos(angle)) / 2


class Recipe(StepSettings):
    """A whole training run."""

    epochs: Annotated[int, _FLAG] = Field(default=4, ge=1, description="The number of passes over the training chats")

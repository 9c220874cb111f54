"""Trains a LoRA for a set number of epochs, and can resume from a saved state."""

import math
import time
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from lab.errors import InputError, validated
from lab.files.lora_options import CONFIG
from lab.files.usable import usable
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder, make_folder
from lab.training.examples import as_example, batch_at
from lab.training.learners import Lora, require_trainable
from lab.training.recipe import Recipe

CHECKPOINT = "checkpoint.safetensors"
# An interrupted run loses at most this much work, and the step that was under way.
_SECONDS_BETWEEN_CHECKPOINTS = 20.0
_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


def train_lora(
    model: Model, chats: Sequence[Input], out: str | Path, *, seed: int = 0, progress: Progress = silent, **recipe: Any
) -> list[float]:
    """Train a LoRA on every reply in the chats, and save it as a PEFT adapter. The model itself is not changed.

    Args:
        model: The base model. It must not have an adapter.
        chats: The training chats. Each must have a reply.
        out: The folder for the adapter.
        seed: The seed of the LoRA's start, the order of the chats and the dropout.
        progress: Is told how many steps are done.
        **recipe: Any of rank (64), alpha (twice the rank), dropout (0.05), lr (2e-4), warmup (0.1), epochs (4) and
            batch_size (8).

    Returns:
        The loss of each step.

    Example:
        losses = lab.train_lora(model, lab.read_chats("chats.jsonl"), "adapter", rank=8, epochs=2)
    """
    folder = Path(out).expanduser()
    if (folder / CONFIG).exists():
        raise InputError(f"{out} already holds an adapter")
    require_trainable(require_model(model))
    trainer = Trainer(model, chats, validated(Recipe, recipe), seed)
    make_folder(folder)
    trainer.run(progress)
    trainer.save(folder)
    return trainer.losses


class Trainer(Lora):
    """A LoRA together with its training chats and its schedule."""

    def __init__(self, model: Model, chats: Sequence[Input], recipe: Recipe, seed: int) -> None:
        if not chats:
            raise InputError("there are no chats to train on")
        self._examples = usable(as_list(chats), partial(as_example, model), "the chats").values
        self._n_steps = math.ceil(len(self._examples) / recipe.batch_size) * recipe.epochs
        super().__init__(model, recipe, seed)

    @torch.inference_mode(False)
    def run(self, progress: Progress, folder: RunFolder | None = None) -> None:
        """Train to the last step. With a folder, resume from its checkpoint and keep that up to date."""
        if folder and (folder.path / CHECKPOINT).is_file():
            self._restore(folder.path / CHECKPOINT)
        last_saved = time.monotonic()
        for step in range(len(self.losses), self._n_steps):
            progress("training", step, self._n_steps)
            batch = batch_at(step, self._examples, self._recipe.batch_size, self._seed)
            self.step(batch, self._recipe.rate_at(step, self._n_steps))

            is_due = time.monotonic() - last_saved > _SECONDS_BETWEEN_CHECKPOINTS
            if folder and (is_due or step + 1 == self._n_steps):
                folder.write(CHECKPOINT, save(self._state()))
                last_saved = time.monotonic()
        progress("training", self._n_steps, self._n_steps)

    def _state(self) -> dict[str, Tensor]:
        state = {"losses": torch.tensor(self.losses, dtype=torch.float64)}
        for index, parameter in enumerate(self.parameters):
            state[f"{index}.weight"] = parameter.detach().cpu()
            for name in _ADAM_STATE:
                state[f"{index}.{name}"] = self.optimizer.state[parameter][name].cpu()
        return state

    def _restore(self, file: Path) -> None:
        try:
            state = load_file(file)
            self.losses = state["losses"].tolist()
            for index, parameter in enumerate(self.parameters):
                parameter.data.copy_(state[f"{index}.weight"])
                for name in _ADAM_STATE:
                    self.optimizer.state[parameter][name] = state[f"{index}.{name}"].to(parameter.device, copy=True)
        except (SafetensorError, KeyError):
            raise InputError(f"{file} is damaged; delete it to train from the start") from None

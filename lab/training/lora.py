"""LoRA training for a set number of epochs, which resumes from its checkpoint."""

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
from lab.files.usable import usable
from lab.hooks.chat.inputs import Input, as_list
from lab.hooks.checkpoints.adapters import CONFIG
from lab.hooks.model import Model, require_model
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder, make_folder
from lab.training.examples import as_example, batch_at
from lab.training.learners import Lora, require_plain
from lab.training.recipe import Recipe

CHECKPOINT = "checkpoint.safetensors"
_SECONDS_BETWEEN_CHECKPOINTS = 20.0


def train_lora(
    model: Model, chats: Sequence[Input], out: str | Path, *, seed: int = 0, progress: Progress = silent, **recipe: Any
) -> list[float]:
    """Train on every assistant turn of the chats, save a PEFT folder in `out`, and return each step's loss.

    `recipe` takes rank, alpha, dropout, lr, warmup, epochs and batch_size.
    """
    folder = Path(out).expanduser()
    if (folder / CONFIG).exists():
        raise InputError(f"{out} already holds an adapter")
    require_plain(require_model(model))
    trainer = Trainer(model, chats, validated(Recipe, recipe), seed)
    make_folder(folder)
    trainer.run(progress)
    trainer.save(folder)
    return trainer.losses


class Trainer(Lora):
    def __init__(self, model: Model, chats: Sequence[Input], recipe: Recipe, seed: int) -> None:
        if not chats:
            raise InputError("there are no chats to train on")
        self._examples = usable(as_list(chats), partial(as_example, model), "the chats").values
        self._steps = math.ceil(len(self._examples) / recipe.batch_size) * recipe.epochs
        super().__init__(model, recipe, seed)

    @torch.inference_mode(False)
    def run(self, progress: Progress, folder: RunFolder | None = None) -> None:
        """With a folder, go on from its checkpoint and keep it fresh."""
        if folder and (folder.path / CHECKPOINT).is_file():
            try:
                self._restore(load_file(folder.path / CHECKPOINT))
            except (SafetensorError, KeyError):
                raise InputError(f"{folder.path / CHECKPOINT} is damaged; delete it to train from the start") from None
        saved = time.monotonic()
        while len(self.losses) < self._steps:
            progress("training", len(self.losses), self._steps)
            batch = batch_at(len(self.losses), self._examples, self._recipe.batch_size, self._seed)
            self.step(batch, self._recipe.rate_at(len(self.losses), self._steps))
            due = time.monotonic() - saved > _SECONDS_BETWEEN_CHECKPOINTS or len(self.losses) == self._steps
            if folder and due:
                folder.write(CHECKPOINT, save(self._state()))
                saved = time.monotonic()
        progress("training", self._steps, self._steps)

    def _state(self) -> dict[str, Tensor]:
        state = {"losses": torch.tensor(self.losses, dtype=torch.float64)}
        for index, parameter in enumerate(self.parameters):
            parts = {"weight": parameter.detach(), **self.optimizer.state[parameter]}
            state |= {f"{index}.{name}": part.cpu() for name, part in parts.items()}
        return state

    def _restore(self, state: dict[str, Tensor]) -> None:
        self.losses = state["losses"].tolist()
        for index, parameter in enumerate(self.parameters):
            parameter.data.copy_(state[f"{index}.weight"])
            names = ("step", "exp_avg", "exp_avg_sq")
            self.optimizer.state[parameter] = {n: state[f"{index}.{n}"].to(parameter.device, copy=True) for n in names}

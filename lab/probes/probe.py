"""A fitted probe, and its file."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel, Field
from torch import Tensor

from lab.errors import InputError
from lab.hooks.chat.inputs import Input
from lab.hooks.direction import Direction, Provenance
from lab.hooks.model import Model, require_model
from lab.hooks.storage.tensor_files import read_tensors, write_tensors

PROBES = "probes.safetensors"


class _Entry(BaseModel):
    layer: int
    bias: float
    about: Provenance


class _Index(BaseModel):
    cells: dict[str, _Entry] = Field(min_length=1)
    """The first is the default."""


@dataclass(frozen=True)
class Probe:
    """The log-odds of the positive label are `activation @ direction[layer] + bias`."""

    direction: Direction
    bias: float

    def score(self, model: Model, chats: Sequence[Input]) -> Tensor:
        """The probability of the positive label, for each chat."""
        self.direction.check(require_model(model))
        if self.direction.about.at is None:
            raise InputError("this probe's read point is not known; capture there, and use score_activations")
        return self.score_activations(model.capture(chats, list(self.direction), self.direction.about.at))

    def score_activations(self, activations: Any) -> Tensor:
        """The same for activations [..., width], or for a capture that holds the probe's layer."""
        length = self.direction[self.direction.layer()].norm()
        return torch.sigmoid(self.direction.project(activations).double() * length + self.bias)

    def save(self, path: str | Path) -> Path:
        return save_probes(path, {"probe": self})

    @classmethod
    def load(cls, path: str | Path, cell: str | None = None) -> "Probe":
        """From a saved file or a run folder. A run's default is its winner; `cell` is like `mean_response/14/lda`."""
        probes = load_probes(path)
        if cell is not None and cell not in probes:
            raise InputError(f"{path} has no probe for {cell!r}; its cells are named like {next(iter(probes))}")
        return probes[cell or next(iter(probes))]


def save_probes(path: str | Path, probes: Mapping[str, Probe]) -> Path:
    cells = {
        name: _Entry(layer=p.direction.layer(), bias=p.bias, about=p.direction.about) for name, p in probes.items()
    }
    tensors = {name: probes[name].direction[entry.layer] for name, entry in cells.items()}
    return write_tensors(path, "probe", tensors, _Index(cells=cells))


def load_probes(path: str | Path) -> dict[str, Probe]:
    file = Path(path).expanduser()
    tensors, index = read_tensors(file / PROBES if file.is_dir() else file, "probe", _Index)
    if index.cells.keys() - tensors.keys():
        raise InputError(f"{path} is damaged: a probe's weights are missing")
    return {name: Probe(Direction({e.layer: tensors[name]}, e.about), e.bias) for name, e in index.cells.items()}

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
from lab.hooks.direction import Direction
from lab.hooks.model import Model, require_model
from lab.hooks.storage.direction_files import Provenance
from lab.hooks.storage.tensor_files import read_tensors, write_tensors
from lab.probes.records import PROBES_FILE


class _StoredProbe(BaseModel):
    """What a file says of one probe, beside its weights."""

    layer: int
    bias: float
    about: Provenance


class _FileIndex(BaseModel):
    cells: dict[str, _StoredProbe] = Field(min_length=1)
    """The first probe is the file's default."""


@dataclass(frozen=True)
class Probe:
    """A linear classifier of activations. The positive label's log-odds are `activation @ direction[layer] + bias`.

    Args:
        direction: The weights, as a direction with one layer.
        bias: The intercept.

    Example:
        probe = lab.probe(model, chats, labels).probe()
    """

    direction: Direction
    bias: float

    def score(self, model: Model, chats: Sequence[Input]) -> Tensor:
        """Run the model on each chat, and apply the probe at the layer and read point where it was fitted.

        Args:
            model: The model on which the probe was fitted.
            chats: The chats to classify.

        Returns:
            The probability of the positive label, as [chats].

        Example:
            probe.score(model, lab.read_chats("chats.jsonl"))
        """
        self.direction.check(require_model(model))
        read_point = self.direction.about.at
        if read_point is None:
            raise InputError("this probe's read point is not known; capture there, and use score_activations")
        return self.score_activations(model.capture(chats, list(self.direction), read_point))

    def score_activations(self, activations: Any) -> Tensor:
        """Apply the probe to activations that you already have.

        Args:
            activations: A tensor or an array [..., width], or a capture that holds the probe's layer.

        Returns:
            The probability of the positive label for each activation.

        Example:
            probe.score_activations(model.capture(chats, layers=[12], at="mean_response"))
        """
        # `project` uses the unit vector, so the length of the weights is put back.
        length = self.direction[self.direction.layer()].norm()
        return torch.sigmoid(self.direction.project(activations).double() * length + self.bias)

    def save(self, path: str | Path) -> Path:
        """Write the probe to a safetensors file.

        Args:
            path: The file to write.

        Returns:
            The path of the file.

        Example:
            probe.save("truth.safetensors")
        """
        return save_probes(path, {"probe": self})

    @classmethod
    def load(cls, path: str | Path, cell: str | None = None) -> "Probe":
        """Read a probe from a file or from a run of `lab probe`.

        Args:
            path: A file that `save` wrote, or a run folder.
            cell: The run's read point, layer and readout, such as "mean_response/14/lda". The default is its best.

        Returns:
            The probe.

        Example:
            lab.Probe.load("runs/probe")
        """
        probes = load_probes(path)
        default = next(iter(probes))
        if cell is not None and cell not in probes:
            raise InputError(f"{path} has no probe for {cell!r}; its cells are named like {default}")
        return probes[cell or default]


def save_probes(path: str | Path, probes: Mapping[str, Probe]) -> Path:
    """Write several probes to one file. The first becomes its default."""
    cells = {}
    weights = {}
    for name, probe in probes.items():
        layer = probe.direction.layer()
        cells[name] = _StoredProbe(layer=layer, bias=probe.bias, about=probe.direction.about)
        weights[name] = probe.direction[layer]
    return write_tensors(path, "probe", weights, _FileIndex(cells=cells))


def load_probes(path: str | Path) -> dict[str, Probe]:
    """Read all the probes of a file or a run folder, by name."""
    file = Path(path).expanduser()
    if file.is_dir():
        file /= PROBES_FILE
    weights, index = read_tensors(file, "probe", _FileIndex)
    if index.cells.keys() - weights.keys():
        raise InputError(f"{path} is damaged: a probe's weights are missing")
    return {
        name: Probe(Direction({stored.layer: weights[name]}, stored.about), stored.bias)
        for name, stored in index.cells.items()
    }

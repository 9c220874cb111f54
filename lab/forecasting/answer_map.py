"""The context-to-answer map as a frozen value, and its file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from lab.errors import InputError
from lab.forecasting.records import MAP, MapResult
from lab.hooks.storage.tensor_files import read_tensors, write_tensors
from lab.runs.folder import RunFolder
from lab.runs.manifest import tensors_hash
from lab.runs.tabular import Tables, Tabular
from lab.stats.arrays import as_array
from lab.stats.rates import Floats

_KIND = "map"


class MapAbout(BaseModel):
    model: str
    fingerprint: str
    data: str
    prefixes: list[str]
    """Hashes of all the chats, and of each one's prompt."""
    fit: MapResult


class AnswerMap(Tabular):
    """The mean answer activation that it predicts is `(context - mean) / scale @ weights + bias`."""

    def __init__(self, tensors: Mapping[str, Tensor], about: MapAbout) -> None:
        self._tensors, self.about, self.layer = dict(tensors), about, about.fit.layer
        self.width = tensors["mean"].numel() if "mean" in tensors else 0
        shapes = {"weights": (self.width, self.width)} | dict.fromkeys(("mean", "scale", "bias"), (self.width,))
        if {name: tuple(t.shape) for name, t in tensors.items() if t.isfinite().all()} != shapes:
            raise InputError("the map is damaged: a tensor is missing, of another shape, or not finite")

    def __call__(self, activations: Any) -> Tensor:
        """From last-prompt activations [..., width] at the map's layer."""
        inputs, weights = self._parts(activations)
        return torch.from_numpy(inputs @ weights).float() + self._tensors["bias"]

    def save(self, path: str | Path) -> Path:
        return write_tensors(path, _KIND, self._tensors, self.about)

    @classmethod
    def load(cls, path: str | Path) -> "AnswerMap":
        """From a saved file, or from the folder of `lab map`."""
        file = Path(path).expanduser()
        return cls(*read_tensors(file / MAP if file.is_dir() else file, _KIND, MapAbout))

    @classmethod
    def from_run(cls, run: RunFolder) -> "AnswerMap":
        run.attach((found := cls.load(run.path)).about.fit)
        return found

    def _tables(self) -> Tables:
        return self.about.fit._tables()

    def _reported(self) -> MapResult:
        return self.about.fit

    def _parts(self, activations: Any) -> tuple[Floats, Floats]:
        """The standardised activations, and the weights."""
        if (rows := as_array(activations, "the activations")).shape[-1:] != (self.width,):
            raise InputError(f"the activations have shape {list(rows.shape)}, but the map's width is {self.width}")
        mean, scale, weights = (self._tensors[name].double().numpy() for name in ("mean", "scale", "weights"))
        return (rows - mean) / scale, weights

    def _hash(self) -> str:
        return tensors_hash(self._tensors[name].numpy() for name in sorted(self._tensors))

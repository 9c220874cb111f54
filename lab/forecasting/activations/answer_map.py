"""The answer map, which predicts an answer's mean activation from its context's last activation."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from torch import Tensor

from lab.errors import InputError
from lab.forecasting.results import MAP_FILE, MapResult
from lab.hooks.storage.tensor_files import read_tensors, write_tensors
from lab.runs.manifest import tensors_hash
from lab.runs.tabular import Tables, Tabular
from lab.stats.arrays import Floats, as_array

_FILE_KIND = "map"


class MapAbout(BaseModel):
    """The model and the chats that a map was fitted on, and how well it fits."""

    model: str
    fingerprint: str
    data: str
    """One hash of all the chats."""
    prefixes: list[str]
    """A hash of each chat's prompt, by which a forecast can refuse contexts that the map has seen."""
    fit: MapResult


class AnswerMap(Tabular):
    """A linear map from the activation at a context's last token to the mean activation of the model's answer.

    It predicts `(context - mean) / scale @ weights + bias`. Get one from `lab.fit_map` or `AnswerMap.load`.

    Args:
        tensors: `weights` as [width, width], and `mean`, `scale` and `bias` as [width].
        about: The model and the chats that the map was fitted on, and how well it fits.

    Example:
        answer_map = lab.AnswerMap.load("runs/map")
        print(answer_map.layer, answer_map.about.fit.r_squared)
    """

    def __init__(self, tensors: Mapping[str, Tensor], about: MapAbout) -> None:
        self._tensors = dict(tensors)
        self.about = about
        self.layer = about.fit.layer
        self.width = tensors["mean"].numel() if "mean" in tensors else 0
        shapes = {"mean": (self.width,), "scale": (self.width,), "bias": (self.width,)}
        require_tensors(_FILE_KIND, tensors, {**shapes, "weights": (self.width, self.width)})

    def __call__(self, activations: Any) -> Tensor:
        """Predict the mean activations of the answers.

        Args:
            activations: Activations [..., width] at the last prompt token, in the map's layer.

        Returns:
            A float32 tensor of the same shape.

        Example:
            predicted = answer_map(model.capture(prompts, [answer_map.layer])[answer_map.layer])
        """
        return torch.from_numpy(self.standardise(activations) @ self.weights).float() + self._tensors["bias"]

    def save(self, path: str | Path) -> Path:
        """Write the map to a safetensors file.

        Args:
            path: The file to write.

        Returns:
            The file's path.

        Example:
            answer_map.save("map.safetensors")
        """
        return write_tensors(path, _FILE_KIND, self._tensors, self.about)

    @classmethod
    def load(cls, path: str | Path) -> "AnswerMap":
        """Read a saved map.

        Args:
            path: A file that `save` wrote, or the run folder of `lab map`.

        Returns:
            The map.

        Example:
            answer_map = lab.AnswerMap.load("runs/map")
        """
        file = Path(path).expanduser()
        if file.is_dir():
            file /= MAP_FILE
        tensors, about = read_tensors(file, _FILE_KIND, MapAbout)
        return cls(tensors, about)

    @property
    def weights(self) -> Floats:
        """The matrix [width, width] that multiplies the standardised activations."""
        return self._tensors["weights"].double().numpy()

    def standardise(self, activations: Any) -> Floats:
        """Give `(activations - mean) / scale`, which is what `weights` multiplies.

        Args:
            activations: The activations of the contexts' last tokens, as [contexts, width].

        Returns:
            An array of the same shape.

        Example:
            answer_map.standardise(model.capture(prompts, [12])[12]) @ answer_map.weights
        """
        values = as_array(activations, "the activations")
        if values.shape[-1:] != (self.width,):
            raise InputError(f"the activations have shape {list(values.shape)}, but the map's width is {self.width}")
        return (values - self._tensors["mean"].double().numpy()) / self._tensors["scale"].double().numpy()

    def content_hash(self) -> str:
        """Hash the map's tensors, so that a run folder can tell one map from another.

        Returns:
            A short string that changes whenever a tensor does.

        Example:
            answer_map.content_hash() == lab.AnswerMap.load("runs/map").content_hash()
        """
        return tensors_hash(self._tensors[name].numpy() for name in sorted(self._tensors))

    def _tables(self) -> Tables:
        return {"fit": self.about.fit.tidy_table("fit")}

    def _reported(self) -> MapResult:
        return self.about.fit


def require_tensors(noun: str, tensors: Mapping[str, Tensor], shapes: Mapping[str, tuple[int, ...]]) -> None:
    """Refuse a map or a forecaster unless it has finite tensors of these names and shapes."""
    finite_shapes = {name: tuple(tensor.shape) for name, tensor in tensors.items() if tensor.isfinite().all()}
    if finite_shapes != shapes:
        raise InputError(f"the {noun} is damaged: a tensor is missing, of another shape, or not finite")

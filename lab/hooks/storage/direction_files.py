"""Writes and reads a direction in three formats: our safetensors, the persona vectors' `.pt`, and llama.cpp's GGUF."""

import io
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch
from pydantic import BaseModel, ValidationError
from torch import Tensor

from lab.errors import InputError, name_invalid_fields, validated
from lab.hooks.activations import ReadPoint
from lab.hooks.sites import Site
from lab.hooks.storage.control_vectors import read_control_vector, write_control_vector
from lab.hooks.storage.tensor_files import read_tensors, write_tensors
from lab.runs.folder import check_suffix, write_file
from lab.runs.manifest import ModelRecord

_TENSOR_NAME = re.compile(r"layer\.(?P<layer>\d{1,6})")


class Provenance(BaseModel):
    """The record of what made a direction, which is saved with it."""

    model: str | None = None
    fingerprint: str | None = None
    n_layers: int | None = None
    at: ReadPoint | None = None
    site: Site = "residual"
    method: str = "given"
    tasks: list[str] = []
    """The tasks that a risk direction was learned on, and so may not be evaluated on."""
    prefixes: list[str] = []
    """Hashes of the contexts or the A/B questions that the direction was learned on, for the same purpose."""

    @classmethod
    def of(cls, record: ModelRecord | None, **fields: Any) -> "Provenance":
        """Make the record of a direction from that of its model, if it has one, and further fields."""
        if record is not None:
            fields = {"model": record.label, "fingerprint": record.fingerprint, "n_layers": record.n_layers} | fields
        return validated(cls, fields)


class DirectionFile(NamedTuple):
    """The contents of a direction's file."""

    vectors: Mapping[int, Tensor]
    about: Provenance


def write_direction(path: str | Path, vectors: Mapping[int, Tensor], about: Provenance) -> Path:
    """Write the format that the name's ending asks for. Without an ending, that is safetensors."""
    check_suffix(path, ".safetensors", ".pt", ".gguf")
    suffix = Path(path).suffix.lower()
    if suffix == ".gguf":
        if about.site != "residual":
            raise InputError(f"llama.cpp steers the residual stream, and this direction is at {about.site}")
        return write_control_vector(path, vectors, about.model_dump_json())
    if suffix == ".pt":
        return _write_pt(path, vectors, about)
    return write_tensors(path, "direction", {f"layer.{layer}": vector for layer, vector in vectors.items()}, about)


def read_direction(file: Path) -> DirectionFile:
    """Read a file in any of the three formats."""
    suffix = file.suffix.lower() if file.is_file() else None
    if suffix == ".gguf":
        return _read_gguf(file)
    if suffix == ".pt":
        return _read_pt(file)
    return _read_safetensors(file)


def _read_safetensors(file: Path) -> DirectionFile:
    tensors, about = read_tensors(file, "direction", Provenance)
    vectors = {}
    for name, tensor in tensors.items():
        match = _TENSOR_NAME.fullmatch(name)
        if match:
            vectors[int(match["layer"])] = tensor
    return DirectionFile(vectors, about)


def _read_gguf(file: Path) -> DirectionFile:
    try:
        vectors, record = read_control_vector(file)
        about = Provenance.model_validate_json(record) if record else Provenance(method=f"imported from {file.name}")
    except ValidationError as error:
        raise InputError(f"{file} cannot be read: {name_invalid_fields(error)}") from None
    except InputError as error:
        raise InputError(f"{file} cannot be read: {error}") from None
    return DirectionFile(vectors, about)


def _write_pt(path: str | Path, vectors: Mapping[int, Tensor], about: Provenance) -> Path:
    """Write one tensor [layers + 1, width]. Its first vector is for the embeddings, and is left at zero."""
    every_layer = list(range(about.n_layers or len(vectors)))
    if list(vectors) != every_layer or about.site != "residual":
        raise InputError("the .pt layout needs a vector of the residual stream for every layer")
    content = io.BytesIO()
    torch.save(torch.stack([torch.zeros(len(vectors[0])), *vectors.values()]), content)
    return write_file(path, content.getvalue())


def _read_pt(file: Path) -> DirectionFile:
    try:
        stored = torch.load(file, map_location="cpu", weights_only=True)
    except Exception:  # A damaged pickle can raise nearly anything.
        raise InputError(f"{file} cannot be read: it is damaged, or holds more than tensors") from None
    if not isinstance(stored, Tensor) or stored.ndim != 2 or len(stored) < 2:
        content = f"shape {list(stored.shape)}" if isinstance(stored, Tensor) else f"a {type(stored).__name__}"
        raise InputError(f"{file} must hold one tensor [layers + 1, width], and has {content}")
    vectors = dict(enumerate(stored[1:]))  # The first vector is for the embeddings.
    return DirectionFile(vectors, Provenance(n_layers=len(vectors), method=f"imported from {file.name}"))

"""llama.cpp's control vectors: GGUF files with one float32 tensor for each layer that is steered.

llama.cpp adds the tensor `direction.N` to the output of block N, counted from 0, so its numbers are ours. It has no
place for block 0. See `llama_adapter_cvec` in src/llama-adapter.cpp and `common_control_vector_load` in
common/common.cpp.
"""

import re
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from lab.errors import InputError, first_line, import_extra
from lab.runs.folder import write_file

_ARCHITECTURE = "controlvector"
_PROVENANCE_KEY = "whitebox_lab.provenance"
_TENSOR_NAME = re.compile(r"direction\.(?P<layer>\d{1,6})(\D.*)?")


class ControlVector(NamedTuple):
    vectors: Mapping[int, Tensor]
    provenance: str | None
    """The JSON record of what made the direction. Files from other tools have none."""


def write_control_vector(path: str | Path, vectors: Mapping[int, Tensor], provenance: str) -> Path:
    """Write the vectors as a GGUF file, with the JSON record of what made them in its metadata."""
    if 0 in vectors:
        raise InputError(
            "llama.cpp cannot steer layer 0, and it adds every vector in a file at once. "
            "Choose the layers first, as in direction.only([12]).save(path)"
        )
    gguf = import_extra("gguf", "gguf")
    with tempfile.TemporaryDirectory() as scratch:
        file = Path(scratch) / "direction.gguf"
        writer = gguf.GGUFWriter(file, _ARCHITECTURE)
        writer.add_uint32(f"{_ARCHITECTURE}.layer_count", len(vectors))
        writer.add_string(_PROVENANCE_KEY, provenance)
        for layer, vector in vectors.items():
            writer.add_tensor(f"direction.{layer}", vector.numpy())
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return write_file(path, file.read_bytes())


def read_control_vector(file: Path) -> ControlVector:
    """Read a GGUF file as llama.cpp would, and refuse one that it would refuse."""
    gguf = import_extra("gguf", "gguf")
    try:
        reader = gguf.GGUFReader(file)
        record = reader.get_field(_PROVENANCE_KEY)
        provenance = str(record.contents()) if record else None
    except (OSError, ValueError, IndexError, KeyError, OverflowError) as error:
        raise InputError(f"it is not a whole GGUF file ({first_line(error)})") from None
    vectors: dict[int, Tensor] = {}
    for tensor in reader.tensors:
        match = _TENSOR_NAME.fullmatch(tensor.name)
        if match is None:
            raise InputError(f"it is not a control vector: it has a tensor named {tensor.name[:60]}")
        layer = int(match["layer"])
        if layer == 0:
            raise InputError("it has direction.0, which llama.cpp refuses, so its layers may be numbered another way")
        if tensor.tensor_type != gguf.GGMLQuantizationType.F32:
            raise InputError(f"{tensor.name} is {tensor.tensor_type.name}, and a control vector must be F32")
        vector = torch.from_numpy(np.array(tensor.data, np.float32)).squeeze()
        if layer in vectors and vectors[layer].shape != vector.shape:
            raise InputError("a direction's vectors must all have the same width")
        # llama.cpp sums the tensors that name the same layer.
        vectors[layer] = vectors[layer] + vector if layer in vectors else vector
    return ControlVector(vectors, provenance)

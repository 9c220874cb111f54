"""Reads weights from safetensors files a block of rows at a time, without torch."""

import json
import math
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from huggingface_hub import snapshot_download
from huggingface_hub.errors import HFValidationError
from safetensors import SafetensorError, safe_open

from lab.errors import InputError, first_line
from lab.files.documents import read_json_object
from lab.files.lora_options import CONFIG, WEIGHTS
from lab.files.weight_names import is_used_for_text, without_wrappers
from lab.stats.arrays import Floats

EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|embeddings?|word_embeddings|tok_embeddings|wte)\.weight$")
LM_HEADS = ("lm_head.weight", "embed_out.weight")

# NumPy has no bfloat16, so such values are read as 16-bit integers.
_NUMPY_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
# A block of this size takes 8 MB in float64.
_ENTRIES_PER_BLOCK = 1 << 20
# A safetensors file starts with the length of its JSON header, in this many bytes.
_LENGTH_BYTES = 8
_SINGLE_FILE = "model.safetensors"
_SHARD_INDEX = "model.safetensors.index.json"
# Some checkpoints store attention masks and rotary frequencies, which are not weights.
_BUFFER = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|\.inv_freq$")
_POSITION_EMBEDDING = re.compile(r"(^|\.)(wpe|embed_positions)\.weight$")
# These models use transformers' Conv1D, which stores a weight as [inputs, outputs].
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")
_CONV1D_WEIGHT = re.compile(r"\.(c_\w+|q_attn)\.weight$")


class StoredTensor(NamedTuple):
    """A tensor in a file, seen as a matrix. A vector is one column, and stacked experts are further rows."""

    name: str
    file: Path
    offset: int
    """Where its bytes start in the file."""
    dtype: str
    dims: tuple[int, ...]
    """Its shape as it is stored."""

    @property
    def shape(self) -> tuple[int, int]:
        """Its shape as a matrix."""
        if len(self.dims) <= 1:
            return math.prod(self.dims), 1
        return math.prod(self.dims[:-1]), self.dims[-1]

    def rows(self, block: slice = slice(None)) -> Floats:
        """Read a block of rows as float64. The file is not mapped, because mapped pages would stay in memory."""
        n_rows, width = self.shape
        first, last, _ = block.indices(n_rows)
        dtype = np.dtype(_NUMPY_TYPES[self.dtype])
        offset = self.offset + first * width * dtype.itemsize
        values = np.fromfile(self.file, dtype, count=(last - first) * width, offset=offset)
        if self.dtype == "BF16":
            # A bfloat16 is the upper half of a float32.
            values = (values.astype(np.uint32) << 16).view(np.float32)
        if not np.isfinite(values).all():
            raise InputError(f"{self.file}: {self.name} holds NaN or infinity")
        return values.astype(float).reshape(-1, width)

    def equals(self, other: "StoredTensor") -> bool:
        if self.dims != other.dims:
            return False
        return all(np.array_equal(self.rows(block), other.rows(block)) for block in row_blocks(self.shape))


class StoredCheckpoint:
    """The tensors of a full checkpoint. Each one's key is its name without wrappers such as `model.`."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        config_file = folder / "config.json"
        self._config: dict[str, Any] = read_json_object(config_file) if config_file.is_file() else {}
        if self._config.get("quantization_config"):
            raise InputError(f"{folder} is quantised, and quantised weights cannot be compared")
        self.files = _weight_files(folder)
        self.tensors = _tensors_by_key(self.files, folder)

        embedding_keys = [key for key in self.tensors if EMBEDDING.search(key) and is_used_for_text(key)]
        self._embedding = self.tensors[embedding_keys[0]] if embedding_keys else None
        stored_heads = [key for key in LM_HEADS if key in self.tensors]
        self.is_tied = bool(self._config.get("tie_word_embeddings", True)) and not stored_heads
        """Whether the LM head is the embedding."""
        for head in stored_heads:
            # Some tools save a tied head, and its change would count twice.
            if self._embedding and self.tensors[head].equals(self._embedding):
                del self.tensors[head]
                self.is_tied = True

    def find(self, key: str) -> StoredTensor | None:
        """Find a tensor. The embedding stands in for a tied LM head."""
        if key in self.tensors:
            return self.tensors[key]
        return self._embedding if key in LM_HEADS and self.is_tied else None

    def require(self, key: str, shape: tuple[int, int]) -> StoredTensor:
        """Find the tensor of this base model that a change of the given shape applies to."""
        tensor = self.find(key)
        if tensor is None:
            raise InputError(f"the base in {self.folder} has no {key}")
        if tensor.shape != shape:
            raise InputError(f"{key} has shape {list(shape)}, but {list(tensor.shape)} in the base")
        return tensor

    def is_transposed(self, key: str) -> bool:
        """Say whether a tensor is stored as [inputs, outputs]. The shape of a square tensor would not tell."""
        is_conv1d = self._config.get("model_type") in _CONV1D_MODELS and _CONV1D_WEIGHT.search(key)
        return bool(is_conv1d or EMBEDDING.search(key) or _POSITION_EMBEDDING.search(key))


def row_blocks(shape: tuple[int, int]) -> Iterator[slice]:
    """Split the rows of a matrix into blocks that are small enough to hold in memory."""
    n_rows, width = shape
    rows_per_block = max(_ENTRIES_PER_BLOCK // max(width, 1), 1)
    for start in range(0, n_rows, rows_per_block):
        yield slice(start, start + rows_per_block)


def locate(name: str | Path) -> Path:
    """Give the folder of an adapter or a checkpoint. One that is named on the hub is downloaded first."""
    folder = Path(name).expanduser()
    if folder.is_dir():
        return folder
    if folder.exists():
        raise InputError(f"{name} is a file; name the folder that holds it and its config")
    patterns = ["config.json", CONFIG, WEIGHTS, "model*.safetensors", _SHARD_INDEX]
    try:
        return Path(snapshot_download(str(name), allow_patterns=patterns))
    except (OSError, HFValidationError):
        raise InputError(f"{name} is neither a folder nor a hub repository that can be reached") from None


def list_tensors(file: Path) -> list[StoredTensor]:
    """List the weights in a safetensors file, from its header alone."""
    try:
        # Opening it with `safe_open` checks the header against the size of the file.
        with safe_open(file, "np"), file.open("rb") as content:
            header_length = int.from_bytes(content.read(_LENGTH_BYTES), "little")
            header = json.loads(content.read(header_length))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} is missing, or not a whole safetensors file ({first_line(error)})") from None

    tensors = []
    for name, entry in header.items():
        if name == "__metadata__" or _BUFFER.search(name):
            continue
        if entry["dtype"] not in _NUMPY_TYPES:
            raise InputError(f"{file}: {name} is of type {entry['dtype']}; quantised weights cannot be compared")
        offset = _LENGTH_BYTES + header_length + entry["data_offsets"][0]
        tensors.append(StoredTensor(name, file, offset, entry["dtype"], tuple(entry["shape"])))
    return tensors


def _weight_files(folder: Path) -> list[Path]:
    if (folder / _SINGLE_FILE).is_file():
        return [folder / _SINGLE_FILE]
    index_file = folder / _SHARD_INDEX
    if index_file.is_file():
        shard_of_tensor = read_json_object(index_file).get("weight_map")
        if not isinstance(shard_of_tensor, dict):
            raise InputError(f"{index_file} has no weight_map")
        return [folder / shard for shard in sorted(set(map(str, shard_of_tensor.values())))]

    message = f"{folder} holds neither a PEFT adapter nor a {_SINGLE_FILE} or its shards"
    if any(folder.glob("*model*.bin")):
        message += "; pickled weights are not read"
    elif (folder / "adapter").is_dir():
        message += f"; did you mean {folder / 'adapter'}?"
    raise InputError(message)


def _tensors_by_key(files: list[Path], folder: Path) -> dict[str, StoredTensor]:
    tensors: dict[str, StoredTensor] = {}
    for file in files:
        for tensor in list_tensors(file):
            key = without_wrappers(tensor.name)
            if key in tensors:
                raise InputError(f"{folder} holds both {tensors[key].name} and {tensor.name}")
            tensors[key] = tensor
    return tensors

"""Weights on disk, read a few rows at a time."""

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
from lab.stats.rates import Floats

_TYPES = {"F64": "<f8", "F32": "<f4", "F16": "<f2", "BF16": "<u2"}
_ENTRIES_A_PART = 1 << 20
_WHOLE, _INDEX = "model.safetensors", "model.safetensors.index.json"
_BUFFER = re.compile(r"\.(attn|attention)\.(bias|masked_bias|causal_mask)$|\.inv_freq$")
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|embed_in|embeddings?|word_embeddings|tok_embeddings|wte)\.weight$")
_POSITIONS = re.compile(r"(^|\.)(wpe|embed_positions)\.weight$")
HEADS = ("lm_head.weight", "embed_out.weight")
_CONV1D_MODELS = ("gpt2", "openai-gpt", "imagegpt", "decision_transformer")


class Stored(NamedTuple):
    """A tensor as a matrix: a vector is one column, and stacked experts are further rows."""

    name: str
    file: Path
    start: int
    dtype: str
    dims: tuple[int, ...]

    @property
    def shape(self) -> tuple[int, int]:
        return (math.prod(self.dims[:-1]), self.dims[-1]) if len(self.dims) > 1 else (math.prod(self.dims), 1)

    def rows(self, part: slice = slice(None)) -> Floats:
        """Read, not mapped: mapped pages would count as memory until the end. NumPy has no bfloat16 of its own."""
        (first, last, _), width = part.indices(self.shape[0]), self.shape[1]
        kind = np.dtype(_TYPES[self.dtype])
        raw = np.fromfile(self.file, kind, (last - first) * width, offset=self.start + first * width * kind.itemsize)
        values = (raw.astype(np.uint32) << 16).view(np.float32) if self.dtype == "BF16" else raw
        if not np.isfinite(values).all():
            raise InputError(f"{self.file}: {self.name} holds NaN or infinity")
        return values.astype(float).reshape(-1, width)

    def equals(self, other: "Stored") -> bool:
        return self.dims == other.dims and all(np.array_equal(self.rows(p), other.rows(p)) for p in parts(self.shape))


def parts(shape: tuple[int, int]) -> Iterator[slice]:
    step = max(_ENTRIES_A_PART // max(shape[1], 1), 1)
    return (slice(start, start + step) for start in range(0, shape[0], step))


def locate(name: str | Path) -> Path:
    """The folder of a local or hub adapter or checkpoint."""
    if (folder := Path(name).expanduser()).is_dir():
        return folder
    if folder.exists():
        raise InputError(f"{name} is a file; name the folder that holds it and its config")
    try:
        wanted = ["config.json", CONFIG, WEIGHTS, "model*.safetensors", _INDEX]
        return Path(snapshot_download(str(name), allow_patterns=wanted))
    except (OSError, HFValidationError):
        raise InputError(f"{name} is neither a folder nor a hub repository that can be reached") from None


def tensors_in(file: Path) -> list[Stored]:
    try:
        with safe_open(file, "np"), file.open("rb") as stream:  # The first checks the header against the file.
            size = int.from_bytes(stream.read(8), "little")
            header = json.loads(stream.read(size))
    except (OSError, SafetensorError) as error:
        raise InputError(f"{file} is missing, or not a whole safetensors file ({first_line(error)})") from None
    tensors = [
        Stored(name, file, 8 + size + about["data_offsets"][0], about["dtype"], tuple(about["shape"]))
        for name, about in header.items()
        if name != "__metadata__" and not _BUFFER.search(name)
    ]
    if odd := [tensor for tensor in tensors if tensor.dtype not in _TYPES]:
        raise InputError(f"{file}: {odd[0].name} is of type {odd[0].dtype}; quantised weights cannot be compared")
    return tensors


class Checkpoint:
    def __init__(self, folder: Path) -> None:
        self.folder, config = folder, folder / "config.json"
        self._config: dict[str, Any] = read_json_object(config) if config.is_file() else {}
        if self._config.get("quantization_config"):
            raise InputError(f"{folder} is quantised, and quantised weights cannot be compared")
        self.files = self._files()
        self.tensors: dict[str, Stored] = {}
        for tensor in (tensor for file in self.files for tensor in tensors_in(file)):
            if (known := self.tensors.setdefault(without_wrappers(tensor.name), tensor)) is not tensor:
                raise InputError(f"{folder} holds both {known.name} and {tensor.name}")
        embeddings = (t for key, t in self.tensors.items() if EMBEDDING.search(key) and is_used_for_text(key))
        self._embedding = next(embeddings, None)
        self.is_tied = bool(self._config.get("tie_word_embeddings", True)) and not self.tensors.keys() & HEADS
        for head in self.tensors.keys() & HEADS:
            # Some tools save a tied head, and it would count twice.
            if self._embedding and self.tensors[head].equals(self._embedding):
                del self.tensors[head]
                self.is_tied = True

    def find(self, key: str) -> Stored | None:
        return self.tensors.get(key) or (self._embedding if key in HEADS and self.is_tied else None)

    def is_transposed(self, key: str) -> bool:
        """Whether its rows are inputs. A square tensor's shape would not tell."""
        conv1d = self._config.get("model_type") in _CONV1D_MODELS and re.search(r"\.(c_\w+|q_attn)\.weight$", key)
        return bool(conv1d or EMBEDDING.search(key) or _POSITIONS.search(key))

    def _files(self) -> list[Path]:
        if (self.folder / _WHOLE).is_file():
            return [self.folder / _WHOLE]
        if (self.folder / _INDEX).is_file():
            if not isinstance(shards := read_json_object(self.folder / _INDEX).get("weight_map"), dict):
                raise InputError(f"{self.folder / _INDEX} has no weight_map")
            return [self.folder / shard for shard in sorted(set(map(str, shards.values())))]
        hint = f"; did you mean {self.folder / 'adapter'}?" if (self.folder / "adapter").is_dir() else ""
        hint = "; pickled weights are not read" if any(self.folder.glob("*model*.bin")) else hint
        raise InputError(f"{self.folder} holds neither a PEFT adapter nor a {_WHOLE} or its shards{hint}")

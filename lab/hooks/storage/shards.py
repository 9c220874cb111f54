"""A capture on disk: safetensors shards of consecutive prompts, written one at a time and read when asked for."""

import hashlib
import math
from collections.abc import Callable, Iterator, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lab.errors import InputError, first_line
from lab.hooks.edits import WeightNoise
from lab.hooks.engine.reads import Activations, Read
from lab.hooks.engine.rows import Row, WeightChange
from lab.progress import Progress
from lab.runs.captures import CaptureIndex
from lab.runs.folder import MANIFEST, RunFolder, writing
from lab.runs.manifest import Manifest, ModelRecord
from lab.runs.tables import Tidy

_MOST_BYTES = 2**26
_MOST_ROWS = 1000


class StoredActivations(Activations):
    """Holds nothing in memory. `acts[layer]` reads one layer of every prompt, and `shards` a part at a time."""

    def __init__(self, folder: RunFolder) -> None:
        folder.manifest("capture")
        self._folder, self._index = folder.path.resolve(), folder.result(CaptureIndex)
        self._started_at = (self._folder / MANIFEST).stat().st_mtime_ns
        super().__init__(dict.fromkeys(self._index.layers), self._index.n_layers, self._index.site)

    def __getitem__(self, layer: int | str) -> Any:
        if self._index.at == "all":
            return [row for shard in self.shards(layer) for row in shard]
        shards = list(self.shards(layer))
        return torch.cat(shards) if shards else torch.empty(0, self._index.d_model)

    def shards(self, layer: int | str) -> Iterator[Any]:
        """What `acts[layer]` gives, for one run of consecutive prompts after another."""
        if layer not in self:
            raise KeyError(layer)
        return (self._read(_shard_name(n), self._number(layer)) for n in range(len(self._index.shard_rows)))

    def _preview(self) -> tuple[str, Tidy]:
        """From the index, since the shards may not fit in memory."""
        size = {"prompts": sum(self._index.shard_rows), "at": self._index.at, "width": self._index.d_model}
        return f"Activations in {self._folder}", Tidy({"layer": layer} | size for layer in self)

    def _read(self, name: str, layer: int) -> Any:
        try:
            if (self._folder / MANIFEST).stat().st_mtime_ns != self._started_at:
                raise InputError(f"another run has replaced these activations in {self._folder}")
            with safe_open(self._folder / name, "pt") as shard:
                values = shard.get_tensor(f"layer.{layer}")
                return list(values.split(shard.get_tensor("lengths").tolist())) if self._index.at == "all" else values
        except (OSError, SafetensorError) as error:
            cause = f"{first_line(error)}. Without the file, the same capture writes it again"
            raise InputError(f"{self._folder / name} cannot be read: {cause}") from None


def read_activations(folder: str | Path) -> StoredActivations:
    """What `model.capture(..., out=folder)` stored. Needs no model."""
    return StoredActivations(RunFolder(folder))


def capture_to(
    out: str | Path,
    rows: Sequence[Row],
    read: Read,
    capture: Callable[[Sequence[Row], Read], list[dict[int, Tensor]]],
    record: ModelRecord,
    d_model: int,
    progress: Progress,
) -> StoredActivations:
    """Shards that are already there are kept, so the same call resumes."""
    if read.site == "pattern":
        raise InputError(
            "patterns differ in size from prompt to prompt, so they are not stored; capture them in memory"
        )
    about: dict[str, Any] = {"layers": read.layers, "at": read.at, "site": read.site}
    manifest = Manifest(kind="capture", settings=about, model=record, inputs=row_hashes(rows))
    parts = _cut(rows, read)
    with writing(out, manifest, files=list(map(_shard_name, range(len(parts))))) as folder:
        for number, part in enumerate(parts):
            progress("shards", number, len(parts))
            if not (folder.path / _shard_name(number)).exists():
                folder.write(_shard_name(number), _as_shard(capture(part, read), read))
            progress("shards", number + 1, len(parts))
        index = CaptureIndex(**about, n_layers=record.n_layers, d_model=d_model, shard_rows=list(map(len, parts)))
        folder.write_result(index)
        return StoredActivations(folder)


def _shard_name(number: int) -> str:
    return f"shard-{number:05}.safetensors"


def _cut(rows: Sequence[Row], read: Read) -> list[list[Row]]:
    parts: list[list[Row]] = []
    room = 0
    for row in rows:
        size = 4 * sum(map(math.prod, read.shapes)) * (len(row.tokens.ids) if read.at == "all" else 1)
        if size > room or len(parts[-1]) == _MOST_ROWS:
            parts.append([])
            room = _MOST_BYTES
        parts[-1].append(row)
        room -= size
    return parts


def _as_shard(rows: Sequence[dict[int, Tensor]], read: Read) -> bytes:
    join = torch.cat if read.at == "all" else torch.stack
    tensors = {f"layer.{layer}": join([row[layer] for row in rows]) for layer in read.layers}
    if read.at == "all":
        tensors["lengths"] = torch.tensor([len(row[read.layers[0]]) for row in rows])
    return save(tensors)


def row_hashes(rows: Sequence[Row]) -> dict[str, str | None]:
    """Of what the edits do, not of their names: an adapter may have been trained again in the same folder."""
    prompts, edits = hashlib.sha256(), hashlib.sha256()
    weights_hash = cache(_weights_hash)
    for row in rows:
        prompts.update(repr(row.tokens).encode())
        if row.read_position is not None:
            prompts.update(str(row.read_position).encode())
        changes = [(change.key, change.point, change.where) for change in row.stream]
        edits.update(repr((changes, list(map(weights_hash, row.weights)))).encode())
    # The function in an `Apply` has no key that another call could be compared with.
    has_function = any(not isinstance(change.key, tuple) for row in rows for change in row.stream)
    return {"prompts": prompts.hexdigest()[:16], "edits": None if has_function else edits.hexdigest()[:16]}


def _weights_hash(change: WeightChange) -> str:
    if isinstance(change.key, WeightNoise):
        return repr(change.key)
    digest = hashlib.sha256()
    for name, (down, up) in change.factors().items():
        digest.update(name.encode() + b"".join(part.numpy().tobytes() for part in (down, up) if part is not None))
    return digest.hexdigest()

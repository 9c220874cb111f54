"""A capture on disk: safetensors shards of consecutive prompts, written one at a time and read when asked for."""

import math
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save
from torch import Tensor

from lab.errors import InputError, first_line
from lab.hooks.activations import Activations
from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Row
from lab.hooks.storage.row_hashes import hash_edits, hash_prompts
from lab.hooks.studies import CAPTURE, CaptureSettings
from lab.progress import Progress
from lab.runs.captures import CaptureIndex
from lab.runs.folder import MANIFEST, RunFolder
from lab.runs.manifest import ModelRecord
from lab.runs.tables import TidyTable

# A shard is held in memory until it is written, and a run that is cut off loses one shard's work.
_MAX_SHARD_BYTES = 2**26
_MAX_SHARD_ROWS = 1000


class StoredActivations(Activations):
    """Activations that stay on disk. `acts[layer]` reads one layer of every prompt, and `shards` a part at a time."""

    def __init__(self, folder: RunFolder) -> None:
        folder.manifest(CAPTURE.kind)  # This refuses a run of another kind.
        self._folder = folder.path.resolve()
        self._index: CaptureIndex = CAPTURE.read(folder)
        self._run_started_at = self._manifest_time()
        super().__init__(dict.fromkeys(self._index.layers), self._index.n_layers, self._index.site)

    def __getitem__(self, layer: int | str) -> Any:
        if self._index.at == "all":
            return [row for shard in self.shards(layer) for row in shard]
        shards = list(self.shards(layer))
        return torch.cat(shards) if shards else torch.empty(0, self._index.d_model)

    def shards(self, layer: int | str) -> Iterator[Any]:
        """Read one layer a shard at a time, so that only one shard is in memory.

        Args:
            layer: A layer's number or hook name.

        Returns:
            An iterator over consecutive groups of prompts. Each item has the form of `acts[layer]`.

        Example:
            total = sum(part.sum(0) for part in acts.shards(12))
        """
        if layer not in self:
            raise KeyError(layer)
        n_shards = len(self._index.shard_rows)
        return (self._read_shard(number, self._number(layer)) for number in range(n_shards))

    def _preview(self) -> tuple[str, TidyTable]:
        """Summarise the capture from its index, since the shards may not fit in memory."""
        size = {"prompts": sum(self._index.shard_rows), "at": self._index.at, "width": self._index.d_model}
        return f"Activations in {self._folder}", TidyTable({"layer": layer} | size for layer in self)

    def _manifest_time(self) -> int:
        return (self._folder / MANIFEST).stat().st_mtime_ns

    def _read_shard(self, number: int, layer: int) -> Any:
        file = self._folder / _shard_name(number)
        try:
            if self._manifest_time() != self._run_started_at:
                raise InputError(f"another run has replaced these activations in {self._folder}")
            with safe_open(file, "pt") as shard:
                values = shard.get_tensor(f"layer.{layer}")
                if self._index.at != "all":
                    return values
                return list(values.split(shard.get_tensor("lengths").tolist()))
        except (OSError, SafetensorError) as error:
            raise InputError(
                f"{file} cannot be read: {first_line(error)}. Without the file, the same capture writes it again"
            ) from None


def read_activations(folder: str | Path) -> StoredActivations:
    """Open the activations that `model.capture(..., out=folder)` or `lab capture` stored. No model is needed.

    Args:
        folder: The run folder.

    Returns:
        The activations by layer, as `capture` gives them. A layer is read from disk when you ask for it.

    Example:
        lab.read_activations("runs/acts")[12].mean(0)
    """
    return StoredActivations(RunFolder(folder))


def capture_to(
    out: str | Path,
    rows: Sequence[Row],
    read: Read,
    capture: Callable[[Sequence[Row], Read], list[dict[int, Tensor]]],
    record: ModelRecord,
    progress: Progress,
) -> StoredActivations:
    """Capture the rows a shard at a time into a run folder. Shards that are already there are kept."""
    if read.site == "pattern":
        raise InputError(
            "patterns differ in size from prompt to prompt, so they are not stored; capture them in memory"
        )
    settings = CaptureSettings(layers=read.layers, at=read.at, site=read.site)
    shards = _split_into_shards(rows, read)

    def write_missing_shards(folder: RunFolder) -> CaptureIndex:
        for number, shard_rows in enumerate(shards):
            progress("shards", number, len(shards))
            if not (folder.path / _shard_name(number)).exists():
                folder.write(_shard_name(number), _serialise(capture(shard_rows, read), read))
            progress("shards", number + 1, len(shards))
        return CaptureIndex(
            **settings.model_dump(),
            n_layers=record.n_layers,
            d_model=math.prod(read.shapes[0]),
            shard_rows=[len(shard_rows) for shard_rows in shards],
        )

    CAPTURE.run(
        write_missing_shards,
        out,
        model=record,
        settings=settings,
        hashes={"prompts": hash_prompts(rows), "edits": hash_edits(rows)},
        files=[_shard_name(number) for number in range(len(shards))],
        reuse=False,  # A finished run may have lost a shard.
    )
    return read_activations(out)


def _shard_name(number: int) -> str:
    return f"shard-{number:05}.safetensors"


def _split_into_shards(rows: Sequence[Row], read: Read) -> list[list[Row]]:
    """Group consecutive rows within both limits. A row that is too large by itself gets a shard of its own."""
    bytes_per_token = torch.float32.itemsize * sum(math.prod(shape) for shape in read.shapes)
    shards: list[list[Row]] = []
    free_bytes = 0
    for row in rows:
        n_tokens = len(row.tokens.ids) if read.at == "all" else 1
        row_bytes = n_tokens * bytes_per_token
        if row_bytes > free_bytes or len(shards[-1]) == _MAX_SHARD_ROWS:
            shards.append([])
            free_bytes = _MAX_SHARD_BYTES
        shards[-1].append(row)
        free_bytes -= row_bytes
    return shards


def _serialise(by_row: Sequence[dict[int, Tensor]], read: Read) -> bytes:
    """Make a shard's bytes. With `at="all"` the rows' tokens lie end to end, and `lengths` tells them apart."""
    join = torch.cat if read.at == "all" else torch.stack
    tensors = {f"layer.{layer}": join([values[layer] for values in by_row]) for layer in read.layers}
    if read.at == "all":
        first_layer = read.layers[0]
        tensors["lengths"] = torch.tensor([len(values[first_layer]) for values in by_row])
    return save(tensors)

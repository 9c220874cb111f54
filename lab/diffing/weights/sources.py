"""A PEFT adapter or a full checkpoint as the change that it makes to each tensor."""

import re
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np

from lab.diffing.weights.changes import Change, Dense, LowRank
from lab.diffing.weights.stored import EMBEDDING, HEADS, Checkpoint, Stored, locate, parts, tensors_in
from lab.errors import InputError
from lab.files.lora_options import CONFIG, WEIGHTS, read_lora_options
from lab.files.weight_names import is_used_for_text, without_wrappers
from lab.stats.rates import Floats

_PART = re.compile(r"base_model\.model\.(.+?)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")

# When PEFT saves the embedding layers whole, it adds the frozen original and a second copy of a replaced layer.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.(weight|bias)$")


class Source(NamedTuple):
    kind: Literal["adapter", "checkpoint"]
    folder: Path
    files: list[Path]
    changes: dict[str, Callable[[], Change]]
    """By the tensor's key. Nothing is read before the call."""
    notes: list[str]
    preset_outputs: frozenset[str] = frozenset()
    """The tensors whose LoRA starts with A at zero, so that its start sets the output side and not the input side."""


def open_source(name: str | Path, base: Checkpoint | None = None) -> Source:
    folder = locate(name)
    if not (folder / CONFIG).is_file():
        return _of_checkpoint(Checkpoint(folder), base)
    try:
        return _Adapter(folder, base).source()
    except InputError as error:
        raise InputError(f"adapter {name}: {error}") from None


def _of_checkpoint(tuned: Checkpoint, base: Checkpoint | None) -> Source:
    if base is None:
        raise InputError(f"{tuned.folder} is a full checkpoint; name what it was tuned from with --base")
    changes = {}
    # A multimodal model that was tuned through its class for text is saved without its vision tower.
    unpaired = sorted(key for key in base.tensors.keys() ^ tuned.tensors.keys() if not is_used_for_text(key))
    for key in sorted((base.tensors | tuned.tensors).keys() - set(unpaired)):
        if not (after := tuned.find(key)):
            raise InputError(f"{tuned.folder} lacks {base.tensors[key].name}, which the base has")
        changes[key] = partial(_replaced, after, _in_base(base, key, after.shape), base.is_transposed(key))
    notes = []
    if unpaired:
        notes.append(
            f"{len(unpaired)} tensors that do not act on text, such as {unpaired[0]}, are in only one of "
            f"{tuned.folder} and the base, and are left out."
        )
    return Source("checkpoint", tuned.folder, tuned.files, dict(changes), notes)


def _in_base(base: Checkpoint, key: str, shape: tuple[int, int]) -> Stored:
    if not (before := base.find(key)):
        raise InputError(f"the base in {base.folder} has no {key}")
    if before.shape != shape:
        raise InputError(f"{key} has shape {list(shape)}, but {list(before.shape)} in the base")
    return before


def _replaced(after: Stored, before: Stored, transposed: bool) -> Change:
    return Dense(lambda part: after.rows(part) - before.rows(part), before.shape, transposed)


class _Adapter:
    def __init__(self, folder: Path, base: Checkpoint | None) -> None:
        self._folder = folder
        self._base = base
        self._options = read_lora_options(folder)
        if not (folder / WEIGHTS).is_file():
            raise InputError(f"it has no {WEIGHTS}; pickled weights are not read")
        self._start = self._options.init_lora_weights
        self._named_base = self._options.base_model_name_or_path or "MODEL"
        self._notes = [
            f"{folder} sets {option}, which is not a LoRA option that is known here, and is read as if it did not."
            for option in self._options.unknown_options
        ]

    def source(self) -> Source:
        factors: dict[str, dict[str, Stored]] = {}
        copies: dict[str, Stored] = {}
        for tensor in tensors_in(self._folder / WEIGHTS):
            if found := _PART.fullmatch(tensor.name):
                factors.setdefault(found[1], {})[found[2]] = tensor
            elif "lora_" in tensor.name:
                raise InputError(f"its tensor {tensor.name} is of no kind that is known here")
            elif not _SPARE_COPY.search(tensor.name):
                copies[without_wrappers(tensor.name).replace(".base_layer.", ".")] = tensor
        changes = {}
        preset_outputs = set()
        for module, own in factors.items():
            key = without_wrappers(f"{module}.weight")
            if "embedding_A" in own or self._start == "mica":
                preset_outputs.add(key)
            changes[key] = self._adapted(module, key, own, copies.pop(key, None))
        for key, after in copies.items():
            base = self._require_base(f"it holds all of {after.name}")
            changes[key] = partial(_replaced, after, _in_base(base, key, after.shape), base.is_transposed(key))
        self._count_tied_once(changes)
        if not changes:
            raise InputError("it holds no tensors")
        if self._start == "orthogonal":
            self._notes.append(
                f"{self._folder} started with both factors at random, so its overlap with an adapter from the same "
                "seed includes that start."
            )
        files = [self._folder / CONFIG, self._folder / WEIGHTS]
        return Source("adapter", self._folder, files, changes, self._notes, frozenset(preset_outputs))

    def _count_tied_once(self, changes: dict[str, Any]) -> None:
        heads, embeddings = changes.keys() & HEADS, list(filter(EMBEDDING.search, changes))
        if self._options.ensure_weight_tying and heads and embeddings:
            for head in heads if self._require_base("it uses ensure_weight_tying").is_tied else ():
                del changes[head]
        elif (heads or embeddings) and self._base and self._base.is_tied:
            self._notes.append(
                f"The base ties its head to its embedding, and {self._folder} changes them apart. The figures are of "
                "the adapter as it runs, and a merge into the tied weight would give others."
            )

    def _adapted(self, module: str, key: str, own: dict[str, Stored], copy: Stored | None) -> Callable[[], Change]:
        embedding, options = "embedding_A" in own, self._options
        expected = [*(("embedding_A", "embedding_B") if embedding else "AB"), *["magnitude_vector"] * options.use_dora]
        if odd := sorted(own.keys() ^ expected):
            raise InputError(f"{module} has {'a stray' if odd[0] in own else 'no'} lora_{odd[0]}")
        down, up, magnitude = own[expected[0]], own[expected[1]], own.get("magnitude_vector")
        rank = options.rank_of(module)
        if down.dims[:-1] != (rank,) or up.dims[1:] != (rank,) or (magnitude and magnitude.dims != up.dims[:1]):
            raise InputError(f"the tensors of {module} are not those of a linear layer of rank {rank}")
        scale = options.scale_of(module)
        transposed = self._base.is_transposed(key) or embedding if self._base else embedding

        def low_rank() -> LowRank:
            sides = scale * up.rows(), down.rows().T
            return LowRank(sides[transposed], sides[not transposed], transposed)

        if self._base is None and not magnitude:
            if copy:
                self._notes.append(f"With no base, the frozen copy of {key} in {self._folder} is taken as unchanged.")
            return low_rank
        shape = (down.dims[1], up.dims[0]) if transposed else (up.dims[0], down.dims[1])
        before = _in_base(self._require_base("it uses DoRA"), key, shape)
        if copy and copy.shape != shape:
            raise InputError(f"{copy.name} has shape {list(copy.dims)}, which its factors do not fit")
        if not magnitude and (not copy or copy.equals(before)):
            return low_rank
        return lambda: _merged(low_rank(), copy or before, before, magnitude)

    def _require_base(self, cause: str) -> Checkpoint:
        if self._base is None:
            raise InputError(f"{cause}, so its change depends on the base's weights; give --base {self._named_base}")
        return self._base


def _merged(lora: LowRank, under: Stored, before: Stored, magnitude: Stored | None) -> Dense:
    """DoRA scales each output's weights to its learned magnitude."""
    gains = np.ones((1, 1))
    if magnitude:
        across = 0 if lora.transposed else 1
        squares = [((under.rows(p) + lora.rows(p)) ** 2).sum(across, keepdims=True) for p in parts(lora.shape)]
        lengths = np.sqrt(np.concatenate(squares) if across else sum(squares))
        gains = magnitude.rows().reshape(lengths.shape) / np.where(lengths, lengths, 1)

    def rows(part: slice) -> Floats:
        return np.broadcast_to(gains, lora.shape)[part] * (under.rows(part) + lora.rows(part)) - before.rows(part)

    return Dense(rows, lora.shape, lora.transposed)

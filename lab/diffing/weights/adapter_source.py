"""Reads a PEFT adapter as deltas, without PEFT. A LoRA's delta is `scale * B @ A`."""

import re
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import numpy as np

from lab.diffing.weights.deltas import ChangeSource, DeltaLoader, DenseDelta, LowRankDelta, replacement_loader
from lab.diffing.weights.weight_files import (
    EMBEDDING,
    LM_HEADS,
    StoredCheckpoint,
    StoredTensor,
    list_tensors,
    row_blocks,
)
from lab.errors import InputError
from lab.files.lora_options import CONFIG, WEIGHTS, read_lora_options
from lab.files.weight_names import without_wrappers
from lab.stats.arrays import Floats

_LORA_TENSOR = re.compile(
    r"base_model\.model\.(?P<module>.+?)\.lora_(?P<part>A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?"
)
# When PEFT saves the embedding layers whole, it adds the frozen original and a second copy of a replaced layer.
_SPARE_COPY = re.compile(r"\.(original_module|modules_to_save)\.(weight|bias)$")


class _AdapterTensors(NamedTuple):
    lora_parts: dict[str, dict[str, StoredTensor]]
    """For each module, its tensors by the part of their name after `lora_`."""
    whole_tensors: dict[str, StoredTensor]
    """The tensors that the adapter stores in full, by their keys."""


class _ModuleLora(NamedTuple):
    down: StoredTensor
    """A, as [rank, inputs]."""
    up: StoredTensor
    """B, as [outputs, rank]."""
    magnitude: StoredTensor | None
    """Under DoRA, the learned length of each output's weights."""
    scale: float
    is_embedding: bool


def open_adapter(folder: Path, base: StoredCheckpoint | None) -> ChangeSource:
    return _AdapterReader(folder, base).read()


class _AdapterReader:
    def __init__(self, folder: Path, base: StoredCheckpoint | None) -> None:
        self._folder = folder
        self._base = base
        self._options = read_lora_options(folder)
        if not (folder / WEIGHTS).is_file():
            raise InputError(f"it has no {WEIGHTS}; pickled weights are not read")
        self._notes = [
            f"{folder} sets {option}, which is not a LoRA option that is known here, and is read as if it did not."
            for option in self._options.unknown_options
        ]

    def read(self) -> ChangeSource:
        lora_parts, whole_tensors = _group_tensors(self._folder / WEIGHTS)
        loaders = {}
        random_output_keys = set()
        for module, parts in lora_parts.items():
            key = without_wrappers(f"{module}.weight")
            lora = self._module_lora(module, parts)
            loaders[key] = self._lora_loader(key, lora, saved_weight=whole_tensors.pop(key, None))
            # PEFT starts A at zero, and not B, in an embedding's LoRA and in the LoRA variant MiCA.
            if lora.is_embedding or self._options.init_lora_weights == "mica":
                random_output_keys.add(key)
        for key, tensor in whole_tensors.items():
            loaders[key] = replacement_loader(key, tensor, self._require_base(f"it holds all of {tensor.name}"))

        self._count_tied_weight_once(loaders)
        if not loaders:
            raise InputError("it holds no tensors")
        if self._options.init_lora_weights == "orthogonal":
            self._notes.append(
                f"{self._folder} started with both factors at random, so its overlap with an adapter from the same "
                "seed includes that start."
            )
        files = [self._folder / CONFIG, self._folder / WEIGHTS]
        return ChangeSource("adapter", files, loaders, self._notes, frozenset(random_output_keys))

    def _module_lora(self, module: str, parts: dict[str, StoredTensor]) -> _ModuleLora:
        """Check one module's tensors against the adapter's config."""
        is_embedding = "embedding_A" in parts
        down_name = "embedding_A" if is_embedding else "A"
        up_name = "embedding_B" if is_embedding else "B"
        expected = {down_name, up_name}
        if self._options.use_dora:
            expected.add("magnitude_vector")
        if parts.keys() != expected:
            name = min(parts.keys() ^ expected)
            raise InputError(f"{module} has {'a stray' if name in parts else 'no'} lora_{name}")

        down = parts[down_name]
        up = parts[up_name]
        magnitude = parts.get("magnitude_vector")
        rank = self._options.rank_of(module)
        factors_fit = down.dims[:-1] == (rank,) and up.dims[1:] == (rank,)
        magnitude_fits = magnitude is None or magnitude.dims == up.dims[:1]
        if not (factors_fit and magnitude_fits):
            raise InputError(f"the tensors of {module} are not those of a linear layer of rank {rank}")
        return _ModuleLora(down, up, magnitude, self._options.scale_of(module), is_embedding)

    def _lora_loader(self, key: str, lora: _ModuleLora, saved_weight: StoredTensor | None) -> DeltaLoader:
        """Give a module's delta. `saved_weight` is the weight under the LoRA, if the adapter stores that too.

        The delta is dense under DoRA, and if the saved weight is not the base's. Otherwise it has low rank.
        """
        transposed = lora.is_embedding or (self._base is not None and self._base.is_transposed(key))

        def load_low_rank() -> LowRankDelta:
            output_side = lora.scale * lora.up.rows()
            input_side = lora.down.rows().T
            if transposed:
                return LowRankDelta(input_side, output_side, transposed=True)
            return LowRankDelta(output_side, input_side)

        if self._base is None and lora.magnitude is None:
            if saved_weight:
                self._notes.append(f"With no base, the frozen copy of {key} in {self._folder} is taken as unchanged.")
            return load_low_rank

        n_outputs = lora.up.dims[0]
        n_inputs = lora.down.dims[1]
        shape = (n_inputs, n_outputs) if transposed else (n_outputs, n_inputs)
        original = self._require_base("it uses DoRA").require(key, shape)
        if saved_weight and saved_weight.shape != shape:
            raise InputError(f"{saved_weight.name} has shape {list(saved_weight.dims)}, which its factors do not fit")
        if lora.magnitude is None and (saved_weight is None or saved_weight.equals(original)):
            return load_low_rank
        return lambda: _merged_delta(load_low_rank(), saved_weight or original, original, lora.magnitude)

    def _count_tied_weight_once(self, loaders: dict[str, DeltaLoader]) -> None:
        """Drop the LM head's delta if it repeats the embedding's, and note an adapter that unties the two."""
        heads = [key for key in LM_HEADS if key in loaders]
        changes_embedding = any(EMBEDDING.search(key) for key in loaders)
        if self._options.ensure_weight_tying and heads and changes_embedding:
            if self._require_base("it uses ensure_weight_tying").is_tied:
                for head in heads:
                    del loaders[head]
        elif (heads or changes_embedding) and self._base and self._base.is_tied:
            self._notes.append(
                f"The base ties its head to its embedding, and {self._folder} changes them apart. The figures are of "
                "the adapter as it runs, and a merge into the tied weight would give others."
            )

    def _require_base(self, cause: str) -> StoredCheckpoint:
        if self._base is None:
            suggestion = self._options.base_model_name_or_path or "MODEL"
            raise InputError(f"{cause}, so its change depends on the base's weights; give --base {suggestion}")
        return self._base


def _group_tensors(file: Path) -> _AdapterTensors:
    lora_parts: dict[str, dict[str, StoredTensor]] = defaultdict(dict)
    whole_tensors = {}
    for tensor in list_tensors(file):
        match = _LORA_TENSOR.fullmatch(tensor.name)
        if match:
            lora_parts[match["module"]][match["part"]] = tensor
        elif "lora_" in tensor.name:
            raise InputError(f"its tensor {tensor.name} is of no kind that is known here")
        elif not _SPARE_COPY.search(tensor.name):
            key = without_wrappers(tensor.name).replace(".base_layer.", ".")
            whole_tensors[key] = tensor
    return _AdapterTensors(lora_parts, whole_tensors)


def _merged_delta(
    lora: LowRankDelta, weight: StoredTensor, original: StoredTensor, magnitude: StoredTensor | None
) -> DenseDelta:
    """Give `gains * (weight + lora) - original`. The gains are 1 unless DoRA gives a `magnitude`."""
    gains = _dora_gains(lora, weight, magnitude) if magnitude else np.ones((1, 1))

    def rows(block: slice) -> Floats:
        merged = weight.rows(block) + lora.rows(block)
        return np.broadcast_to(gains, lora.shape)[block] * merged - original.rows(block)

    return DenseDelta(rows, lora.shape, lora.transposed)


def _dora_gains(lora: LowRankDelta, weight: StoredTensor, magnitude: StoredTensor) -> Floats:
    """Give the factor that scales each output's merged weights to its learned length."""
    input_axis = 0 if lora.transposed else 1
    squares_by_block = []
    for block in row_blocks(lora.shape):
        merged = weight.rows(block) + lora.rows(block)
        squares_by_block.append((merged**2).sum(input_axis, keepdims=True))
    # In a transposed weight, each block holds some inputs of every output. Otherwise it holds some outputs whole.
    squares = sum(squares_by_block) if lora.transposed else np.concatenate(squares_by_block)
    lengths = np.sqrt(squares)
    return magnitude.rows().reshape(lengths.shape) / np.where(lengths > 0, lengths, 1)

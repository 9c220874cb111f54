"""A delta is one tensor's tuned value minus its base value. It has the layout in which the tensor is stored."""

from collections.abc import Callable
from pathlib import Path
from typing import Literal, NamedTuple

from lab.diffing.weights.weight_files import StoredCheckpoint, StoredTensor
from lab.stats.arrays import Floats


class LowRankDelta(NamedTuple):
    """The matrix `left @ right.T`."""

    left: Floats
    right: Floats
    transposed: bool = False
    """Whether the matrix is [inputs, outputs], and not [outputs, inputs]."""

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.left), len(self.right)

    def rows(self, block: slice) -> Floats:
        return self.left[block] @ self.right.T


class DenseDelta(NamedTuple):
    """A matrix that is computed a block of rows at a time."""

    rows: Callable[[slice], Floats]
    shape: tuple[int, int]
    transposed: bool = False


Delta = LowRankDelta | DenseDelta
DeltaLoader = Callable[[], Delta]


class ChangeSource(NamedTuple):
    """An adapter or a checkpoint, as the deltas that it makes."""

    kind: Literal["adapter", "checkpoint"]
    files: list[Path]
    loaders: dict[str, DeltaLoader]
    """A function for each tensor's key. No weight is read before it is called."""
    notes: list[str]
    random_output_keys: frozenset[str] = frozenset()
    """The tensors whose LoRA starts the other way round, with A at zero and B fixed before any training. Their output
    vectors reflect that initial B, and only their input vectors come from training alone."""


def replacement_loader(key: str, tuned: StoredTensor, base: StoredCheckpoint) -> DeltaLoader:
    """Give the delta of a tensor that a fine-tune stores whole."""
    original = base.require(key, tuned.shape)

    def rows(block: slice) -> Floats:
        return tuned.rows(block) - original.rows(block)

    return lambda: DenseDelta(rows, original.shape, base.is_transposed(key))

"""Checks `WeightNoise` and `Adapter` against a model, and turns each into a `WeightChange`."""

from collections.abc import Callable, Mapping
from functools import cache, partial
from typing import Any

from lab.hooks import noise
from lab.hooks.checkpoints.adapter_tokens import check_same_prompting
from lab.hooks.checkpoints.adapters import find_adapter, read_lora
from lab.hooks.checks import finite, whole
from lab.hooks.edits import Adapter, WeightEdit, WeightNoise
from lab.hooks.engine.rows import Factors, WeightChange
from lab.hooks.introspection.anatomy import Anatomy, Projection


class WeightBinder:
    """Serves one call. Equal edits get the same change, and each adapter is read once."""

    def __init__(self, anatomy: Anatomy, tokenizer: Any, projections: Callable[[], Mapping[str, Projection]]) -> None:
        self._anatomy = anatomy
        self._tokenizer = tokenizer
        self._projections = cache(projections)
        self._changes: dict[WeightEdit, WeightChange | None] = {}
        self._factors_by_folder: dict[str, dict[str, Factors]] = {}

    def bind(self, edit: WeightEdit) -> WeightChange | None:
        """Return the edit's change. An edit of zero strength is checked too, but has none."""
        edit = _with_plain_fields(edit)
        if edit not in self._changes:
            self._changes[edit] = self._noise(edit) if isinstance(edit, WeightNoise) else self._adapter(edit)
        return self._changes[edit]

    def _noise(self, edit: WeightNoise) -> WeightChange | None:
        shapes = noise.weight_shapes(self._projections(), self._anatomy.fused_experts)
        if edit.sigma == 0:
            return None
        draw = partial(noise.random_factors, shapes, edit.sigma, edit.seed, edit.rank)
        return WeightChange(edit, draw, noise.factor_entries(shapes, edit.rank))

    def _adapter(self, edit: Adapter) -> WeightChange | None:
        folder = str(edit.folder)
        if folder not in self._factors_by_folder:
            self._factors_by_folder[folder] = read_lora(folder, self._projections(), self._anatomy)
            check_same_prompting(find_adapter(folder), self._tokenizer)
        if edit.scale == 0:
            return None
        factors = self._factors_by_folder[folder]
        n_entries = sum(matrix.numel() for pair in factors.values() for matrix in pair if matrix is not None)
        return WeightChange(edit, partial(_scaled, factors, edit.scale), n_entries)


def _with_plain_fields(edit: WeightEdit) -> WeightEdit:
    """Rebuild the edit from checked Python numbers and strings, so that it can serve as a key."""
    if isinstance(edit, Adapter):
        return Adapter(str(edit.folder), finite(edit.scale, "scale"))
    rank = None if edit.rank is None else whole(edit.rank, "rank", least=1)
    return WeightNoise(finite(edit.sigma, "sigma", least=0), whole(edit.seed, "seed"), rank)


def _scaled(factors: Mapping[str, Factors], scale: float) -> dict[str, Factors]:
    return {name: Factors(down, up * scale) for name, (down, up) in factors.items()}

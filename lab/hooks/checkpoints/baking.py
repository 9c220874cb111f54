"""Writes a model and its edits as a checkpoint that stock transformers loads, and checks it before handing it over."""

import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from accelerate import cpu_offload
from safetensors import SafetensorError
from torch import Tensor
from transformers.pytorch_utils import Conv1D

from lab.errors import InputError, first_line
from lab.hooks.chat.inputs import Inputs
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checkpoints.checkpoint_copy import CheckpointCopy
from lab.hooks.checkpoints.pretrained import optional_file
from lab.hooks.checkpoints.stream_writers import INPUT_SITES, OUTPUT_SITES, find_writers
from lab.hooks.edits import Ablate, Edit, ProjectOut, Steer, WeightEdit
from lab.hooks.engine.edits.effects import effect_tables
from lab.hooks.engine.local import LocalEngine
from lab.hooks.engine.protocol import Engine
from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Factors, Row, StreamChange
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.introspection.foreign_hooks import first_foreign_hook
from lab.hooks.orthogonalization import is_negligible
from lab.runs.folder import make_folder

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# The check compares the logits after each of this many tokens.
_CHECKED_TOKENS = 16
# The largest relative error of the logits. A GPU may be set to multiply float32 at lower precision.
_HALF_PRECISION_TOLERANCE = 0.1
_FLOAT32_CPU_TOLERANCE = 1e-3
_FLOAT32_GPU_TOLERANCE = 5e-3


@dataclass(frozen=True)
class Baker:
    """Holds the parts of a `Model` that baking needs."""

    engine: Engine
    inputs: Inputs
    bind: Callable[[Sequence[Tokens], Sequence[Edit]], list[Row]]
    """Checks edits against the model, and makes a row of each prompt."""
    tokenizer: Any
    revision: str | None
    """The Hub commit from which a multimodal model's processor files are copied."""

    def bake(self, edits: Sequence[Edit], out: str | Path, dtype: torch.dtype) -> Path:
        """Write the checkpoint beside `out`, and move it there once it has passed its check."""
        anatomy = self.engine.local.anatomy
        target = _unused_folder(out)
        _check_model(anatomy)
        for edit in edits:
            _check_edit(edit)
        row = self._test_row(edits)
        for change in row.stream:
            _check_site(change)

        make_folder(target.parent)
        try:
            with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
                folder = Path(scratch) / "checkpoint"
                _edited_copy(anatomy, row).save(folder, anatomy.dtype, dtype)
                self._save_tokenizer_and_processor(folder)
                self._check_checkpoint(folder, row, dtype)
                folder.rename(target)
        except (OSError, SafetensorError) as error:
            raise InputError(f"{out} cannot be written: {first_line(error)}") from None
        return target

    def _test_row(self, edits: Sequence[Edit]) -> Row:
        """Bind the edits to a short prompt. They act alike at every token, so any prompt yields their changes."""
        ids = self.inputs.calibration()[0].ids[-_CHECKED_TOKENS:]
        return self.bind(self.inputs.tokenize([list(ids)]), edits)[0]

    def _save_tokenizer_and_processor(self, folder: Path) -> None:
        if self.tokenizer is not None:
            self.tokenizer.save_pretrained(folder)
        hf_model = self.engine.local.anatomy.model
        is_multimodal = hf_model.config.get_text_config() is not hf_model.config
        if not (is_multimodal and hf_model.name_or_path):
            return
        for name in _PROCESSOR_FILES:
            file = optional_file(hf_model.name_or_path, name, self.revision)
            if file:
                shutil.copyfile(file, folder / name)

    def _check_checkpoint(self, folder: Path, row: Row, dtype: torch.dtype) -> None:
        """Load the checkpoint as a user would, and refuse it unless it computes what the edited model does."""
        anatomy = self.engine.local.anatomy
        baked = LocalEngine(Anatomy(_load_second_copy(anatomy, folder, dtype)), packed=False)
        _check_projections_hold(baked, row)

        every_token = Read((), "all")
        expected = self.engine.logits([row], every_token, None)[0]
        actual = baked.logits([Row(row.tokens)], every_token, None)[0]
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        # Rounding can send one token to another expert. A fault shows in most of them.
        error = float(errors.median())
        if not error <= _tolerance(anatomy, dtype):  # NaN fails too.
            raise InputError(
                f"these edits cannot be baked into a {type(anatomy.model).__name__}: the checkpoint's logits "
                f"differ from the edited model's by {error:.1%}, so nothing was written"
            )


def _unused_folder(out: str | Path) -> Path:
    folder = Path(out).expanduser().resolve()
    if folder.exists() and (not folder.is_dir() or any(folder.iterdir())):
        raise InputError(f"{out} already exists, and bake overwrites nothing. Choose a new or empty folder")
    return folder


def _check_model(anatomy: Anatomy) -> None:
    has_narrow_weights = any(
        not weight.is_floating_point() or weight.itemsize < 2 for weight in anatomy.model.parameters()
    )
    # GPTQ keeps its packed weights in buffers, and bitsandbytes can pack them into bfloat16, so only the config tells.
    if has_narrow_weights or getattr(anatomy.model.config, "quantization_config", None) is not None:
        raise InputError("quantised weights cannot be baked; load the model without quantisation")
    hook = first_foreign_hook(anatomy.model)
    if hook is not None:
        raise InputError(f"this model has {hook}, which a checkpoint cannot hold")


def _check_edit(edit: Any) -> None:
    name = type(edit).__name__
    if isinstance(edit, list | tuple):
        raise InputError("a checkpoint is one model, so bake takes one list of edits, not a list for each row")
    if isinstance(edit, WeightEdit):
        return
    if not isinstance(edit, ProjectOut | Ablate):
        hint = '. To steer elsewhere, use direction.save("x.gguf")' if isinstance(edit, Steer) else ""
        raise InputError(f"{name} cannot be baked: bake takes Adapter, WeightNoise, ProjectOut and Ablate{hint}")
    if not (isinstance(edit.positions, str) and edit.positions == "all"):
        raise InputError(f"{name} with positions={edit.positions!r} cannot be baked: weights act at every position")
    if isinstance(edit, Ablate) and not (isinstance(edit.to, int | float) and edit.to == 0):
        raise InputError("Ablate can be baked only with to=0, as any other value would need a bias")


def _check_site(change: StreamChange) -> None:
    sites = (*OUTPUT_SITES, *INPUT_SITES)
    if _site_of(change) not in sites:
        raise _cannot_bake(
            change,
            f"weights can express one only at the sites {', '.join(sites)}. To clear the whole stream of a "
            "direction, use direction.project_out_everywhere(model)",
        )


def _edited_copy(anatomy: Anatomy, row: Row) -> CheckpointCopy:
    """Copy the model, and make the row's edits in the copy's weights."""
    checkpoint = CheckpointCopy(anatomy.model)
    # Weight edits come first wherever they stand in the list, because a projection acts on the edited layer's output.
    for weight_change in row.weights:
        _add_factors(checkpoint, weight_change.factors())
    copy_anatomy = Anatomy(checkpoint.model)
    # A matrix W that reads a site after the projections P and then Q becomes W Q P, so Q is applied to it first.
    after_outputs = [change for change in row.stream if _site_of(change) in OUTPUT_SITES]
    before_inputs = [change for change in reversed(row.stream) if _site_of(change) in INPUT_SITES]
    for change in [*after_outputs, *before_inputs]:
        try:
            writers = find_writers(copy_anatomy, *change.point)
        except InputError as error:
            raise _cannot_bake(change, str(error)) from None
        for writer in writers:
            vectors = checkpoint.writable(writer.module, writer.name).movedim(writer.axis, -1)
            projected = _project(change, vectors.reshape(-1, vectors.shape[-1]))
            vectors.copy_(projected.view(vectors.shape))
    return checkpoint


def _add_factors(checkpoint: CheckpointCopy, factors: Mapping[str, Factors]) -> None:
    modules = dict(checkpoint.model.named_modules())
    for name, (down, up) in factors.items():
        change = up if down is None else down @ up  # [inputs, outputs]
        if name in modules:
            weight = checkpoint.writable(modules[name], "weight")
            weight += change if isinstance(modules[name], Conv1D) else change.T
        else:  # The name is that of a parameter that stacks all of a block's experts.
            experts, _, parameter = name.rpartition(".")
            checkpoint.writable(modules[experts], parameter).add_(change)


def _project(change: StreamChange, vectors: Tensor) -> Tensor:
    """Apply a `ProjectOut` or an `Ablate` to vectors of weights. Both are orthogonal projections, at any position."""
    (table,) = effect_tables([change], vectors)
    projected = vectors.clone()
    table.apply(projected, marks=np.ones(len(vectors), np.int64), positions=np.zeros(len(vectors), np.int64))
    return projected


def _check_projections_hold(baked: LocalEngine, row: Row) -> None:
    """Check each projected output directly, because logits in half precision are too coarse to show what is left."""
    last_changes = {change.point: change for change in row.stream}
    for site in OUTPUT_SITES:
        change_by_layer = {layer: change for (at_site, layer), change in last_changes.items() if at_site == site}
        if not change_by_layer:
            continue
        outputs_by_layer = baked.capture([Row(row.tokens)], Read(tuple(change_by_layer), "all", site))[0]
        for layer, change in change_by_layer.items():
            outputs = outputs_by_layer[layer]
            if not is_negligible(outputs - _project(change, outputs), outputs):
                raise _cannot_bake(change, "a norm or another step follows the weights that write there")


def _load_second_copy(anatomy: Anatomy, folder: Path, dtype: torch.dtype) -> Any:
    """Load the checkpoint. The GPU may have no room for it, so its blocks go there one at a time."""
    loaded, report = type(anatomy.model).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    unplaced = {*report["missing_keys"], *report["unexpected_keys"]}
    if unplaced:
        raise InputError(f"this model cannot be baked: stock transformers would not load its weight {min(unplaced)}")
    if anatomy.device.type == "cpu":
        return loaded
    block_classes = sorted({type(block).__name__ for block in anatomy.blocks})
    return cpu_offload(loaded, anatomy.device, preload_module_classes=block_classes)


def _tolerance(anatomy: Anatomy, saved_dtype: torch.dtype) -> float:
    if anatomy.dtype.itemsize < 4 or saved_dtype.itemsize < 4:
        return _HALF_PRECISION_TOLERANCE
    return _FLOAT32_CPU_TOLERANCE if anatomy.device.type == "cpu" else _FLOAT32_GPU_TOLERANCE


def _site_of(change: StreamChange) -> str:
    site, _ = change.point
    return site


def _cannot_bake(change: StreamChange, cause: str) -> InputError:
    site, layer = change.point
    return InputError(f"the edit at the {site} site of layer {layer} cannot be baked: {cause}")

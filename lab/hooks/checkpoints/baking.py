"""Writes a model and its edits as a checkpoint that stock transformers loads, and checks it before handing it over."""

import shutil
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate import cpu_offload
from safetensors import SafetensorError
from torch import Tensor
from transformers.pytorch_utils import Conv1D
from transformers.utils import cached_file

from lab.errors import InputError, first_line
from lab.hooks.checkpoints.checkpoint_copy import CheckpointCopy
from lab.hooks.checkpoints.stream_writers import INPUT_SITES, OUTPUT_SITES, find_writers
from lab.hooks.edits import Ablate, Adapter, Edit, ProjectOut, Steer, WeightNoise
from lab.hooks.engine.rows import Factors, Row, StreamChange
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.introspection.foreign_hooks import first_foreign_hook
from lab.hooks.orthogonalization import is_negligible
from lab.runs.folder import make_folder

if TYPE_CHECKING:
    from lab.hooks.model import Model

_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json", "video_preprocessor_config.json")
# The check compares the logits after each of this many tokens.
_CHECKED_TOKENS = 16
# The largest relative error of the logits.
_HALF_PRECISION_TOLERANCE = 0.1
_FLOAT32_TOLERANCE = 1e-3


def bake(model: "Model", edits: Sequence[Edit], out: str | Path, dtype: torch.dtype) -> Path:
    """Write the checkpoint beside `out`, and move it there once it has passed its check."""
    target = _unused_folder(out)
    _check_model(model._anatomy)
    for edit in edits:
        _check_edit(edit)
    row = model._bind(model._inputs.calibration()[:1], edits)[0]
    for change in row.stream:
        _check_site(change)
    make_folder(target.parent)
    try:
        with tempfile.TemporaryDirectory(dir=target.parent, prefix=f".{target.name}.") as scratch:
            folder = Path(scratch) / "checkpoint"
            _edited_copy(model._anatomy, row).save(folder, model._anatomy.dtype, dtype)
            _save_tokenizer_and_processor(model, folder)
            _check_checkpoint(model, edits, row, folder, dtype)
            folder.rename(target)
    except (OSError, SafetensorError) as error:
        raise InputError(f"{out} cannot be written: {first_line(error)}") from None
    return target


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
    if hook := first_foreign_hook(anatomy.model):
        raise InputError(f"this model has {hook}, which a checkpoint cannot hold")


def _check_edit(edit: Any) -> None:
    name = type(edit).__name__
    if isinstance(edit, list | tuple):
        raise InputError("a checkpoint is one model, so bake takes one list of edits, not a list for each row")
    if isinstance(edit, Adapter | WeightNoise):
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
    if change.point[0] not in sites:
        raise _cannot_bake(
            change,
            f"weights can express one only at the sites {', '.join(sites)}. To clear the whole stream of a "
            "direction, use direction.project_out_everywhere(model)",
        )


def _edited_copy(anatomy: Anatomy, row: Row) -> CheckpointCopy:
    """Weight edits come first wherever they stand in the list, as a projection acts on the edited layer's output."""
    checkpoint = CheckpointCopy(anatomy.model)
    for weight_change in row.weights:
        _add_factors(checkpoint, weight_change.factors())
    merged = Anatomy(checkpoint.model)
    # A matrix W that reads a site after the projections P and then Q becomes W Q P, so Q is applied to it first.
    after_outputs = [change for change in row.stream if change.point[0] in OUTPUT_SITES]
    before_inputs = [change for change in reversed(row.stream) if change.point[0] in INPUT_SITES]
    for change in [*after_outputs, *before_inputs]:
        try:
            writers = find_writers(merged, *change.point)
        except InputError as error:
            raise _cannot_bake(change, str(error)) from None
        for writer in writers:
            vectors = checkpoint.writable(writer.module, writer.name).movedim(writer.axis, -1)
            vectors.copy_(_projected(change, vectors.reshape(-1, vectors.shape[-1])).view(vectors.shape))
    return checkpoint


def _add_factors(checkpoint: CheckpointCopy, factors: Mapping[str, Factors]) -> None:
    modules = dict(checkpoint.model.named_modules())
    for name, (down, up) in factors.items():
        change = up if down is None else down @ up
        if name in modules:
            weight = checkpoint.writable(modules[name], "weight")
            weight += change if isinstance(modules[name], Conv1D) else change.T
        else:
            experts, _, parameter = name.rpartition(".")
            checkpoint.writable(modules[experts], parameter).add_(change)


def _projected(change: StreamChange, vectors: Tensor) -> Tensor:
    """Both edits are orthogonal projections, so the engine's function serves for the weights on either side."""
    assert change.transform is not None
    return change.transform(vectors, np.zeros(len(vectors), np.int64))


def _save_tokenizer_and_processor(model: "Model", folder: Path) -> None:
    if model.tokenizer is not None:
        model.tokenizer.save_pretrained(folder)
    hf_model = model._anatomy.model
    is_multimodal = hf_model.config.get_text_config() is not hf_model.config
    if not (is_multimodal and hf_model.name_or_path):
        return
    for name in _PROCESSOR_FILES:
        file = cached_file(
            hf_model.name_or_path,
            name,
            revision=model._origin.revision if model._origin else None,
            _raise_exceptions_for_missing_entries=False,
            _raise_exceptions_for_connection_errors=False,
        )
        if file:
            shutil.copyfile(file, folder / name)


def _check_checkpoint(model: "Model", edits: Sequence[Edit], row: Row, folder: Path, dtype: torch.dtype) -> None:
    """Load the checkpoint as a user would, and refuse it unless it computes what the edited model does."""
    baked = type(model)(_load_beside(model._anatomy, folder, dtype), packed=False)
    ids = list(row.tokens.ids[-_CHECKED_TOKENS:])

    # In half precision, the logits are too coarse to show that a projection is incomplete.
    last_changes = {change.point: change for change in row.stream}
    for site in OUTPUT_SITES:
        changes = {layer: change for (other, layer), change in last_changes.items() if other == site}
        captured = baked.capture([ids], list(changes), at="all", site=site) if changes else {}
        for layer, (outputs,) in captured.items():
            if not is_negligible(outputs - _projected(changes[layer], outputs), outputs):
                raise _cannot_bake(changes[layer], "a norm or another step follows the weights that write there")

    expected = model.logits([ids], at="all", edits=edits)[0]
    errors = (baked.logits([ids], at="all")[0] - expected).norm(dim=-1) / expected.norm(dim=-1)
    # Rounding can send one token to another expert. A fault shows in most of them.
    error = float(errors.median())
    if not error <= _tolerance(model._anatomy, dtype):
        raise InputError(
            f"these edits cannot be baked into a {type(model._anatomy.model).__name__}: the checkpoint's logits "
            f"differ from the edited model's by {error:.1%}, so nothing was written"
        )


def _load_beside(anatomy: Anatomy, folder: Path, dtype: torch.dtype) -> Any:
    """The model's device may have no room for a second copy, so the blocks go there one at a time."""
    loaded, report = type(anatomy.model).from_pretrained(folder, dtype=dtype, output_loading_info=True)
    if unplaced := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise InputError(f"this model cannot be baked: stock transformers would not load its weight {unplaced[0]}")
    if anatomy.device.type == "cpu":
        return loaded
    blocks = sorted({type(block).__name__ for block in anatomy.blocks})
    return cpu_offload(loaded, anatomy.device, preload_module_classes=blocks)


def _tolerance(anatomy: Anatomy, dtype: torch.dtype) -> float:
    if min(anatomy.dtype.itemsize, dtype.itemsize) < 4:
        return _HALF_PRECISION_TOLERANCE
    # A GPU may be set to multiply float32 at lower precision.
    return _FLOAT32_TOLERANCE if anatomy.device.type == "cpu" else 5 * _FLOAT32_TOLERANCE


def _cannot_bake(change: StreamChange, cause: str) -> InputError:
    site, layer = change.point
    return InputError(f"the edit at the {site} site of layer {layer} cannot be baked: {cause}")

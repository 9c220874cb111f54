"""Opens a PEFT adapter or a full checkpoint as the deltas that it makes to a base model."""

from pathlib import Path

from lab.diffing.weights.adapter_source import open_adapter
from lab.diffing.weights.deltas import ChangeSource, replacement_loader
from lab.diffing.weights.weight_files import StoredCheckpoint, locate
from lab.errors import InputError
from lab.files.lora_options import CONFIG
from lab.files.weight_names import is_used_for_text


def open_source(name: str | Path, base: StoredCheckpoint | None = None) -> ChangeSource:
    """Open a folder or a hub repository. A plain LoRA needs no `base`."""
    folder = locate(name)
    if not (folder / CONFIG).is_file():
        return _open_checkpoint(StoredCheckpoint(folder), base)
    try:
        return open_adapter(folder, base)
    except InputError as error:
        raise InputError(f"adapter {name}: {error}") from None


def _open_checkpoint(tuned: StoredCheckpoint, base: StoredCheckpoint | None) -> ChangeSource:
    if base is None:
        raise InputError(f"{tuned.folder} is a full checkpoint; name what it was tuned from with --base")

    # A multimodal model that was tuned through its class for text is saved without its vision tower.
    one_sided = base.tensors.keys() ^ tuned.tensors.keys()
    left_out = sorted(key for key in one_sided if not is_used_for_text(key))
    notes = []
    if left_out:
        notes.append(
            f"{len(left_out)} tensors that do not act on text, such as {left_out[0]}, are in only one of "
            f"{tuned.folder} and the base, and are left out."
        )

    loaders = {}
    all_keys = base.tensors.keys() | tuned.tensors.keys()
    for key in sorted(all_keys - set(left_out)):
        tensor = tuned.find(key)
        if tensor is None:
            raise InputError(f"{tuned.folder} lacks {base.tensors[key].name}, which the base has")
        loaders[key] = replacement_loader(key, tensor, base)
    return ChangeSource("checkpoint", tuned.files, loaders, notes)

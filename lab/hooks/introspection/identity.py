"""Recognises a model again, with two hashes that answer different questions.

The fingerprint reads a sample of the weights. It is quick, and says which model a direction or a probe belongs to.
The checksum reads everything that decides the outputs. It shows that a model is unchanged, so that a run can resume.
"""

import hashlib
from collections.abc import Mapping
from typing import Any, Literal, NamedTuple

from accelerate.utils import align_module_device
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from lab.errors import InputError
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.introspection.checksum import HASH_DIGITS, adapter_switches, checksums
from lab.hooks.introspection.foreign_hooks import first_foreign_hook
from lab.runs.manifest import ModelRecord, content_hash

# Stored fingerprints depend on this number.
_SAMPLES_PER_TENSOR = 256


class Origin(NamedTuple):
    """Where `lab.load` got a model from, and its hashes at that time.

    Merging an adapter rounds differently on each device. Runs therefore store hashes of the checkpoint and the
    adapter's files, and these stand for the model for as long as it stays as it was loaded.
    """

    name: str
    revision: str | None
    adapter: str | None
    arguments: Mapping[str, Any]
    """The arguments with which `lab.load` gives this model again."""
    fingerprint: str
    """The fingerprint of the checkpoint and the adapter's files."""
    checksum: str
    """The checksum of the checkpoint and the adapter's files."""
    loaded_fingerprint: str
    """The fingerprint of the model in memory, right after loading."""
    loaded_checksum: str
    """The checksum of the model in memory, right after loading."""


class Execution(NamedTuple):
    """How a model is run, which a run folder records beside what the model is."""

    path: Literal["packed", "padded"]
    path_reason: str
    backend: str
    backend_options: Mapping[str, Any]
    template_options: Mapping[str, Any]
    thinking: Literal["on", "off"] | None
    max_reasoning_tokens: int


def fingerprint(model: nn.Module, tokenizer: Any) -> str:
    """Hash the chat template, PEFT's switches and a sample of every weight."""
    digest = hashlib.sha256(str(getattr(tokenizer, "chat_template", None)).encode())
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            digest.update(adapter_switches(module).encode())
        with align_module_device(module):  # Fetches offloaded weights.
            for weight in module.parameters(recurse=False):
                values = weight.detach().flatten()
                # An odd step keeps the sample from running down one column.
                step = (len(values) // _SAMPLES_PER_TENSOR) | 1
                digest.update(values[::step].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:HASH_DIGITS]


def describe(anatomy: Anatomy, tokenizer: Any, origin: Origin | None, execution: Execution) -> ModelRecord:
    """Make the model's record, without its checksum. A model that has changed since loading loses its origin."""
    current_fingerprint = fingerprint(anatomy.model, tokenizer)
    if origin is not None and origin.loaded_fingerprint != current_fingerprint:
        origin = None
    return ModelRecord(
        name=origin.name if origin else anatomy.model.name_or_path or type(anatomy.model).__name__,
        revision=origin.revision if origin else None,
        adapter=origin.adapter if origin else None,
        fingerprint=origin.fingerprint if origin else current_fingerprint,
        dtype=str(anatomy.dtype).removeprefix("torch."),
        device=anatomy.device.type,
        n_layers=anatomy.n_layers,
        template_options=dict(execution.template_options),
        path=execution.path,
        path_reason=execution.path_reason,
        backend=execution.backend,
        # An option can hold a secret, such as a hub token.
        backend_options={name: content_hash(repr(value)) for name, value in execution.backend_options.items()},
        thinking=execution.thinking,
        max_reasoning_tokens=execution.max_reasoning_tokens,
    )


def checksum(model: nn.Module, tokenizer: Any, origin: Origin | None) -> str | None:
    """Return the checksum that a run stores, or None if the model has foreign hooks, which cannot be hashed."""
    if first_foreign_hook(model):
        return None
    live_checksum = checksums(model, tokenizer).live
    if origin is not None and origin.loaded_checksum == live_checksum:
        return origin.checksum
    return live_checksum


def require_as_loaded(model: nn.Module, tokenizer: Any, origin: Origin | None, who_loads: str) -> None:
    """Refuse a model that another process could not load again. `who_loads` starts the error: "each worker loads"."""
    if first_foreign_hook(model):
        raise InputError(f"{who_loads} its own copy, which would lack this model's hooks")
    if origin is None or checksums(model, tokenizer).live != origin.loaded_checksum:
        raise InputError(f"{who_loads} its own copy, so save this model and read it with lab.load, unchanged")

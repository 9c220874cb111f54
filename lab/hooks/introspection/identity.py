"""How a run folder recognises its model again."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from accelerate.utils import align_module_device
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from lab.hooks.engine.protocol import Engine
from lab.hooks.introspection.checksum import adapter_switches
from lab.runs.manifest import ModelRecord

_SAMPLES_A_TENSOR = 256


class Origin(NamedTuple):
    """Where `load` got a model from, and what it was like then."""

    name: str
    revision: str | None
    adapter: str | None
    fingerprint: str
    """Of the checkpoint and the adapter's files, as merging them rounds differently on each device."""
    loaded: str
    """The fingerprint of the weights as they stood after loading."""
    arguments: Mapping[str, Any]
    """With which `load` gives this model again."""
    checksum: str = ""
    """Of the checkpoint and the adapter's files."""
    loaded_checksum: str = ""
    """The live checksum after loading. While it holds, `checksum` stands for the model."""


def fingerprint(model: nn.Module, tokenizer: Any) -> str:
    """Hash the chat template, PEFT's switches and a sample of every weight.

    It says which model a direction or a probe belongs to, in any dtype and after a small edit. It cannot show that
    a model is unchanged, which is the checksum's job.
    """
    digest = hashlib.sha256(str(getattr(tokenizer, "chat_template", None)).encode())
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            digest.update(adapter_switches(module).encode())
        with align_module_device(module):  # Fetches offloaded weights.
            for weight in module.parameters(recurse=False):
                flat = weight.detach().flatten()
                # An odd step keeps the sample from running down one column.
                digest.update(flat[:: len(flat) // _SAMPLES_A_TENSOR | 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def describe(
    engine: Engine, tokenizer: Any, origin: Origin | None, template_options: Mapping[str, Any], path: str, reason: str
) -> ModelRecord:
    anatomy, model = engine.local.anatomy, engine.local.anatomy.model
    name = model.name_or_path or type(model).__name__
    now = fingerprint(model, tokenizer)
    if origin is None or origin.loaded != now:
        origin = Origin(name, None, None, now, now, {})
    return ModelRecord(
        name=origin.name,
        revision=origin.revision,
        adapter=origin.adapter,
        fingerprint=origin.fingerprint,
        dtype=str(anatomy.dtype).removeprefix("torch."),
        device=anatomy.device.type,
        n_layers=anatomy.n_layers,
        template_options=dict(template_options),
        path=path,
        path_reason=reason,
        backend=engine.backend,
    )

"""How a run folder recognises its model again."""

import hashlib
from collections.abc import Mapping
from typing import Any, NamedTuple

from accelerate.utils import align_module_device
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from lab.hooks.engine import Engine
from lab.runs.manifest import ModelRecord

_SAMPLES_A_TENSOR = 256


class Origin(NamedTuple):
    name: str
    revision: str | None
    adapter: str | None
    fingerprint: str
    """Of the checkpoint and the adapter's files, as merging them rounds differently on each device."""
    loaded: str
    """Of the weights as they stood after loading."""
    arguments: Mapping[str, Any]
    """With which `load` gives this model again."""


def fingerprint(model: nn.Module, tokenizer: Any) -> str:
    """A hash of the chat template, of PEFT's switches, and of entries spread over every weight."""
    digest = hashlib.sha256(str(getattr(tokenizer, "chat_template", None)).encode())
    for module in model.modules():
        if isinstance(module, BaseTunerLayer):
            state = (module.disable_adapters, module.active_adapters, getattr(module, "scaling", None))
            digest.update(repr(state).encode())
        with align_module_device(module):  # Fetches offloaded weights.
            for weight in module.parameters(recurse=False):
                flat = weight.detach().flatten()
                # An odd step keeps the sample from running down one column.
                digest.update(flat[:: len(flat) // _SAMPLES_A_TENSOR | 1].float().cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def describe(
    engine: Engine, tokenizer: Any, origin: Origin | None, template_options: Mapping[str, Any], path: str
) -> ModelRecord:
    anatomy, model = engine.anatomy, engine.anatomy.model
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
        path_reason=engine.reason,
        backend=engine.backend,
    )

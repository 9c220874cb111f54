"""What travels between processes. A model goes as the way to load it, and a worker loads it once."""

import io
import pickle
from typing import Any

import torch
from cloudpickle import Pickler

from lab.errors import InputError, first_line
from lab.hooks.loading import load
from lab.hooks.model import Model


def packed(value: Any) -> bytes:
    file = io.BytesIO()
    try:
        _Packer(file).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"a judge or an edit cannot be sent to the workers: {first_line(error)}") from None
    return file.getvalue()


def require_loadable(model: Model) -> None:
    """A worker's copy would silently lack whatever was done to this one."""
    origin = model._origin
    if origin is None or model._record().fingerprint != origin.fingerprint:
        raise InputError("workers load their own copy, so save this model and read it with lab.load, unchanged")
    if any(module._forward_hooks or module._forward_pre_hooks for module in model.hf_model.modules()):
        raise InputError("this model has hooks of its own, which the workers' copies would lack")
    if model._engine.backend != "lab":
        raise InputError("--ray does not go with --backend vllm, which has tensor_parallel_size for several GPUs")


class _Packer(Pickler):
    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Model):
            if value._origin is None:
                raise InputError("a judge's model must come from lab.load, so that workers can load it too")
            # Ray shows a worker only its own GPUs, so their numbers do not carry over.
            arguments = dict(value._origin.arguments)
            arguments["device"] = arguments["device"].partition(":")[0]
            return _loaded, (arguments, value._origin.fingerprint)
        if isinstance(value, torch.Tensor) and value.dtype == torch.float32:
            # Torch would send the whole of a batch's storage with each row's view of it.
            return _tensor, (value.detach().cpu().numpy(),)
        return super().reducer_override(value)


def _tensor(values: Any) -> torch.Tensor:
    return torch.from_numpy(values)


_COPIES: dict[str, Model] = {}


def _loaded(arguments: dict[str, Any], fingerprint: str) -> Model:
    if (key := repr(arguments)) not in _COPIES:
        _COPIES[key] = load(**arguments)
    if (origin := _COPIES[key]._origin) is None or origin.fingerprint != fingerprint:
        raise InputError(f"a worker found other weights at {arguments['name']}, or in its adapter")
    return _COPIES[key]

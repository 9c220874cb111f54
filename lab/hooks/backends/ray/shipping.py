"""Pickles what travels between processes. A model travels as the arguments that load it, and is loaded once."""

import io
import pickle
from typing import Any

import numpy as np
import torch
from cloudpickle import Pickler
from numpy.typing import NDArray

from lab.errors import InputError, first_line
from lab.hooks.loading import load
from lab.hooks.model import Model


def packed(value: Any, checked: set[Model] | None = None, gpus: int = 0) -> bytes:
    """Pickle `value` for a process that has `gpus` GPUs.

    `checked` collects the models that are known to be loadable. That check reads every weight, so the tasks of one
    call share one set.
    """
    file = io.BytesIO()
    try:
        _Packer(file, set() if checked is None else checked, gpus).dump(value)
    except (TypeError, pickle.PicklingError) as error:
        raise InputError(f"a judge or an edit cannot be sent to the workers: {first_line(error)}") from None
    return file.getvalue()


def require_loadable(model: Model) -> None:
    """Refuse a model of which a worker could not load an equal copy."""
    model._require_as_loaded("each worker loads")
    if model._engine.backend != "lab":
        raise InputError("--ray does not go with --backend vllm, which has tensor_parallel_size for several GPUs")


class _Packer(Pickler):
    """A pickler with its own rules for models, tensors, and objects that say how a worker rebuilds them."""

    def __init__(self, file: io.BytesIO, checked: set[Model], gpus: int) -> None:
        super().__init__(file)
        self._checked = checked
        self._gpus = gpus

    def reducer_override(self, value: Any) -> Any:
        if hasattr(type(value), "_for_a_worker"):
            return value._for_a_worker(), ()
        if isinstance(value, Model):
            if value not in self._checked:
                require_loadable(value)
                self._checked.add(value)
            assert value._origin
            arguments = {**value._origin.arguments, "device": self._device_for(value)}
            return _load_once, (arguments, value._origin.checksum)
        if isinstance(value, torch.Tensor):
            # Torch would send the whole of a batch's storage with each row's view of it. It would also put the
            # tensor on the sender's GPU, which the receiver may not have.
            entries = value.detach().cpu().flatten().clone(memory_format=torch.contiguous_format)
            return _rebuild_tensor, (entries.view(torch.uint8).numpy(), value.dtype, value.shape)
        return super().reducer_override(value)

    def _device_for(self, model: Model) -> str:
        # Ray shows a worker only its own GPUs, so their numbers do not carry over.
        if self._gpus:
            return "cuda" if self._gpus == 1 else "auto"
        return "cpu" if model._anatomy.device.type == "cuda" else model._anatomy.device.type


def _rebuild_tensor(content: NDArray[np.uint8], dtype: torch.dtype, shape: torch.Size) -> torch.Tensor:
    if not content.size:
        return torch.empty(shape, dtype=dtype)
    return torch.from_numpy(content).view(dtype).reshape(shape)


_COPIES: dict[str, Model] = {}
"""The models that this process has loaded, by the arguments that loaded them."""


def _load_once(arguments: dict[str, Any], checksum: str) -> Model:
    """Give this process's copy of a model, and require that it equals the sender's."""
    key = repr(arguments)
    if key not in _COPIES:
        _COPIES[key] = _load_whole(arguments)
    origin = _COPIES[key]._origin
    if origin is None or origin.checksum != checksum:
        raise InputError(f"a worker found other weights or settings at {arguments['name']}, or in its adapter")
    return _COPIES[key]


def _load_whole(arguments: dict[str, Any]) -> Model:
    """Load the model, and refuse to run any of it on the CPU of a worker that was given GPUs."""
    if arguments["device"] not in ("cuda", "auto"):
        return load(**arguments)
    if not torch.cuda.is_available():
        raise InputError(
            f"Ray gave it a GPU that its torch {torch.__version__} cannot use. Install a CUDA build of torch there, "
            "or pass --gpus-per-worker 0"
        )
    too_large = InputError(f"in {arguments['dtype']} it does not fit the worker's GPUs; raise --gpus-per-worker")
    try:
        model = load(**arguments)
    except torch.OutOfMemoryError:
        raise too_large from None
    if not all(weight.is_cuda for weight in model.hf_model.parameters()):
        raise too_large
    return model

"""The Python side of torch: what a tensor says of its device, and how tensors are made on one and moved."""

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils import _device

from tests.gpu.pretend import attention
from tests.gpu.pretend.places import ANYWHERE, CPU, META, Move, is_gpu, label, place_named, place_of, tensors_in

_PROPERTIES = {
    Tensor.device.__get__: lambda place: torch.device(CPU if place == ANYWHERE else place),
    Tensor.is_cuda.__get__: is_gpu,
    Tensor.is_cpu.__get__: lambda place: place in (CPU, ANYWHERE),
}
_BACKWARD = {torch.autograd.grad, torch.autograd.backward, Tensor.backward}
# A CPU computes these with several operators.
_FUSED_ON_CUDA = {F.rms_norm, torch.rms_norm}


class Functions(TorchFunctionMode):
    def __init__(self, log, operators, count, capability):
        super().__init__()
        self._log = log
        self._operators = operators
        self._count = count
        self._capability = capability

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = dict(kwargs or {})
        if function in _PROPERTIES:
            return _PROPERTIES[function](place_of(args[0]))
        if function.__name__ == "__get__" or function is torch._C._nn._parse_to:
            return function(*args, **kwargs)
        if function is torch.device:
            return function("cuda", *args) if args and type(args[0]) is int else function(*args, **kwargs)
        if function is Tensor.cpu:
            return self._move(args[0], CPU)
        if function is Tensor.cuda:
            return self._move(args[0], place_named(args[1] if args[1:] else kwargs.get("device", "cuda")))
        if function in (Tensor.to, Tensor.type_as):
            return self._to(*args, **kwargs)
        if function is Tensor.__deepcopy__:
            return label(function(*args, **kwargs), place_of(args[0]))
        if function in (Tensor.numpy, Tensor.__array__) and is_gpu(place_of(args[0])) and not kwargs.get("force"):
            self._log.refuse(f"a tensor on {place_of(args[0])} cannot be converted to numpy", TypeError)
        if function is Tensor.tolist and is_gpu(place_of(args[0])):
            self._log.count_sync()
        if function is F.scaled_dot_product_attention and is_gpu(place_of(args[0])):
            self._log.attention[attention.sdpa_kernel(self._capability, *args, **kwargs)] += 1
        if function in _FUSED_ON_CUDA and is_gpu(place_of(args[0])):
            with self._log.as_one_launch(function.__name__):
                return self._call(function, args, kwargs)
        return self._call(function, args, kwargs)

    def _call(self, function, args, kwargs):
        """Run the function on the CPU, and label the result with the device that the caller asked for."""
        asked = self._asked_place(function, kwargs)
        if asked == META:
            return function(*args, **kwargs)
        if asked:
            kwargs["device"] = CPU
        place = asked or next((place for place in map(place_of, tensors_in(args)) if place != CPU), CPU)
        self._check_generator(kwargs.get("generator"), place)
        outer_place = self._operators.default_place
        self._operators.default_place = ANYWHERE if function in _BACKWARD else place
        try:
            result = function(*args, **kwargs)
        finally:
            self._operators.default_place = outer_place
        if function is torch.as_tensor:
            return self._move(result, place)  # The result may share its memory with the argument.
        if function in (torch.tensor, Tensor.new_tensor):
            # The numbers in a list do not bring their device along.
            place = place if asked or isinstance(args[0], Tensor) else CPU
            self._operators.count_copy(CPU, place)
            return label(result, place)
        return label(result, asked) if asked and isinstance(result, Tensor) else result

    def _asked_place(self, function, kwargs):
        device = kwargs.get("device")
        if device is None and function in _device._device_constructors():
            device = _device.CURRENT_DEVICE  # Set by `with torch.device(...)`.
        return None if device is None else self._existing(place_named(device))

    def _existing(self, place):
        if is_gpu(place) and torch.device(place).index >= self._count:
            raise RuntimeError("CUDA error: invalid device ordinal")
        return place

    def _check_generator(self, generator, place):
        if generator is not None and place != ANYWHERE and (generator.device.type == "cuda") != is_gpu(place):
            self._log.refuse(f"a generator on {generator.device} cannot fill a tensor on {place}")

    def _to(self, tensor, *args, copy=False, **kwargs):
        source = place_of(tensor)
        if args and isinstance(args[0], Tensor):
            target = place_of(args[0])
            dtype = args[0].dtype
            non_blocking = kwargs.get("non_blocking", False)
        else:
            args = [place_named(arg) if type(arg) is int else arg for arg in args]
            if type(kwargs.get("device")) is int:
                kwargs["device"] = place_named(kwargs["device"])
            device, dtype, non_blocking, _ = torch._C._nn._parse_to(*args, **kwargs)
            target = source if device is None else place_named(device)
        if META in (source, target):
            return tensor.to(META if target == META else CPU, dtype)
        return self._move(tensor.to(dtype=dtype or tensor.dtype, copy=copy), target, non_blocking)

    def _move(self, tensor, target, non_blocking=False):
        source = place_of(tensor)
        if target in (source, ANYWHERE):
            return tensor
        self._operators.count_copy(source, self._existing(target), non_blocking)
        return Move.apply(tensor, target)

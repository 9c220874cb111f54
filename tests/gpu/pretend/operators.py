"""CUDA's rules on mixing devices, applied to every operator, those of a backward pass included."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from tests.gpu.pretend import attention
from tests.gpu.pretend.places import ANYWHERE, CPU, META, is_gpu, label, place_of, tensors_in

aten = torch.ops.aten
_INDEXING = {aten.index.Tensor, aten.index_put.default, aten.index_put_.default, aten._index_put_impl_.default}
# The host needs their result, or its size, before it can go on.
_SYNCING = {aten._local_scalar_dense.default, aten.nonzero.default, aten.equal.default, aten._unique2.default}
_PRODUCTS = {aten.mm.default, aten.addmm.default, aten.linear.default}
_REFUSING_CPU_SCALARS = {aten.stack.default, aten.cat.default}


class Operators(TorchDispatchMode):
    def __init__(self, log, capability):
        super().__init__()
        self._log = log
        self._capability = capability
        self.default_place = CPU
        """Where an operator with no tensor among its inputs puts its result."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        # Nothing below needs the Python layer, and going through it would double the time.
        with torch._C.DisableTorchFunction():
            if operator.is_view:
                result = operator(*args, **kwargs)
                # In inference mode `to` and `reshape` arrive whole, and they may copy.
                return label(result, place_of(args[0])) if isinstance(result, torch.Tensor) else result
            if operator.__name__.startswith(("_foreach", "_fused")):
                return self._run_on_lists(operator, args, kwargs)
            inputs = list(tensors_in((*args, *kwargs.values())))
            place = self._common_place(operator, args, inputs) if inputs else self.default_place
            if is_gpu(place) and "empty" not in operator.__name__:
                self._log.launches[operator.__name__] += 1
            if operator in _SYNCING and is_gpu(place):
                self._log.count_sync()
            if operator in _PRODUCTS and is_gpu(place):
                self._log.gpus_used.add(place)
                if not inputs[0].is_floating_point():
                    self._log.refuse(f"{operator} is not implemented for {inputs[0].dtype} on {place}")
            result = self._run(operator, place, args, kwargs)
            _label_new_tensors(result, inputs, place)
            return result

    def _run(self, operator, place, args, kwargs):
        if operator is aten._flash_attention_forward.default:
            self._log.attention["varlen flash"] += 1
            return attention.varlen_flash(self._capability, *args, **kwargs)
        if operator is aten.histc.default and is_gpu(place):
            # Only CUDA counts integers, and transformers' experts rely on it.
            return operator(args[0].float(), *args[1:], **kwargs).to(args[0].dtype)
        return operator(*args, **kwargs)

    def _common_place(self, operator, args, inputs):
        bound = self._bound_inputs(operator, args, inputs)
        places = {place_of(tensor) for tensor in bound}
        definite = places - {ANYWHERE, META}
        # The autograd engine moves a scalar gradient to its input's device before it adds it up.
        adds_scalar_gradients = self.default_place == ANYWHERE and all(tensor.ndim == 0 for tensor in bound)
        if len(definite) > 1 and not adds_scalar_gradients:
            self._log.refuse(f"{operator} got tensors on {' and '.join(sorted(definite))}")
        if definite:
            return max(definite)
        return ANYWHERE if ANYWHERE in places else CPU

    def _bound_inputs(self, operator, args, inputs):
        """The inputs that have to be on one device."""
        if operator is aten.copy_.default:
            self.count_copy(place_of(args[1]), place_of(args[0]), *args[2:])
            return inputs[:1]
        if operator.__name__.startswith(("new_", "set_")):
            return inputs[:1]
        if operator in _REFUSING_CPU_SCALARS:
            return inputs
        if operator in _INDEXING:
            cpu_indices = {id(index) for index in args[1] if index is not None and place_of(index) == CPU}
            if cpu_indices and is_gpu(place_of(args[0])):
                self._log.count_sync()
            inputs = [args[0], *(tensor for tensor in inputs[1:] if id(tensor) not in cpu_indices)]
        written = args[0] if operator._schema.is_mutable and args else None
        return [tensor for tensor in inputs if tensor.ndim or tensor is written or place_of(tensor) != CPU]

    def count_copy(self, source, target, non_blocking=False):
        if source != target and not {source, target} & {ANYWHERE, META}:
            self._log.count_copy()
            if CPU in (source, target) and not non_blocking:
                self._log.count_sync()

    def _run_on_lists(self, operator, args, kwargs):
        """An optimiser's lists may span devices, as long as the tensors at each index are together."""
        lists = [arg for arg in args if isinstance(arg, list | tuple) and arg and isinstance(arg[0], torch.Tensor)]
        groups = list(zip(*lists, strict=True))
        for group in groups:
            places = {place_of(tensor) for tensor in group if tensor.ndim} - {ANYWHERE}
            if len(places) > 1:
                self._log.refuse(f"{operator} got tensors on {' and '.join(sorted(places))}")
        results = operator(*args, **kwargs)
        for result, group in zip(results or (), groups, strict=False):
            label(result, place_of(group[0]))
        return results


def _label_new_tensors(result, inputs, place):
    known = {_storage_id(tensor) for tensor in inputs}
    for tensor in tensors_in([result]):
        if _storage_id(tensor) not in known:
            label(tensor, place)


def _storage_id(tensor):
    return tensor.untyped_storage()._cdata if tensor.layout == torch.strided else None

"""A copy of a model whose weights can be changed and saved, while the model itself stays as it is."""

import copy
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import align_module_device
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils.other import AuxiliaryTrainingWrapper
from torch import Tensor, nn
from transformers import GenerationConfig, PreTrainedConfig

from lab.errors import InputError, first_line

# What accelerate and PEFT attach to a model. The copy is neither spread over devices nor saved as an adapter.
_NOT_COPIED = ("forward", "_old_forward", "_hf_hook", "hf_device_map", "_hf_peft_config_loaded", "peft_config")
# Half precision rounds a small change away. A checkpoint must keep this share of the change.
_MIN_SHARE_KEPT = 0.9


class CheckpointCopy:
    """Shares each weight with the model until it is changed. Changed weights are on the CPU, in float32."""

    def __init__(self, hf_model: Any) -> None:
        self.model = _copy_module(hf_model, configs={})
        self._originals: dict[nn.Parameter, Tensor] = {}
        self._merge_adapters(self.model, "")

    def writable(self, module: nn.Module, name: str) -> Tensor:
        """Return the values of a parameter of the copy, to be changed in place."""
        parameter = module.get_parameter(name)
        if parameter not in self._originals:
            original = parameter.data
            parameter = nn.Parameter(original.to("cpu", torch.float32, copy=True), requires_grad=False)
            module.register_parameter(name, parameter)
            self._originals[parameter] = original
        return parameter.data

    def save(self, folder: Path, model_dtype: torch.dtype, dtype: torch.dtype) -> None:
        """Write the weights and the configs. The copy cannot be changed after that."""
        self._round(model_dtype, dtype)
        self._separate_shared_weights()
        self._untie_if_different()
        # transformers refuses to save generation settings that it loads with only a warning.
        generation_config = self.model.generation_config
        self.model.generation_config = GenerationConfig()
        self.model.save_pretrained(folder, max_shard_size="5GB")
        generation_config.to_json_file(folder / "generation_config.json")

    def _merge_adapters(self, parent: nn.Module, prefix: str) -> None:
        """Replace every PEFT layer below `parent` with a plain layer."""
        for name, child in parent.named_children():
            if isinstance(child, BaseTunerLayer | AuxiliaryTrainingWrapper):
                try:
                    child = self._merged(child)
                except (ValueError, RuntimeError, TypeError, AttributeError) as error:
                    raise InputError(f"the adapter on {prefix}{name} cannot be merged: {first_line(error)}") from None
                setattr(parent, name, child)
            self._merge_adapters(child, f"{prefix}{name}.")

    def _merged(self, layer: Any) -> nn.Module:
        """Return the plain layer that computes what a PEFT layer does."""
        # PEFT merges in place, so the layer first gets weights of its own.
        for module in layer.modules():
            for name, _ in list(module.named_parameters(recurse=False)):
                self.writable(module, name)
        layer.to("cpu")
        if layer.disable_adapters:
            return layer.original_module if isinstance(layer, AuxiliaryTrainingWrapper) else layer.get_base_layer()
        if hasattr(layer, "unload_and_optionally_merge_module"):
            return layer.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
        if not layer.merged:
            layer.merge()
        return layer.get_base_layer()

    def _round(self, model_dtype: torch.dtype, dtype: torch.dtype) -> None:
        """Convert the weights to the dtype in which they are saved, and refuse if that rounds the changes away.

        The share that is kept is (change . rounded change) / (change . change), over all changed weights.
        """
        intended = 0.0
        surviving = 0.0
        for parameter in self.model.parameters():
            original = self._originals.get(parameter)
            if original is None:
                if parameter.dtype == model_dtype and dtype != model_dtype:
                    parameter.data = parameter.data.cpu().to(dtype)
                continue
            before = original.to("cpu", torch.float32)
            change = parameter.data - before
            # A weight that the model keeps in float32 beside others in half precision stays so.
            saved_dtype = dtype if original.dtype == model_dtype else original.dtype
            parameter.data = parameter.data.to(saved_dtype)
            rounded_change = parameter.data - before.to(saved_dtype)
            intended += float(change.square().sum())
            surviving += float((change * rounded_change.float()).sum())
        if surviving < _MIN_SHARE_KEPT * intended:
            name = str(dtype).removeprefix("torch.")
            raise InputError(
                f"the change to the weights is so small that {name} would keep only {surviving / intended:.0%} of it; "
                'bake with dtype="float32"'
            )

    def _separate_shared_weights(self) -> None:
        """Give layers that an adapter has replicated weights of their own, since safetensors cannot share any."""
        head = self.model.get_output_embeddings().weight
        seen = set()
        for parameter in self.model.parameters():
            address = (parameter.device, parameter.data_ptr())
            if address in seen and parameter is not head:
                parameter.data = parameter.data.to("cpu", copy=True)
            seen.add(address)

    def _untie_if_different(self) -> None:
        """Untie the head from the embedding if they now differ, so that a change to one does not reach the other."""
        embedding = self.model.get_input_embeddings()
        head = self.model.get_output_embeddings()
        if not torch.equal(embedding.weight.cpu(), head.weight.cpu()):
            self.model.config.tie_word_embeddings = False
            self.model.config.get_text_config().tie_word_embeddings = False
        elif getattr(self.model.config, "tie_word_embeddings", False):
            head.weight = embedding.weight


def _copy_module(module: nn.Module, configs: dict[int, Any]) -> Any:
    """Copy the modules and configs, but not the weights' values. `configs` is the memo of `deepcopy`."""
    duplicate = object.__new__(type(module))
    for name, value in vars(module).items():
        if isinstance(value, PreTrainedConfig):
            value = copy.deepcopy(value, configs)
        elif isinstance(value, dict | list | set):
            value = copy.copy(value)
        if name not in _NOT_COPIED:
            vars(duplicate)[name] = value
    with align_module_device(module, "cpu" if _is_offloaded(module) else None):
        for name, parameter in module.named_parameters(recurse=False):
            duplicate._parameters[name] = nn.Parameter(parameter.data, requires_grad=False)
        duplicate._buffers = dict(module._buffers)
    for name, child in module._modules.items():
        duplicate._modules[name] = None if child is None else _copy_module(child, configs)
    return duplicate


def _is_offloaded(module: nn.Module) -> bool:
    return any(parameter.is_meta for parameter in module.parameters(recurse=False))

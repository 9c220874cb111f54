"""Where things are in a transformers model, found from its structure and not from its name."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any, NamedTuple

import torch
from peft import PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn
from transformers.pytorch_utils import Conv1D

from lab.errors import InputError
from lab.hooks.checks import whole
from lab.hooks.hook_names import layer_number
from lab.hooks.introspection.observation import Observation, observe

_SITE_NAMES = {
    "attention": ("self_attn", "attn", "attention", "self_attention", "linear_attn"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2"),
}
# As in Gemma 2, where what a sublayer adds to the stream is its output, normalised.
_POST_NORMS = ("post_feedforward_layernorm", "post_mlp_layernorm")


class Projection(NamedTuple):
    module: nn.Module
    inputs: int
    outputs: int


class Anatomy:
    def __init__(self, model: Any) -> None:
        self.model = _unwrap(model)
        self.config = self.model.config.get_text_config()
        self.blocks_name, self.blocks = _find_blocks(self.model, getattr(self.config, "num_hidden_layers", None))
        self.checkpoint_blocks_name = self.blocks_name
        """Differs where only the language model of a multimodal checkpoint was loaded."""
        self.n_layers = len(self.blocks)
        self.d_model: int = self.config.hidden_size
        self.vocab_size: int = self.model.get_input_embeddings().weight.shape[0]
        self.context, self.batch_safe_length = _length_limits(self.config)
        self.shares_outliers = any(map(_picks_outliers, self.blocks.modules()))
        if self.shares_outliers:
            self.batch_safe_length = 0

    @property
    def device(self) -> torch.device:
        """Where the ids go. Offloaded weights are on `meta`, and accelerate moves inputs by itself."""
        device = self.model.get_input_embeddings().weight.device
        return torch.device("cpu") if device.type == "meta" else device

    @property
    def dtype(self) -> torch.dtype:
        return self.model.get_input_embeddings().weight.dtype

    @property
    def is_rotary(self) -> bool:
        return bool(getattr(self.config, "rope_parameters", None))

    @property
    def stock_attention(self) -> str:
        """In half precision, eager attention rounds large scores coarsely. SDPA does not, but it has no cap."""
        capped = getattr(self.config, "attn_logit_softcapping", None)
        return "sdpa" if self.dtype.itemsize < 4 and self.model._supports_sdpa and not capped else "eager"

    def layer(self, layer: int | str, site: str = "residual") -> int:
        index = whole(layer_number(layer, site), "layer")
        if not -self.n_layers <= index < self.n_layers:
            raise InputError(f"layer {index} is out of range: the model has layers 0 to {self.n_layers - 1}")
        as_added = isinstance(layer, str) and layer.endswith(("hook_attn_out", "hook_mlp_out"))
        if as_added and any(hasattr(self.blocks[index], norm) for norm in _POST_NORMS):
            raise InputError(f"in this model {layer} comes after a norm, and our {site} site comes before it")
        before_rotation = isinstance(layer, str) and layer.endswith(("hook_q", "hook_k"))
        if before_rotation and self.is_rotary:
            raise InputError(
                f"in this model {layer} comes before the rotation, and our {site} site comes after it, as "
                f"hook_rot_{site[0]} does"
            )
        return index % self.n_layers

    def site(self, site: str, layer: int) -> nn.Module:
        """Give the module whose output is the residual, attention or mlp site."""
        if site == "residual":
            return self.blocks[layer]
        module = self.sublayer(site, layer)
        if module is None:
            raise InputError(f"block {layer} of this model has no {site} module")
        if "residual" in inspect.signature(module.forward).parameters:
            raise InputError(f"this model's {site} module adds the residual itself, so it has no output of its own")
        return module

    def sublayer(self, kind: str, layer: int) -> nn.Module | None:
        """Give a block's attention or its mlp, if it has one."""
        children = dict(self.blocks[layer].named_children())
        return next((children[name] for name in _SITE_NAMES[kind] if name in children), None)

    def layers_by_module(self) -> dict[nn.Module, int]:
        return {module: layer for layer, block in enumerate(self.blocks) for module in block.modules()}

    @staticmethod
    def input_width(module: nn.Module) -> int | None:
        """Give the number of inputs of a linear layer, or None for any other module."""
        base: Any = module.get_base_layer() if isinstance(module, BaseTunerLayer) else module
        return base.nx if isinstance(base, Conv1D) else getattr(base, "in_features", None)

    @cached_property
    def observation(self) -> Observation:
        """What one short pass shows of the model. Only the sites inside a block need it."""
        return observe(self)

    def name_in_checkpoint(self, name: str) -> str:
        """Give the name that a module of the blocks has in the checkpoint's own class."""
        return self.checkpoint_blocks_name + name.removeprefix(self.blocks_name)

    @property
    def projections(self) -> dict[str, Projection]:
        """Linear layers inside the blocks, by their name in the base model. A PEFT layer counts as one."""
        return dict(_find_projections(self.blocks, self.blocks_name))

    @cached_property
    def experts(self) -> dict[str, nn.Module]:
        """Modules that hold the weights of all of a block's experts."""
        experts = {}
        for name, module in self.blocks.named_modules(prefix=self.blocks_name):
            name = name.replace(".base_layer", "")  # PEFT wraps experts whose parameters an adapter targets.
            is_experts = name.endswith("experts") or "Expert" in type(module).__name__
            if is_experts and list(module.parameters(recurse=False)):
                experts[name] = module
        return experts

    @cached_property
    def fused_experts(self) -> dict[str, nn.Module]:
        """Those that run all experts in one call on unquantised, stacked weights, so that noise can be added."""
        fused = {}
        for name, module in self.experts.items():
            weights = list(module.parameters(recurse=False))
            unquantised = all(weight.is_floating_point() and weight.dtype.itemsize > 1 for weight in weights)
            if name.endswith("experts") and unquantised and any(weight.ndim == 3 for weight in weights):
                fused[name] = module
        return fused

    @contextmanager
    def borrowed(self, attention: str) -> Iterator[None]:
        """The model in evaluation mode under an attention implementation, put back afterwards."""
        training = [module for module in self.model.modules() if module.training]
        before = self.config._attn_implementation_internal
        try:
            for module in training:
                module.training = False
            # The public setter would overwrite the settings of sub-configs too.
            self.config._attn_implementation_internal = attention
            yield
        finally:
            self.config._attn_implementation_internal = before
            for module in training:
                module.training = True


def _unwrap(model: Any) -> Any:
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, PeftModel):
        for config in model.peft_config.values():
            check_acts_on_weights(config)
        model = model.get_base_model()
    if not hasattr(model, "generate") or model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise InputError(f"{type(model).__name__} is not a transformers causal language model")
    return model


def check_acts_on_weights(config: Any) -> None:
    """Refuse adapters that add tokens or look at the whole sequence: their rows have no token spans to speak of."""
    if config.is_prompt_learning or config.peft_type in ("ADAPTION_PROMPT", "XLORA", "POLY"):
        raise InputError(f"{config.peft_type.value} adapters are not supported; use one that changes weights, as LoRA")
    if getattr(config, "alora_invocation_tokens", None):
        raise InputError("activated LoRA (alora_invocation_tokens) is not supported")


def _find_blocks(model: nn.Module, count: int | None) -> tuple[str, nn.ModuleList]:
    lists = [(name, module) for name, module in model.named_modules() if isinstance(module, nn.ModuleList)]
    if not lists:
        raise InputError(f"found no list of blocks in {type(model).__name__}")
    return max(lists, key=lambda item: (len(item[1]) == count, sum(p.numel() for p in item[1].parameters())))


def _find_projections(parent: nn.Module, prefix: str) -> Iterator[tuple[str, Projection]]:
    for child_name, child in parent.named_children():
        name = f"{prefix}.{child_name}"
        base: Any = child.get_base_layer() if isinstance(child, BaseTunerLayer) else child
        if type(base).__name__.endswith("Router"):
            # Llama 4's router is a linear layer that also picks the experts. No other model's router is edited.
            continue
        if isinstance(base, Conv1D):
            yield name, Projection(child, base.nx, base.nf)
        elif hasattr(base, "in_features") and hasattr(base, "out_features"):
            yield name, Projection(child, base.in_features, base.out_features)
        else:
            yield from _find_projections(base, name)


def _picks_outliers(module: nn.Module) -> bool:
    """An 8-bit layer of bitsandbytes keeps a feature unrounded for all tokens if any one token's value is large."""
    return bool(getattr(getattr(module, "state", None), "threshold", 0))


def _length_limits(config: Any) -> tuple[int | None, int | None]:
    """The context length, and the length past which a row's positions change what its batch-mates compute."""
    stated = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0
    context, thresholds = stated, []
    rotary = getattr(config, "rope_parameters", None) or {}
    for rope in [rotary, *(value for value in rotary.values() if isinstance(value, dict))]:
        kind = rope.get("rope_type") or ""
        original = rope.get("original_max_position_embeddings") or stated
        if "dynamic" in kind:
            thresholds.append(stated)
        elif kind == "longrope":
            thresholds.append(original)
        if kind in ("dynamic", "yarn"):
            context = max(context, int(original * (rope.get("factor") or 1)))
    if getattr(config, "attn_temperature_tuning", False):
        thresholds.append(config.floor_scale - 1)
    return (context if context > 0 else None), min(thresholds, default=None)

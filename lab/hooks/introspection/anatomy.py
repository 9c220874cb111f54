"""Finds the parts of a transformers model from its structure, so that no list of architectures is needed."""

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
from lab.hooks.attention.taps import TAPPED
from lab.hooks.checks import whole
from lab.hooks.hook_names import layer_number
from lab.hooks.introspection.observation import Observation, observe

# The names that families of models give to the two sublayers of a block.
_SUBLAYER_NAMES = {
    "attention": ("self_attn", "attn", "attention", "self_attention", "linear_attn"),
    "mlp": ("mlp", "feed_forward", "block_sparse_moe", "ffn", "fc2"),
}
NORMS_AFTER_MLP = ("post_feedforward_layernorm", "post_mlp_layernorm")
"""A block with one of these, as in Gemma 2, normalises each sublayer's output before it adds that to the stream."""


class Projection(NamedTuple):
    """A linear layer, with its numbers of input and output features."""

    module: nn.Module
    inputs: int
    outputs: int


class Anatomy:
    """The blocks, sublayers, linear layers and limits of one model."""

    def __init__(self, model: Any) -> None:
        self.model = _unwrap(model)
        self.config = self.model.config.get_text_config()
        self.blocks_name, self.blocks = _find_blocks(self.model, getattr(self.config, "num_hidden_layers", None))
        self.checkpoint_blocks_name = self.blocks_name
        """It differs from `blocks_name` where only the language model of a multimodal checkpoint was loaded."""
        self.n_layers = len(self.blocks)
        self.d_model: int = self.config.hidden_size
        self.vocab_size: int = self.model.get_input_embeddings().weight.shape[0]
        self.context = _context_length(self.config)
        """The most tokens that a row may have, or None if the config states no limit."""
        self.shares_outliers = any(map(_picks_outliers, self.blocks.modules()))
        """Whether the model has 8-bit layers, in which the tokens of a batch affect each other."""
        self.batch_safe_length = 0 if self.shares_outliers else _batch_safe_length(self.config)
        """A longer row would change what the other rows of its batch compute. None means that no row would."""

    @property
    def device(self) -> torch.device:
        """The device for the token ids. If the embedding is offloaded, accelerate moves them on from the CPU."""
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
        """The attention implementation of transformers that serves as the reference for this model."""
        # In half precision, eager attention rounds large scores coarsely. SDPA does not, but it cannot cap them.
        is_half_precision = self.dtype.itemsize < 4
        caps_scores = getattr(self.config, "attn_logit_softcapping", None)
        return "sdpa" if is_half_precision and self.model._supports_sdpa and not caps_scores else "eager"

    @property
    def projections(self) -> dict[str, Projection]:
        """The linear layers inside the blocks, by their name in the base model. A PEFT layer counts as one."""
        return dict(_find_projections(self.blocks, self.blocks_name))

    @cached_property
    def experts(self) -> dict[str, nn.Module]:
        """The modules that each hold the weights of all of a block's experts."""
        experts = {}
        for name, module in self.blocks.named_modules(prefix=self.blocks_name):
            name = name.replace(".base_layer", "")  # PEFT wraps experts whose parameters an adapter targets.
            is_experts = name.endswith("experts") or "Expert" in type(module).__name__
            if is_experts and list(module.parameters(recurse=False)):
                experts[name] = module
        return experts

    @cached_property
    def fused_experts(self) -> dict[str, nn.Module]:
        """The `experts` that run in one call on stacked, unquantised weights. Only these can take weight noise."""
        fused = {}
        for name, module in self.experts.items():
            weights = list(module.parameters(recurse=False))
            is_unquantised = all(weight.is_floating_point() and weight.dtype.itemsize > 1 for weight in weights)
            is_stacked = any(weight.ndim == 3 for weight in weights)
            if name.endswith("experts") and is_unquantised and is_stacked:
                fused[name] = module
        return fused

    @cached_property
    def observation(self) -> Observation:
        """What one short forward pass shows of the model. Only the sites inside a block need it."""
        with self.borrowed(TAPPED[self.stock_attention]):
            return observe(self.model, self.blocks_name, self.layers_by_module(), self.device)

    def layer(self, layer: int | str, site: str = "residual") -> int:
        """Check a layer's number or hook name, and return its number counted from 0."""
        index = whole(layer_number(layer, site), "layer")
        if not -self.n_layers <= index < self.n_layers:
            raise InputError(f"layer {index} is out of range: the model has layers 0 to {self.n_layers - 1}")
        if isinstance(layer, str):
            self._check_name_means_site(layer, site, self.blocks[index])
        return index % self.n_layers

    def site(self, site: str, layer: int) -> nn.Module:
        """Return the module whose output is the residual, attention or mlp site."""
        if site == "residual":
            return self.blocks[layer]
        module = self.sublayer(site, layer)
        if module is None:
            raise InputError(f"block {layer} of this model has no {site} module")
        if "residual" in inspect.signature(module.forward).parameters:
            raise InputError(f"this model's {site} module adds the residual itself, so it has no output of its own")
        return module

    def sublayer(self, kind: str, layer: int) -> nn.Module | None:
        """Return a block's "attention" or its "mlp", or None if it has none."""
        return first_child(self.blocks[layer], _SUBLAYER_NAMES[kind])

    def layers_by_module(self) -> dict[nn.Module, int]:
        """Map every module inside the blocks to the number of its block."""
        return {module: layer for layer, block in enumerate(self.blocks) for module in block.modules()}

    def name_in_checkpoint(self, name: str) -> str:
        """Return the name that a module of the blocks has in the checkpoint's own class."""
        return self.checkpoint_blocks_name + name.removeprefix(self.blocks_name)

    @staticmethod
    def input_width(module: nn.Module) -> int | None:
        """Return the number of inputs of a linear layer, or None for any other module."""
        base = _without_adapter(module)
        return base.nx if isinstance(base, Conv1D) else getattr(base, "in_features", None)

    @contextmanager
    def borrowed(self, attention: str) -> Iterator[None]:
        """Put the model in evaluation mode under an attention implementation, and restore both afterwards."""
        training_modules = [module for module in self.model.modules() if module.training]
        previous_attention = self.config._attn_implementation_internal
        try:
            for module in training_modules:
                module.training = False
            # The public setter would overwrite the settings of sub-configs too.
            self.config._attn_implementation_internal = attention
            yield
        finally:
            self.config._attn_implementation_internal = previous_attention
            for module in training_modules:
                module.training = True

    def _check_name_means_site(self, name: str, site: str, block: nn.Module) -> None:
        """Refuse a TransformerLens name that stands, in this model, for another value than our site does."""
        if name.endswith(("hook_attn_out", "hook_mlp_out")) and any(hasattr(block, norm) for norm in NORMS_AFTER_MLP):
            raise InputError(f"in this model {name} comes after a norm, and our {site} site comes before it")
        if name.endswith(("hook_q", "hook_k")) and self.is_rotary:
            raise InputError(
                f"in this model {name} comes before the rotation, and our {site} site comes after it, as "
                f"hook_rot_{site[0]} does"
            )


def first_child(module: nn.Module | None, names: tuple[str, ...]) -> nn.Module | None:
    """Return the module's child with the first of these names that it has, or None."""
    children = {} if module is None else dict(module.named_children())
    for name in names:
        if name in children:
            return children[name]
    return None


def check_acts_on_weights(config: Any) -> None:
    """Refuse a PEFT adapter that adds tokens or looks at the whole sequence, which would shift or mix positions."""
    if config.is_prompt_learning or config.peft_type in ("ADAPTION_PROMPT", "XLORA", "POLY"):
        raise InputError(f"{config.peft_type.value} adapters are not supported; use one that changes weights, as LoRA")
    if getattr(config, "alora_invocation_tokens", None):
        raise InputError("activated LoRA (alora_invocation_tokens) is not supported")


def _unwrap(model: Any) -> Any:
    """Take off the wrappers of `torch.compile` and PEFT, and check that a causal language model is inside."""
    model = getattr(model, "_orig_mod", model)
    if isinstance(model, PeftModel):
        for config in model.peft_config.values():
            check_acts_on_weights(config)
        model = model.get_base_model()
    if not hasattr(model, "generate") or model.config.is_encoder_decoder or model.get_output_embeddings() is None:
        raise InputError(f"{type(model).__name__} is not a transformers causal language model")
    return model


def _without_adapter(module: nn.Module) -> Any:
    return module.get_base_layer() if isinstance(module, BaseTunerLayer) else module


def _find_blocks(model: nn.Module, stated_layers: int | None) -> tuple[str, nn.ModuleList]:
    """Pick the list of modules that is as long as the config says. Among several, pick the one with most weights."""
    lists = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    if not lists:
        raise InputError(f"found no list of blocks in {type(model).__name__}")

    def preference(name: str) -> tuple[bool, int]:
        n_weights = sum(weight.numel() for weight in lists[name].parameters())
        return len(lists[name]) == stated_layers, n_weights

    blocks_name = max(lists, key=preference)
    return blocks_name, lists[blocks_name]


def _find_projections(parent: nn.Module, prefix: str) -> Iterator[tuple[str, Projection]]:
    for child_name, child in parent.named_children():
        name = f"{prefix}.{child_name}"
        base = _without_adapter(child)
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
    """Recognise an 8-bit layer of bitsandbytes, which leaves a feature unrounded for all tokens if one has it large."""
    state = getattr(module, "state", None)
    return bool(getattr(state, "threshold", 0))


def _stated_length(config: Any) -> int:
    return getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None) or 0


def _rope_settings(config: Any) -> list[dict[str, Any]]:
    """List the settings of the rotary embeddings. Some models have a set of them for each type of layer."""
    settings = getattr(config, "rope_parameters", None) or {}
    return [settings, *(value for value in settings.values() if isinstance(value, dict))]


def _trained_length(config: Any, rope: dict[str, Any]) -> int:
    return rope.get("original_max_position_embeddings") or _stated_length(config)


def _context_length(config: Any) -> int | None:
    """Return the length that the config states, or the greater one to which rotary scaling stretches it."""
    length = _stated_length(config)
    for rope in _rope_settings(config):
        if rope.get("rope_type") in ("dynamic", "yarn"):
            factor = rope.get("factor") or 1
            length = max(length, int(_trained_length(config, rope) * factor))
    return length if length > 0 else None


def _batch_safe_length(config: Any) -> int | None:
    """Return the length past which the model rescales a whole batch because of its longest row."""
    thresholds = []
    for rope in _rope_settings(config):
        rope_type = rope.get("rope_type") or ""
        if "dynamic" in rope_type:
            thresholds.append(_stated_length(config))
        elif rope_type == "longrope":
            thresholds.append(_trained_length(config, rope))
    if getattr(config, "attn_temperature_tuning", False):
        thresholds.append(config.floor_scale - 1)
    return min(thresholds, default=None)

"""The one reader of a LoRA's `adapter_config.json`. It needs neither PEFT nor torch.

A LoRA adds `scale * B @ A` to each weight that it targets. A and B are called its factors.
"""

import math
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any, Self, TypeVar

from pydantic import BaseModel, PositiveInt

from lab.errors import InputError, validated
from lab.files.documents import read_json_object

T = TypeVar("T")

# The files in an adapter's folder.
CONFIG = "adapter_config.json"
WEIGHTS = "adapter_model.safetensors"
PICKLED_WEIGHTS = "adapter_model.bin"

PEFT_PREFIX = "base_model.model."
"""PEFT puts this before each module's name in a saved adapter."""

PLAIN_OPTIONS = (
    # These describe the adapter.
    *("task_type", "peft_type", "auto_mapping", "peft_version", "base_model_name_or_path", "revision"),
    # These say where the factors go, and how their product is scaled.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "fan_in_fan_out"),
    *("r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora"),
    # These matter only in training, or only together with another option.
    *("inference_mode", "runtime_config", "lora_dropout", "init_lora_weights", "ensure_weight_tying", "bias"),
    *("loftq_config", "eva_config", "corda_config", "astra_config", "lora_ga_config"),
    *("megatron_core", "qalora_group_size"),
)
"""Under these options, each pair of factors adds its scaled product to a weight."""

DENSE_OPTIONS = ("use_dora", "modules_to_save")
"""Under these options, the adapter is still a change to the base's weights, but not one of low rank."""

OTHER_OPTIONS = (
    *("lora_bias", "layer_replication", "target_parameters", "trainable_token_indices", "use_qalora", "use_bdlora"),
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "monteclora_config", "velora_config"),
    "megatron_config",
)
"""Only PEFT itself can apply these options."""

# The values of `init_lora_weights` that leave the base model's weights as they were.
_INITS_THAT_KEEP_THE_BASE = (True, False, "gaussian", "eva", "orthogonal", "mica", "nora")


class LoraOptions(BaseModel, allow_inf_nan=False):
    """The options that say what a LoRA's tensors mean. Their names and defaults are PEFT's."""

    r: PositiveInt = 8
    lora_alpha: float = 8
    rank_pattern: dict[str, PositiveInt] = {}
    alpha_pattern: dict[str, float] = {}
    use_rslora: bool = False
    use_dora: bool = False
    ensure_weight_tying: bool = False
    init_lora_weights: Any = True
    base_model_name_or_path: Any = None
    unknown_options: list[str] = []
    """The options that the config turns on and that none of this module's lists has. A later PEFT may add some."""

    @classmethod
    def from_config(cls, config: Mapping[str, Any]) -> Self:
        """Pick these options out of a whole adapter config, and check their values."""
        values = {name: config.get(name) for name in cls.model_fields}
        known = (*PLAIN_OPTIONS, *DENSE_OPTIONS, *OTHER_OPTIONS)
        values["unknown_options"] = [option for option, value in config.items() if value and option not in known]
        return validated(cls, values)

    def rank_of(self, module: str) -> int:
        """Return the rank of the factors on the module with this name."""
        return _value_for_module(self.rank_pattern, module, self.r)

    def scale_of(self, module: str) -> float:
        """Return what multiplies `B @ A` on this module: alpha / rank, or alpha / sqrt(rank) under rsLoRA."""
        alpha = _value_for_module(self.alpha_pattern, module, self.lora_alpha)
        rank = self.rank_of(module)
        return alpha / (math.sqrt(rank) if self.use_rslora else rank)


def read_lora_options(folder: Path) -> LoraOptions:
    """Read an adapter's config, and refuse an adapter whose effect on the weights only PEFT can work out."""
    config = read_json_object(folder / CONFIG)
    if config.get("peft_type") != "LORA":
        raise InputError(f"it is of type {config.get('peft_type')}, and only LoRA is read; merge it first")
    if alters_base(config):
        raise InputError(f"init_lora_weights={config['init_lora_weights']} may alter the base; merge it first")
    for option in OTHER_OPTIONS:
        if config.get(option):
            raise InputError(f"{option} is not supported; merge it first")
    return LoraOptions.from_config(config)


def alters_base(config: Mapping[str, Any]) -> bool:
    """Say whether the adapter's initialisation moved part of the base's weights into the factors, as PiSSA does."""
    return config.get("init_lora_weights", True) not in _INITS_THAT_KEEP_THE_BASE


def _value_for_module(patterns: Mapping[str, T], module: str, default: T) -> T:
    """Return the value of the first pattern that matches the end of the module's name, as PEFT does."""
    try:
        for pattern, value in patterns.items():
            if re.match(rf"(.*\.)?({pattern})$", module):
                return value
    except re.error as error:
        raise InputError(f"a rank or alpha pattern is not a regular expression: {error}") from None
    return default

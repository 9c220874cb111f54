"""Estimates the memory that a token needs, from the model's config. All sizes are in bytes."""

from typing import Any

import psutil
import torch

from lab.hooks.introspection.anatomy import Anatomy

_FLOAT32 = 4
# We allow for three float32 copies of each logit.
_BYTES_PER_LOGIT = 3 * _FLOAT32


class MemoryEstimate:
    """The sizes from which the scheduler works out how many rows fit in a batch."""

    def __init__(self, anatomy: Anatomy) -> None:
        self._anatomy = anatomy
        self.bytes_per_entry = anatomy.dtype.itemsize
        config = anatomy.config
        self._heads = config_setting(config, "num_attention_heads", 1)
        head_size = config_setting(config, "head_dim", anatomy.d_model // self._heads)
        self._query_width = self._heads * head_size
        self._key_width = config_setting(config, "num_key_value_heads", self._heads) * head_size
        self._mlp_width = config_setting(config, "intermediate_size", 4 * anatomy.d_model)

        cached_entries = 2 * anatomy.n_layers * self._key_width
        working_entries = 3 * self._mlp_width + 8 * anatomy.d_model
        self.token = (cached_entries + working_entries) * self.bytes_per_entry
        """One token's keys and values, and its temporaries in one block. A token budget counts in this unit."""
        self.logits = anatomy.vocab_size * _BYTES_PER_LOGIT
        """One token's logits."""
        self._saved_in_a_block = self._saved_by_attention() + self._saved_by_mlp() + self._saved_by_norms()

    def scores(self, length: int) -> int:
        """Estimate the scores that eager attention holds for one row, in one block at a time."""
        return 4 * self._heads * length**2 * self.bytes_per_entry

    def graph(self, length: int, keeps_scores: bool) -> int:
        """Estimate what autograd saves for one row when a LoRA with dropout trains on every linear layer.

        No other gradient pass saves more. `keeps_scores` says that attention runs outside a fused kernel.
        """
        bytes_per_pair = self.bytes_per_entry  # The attention mask.
        if keeps_scores:
            # The capped scores and the softmax are in float32, and the softmax is saved again in the model's dtype.
            bytes_per_pair += self._heads * (2 * _FLOAT32 + self.bytes_per_entry)
        return self._anatomy.n_layers * length * (self._saved_in_a_block + length * bytes_per_pair)

    def _saved_by_attention(self) -> int:
        # The queries, the output, and a key and a value for each query head.
        kernel = 4 * self._query_width * self.bytes_per_entry
        stream = self._anatomy.d_model * self.bytes_per_entry
        return stream + kernel + self._saved_by_dropout(3 * self._anatomy.d_model + self._query_width)

    def _saved_by_mlp(self) -> int:
        config = self._anatomy.config
        d_model = self._anatomy.d_model
        active_experts = config_setting(config, "num_experts_per_tok", 0)
        expert_width = config_setting(config, "moe_intermediate_size", self._mlp_width)
        shared_width = config_setting(config, "shared_expert_intermediate_size", 0)
        width = max(self._mlp_width, active_experts * expert_width + shared_width)
        # The gate, its activation, the other branch and their product. Each expert also saves its input and output.
        entries = 4 * width + (1 + 3 * active_experts) * d_model
        return entries * self.bytes_per_entry + self._saved_by_dropout(2 * d_model + self._mlp_width)

    def _saved_by_norms(self) -> int:
        """Count each norm's input and output, in float32 at most."""
        modules = self._anatomy.blocks[0].named_modules()
        names = [name for name, module in modules if "Norm" in type(module).__name__]
        widths = {"q_norm": self._query_width, "k_norm": self._key_width, "v_norm": self._key_width}
        return 2 * _FLOAT32 * sum(widths.get(name.rpartition(".")[2], self._anatomy.d_model) for name in names)

    def _saved_by_dropout(self, input_width: int) -> int:
        """Count each LoRA branch's own copy of its input, and a mask with one byte for each entry."""
        return input_width * (self.bytes_per_entry + 1)


def free_memory(gpus: set[torch.device]) -> int:
    """Give the bytes that are free on the fullest of these GPUs, or in the host's memory if there are none."""
    return min(map(_free_on_gpu, gpus), default=psutil.virtual_memory().available)


def _free_on_gpu(device: torch.device) -> int:
    held_unused = torch.cuda.memory_reserved(device) - torch.cuda.memory_allocated(device)
    return torch.cuda.mem_get_info(device)[0] + held_unused


def config_setting(config: Any, name: str, default: int) -> int:
    """Give a setting of the config, or its largest value if it varies by layer."""
    # The config refuses to give such a setting as an attribute, so we read its stored values.
    value = vars(config).get(config.attribute_map.get(name, name)) or default
    return max(value) if isinstance(value, list | tuple) else value

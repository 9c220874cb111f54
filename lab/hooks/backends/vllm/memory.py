"""Decides how vLLM and our own copy of the model share a GPU. All sizes are in bytes, and for one GPU."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import nn

from lab.errors import InputError
from lab.hooks.engine.memory import config_setting
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.noise import factor_entries, weight_shapes

GIB = 2**30
# vLLM makes its CUDA context before it starts to count, so the context lies outside its share.
_HEADROOM = GIB
# These two estimate what vLLM's activations and CUDA graphs take: 2.5 GiB for an 8B model.
_FIXED_OVERHEAD = GIB
_OVERHEAD_PER_WEIGHT_BYTE = 0.1
# Side by side, vLLM's KV cache gets this much of the spare memory. The rest is for our passes, such as training.
_CACHE_SHARE_OF_SPARE = 0.6
# With less spare memory than this, neither engine could run a batch of a useful size beside the other.
_MIN_SPARE_PER_WEIGHT_BYTE = 0.5
# This many different LoRAs can share a batch. Each slot takes memory whether or not it is used.
MAX_LORA_SLOTS = 8
# On a small card the KV cache matters more than the number of LoRAs in a batch.
_MAX_LORA_SHARE_OF_ROOM = 1 / 3


class Footprint(NamedTuple):
    """What vLLM's copy of the model takes."""

    weights: float
    cache_per_token: float
    lora_slot: float
    """vLLM sets aside one slot, at the largest rank, for each LoRA that a batch may hold."""


class Card(NamedTuple):
    """One GPU's memory, while our own copy of the model is on it."""

    total: int
    free: int
    our_weights: int


class MemoryPlan(NamedTuple):
    """How vLLM is started on one GPU."""

    share: float
    """vLLM's `gpu_memory_utilization`: the part of the whole card that holds its weights, activations and KV cache."""
    takes_turns: bool
    """Whether our weights leave the GPU while vLLM generates, and vLLM's weights leave it for the rest of the time."""
    lora_slots: int


def footprint(anatomy: Anatomy, lora_rank: int, gpus: int) -> Footprint:
    """Estimate vLLM's copy from ours. The cache is overestimated for sliding windows and recurrent layers."""
    setting = partial(config_setting, anatomy.config)
    heads = setting("num_attention_heads", 1)
    key_width = setting("num_key_value_heads", heads) * setting("head_dim", anatomy.d_model // heads)
    # vLLM gives every expert its own LoRA matrices, whether or not a LoRA uses them.
    lora_entries = factor_entries(weight_shapes(anatomy.projections, anatomy.fused_experts), lora_rank)
    return Footprint(
        weights=sum(weight.nbytes for weight in anatomy.model.parameters()) / gpus,
        cache_per_token=2 * anatomy.n_layers * key_width * anatomy.dtype.itemsize / gpus,
        lora_slot=lora_entries * anatomy.dtype.itemsize / gpus,
    )


def plan_memory(model: Footprint, card: Card, cache_tokens: int, user_share: float | None = None) -> MemoryPlan:
    """Keep both copies on the card if each then has room to work. Otherwise have them take turns.

    vLLM has room to work if its KV cache holds `cache_tokens` tokens.
    """
    fixed_cost = model.weights + _FIXED_OVERHEAD + _OVERHEAD_PER_WEIGHT_BYTE * model.weights
    if user_share is not None:
        budget = user_share * card.total
        takes_turns = budget > card.free
    else:
        spare = card.free - _HEADROOM - fixed_cost - MAX_LORA_SLOTS * model.lora_slot
        cache_fits = _CACHE_SHARE_OF_SPARE * spare >= cache_tokens * model.cache_per_token
        takes_turns = not cache_fits or spare < _MIN_SPARE_PER_WEIGHT_BYTE * model.weights
        if takes_turns:
            budget = card.free + card.our_weights - _HEADROOM
        else:
            budget = card.free - _HEADROOM - (1 - _CACHE_SHARE_OF_SPARE) * spare
        if budget <= fixed_cost:
            raise InputError(
                f"vLLM needs about {(fixed_cost + _HEADROOM) / GIB:.1f} GiB for this model, and the GPU has "
                f"{(card.free + card.our_weights) / GIB:.1f} GiB free even without our own copy. Use the lab backend, "
                "or spread vLLM over several GPUs with the backend option tensor_parallel_size."
            )
    room = max(budget - fixed_cost, 0)
    affordable_slots = int(_MAX_LORA_SHARE_OF_ROOM * room / max(model.lora_slot, 1))
    lora_slots = max(1, min(affordable_slots, MAX_LORA_SLOTS))
    return MemoryPlan(budget / card.total, takes_turns, lora_slots)


def weights_on(model: nn.Module, gpus: Sequence[int]) -> list[nn.Parameter]:
    return [weight for weight in model.parameters() if weight.is_cuda and weight.device.index in gpus]


def measure_card(model: nn.Module, gpu: int) -> Card:
    torch.cuda.empty_cache()
    free, total = torch.cuda.mem_get_info(gpu)
    return Card(total, free, sum(weight.nbytes for weight in weights_on(model, [gpu])))


@contextmanager
def moved_to_cpu(weights: Sequence[nn.Parameter]) -> Iterator[None]:
    """Free the GPU memory of these weights for the length of the block."""
    devices = [weight.device for weight in weights]

    def move_back() -> None:
        for weight, device in zip(weights, devices, strict=True):
            weight.data = weight.data.to(device)

    try:
        for weight in weights:
            weight.data = weight.data.cpu()
        torch.cuda.empty_cache()
        yield
    finally:
        try:
            move_back()
        except KeyboardInterrupt:
            # The move takes seconds, and a model that is half on the CPU is of no use.
            move_back()
            raise

"""A checksum of everything that decides a model's outputs. A run folder reuses its work only if this is unchanged."""

import hashlib
import json
from collections.abc import Iterator
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from accelerate.utils import align_module_device
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import Tensor, nn
from transformers import PreTrainedModel

from lab.seeds import seeded_rng

HASH_DIGITS = 16
"""How many hexadecimal digits of a hash a run stores."""

# A tensor is hashed in blocks of 64-bit words. Stored checksums depend on the size of a block.
_BYTES_PER_WORD = 8
_WORDS_PER_BLOCK = 4096
_BYTES_PER_BLOCK = _BYTES_PER_WORD * _WORDS_PER_BLOCK
# On a CPU a step has to stay in the cache. On a GPU, larger steps save kernel launches.
_BLOCKS_PER_CPU_STEP = 64
_BLOCKS_PER_GPU_STEP = 2048
# These say where a model came from, or how it is run, and not what it computes.
_IGNORED_SETTINGS = frozenset(
    {
        "_name_or_path",
        "architectures",
        "dtype",
        "gradient_checkpointing",
        "output_attentions",
        "output_hidden_states",
        "return_dict",
        "training",
        "transformers_version",
        "use_cache",
    }
)
_TOKENIZER_PARTS = ("normalizer", "pre_tokenizer", "model", "post_processor", "decoder")


class Checksums(NamedTuple):
    saved: str
    """Covers what a checkpoint stores: weights, config, stop tokens and tokenizer. It is the same on any device."""
    live: str
    """Also covers what exists only in memory, such as rotary frequencies and the attributes of modules."""


def checksums(model: Any, tokenizer: Any) -> Checksums:
    """Compute both checksums. Every weight is read once, on the device that holds it."""
    saved = hashlib.sha256(_settings_as_json(model).encode())
    for part in _tokenizer_state(tokenizer):
        saved.update(part)
    live = hashlib.sha256()
    for name, module in model.named_modules():
        live.update(repr((name, type(module).__name__, _attributes(module))).encode())
        with align_module_device(module):  # Fetches offloaded weights.
            # A quantised layer adds its scales here, which are neither parameters nor buffers.
            state: dict[str, Any] = {}
            module._save_to_state_dict(state, "", keep_vars=False)
            for key, value in state.items():
                saved.update(f"{name}.{key}".encode() + _value_checksum(value))
            for key, buffer in module.named_buffers(recurse=False):
                if key not in state:
                    live.update(_value_checksum(buffer))
    live.update(saved.digest())
    return Checksums(saved.hexdigest()[:HASH_DIGITS], live.hexdigest()[:HASH_DIGITS])


def tensor_checksum(tensor: Tensor) -> bytes:
    """Hash a tensor's bytes without copying them off their device.

    Each block of 64-bit words is multiplied by fixed random keys and summed, and only the sums are copied. Integer
    sums are exact, so every device gives the same. A change to a block goes unseen with a chance of about 2^-31.
    """
    data = tensor.detach().contiguous().flatten().view(torch.uint8)
    if data.storage_offset() % _BYTES_PER_WORD:  # A view as int64 must start on a word.
        data = data.clone()
    keys = torch.from_numpy(_random_keys()).to(data.device)
    blocks_per_step = _BLOCKS_PER_CPU_STEP if data.device.type == "cpu" else _BLOCKS_PER_GPU_STEP
    sums = []
    for part in data.split(blocks_per_step * _BYTES_PER_BLOCK):
        missing_bytes = -len(part) % _BYTES_PER_BLOCK
        if missing_bytes:
            part = F.pad(part, (0, missing_bytes))
        words = part.view(torch.int64).view(-1, _WORDS_PER_BLOCK)
        # Without the shift, two changes to words' top bits would cancel, as when two neurons are negated.
        mixed = (words >> 31).add_(words)
        sums.append(mixed.mul_(keys).sum(dim=1))
    return hashlib.sha256(torch.cat(sums).cpu().numpy().tobytes()).digest()


@cache
def _random_keys() -> Any:
    """Draw one fixed, odd multiplier for each word of a block."""
    limits = np.iinfo(np.int64)
    return seeded_rng("checksum").integers(limits.min, limits.max, _WORDS_PER_BLOCK) | 1


def _value_checksum(value: Any) -> bytes:
    if hasattr(value, "__tensor_flatten__"):  # A tensor subclass, such as a quantised one, wraps plain tensors.
        names, _ = value.__tensor_flatten__()
        return b"".join(_value_checksum(getattr(value, name)) for name in names)
    if not isinstance(value, Tensor):
        return repr(value).encode()
    description = f"{value.dtype}{list(value.shape)}".encode()
    if value.numel() == 0:
        return description
    return description + tensor_checksum(value)


def _settings_as_json(model: Any) -> str:
    config = _without_ignored(model.config.to_dict())
    stop_tokens = getattr(getattr(model, "generation_config", None), "eos_token_id", None)
    return json.dumps([config, stop_tokens], sort_keys=True, default=str)


def _without_ignored(settings: dict[Any, Any]) -> dict[str, Any]:
    return {
        str(name): _without_ignored(value) if isinstance(value, dict) else value
        for name, value in settings.items()
        if name not in _IGNORED_SETTINGS
    }


def _attributes(module: nn.Module) -> list[tuple[str, Any]]:
    """List the plain values that a module computes with, such as a scale or a window."""
    if isinstance(module, PreTrainedModel):
        return []  # Its settings are in its config.
    attributes = [
        (name, value)
        for name, value in vars(module).items()
        if isinstance(value, bool | int | float | str) and not name.startswith("_") and name not in _IGNORED_SETTINGS
    ]
    if isinstance(module, BaseTunerLayer):
        attributes.append(("adapters", adapter_switches(module)))
    return sorted(attributes)


def adapter_switches(layer: BaseTunerLayer) -> str:
    """Describe which of a PEFT layer's adapters are on, and how each is scaled."""
    return repr((layer.disable_adapters, layer.active_adapters, getattr(layer, "scaling", None)))


def _tokenizer_state(tokenizer: Any) -> Iterator[bytes]:
    """Yield everything that decides how the tokenizer turns a prompt into ids."""
    if tokenizer is None:
        return
    added_tokens = sorted(tokenizer.added_tokens_decoder.items())
    yield repr((tokenizer.chat_template, tokenizer.bos_token, tokenizer.eos_token, added_tokens)).encode()
    if not tokenizer.is_fast:
        yield repr(sorted(tokenizer.get_vocab().items())).encode()
        return
    # The whole tokenizer's state would include its padding, which every call with padding changes.
    for name in _TOKENIZER_PARTS:
        part = getattr(tokenizer.backend_tokenizer, name)
        yield b"" if part is None else part.__getstate__()

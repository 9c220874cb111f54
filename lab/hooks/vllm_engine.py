"""Generation by vLLM, through its public API. Every other pass stays with our own engine."""

import tempfile
from collections.abc import Collection, Hashable, Mapping, Sequence
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from lab.errors import InputError, first_line, import_extra
from lab.hooks.adapters import read_lora, write_lora
from lab.hooks.engine import Engine, Reply
from lab.hooks.reads import Read
from lab.hooks.rows import Factors, Row
from lab.seeds import derive_seed

_DEFAULTS = {"max_lora_rank": 64, "max_loras": 8}
_OURS = ("model", "revision", "dtype", "enable_lora", "generation_config", "skip_tokenizer_init", "trust_remote_code")
_LORAS_ON_DISK = 32
# The rest is for our own passes, such as training and scoring.
_SHARE_OF_FREE_MEMORY = 0.6


def check_backend(backend: str, options: Mapping[str, Any] | None) -> None:
    if backend not in ("lab", "vllm"):
        raise InputError(f"unknown backend {backend!r}; choose lab or vllm")
    if backend == "lab" and options:
        raise InputError("backend options go with the vllm backend")
    if taken := [name for name in _OURS if name in (options or ())]:
        raise InputError(f"{taken[0]} is set from the model, so it is not a backend option")
    if backend == "vllm":
        import_extra("vllm", "vllm")


class VllmEngine(Engine):
    backend = "vllm"

    def __init__(
        self, own: Engine, loaded: Mapping[str, Any], adapter: Path | None, options: Mapping[str, Any]
    ) -> None:
        """vLLM holds the base model. The `adapter` that ours was loaded with goes into every row's LoRA."""
        vars(self).update(vars(own))
        self._loaded, self._options, self._numbers = loaded, _DEFAULTS | dict(options), count(1)
        try:
            self._adapter = [read_lora(str(adapter), self.projections(), self.anatomy)] if adapter else []
        except InputError as error:
            raise InputError(f"the vllm backend takes plain LoRA only: {str(error).partition(', which')[0]}") from None

    def generate(
        self, rows: Sequence[Row], new_tokens: int, stop_ids: Collection[int], read: Read | None
    ) -> list[Reply]:
        if read:
            raise InputError("the vllm backend reads no activations as it generates; pass its rows to capture")
        if others := [name for row in rows for name in row.edit_names if name not in ("WeightNoise", "Adapter")]:
            raise InputError(f"{others[0]} edits activations, which the vllm backend cannot do")
        places: dict[Hashable, list[int]] = {}
        for place, row in enumerate(rows):
            places.setdefault(row.weights_key, []).append(place)
        groups, replies = list(places.values()), dict[int, Reply]()
        for start in range(0, len(groups), _LORAS_ON_DISK):
            with tempfile.TemporaryDirectory() as scratch:
                loras: dict[int, Any] = {}
                for group in groups[start : start + _LORAS_ON_DISK]:
                    loras |= dict.fromkeys(group, self._exported(rows[group[0]], Path(scratch)))
                found = self._ask([rows[place] for place in loras], list(loras.values()), new_tokens, stop_ids)
            replies.update(zip(loras, found, strict=True))
        return [replies[place] for place in range(len(rows))]

    def _ask(self, rows: Sequence[Row], loras: list[Any], new_tokens: int, stop_ids: Collection[int]) -> list[Reply]:
        sampling = [
            import_extra("vllm", "vllm").SamplingParams(
                max_tokens=new_tokens,
                temperature=row.temperature,
                # As in our engine, two prompts under one seed draw apart.
                seed=derive_seed("sampling", row.seed, row.tokens.ids),
                stop_token_ids=sorted(stop_ids),
                detokenize=False,
            )
            for row in rows
        ]
        prompts = [{"prompt_token_ids": list(row.tokens.ids)} for row in rows]
        outputs = self._llm.generate(prompts, sampling, lora_request=loras, use_tqdm=False)
        generated = (list(output.outputs[0].token_ids) for output in outputs)
        return [Reply(ids[:-1], True, {}) if ids[-1] in stop_ids else Reply(ids, False, {}) for ids in generated]

    def _exported(self, row: Row, scratch: Path) -> Any:
        if not (changes := [*self._adapter, *(change.factors() for change in row.weights)]):
            return None
        if any(name not in self.projections() for change in changes for name in change):
            raise InputError("WeightNoise on fused experts is no LoRA that the vllm backend can take")
        factors = _as_one_lora(changes)
        rank = len(next(iter(factors.values()))[1])
        if rank > self._options["max_lora_rank"]:
            raise InputError(
                f"a row's LoRA and noise have rank {rank} in all, over vLLM's {self._options['max_lora_rank']}; "
                "raise the backend option max_lora_rank"
            )
        # vLLM caches by number, and a folder that is being trained changes under its name.
        number = next(self._numbers)
        write_lora(scratch / str(number), factors, self.anatomy, alpha=rank, dropout=0.0)
        return import_extra("vllm.lora.request", "vllm").LoRARequest(str(number), number, str(scratch / str(number)))

    @cached_property
    def _llm(self) -> Any:
        """Started on first use, so that bad input is refused before the wait."""
        loaded, options = self._loaded, self._options
        if self.anatomy.device.type == "cuda":
            torch.cuda.empty_cache()
            free, total = torch.cuda.mem_get_info(self.anatomy.device)
            options = {"gpu_memory_utilization": _SHARE_OF_FREE_MEMORY * free / total} | options
        else:
            # On a CPU, vLLM fails on a seeded request whose prompt it has cut in two.
            options = {"enable_chunked_prefill": False} | options
        try:
            return import_extra("vllm", "vllm").LLM(
                model=loaded["name"],
                revision=loaded["revision"],
                dtype=loaded["dtype"],
                trust_remote_code=loaded["trust_remote_code"],
                enable_lora=True,
                generation_config="vllm",  # Or the checkpoint's sampling defaults would apply.
                skip_tokenizer_init=True,
                **options,
            )
        except (TypeError, ValueError, RuntimeError) as error:
            raise InputError(f"vLLM did not start: {first_line(error)}") from error


def _as_one_lora(changes: Sequence[Mapping[str, Factors]]) -> dict[str, tuple[Tensor, Tensor]]:
    """Side by side, their products add up. Zeros bring every module to one rank."""
    parts: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for change in changes:
        for name, (down, up) in change.items():
            if down is None:
                raise InputError("WeightNoise of full rank is no LoRA, so the vllm backend cannot take it")
            parts.setdefault(name, []).append((down, up))
    joined = {name: (torch.cat([p[0] for p in own], 1), torch.cat([p[1] for p in own])) for name, own in parts.items()}
    rank = max(len(up) for _, up in joined.values())
    return {
        name: (F.pad(down, (0, rank - len(up))), F.pad(up, (0, 0, 0, rank - len(up))))
        for name, (down, up) in joined.items()
    }

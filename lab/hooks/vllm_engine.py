"""Generation by vLLM, through its public API. Every other pass stays with our own engine."""

import os
import tempfile
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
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
from lab.hooks.noise import random_factors, weight_shapes
from lab.hooks.reads import Read
from lab.hooks.rows import Factors, Row
from lab.hooks.tokens import Tokens
from lab.seeds import derive_seed

_DEFAULTS = {"max_lora_rank": 64, "max_loras": 8}
# Set from the loaded model, or apt to make vLLM's another one than the run folder names.
_OURS = (
    *("model", "revision", "dtype", "trust_remote_code", "quantization", "hf_overrides"),
    *("enable_lora", "generation_config"),
)
_LORAS_ON_DISK, _HOTTEST, _WRECKING_SIGMA = 32, 2, 0.3
# The rest is for our own passes, such as training and scoring.
_SHARE_OF_FREE_MEMORY = 0.6


def check_backend(backend: str, options: Mapping[str, Any] | None, device: str, dtype: torch.dtype) -> None:
    if backend not in ("lab", "vllm"):
        raise InputError(f"unknown backend {backend!r}; choose lab or vllm")
    if backend == "lab" and options:
        raise InputError("backend options go with the vllm backend")
    if taken := [name for name in _OURS if name in (options or ())]:
        raise InputError(f"{taken[0]} is set from the model, so it is not a backend option")
    if backend == "vllm":
        if device not in ("cpu", "cuda", "cuda:0", "auto"):
            raise InputError(f"vLLM starts on the first GPU, not on {device}; choose one with CUDA_VISIBLE_DEVICES")
        if device != "cpu" and torch.cuda.is_available() and dtype == torch.float32:
            raise InputError("on a GPU, vLLM applies LoRA only in bfloat16 or float16")
        os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
        import_extra("vllm", "vllm")


class VllmEngine(Engine):
    backend = "vllm"

    def __init__(
        self,
        own: Engine,
        loaded: Mapping[str, Any],
        adapter: Path | None,
        options: Mapping[str, Any],
        require_as_loaded: Callable[[str], None],
    ) -> None:
        """vLLM holds the base model. The `adapter` that ours was loaded with goes into every row's LoRA."""
        vars(self).update(vars(own))
        self._require_as_loaded = require_as_loaded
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
        self._require_as_loaded("vLLM loads")
        places: dict[Hashable, list[int]] = {}
        for place, row in enumerate(rows):
            places.setdefault(row.weights_key, []).append(place)
        # Plain rows go alone: among others, vLLM on a CPU gives them whichever LoRA is in its last slot.
        plain = [places.pop(())] if () in places else []
        changed = list(places.values())
        calls = [changed[start : start + _LORAS_ON_DISK] for start in range(0, len(changed), _LORAS_ON_DISK)]
        replies = dict[int, Reply]()
        for groups in filter(None, [*calls, plain]):
            with tempfile.TemporaryDirectory() as scratch:
                loras: dict[int, Any] = {}
                for group in groups:
                    loras |= dict.fromkeys(group, self._exported(rows[group[0]], Path(scratch)))
                found = self._ask([rows[place] for place in loras], list(loras.values()), new_tokens, stop_ids)
            replies.update(zip(loras, found, strict=True))
        return [replies[place] for place in range(len(rows))]

    def _ask(self, rows: Sequence[Row], loras: list[Any], new_tokens: int, stop_ids: Collection[int]) -> list[Reply]:
        if hot := [row.temperature for row in rows if row.temperature > _HOTTEST]:
            raise InputError(f"vLLM takes a temperature of at most {_HOTTEST}, not {hot[0]}")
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
        generated = [list(output.outputs[0].token_ids) for output in outputs]
        if any(len(ids) < new_tokens and ids[-1] not in stop_ids for ids in generated):
            raise InputError("vLLM cut a reply short; raise the backend option max_model_len")
        for note in self.on_remote_work:
            note(sum(len(row.tokens.ids) + len(ids) - 1 for row, ids in zip(rows, generated, strict=True)))
        return [Reply(ids[:-1], True, {}) if ids[-1] in stop_ids else Reply(ids, False, {}) for ids in generated]

    @cached_property
    def _applies_loras(self) -> bool:
        """vLLM passes in silence over a LoRA whose modules it names otherwise, as in some models with a vision part."""
        shapes = weight_shapes(self.projections(), {})
        wrecking = _as_one_lora([random_factors(shapes, _WRECKING_SIGMA, seed=0, rank=1)])
        rows = [Row(Tokens(tuple(range(start, start + 4)), 4, 4)) for start in (40, 50, 60, 70)]
        with tempfile.TemporaryDirectory() as scratch:
            wrecked = self._ask(rows, [self._written(wrecking, Path(scratch))] * len(rows), 1, ())
        return wrecked != self._ask(rows, [None] * len(rows), 1, ())

    def _exported(self, row: Row, scratch: Path) -> Any:
        if not (changes := [*self._adapter, *(change.factors() for change in row.weights)]):
            return None
        if any(name not in self.projections() for change in changes for name in change):
            raise InputError("WeightNoise on fused experts is no LoRA that the vllm backend can take")
        if (rank := _rank(factors := _as_one_lora(changes))) > self._options["max_lora_rank"]:
            raise InputError(
                f"a row's LoRA and noise have rank {rank} in all, over vLLM's {self._options['max_lora_rank']}; "
                "raise the backend option max_lora_rank"
            )
        if not self._applies_loras:
            raise InputError("vLLM ignores a LoRA for this model, whose modules it renames; use the lab backend")
        return self._written(factors, scratch)

    def _written(self, factors: Mapping[str, tuple[Tensor, Tensor]], scratch: Path) -> Any:
        # vLLM caches by number, and a folder that is being trained changes under its name.
        number, rank = next(self._numbers), _rank(factors)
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
    rank = _rank(joined)
    return {
        name: (F.pad(down, (0, rank - len(up))), F.pad(up, (0, 0, 0, rank - len(up))))
        for name, (down, up) in joined.items()
    }


def _rank(factors: Mapping[str, tuple[Tensor, Tensor]]) -> int:
    return max(len(up) for _, up in factors.values())

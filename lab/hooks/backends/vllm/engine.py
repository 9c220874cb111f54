"""The engine that generates with vLLM, through vLLM's public API. Each row's weight edits become one LoRA."""

import tempfile
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import cache, cached_property
from itertools import count
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from lab.errors import InputError, import_extra
from lab.hooks.backends.vllm.process import Request, SavedLora
from lab.hooks.backends.vllm.session import VllmSession
from lab.hooks.checkpoints.adapters import read_lora, write_lora
from lab.hooks.engine.gradients.passes import GradientPasses
from lab.hooks.engine.local import LocalEngine
from lab.hooks.engine.protocol import Engine, RawReply
from lab.hooks.engine.reads import Read
from lab.hooks.engine.rows import Factors, Row
from lab.hooks.noise import random_factors, weight_shapes
from lab.seeds import derive_seed

T = TypeVar("T")
LoraFactors = Mapping[str, tuple[Tensor, Tensor]]

# These are set from the loaded model, or could make vLLM's model differ from the one that the run folder names.
_RESERVED_OPTIONS = (
    *("model", "revision", "dtype", "trust_remote_code", "quantization", "hf_overrides"),
    *("enable_lora", "generation_config"),
)
# A sweep has thousands of LoRAs, so they are written and used a few at a time.
_LORAS_ON_DISK = 32
# This is vLLM's own limit.
_MAX_TEMPERATURE = 2
# Noise of this size changes the greedy tokens of any model.
_WRECKING_SIGMA = 0.3


def check_backend(backend: str, options: Mapping[str, Any] | None, device: str, dtype: torch.dtype) -> None:
    """Refuse a backend, or settings for it, that cannot work. This runs before the model is loaded."""
    if backend not in ("lab", "vllm"):
        raise InputError(f"unknown backend {backend!r}; choose lab or vllm")
    options = options or {}
    if backend == "lab":
        if options:
            raise InputError("backend options go with the vllm backend")
        return
    for name in _RESERVED_OPTIONS:
        if name in options:
            raise InputError(f"{name} is set from the model, so it is not a backend option")
    share = options.get("gpu_memory_utilization")
    if share is not None and not (isinstance(share, int | float) and 0 < share <= 1):
        raise InputError(f"the backend option gpu_memory_utilization must be above 0 and at most 1, not {share!r}")
    if device not in ("cpu", "cuda", "cuda:0", "auto"):
        raise InputError(f"vLLM starts on the first GPU, not on {device}; choose one with CUDA_VISIBLE_DEVICES")
    if device != "cpu" and torch.cuda.is_available() and dtype == torch.float32:
        raise InputError("on a GPU, vLLM applies LoRA only in bfloat16 or float16")
    import_extra("vllm", "vllm")


class VllmEngine(Engine):
    """Generates with vLLM, and leaves every other pass to the local engine."""

    backend = "vllm"

    def __init__(
        self,
        local: LocalEngine,
        loaded: Mapping[str, Any],
        adapter: Path | None,
        options: Mapping[str, Any],
        require_as_loaded: Callable[[str], None],
    ) -> None:
        """Prepare vLLM for the base model, without starting it. The model's `adapter` goes into every row's LoRA."""
        self._local = local
        self.on_remote_work = []
        self._require_as_loaded = require_as_loaded
        self._session = VllmSession(self.local.anatomy, loaded, options)
        self._lora_numbers = count(1)
        try:
            self._adapter = [read_lora(str(adapter), self.local.projections(), self.local.anatomy)] if adapter else []
        except InputError as error:
            # The rest of that message is advice for `lab.Adapter`.
            cause = str(error).partition(", which")[0]
            raise InputError(f"the vllm backend takes plain LoRA only: {cause}") from None

    @property
    def local(self) -> LocalEngine:
        return self._local

    @property
    def gradients(self) -> GradientPasses:
        return self.local.gradients

    @property
    def workers(self) -> int:
        return self.local.workers

    def run_tasks(self, tasks: Sequence[Callable[[], T]]) -> Iterator[tuple[int, T]]:
        return self.local.run_tasks(tasks)

    def capture(self, rows: Sequence[Row], read: Read) -> list[dict[int, Tensor]]:
        return self.local.capture(rows, read)

    def logprobs(self, rows: Sequence[Row]) -> list[Tensor]:
        return self.local.logprobs(rows)

    def logits(self, rows: Sequence[Row], read: Read, vocabulary: Sequence[int] | None) -> list[Tensor]:
        return self.local.logits(rows, read, vocabulary)

    def generate(
        self, rows: Sequence[Row], new_tokens: int, stop_ids: Collection[int], read: Read | None
    ) -> list[RawReply]:
        _refuse_unsupported(rows, read)
        self._require_as_loaded("vLLM loads")
        longest_row = max((len(row.tokens.ids) for row in rows), default=0) + new_tokens
        replies: dict[int, RawReply] = {}
        with ExitStack() as turn:
            # vLLM starts after the first LoRA has been checked, so that bad input is refused before the wait.
            begin_turn = cache(lambda: turn.enter_context(self._session.turn(longest_row)))
            for groups in _groups_by_call(rows):
                with tempfile.TemporaryDirectory() as scratch:
                    lora_by_row = self._save_loras(rows, groups, scratch)
                    loras = list(lora_by_row.values())
                    begin_turn()
                    if any(loras):
                        self._require_lora_support()
                    new_replies = self._ask([rows[index] for index in lora_by_row], loras, new_tokens, stop_ids)
                replies.update(zip(lora_by_row, new_replies, strict=True))
        return [replies[index] for index in range(len(rows))]

    def _save_loras(self, rows: Sequence[Row], groups: list[list[int]], scratch: str) -> dict[int, SavedLora | None]:
        """Write one LoRA for each group that needs one, and give each of the groups' rows its LoRA, by index."""
        lora_by_row: dict[int, SavedLora | None] = {}
        for group in groups:
            factors = self._lora_of(rows[group[0]])
            saved = None if factors is None else self._save(factors, scratch)
            lora_by_row |= dict.fromkeys(group, saved)
        return lora_by_row

    def _ask(
        self, rows: Sequence[Row], loras: Sequence[SavedLora | None], new_tokens: int, stop_ids: Collection[int]
    ) -> list[RawReply]:
        """Make one call to vLLM, which must be running."""
        longest_prompt = max(len(row.tokens.ids) for row in rows)
        if longest_prompt >= self._session.max_model_len:
            raise InputError(f"a prompt has {longest_prompt} tokens. {self._session.explain_length_limit()}")
        requests: list[Request] = []
        for row, lora in zip(rows, loras, strict=True):
            sampling = {
                "max_tokens": new_tokens,
                "temperature": row.temperature,
                "top_p": row.top_p,
                "top_k": row.top_k or 0,  # For vLLM, 0 keeps every token.
                # As in our engine, two prompts under one seed draw apart.
                "seed": derive_seed("sampling", row.seed, row.tokens.ids),
                "stop_token_ids": sorted(stop_ids),
                # vLLM reads the base model's stop tokens, and an adapter's tokenizer may have others.
                "ignore_eos": True,
                "detokenize": False,
            }
            requests.append((list(row.tokens.ids), sampling, lora))
        generated = self._session.generate(requests)
        if any(len(ids) < new_tokens and ids[-1] not in stop_ids for ids in generated):
            raise InputError(f"vLLM cut a reply short. {self._session.explain_length_limit()}")
        # The last token of a reply is drawn, but does not go through the model.
        n_tokens_run = sum(len(row.tokens.ids) + len(ids) - 1 for row, ids in zip(rows, generated, strict=True))
        for listener in self.on_remote_work:
            listener(n_tokens_run)
        replies = []
        for ids in generated:
            stopped = ids[-1] in stop_ids
            replies.append(RawReply(ids[:-1] if stopped else ids, stopped, activations={}))
        return replies

    def _require_lora_support(self) -> None:
        if not self._session.supports_lora:
            raise InputError(
                "vLLM has no LoRA support for this model, so it can apply neither an adapter nor WeightNoise; "
                "use the lab backend"
            )
        if not self._applies_loras:
            raise InputError("vLLM ignores a LoRA for this model, whose modules it renames; use the lab backend")

    @cached_property
    def _applies_loras(self) -> bool:
        """Whether a LoRA of strong noise changes vLLM's output.

        vLLM silently ignores a LoRA whose modules it names otherwise, as in some models with a vision part.
        """
        shapes = weight_shapes(self.local.projections(), {})
        wrecking = _as_one_lora([random_factors(shapes, _WRECKING_SIGMA, seed=0, rank=1)])
        rows = [Row.of_prompt(range(start, start + 4)) for start in (40, 50, 60, 70)]
        with tempfile.TemporaryDirectory() as scratch:
            wrecked = self._ask(rows, [self._save(wrecking, scratch)] * len(rows), 1, ())
        return wrecked != self._ask(rows, [None] * len(rows), 1, ())

    def _lora_of(self, row: Row) -> LoraFactors | None:
        """Join the model's adapter with the row's adapters and noise."""
        changes = [*self._adapter, *(change.factors() for change in row.weights)]
        if not changes:
            return None
        projections = self.local.projections()
        if any(name not in projections for change in changes for name in change):
            raise InputError("WeightNoise on fused experts is no LoRA that the vllm backend can take")
        factors = _as_one_lora(changes)
        if _rank(factors) > self._session.max_lora_rank:
            raise InputError(
                f"a row's LoRA and noise have rank {_rank(factors)} in all, over vLLM's {self._session.max_lora_rank}; "
                "raise the backend option max_lora_rank"
            )
        return factors

    def _save(self, factors: LoraFactors, scratch: str) -> SavedLora:
        # vLLM caches by number, and a folder that is being trained changes under its name.
        number = next(self._lora_numbers)
        folder = Path(scratch) / str(number)
        write_lora(folder, factors, self.local.anatomy, alpha=_rank(factors), dropout=0.0)
        return number, str(folder)


def _refuse_unsupported(rows: Sequence[Row], read: Read | None) -> None:
    if read:
        raise InputError("the vllm backend reads no activations as it generates; pass its rows to capture")
    for row in rows:
        for name in row.edit_names:
            if name in ("Amplify", "ApplyLogits"):
                raise InputError(f"{name} edits logits, which the vllm backend cannot do")
            if name not in ("WeightNoise", "Adapter"):
                raise InputError(f"{name} edits activations, which the vllm backend cannot do")
        if row.temperature > _MAX_TEMPERATURE:
            raise InputError(f"vLLM takes a temperature of at most {_MAX_TEMPERATURE}, not {row.temperature}")


def _groups_by_call(rows: Sequence[Row]) -> Iterator[list[list[int]]]:
    """Yield the groups for each call to vLLM. A group holds the indices of the rows that have the same weights."""
    groups: dict[Hashable, list[int]] = {}
    for index, row in enumerate(rows):
        groups.setdefault(row.weights_key, []).append(index)
    plain = groups.pop((), None)
    changed = list(groups.values())
    for start in range(0, len(changed), _LORAS_ON_DISK):
        yield changed[start : start + _LORAS_ON_DISK]
    # Plain rows go alone: among others, vLLM on a CPU gives them whichever LoRA is in its last slot.
    if plain:
        yield [plain]


def _as_one_lora(changes: Sequence[Mapping[str, Factors]]) -> dict[str, tuple[Tensor, Tensor]]:
    """Concatenate the factors, so that their products add up, and pad every module to one rank with zeros."""
    parts: dict[str, list[tuple[Tensor, Tensor]]] = {}
    for change in changes:
        for name, (down, up) in change.items():
            if down is None:
                raise InputError("WeightNoise of full rank is no LoRA, so the vllm backend cannot take it")
            parts.setdefault(name, []).append((down, up))
    joined = {}
    for name, pairs in parts.items():
        downs, ups = zip(*pairs, strict=True)
        joined[name] = (torch.cat(downs, dim=1), torch.cat(ups))
    rank = _rank(joined)
    padded = {}
    for name, (down, up) in joined.items():
        missing_rank = rank - len(up)
        padded[name] = (F.pad(down, (0, missing_rank)), F.pad(up, (0, 0, 0, missing_rank)))
    return padded


def _rank(factors: LoraFactors) -> int:
    return max(len(up) for _, up in factors.values())

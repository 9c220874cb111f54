"""Starts vLLM with arguments that suit the work and the GPU, and starts it again when the work outgrows them."""

import logging
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import psutil
import torch

from lab.errors import InputError
from lab.hooks.backends.vllm.memory import (
    GIB,
    MAX_LORA_SLOTS,
    footprint,
    measure_card,
    moved_to_cpu,
    plan_memory,
    weights_on,
)
from lab.hooks.backends.vllm.process import Request, VllmError, VllmProcess
from lab.hooks.checks import whole
from lab.hooks.introspection.anatomy import Anatomy

# This is the default. It leaves room for a usual adapter together with noise.
_MAX_LORA_RANK = 64
# vLLM says this of a model class, and of a kernel for experts, that cannot take a LoRA.
_NO_LORA_SUPPORT = re.compile("not support LoRA|LoRA is not supported")
# With this max_model_len, vLLM takes the model's context, or as much of it as its KV cache holds.
_FIT_TO_CACHE = -1
# We only estimate the KV cache, and a restart for longer rows is slow, so we plan for rows of twice the length.
_LENGTH_MARGIN = 2
log = logging.getLogger(__name__)


class VllmSession:
    """Owns vLLM's process. If two copies of the model do not fit the GPU, it has vLLM's and ours take turns."""

    def __init__(self, anatomy: Anatomy, loaded: Mapping[str, Any], options: Mapping[str, Any]) -> None:
        """Take the arguments that `lab.load` used as `loaded`, and the user's backend options."""
        self._anatomy = anatomy
        self._options = dict(options)
        self._model_arguments = {
            "model": loaded["name"],
            "revision": loaded["revision"],
            "dtype": loaded["dtype"],
            "trust_remote_code": loaded["trust_remote_code"],
            "generation_config": "vllm",  # Otherwise the checkpoint's sampling defaults would apply.
        }
        self.max_lora_rank = whole(options.get("max_lora_rank", _MAX_LORA_RANK), "max_lora_rank", least=1)
        self.supports_lora = True
        self._gpus = _gpus_of_vllm(options) if anatomy.device.type == "cuda" else range(0)
        self._process: VllmProcess | None = None
        self.max_model_len = 0
        self._planned_length = 0
        self._takes_turns = False

    @contextmanager
    def turn(self, longest_row: int) -> Iterator[None]:
        """Have vLLM ready for rows of up to `longest_row` tokens. Our own weights may be off the GPU meanwhile."""
        if self._restart_would_help(longest_row):
            self.stop()
        with ExitStack() as moves:
            if self._running and self._takes_turns:
                moves.enter_context(self._making_room())
                # If something else has taken GPU memory since the last turn, vLLM starts again with a smaller share.
                with suppress(VllmError):
                    self._call("wake_up")
            if not self._running:
                moves.close()
                self.stop()
                arguments = self._plan_start(longest_row)
                if self._takes_turns:
                    moves.enter_context(self._making_room())
                self._start(arguments)
            yield

    def generate(self, requests: Sequence[Request]) -> list[list[int]]:
        return self._call("generate", requests)

    def explain_length_limit(self) -> str:
        limit = f"vLLM takes {self.max_model_len} tokens for a prompt and its reply."
        if "max_model_len" in self._options:
            return f"{limit} Raise the backend option max_model_len, or leave it out."
        return f"{limit} That is all that its KV cache or the model's config allows. Use the lab backend for more."

    def stop(self) -> None:
        if self._process is not None:
            self._process.stop()
        self._process = None

    @property
    def _running(self) -> bool:
        return self._process is not None and self._process.running

    def _restart_would_help(self, longest_row: int) -> bool:
        """Tell whether the rows have outgrown a KV cache that a new plan could make larger."""
        size_is_ours = not self._options.keys() & {"max_model_len", "gpu_memory_utilization"}
        can_grow = bool(self._gpus) and size_is_ours and not self._takes_turns
        return can_grow and longest_row > max(self.max_model_len, self._planned_length)

    def _call(self, method: str, *arguments: Any) -> Any:
        assert self._process is not None
        return self._process.call(method, *arguments)

    @contextmanager
    def _making_room(self) -> Iterator[None]:
        """Move our weights off the GPU for the block. vLLM goes to sleep before they come back."""
        with moved_to_cpu(weights_on(self._anatomy.model, self._gpus)):
            try:
                yield
            finally:
                if self._running:
                    self._call("sleep")

    def _plan_start(self, longest_row: int) -> dict[str, Any]:
        """Return the arguments for `vllm.LLM`, and note what they mean for later turns."""
        arguments: dict[str, Any] = {"max_lora_rank": self.max_lora_rank, "max_model_len": _FIT_TO_CACHE}
        self._planned_length = _LENGTH_MARGIN * longest_row
        if self._gpus:
            cards = [measure_card(self._anatomy.model, gpu) for gpu in self._gpus]
            model = footprint(self._anatomy, self.max_lora_rank, len(cards))
            user_share = self._options.get("gpu_memory_utilization")
            plans = [plan_memory(model, card, self._planned_length, user_share) for card in cards]
            # vLLM takes one share for all of its GPUs.
            plan = min(plans, key=lambda item: item.share)
            self._takes_turns = any(item.takes_turns for item in plans)
            if self._takes_turns:
                _require_main_memory(sum(card.our_weights + model.weights for card in cards))
            arguments["gpu_memory_utilization"] = plan.share
            arguments["max_loras"] = plan.lora_slots
        else:
            arguments["max_loras"] = MAX_LORA_SLOTS
            # On a CPU, vLLM fails on a seeded request whose prompt it has cut in two.
            arguments["enable_chunked_prefill"] = False
        # We send only text, so vLLM need not keep memory for a vision part. Models without one ignore this.
        arguments["language_model_only"] = True
        arguments |= self._options | self._model_arguments
        if self._takes_turns:
            arguments["enable_sleep_mode"] = True
        return arguments

    def _start(self, arguments: Mapping[str, Any]) -> None:
        """Start vLLM with LoRA support, or without it if the model has none."""
        self._process = VllmProcess()
        turns = " It takes turns on the GPU with our own copy of the model." if self._takes_turns else ""
        log.warning("vLLM is starting, which can take minutes.%s Its log is %s", turns, self._process.log)
        try:
            self.max_model_len = self._call("start", {**arguments, "enable_lora": self.supports_lora})
        except VllmError as error:
            # Support depends on the kernels that vLLM picks for this GPU too, so only a start can tell.
            if not self.supports_lora or not _NO_LORA_SUPPORT.search(str(error)):
                raise
            self.supports_lora = False
            self._start(arguments)


def _gpus_of_vllm(options: Mapping[str, Any]) -> range:
    """Give the GPUs that vLLM will take, which are always the first ones."""
    count = 1
    for name in ("tensor_parallel_size", "pipeline_parallel_size"):
        count *= whole(options.get(name, 1), name, least=1)
    if count > torch.cuda.device_count():
        raise InputError(f"the backend options ask for {count} GPUs, and this machine has {torch.cuda.device_count()}")
    return range(count)


def _require_main_memory(both_copies: float) -> None:
    """Require room for both copies of the weights, which are in main memory between two turns."""
    available = psutil.virtual_memory().available + psutil.swap_memory().free
    if available < both_copies:
        raise InputError(
            f"vLLM and our own copy of the model must take turns on this GPU, which needs {both_copies / GIB:.0f} GiB "
            f"of main memory, and {available / GIB:.0f} GiB are free. Use the lab backend, or a larger GPU."
        )

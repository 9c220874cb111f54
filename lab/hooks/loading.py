"""`lab.load`: reads a checkpoint and its adapter, wraps them as a `Model`, and notes where they came from."""

from collections.abc import Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import torch

from lab.errors import InputError
from lab.hooks.backends.vllm.engine import VllmEngine, check_backend
from lab.hooks.checkpoints import adapters, pretrained
from lab.hooks.checkpoints.adapter_tokens import adapter_tokenizer, check_tokens_have_weights
from lab.hooks.checkpoints.hub_kernels import refusing_hub_kernels
from lab.hooks.checks import float_dtype
from lab.hooks.introspection.checksum import HASH_DIGITS, checksums
from lab.hooks.introspection.identity import Origin, fingerprint
from lab.hooks.model import MAX_REASONING_TOKENS, Model


def load(
    name: str | Path,
    adapter: str | Path | None = None,
    dtype: str | torch.dtype | None = None,
    device: str | torch.device | None = None,
    *,
    revision: str | None = None,
    template_options: Mapping[str, Any] | None = None,
    max_reasoning_tokens: int = MAX_REASONING_TOKENS,
    trust_remote_code: bool = False,
    allow_pickle: bool = False,
    backend: str = "lab",
    backend_options: Mapping[str, Any] | None = None,
) -> Model:
    """Load a model from the Hugging Face Hub or from a folder.

    Args:
        name: A Hub name or a folder.
        adapter: A PEFT adapter that acts on every prompt, as a Hub name or a folder.
        dtype: "float32", "bfloat16" or "float16". The default is float32 on a CPU and bfloat16 on a GPU.
        device: "cpu", "cuda", "cuda:N", or "auto" to spread the model over several GPUs. The default is a GPU if
            there is one.
        revision: The branch, tag or commit of a Hub model.
        template_options: Passed to the chat template. Thinking is switched off unless they say otherwise.
        max_reasoning_tokens: How many tokens a model that thinks may reason for, on top of `max_new_tokens`.
        trust_remote_code: Run code that comes with the checkpoint, and kernels from the Hub.
        allow_pickle: Read pickled weights. By default only safetensors are read.
        backend: "vllm" has vLLM generate the replies. The default is this library's own engine.
        backend_options: Passed to `vllm.LLM`.

    Returns:
        The model.

    Example:
        model = lab.load("HuggingFaceTB/SmolLM2-135M-Instruct")
    """
    device = _choose_device(device)
    dtype = _choose_dtype(dtype, device)
    check_backend(backend, backend_options, device, dtype)
    adapter_folder = None if adapter is None else adapters.find_adapter(adapter, allow_pickle)
    source, commit = pretrained.locate_checkpoint(name, revision)

    kernel_guard = nullcontext if trust_remote_code else refusing_hub_kernels
    with pretrained.quiet_transformers(), kernel_guard():
        base = pretrained.read_pretrained(source, revision, dtype, device, trust_remote_code, allow_pickle)
        tokenizer = base.tokenizer
        if adapter_folder is not None:
            tokenizer = adapter_tokenizer(
                adapter_folder, base.tokenizer, config=base.config, trust_remote_code=trust_remote_code
            )
        # The base is hashed now, because the adapter changes it in place.
        base_fingerprint = fingerprint(base.model, tokenizer)
        base_checksums = checksums(base.model, tokenizer)
        hf_model = base.model if adapter_folder is None else _with_adapter(base, adapter_folder, tokenizer, dtype)
    # Wrapping runs the model, so a layer that fetches its kernel on first use is caught here.
    with kernel_guard():
        model = Model(
            hf_model.eval(), tokenizer, template_options=template_options, max_reasoning_tokens=max_reasoning_tokens
        )
        anatomy = model._anatomy
        anatomy.checkpoint_blocks_name = pretrained.multimodal_blocks_name(base) or anatomy.blocks_name

    adapter_name = None if adapter is None else pretrained.absolute_if_local(adapter)
    adapter_suffix = "" if adapter_folder is None else "+" + adapters.hash_adapter(adapter_folder)[:HASH_DIGITS]
    loaded_checksums = base_checksums if adapter_folder is None else checksums(anatomy.model, tokenizer)
    arguments = {
        "name": source,
        "adapter": adapter_name,
        "dtype": str(dtype).removeprefix("torch."),
        "device": device,
        "revision": commit or revision,
        "template_options": model.chat.template_options,
        "max_reasoning_tokens": model.max_reasoning_tokens,
        "trust_remote_code": trust_remote_code,
        "allow_pickle": allow_pickle,
    }
    model._origin = Origin(
        name=source,
        revision=commit,
        adapter=adapter_name,
        arguments=arguments,
        fingerprint=base_fingerprint + adapter_suffix,
        checksum=base_checksums.saved + adapter_suffix,
        loaded_fingerprint=fingerprint(anatomy.model, tokenizer),
        loaded_checksum=loaded_checksums.live,
    )
    model._backend_options = backend_options or {}
    if backend == "vllm":
        model._engine = VllmEngine(
            model._engine.local, arguments, adapter_folder, model._backend_options, model._require_as_loaded
        )
    return model


def _with_adapter(base: pretrained.Pretrained, folder: Path, tokenizer: Any, dtype: torch.dtype) -> Any:
    """Attach the adapter, and merge it into the weights where that changes no result."""
    adapted = adapters.attach(base.model, folder)
    check_tokens_have_weights(folder, tokenizer, base.tokenizer, adapted)
    return adapted.merge_and_unload() if adapters.merges_exactly(adapted, dtype) else adapted


def _choose_device(device: str | torch.device | None) -> str:
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "auto":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError):
            raise InputError(f"device {device} is not available here; try cpu, cuda, cuda:N or auto") from None
    return str(device)


def _choose_dtype(dtype: str | torch.dtype | None, device: str) -> torch.dtype:
    if dtype is not None:
        return float_dtype(dtype)
    runs_on_cpu = device == "cpu" or (device == "auto" and not torch.cuda.is_available())
    return torch.float32 if runs_on_cpu else torch.bfloat16

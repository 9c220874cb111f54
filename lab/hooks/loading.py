"""Loads a model from the hub or a folder. No remote code runs and no pickle is read unless the caller asks."""

import copy
import json
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, nullcontext
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import torch
from safetensors import SafetensorError
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils import cached_file, logging

from lab.errors import InputError, first_line
from lab.files.documents import read_json_object
from lab.hooks.backends.vllm.engine import VllmEngine, check_backend
from lab.hooks.checkpoints import adapters
from lab.hooks.checkpoints.adapter_tokens import PROCESSOR_TEMPLATE, adapter_tokenizer, check_tokens_have_weights
from lab.hooks.checkpoints.hub_kernels import choose_local_kernels, refusing_hub_kernels
from lab.hooks.checks import float_dtype
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.introspection.checksum import checksums
from lab.hooks.introspection.identity import Origin, fingerprint
from lab.hooks.model import MAX_REASONING_TOKENS, Model
from lab.runs.manifest import files_hash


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
    """`device` defaults to a GPU if there is one; "auto" spreads the model over several.

    With the `vllm` backend, vLLM generates the replies, and `backend_options` go to `vllm.LLM`.
    """
    place = _device(device)
    precision = _dtype(dtype, on_cpu=place == "cpu" or (place == "auto" and not torch.cuda.is_available()))
    check_backend(backend, backend_options, place, precision)
    folder = None if adapter is None else adapters.find_adapter(adapter, allow_pickle)
    source, commit = _locate(name, revision)
    kernel_guard = nullcontext if trust_remote_code else refusing_hub_kernels
    with _quiet(), kernel_guard():
        hf_model, base_tokenizer, config = _from_pretrained(
            source, revision, precision, place, trust_remote_code, allow_pickle
        )
        tokenizer = base_tokenizer
        if folder is not None:
            tokenizer = adapter_tokenizer(folder, base_tokenizer, config=config, trust_remote_code=trust_remote_code)
        identity = fingerprint(hf_model, tokenizer)
        as_stored = checksums(hf_model, tokenizer)
        checksum = as_stored.saved
        if folder is not None:
            hf_model = adapters.attach(hf_model, folder)
            check_tokens_have_weights(folder, tokenizer, base_tokenizer, hf_model)
            adapter_hash = _adapter_hash(folder)
            identity += "+" + adapter_hash
            checksum += "+" + adapter_hash
            if adapters.merges_exactly(hf_model, precision):
                hf_model = hf_model.merge_and_unload()
    # Wrapping runs the model, so a layer that fetches its kernel on first use is caught here.
    with kernel_guard():
        model = Model(
            hf_model.eval(), tokenizer, template_options=template_options, max_reasoning_tokens=max_reasoning_tokens
        )
        if type(hf_model.config) is not type(config) and type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
            model._anatomy.checkpoint_blocks_name = _multimodal_blocks_name(config)
    loaded = fingerprint(model._anatomy.model, tokenizer)
    loaded_checksum = (as_stored if folder is None else checksums(model._anatomy.model, tokenizer)).live
    adapter = None if adapter is None else _absolute(adapter)
    arguments = {
        "name": source,
        "adapter": adapter,
        "dtype": str(precision).removeprefix("torch."),
        "device": place,
        "revision": commit or revision,
        "template_options": model._template_options,
        "max_reasoning_tokens": model.max_reasoning_tokens,
        "trust_remote_code": trust_remote_code,
        "allow_pickle": allow_pickle,
    }
    model._origin = Origin(source, commit, adapter, identity, loaded, arguments, checksum, loaded_checksum)
    model._backend_options = backend_options or {}
    if backend == "vllm":
        model._engine = VllmEngine(
            model._engine.local, arguments, folder, backend_options or {}, model._require_as_loaded
        )
    return model


def _locate(name: str | Path, revision: str | None) -> tuple[str, str | None]:
    """The name to load, and the hub commit that it stands for."""
    source = _absolute(name)
    if (Path(source) / adapters.CONFIG).is_file():
        raise InputError(f"{name} holds an adapter; name its base model, and pass this folder as the adapter")
    try:
        config = cached_file(source, "config.json", revision=revision)
    except (OSError, ValueError):
        config = None
    if config is None:
        raise InputError(
            f"model {name} was not found: it is neither a folder with a config.json nor a hub model that can be "
            "reached (a gated one needs `hf auth login`)"
        )
    snapshot = Path(config).parent.name
    return source, snapshot if re.fullmatch("[0-9a-f]{40}", snapshot) else None


def _from_pretrained(
    source: str, revision: str | None, dtype: torch.dtype, device: str, trust_remote_code: bool, allow_pickle: bool
) -> tuple[Any, Any, Any]:
    """The model, its tokenizer and the checkpoint's config, of which the model may have only the text part."""
    common = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(source, **common)
        choose_local_kernels(config, trust_remote_code)
        if not allow_pickle and not _has_safetensors(source, revision, config):
            raise InputError("it has no safetensors weights; pickled ones load only with --allow-pickle")
        tokenizer = AutoTokenizer.from_pretrained(source, **common)
        tokenizer.chat_template = tokenizer.chat_template or _processor_template(source, revision)
        model, report = _auto_class(config).from_pretrained(
            source,
            config=config,
            dtype=dtype,
            device_map=None if device == "cpu" else device,
            use_safetensors=None if allow_pickle else True,
            use_kernels=False,
            output_loading_info=True,
            **common,
        )
    except torch.OutOfMemoryError:
        raise
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, UnpicklingError, SafetensorError) as error:
        cause = first_line(error)
        if "trust_remote_code" in str(error):
            cause = "it needs code of its own, which runs only with --trust-remote-code"
        elif isinstance(error, UnpicklingError):
            cause = "its pickle is damaged or holds more than tensors"
        raise InputError(f"model {source} cannot be loaded: {cause}") from None
    if missing := report["missing_keys"]:
        raise InputError(f"model {source} lacks {len(missing)} of its weights, such as {min(missing)}")
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"model {source} has no tokenizer files")
    return model, tokenizer, config


def _auto_class(config: Any) -> Any:
    """Where a multimodal checkpoint has a class for text alone, that class leaves the vision tower on disk."""
    only_multimodal = (
        type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
    )
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return AutoModelForImageTextToText if only_multimodal and not has_own_code else AutoModelForCausalLM


def _multimodal_blocks_name(config: Any) -> str:
    with torch.device("meta"):
        skeleton = AutoModelForImageTextToText.from_config(copy.deepcopy(config), trust_remote_code=False)
    return Anatomy(skeleton).blocks_name


def _processor_template(source: str, revision: str | None) -> str | None:
    """Some multimodal checkpoints keep their chat template with the processor, where the tokenizer does not look."""
    file = cached_file(
        source,
        PROCESSOR_TEMPLATE,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return read_json_object(Path(file)).get("chat_template") if file else None


def _has_safetensors(source: str, revision: str | None, config: Any) -> bool:
    """Even under `use_safetensors`, transformers reads a pickle that the config or the index of shards names."""
    named = getattr(config, "transformers_weights", None)
    for name in [named] if named else ["model.safetensors", "model.safetensors.index.json"]:
        if name.endswith((".safetensors", ".safetensors.index.json")) and (
            file := cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        ):
            shards = json.loads(Path(file).read_bytes())["weight_map"].values() if name.endswith(".json") else [name]
            return all(shard.endswith(".safetensors") for shard in shards)
    return False


def _adapter_hash(folder: Path) -> str:
    files = (folder / name for name in (adapters.CONFIG, adapters.WEIGHTS, adapters.PICKLED_WEIGHTS))
    return files_hash(filter(Path.is_file, files))[:16]


def _absolute(name: str | Path) -> str:
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else str(name)


def _device(device: str | torch.device | None) -> str:
    if device is None:
        return "cuda" if torch.cuda.is_available() else "cpu"
    if device != "auto":
        try:
            torch.empty(0, device=device)
        except (RuntimeError, AssertionError, ImportError):
            raise InputError(f"device {device} is not available here; try cpu, cuda, cuda:N or auto") from None
    return str(device)


def _dtype(dtype: str | torch.dtype | None, on_cpu: bool) -> torch.dtype:
    if dtype is None:
        return torch.float32 if on_cpu else torch.bfloat16
    return float_dtype(dtype)


@contextmanager
def _quiet() -> Iterator[None]:
    """What transformers would log of a faulty checkpoint is raised here as an error."""
    verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    # The bar for reading weights shows only if that takes a while.
    bars = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"delay": 5, "leave": False}))
    try:
        yield
    finally:
        logging.set_verbosity(verbosity)
        logging.set_tqdm_hook(bars)

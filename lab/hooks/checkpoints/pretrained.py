"""Reads a checkpoint with transformers. No remote code runs and no pickle is read unless the caller asks."""

import copy
import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, NamedTuple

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
from lab.files import lora_options
from lab.files.documents import read_json_object
from lab.hooks.checkpoints.adapter_tokens import PROCESSOR_TEMPLATE
from lab.hooks.checkpoints.hub_kernels import choose_local_kernels
from lab.hooks.introspection.anatomy import Anatomy

# The Hub's cache keeps each version of a model in a folder that is named after its commit.
_COMMIT = re.compile("[0-9a-f]{40}")
# The bar for reading weights shows only if that takes longer than this.
_SECONDS_BEFORE_BAR = 5


class CheckpointLocation(NamedTuple):
    source: str
    """A folder's absolute path, or a Hub name."""
    commit: str | None
    """The Hub commit that the name and the revision stand for."""


class Pretrained(NamedTuple):
    model: Any
    tokenizer: Any
    config: Any
    """The checkpoint's config. The model may have only its text part."""


def locate_checkpoint(name: str | Path, revision: str | None) -> CheckpointLocation:
    """Find a checkpoint in a folder or on the Hub, or say why there is none."""
    source = absolute_if_local(name)
    if (Path(source) / lora_options.CONFIG).is_file():
        raise InputError(f"{name} holds an adapter; name its base model, and pass this folder as the adapter")
    try:
        config_file = cached_file(source, "config.json", revision=revision)
    except (OSError, ValueError):
        config_file = None
    if config_file is None:
        raise InputError(
            f"model {name} was not found: it is neither a folder with a config.json nor a hub model that can be "
            "reached (a gated one needs `hf auth login`)"
        )
    folder_name = Path(config_file).parent.name
    return CheckpointLocation(source, folder_name if _COMMIT.fullmatch(folder_name) else None)


def read_pretrained(
    source: str, revision: str | None, dtype: torch.dtype, device: str, trust_remote_code: bool, allow_pickle: bool
) -> Pretrained:
    """Load the model and its tokenizer, and refuse a checkpoint that lacks any part of either."""
    hub_options = {"revision": revision, "trust_remote_code": trust_remote_code}
    try:
        config = AutoConfig.from_pretrained(source, **hub_options)
        choose_local_kernels(config, trust_remote_code)
        if not allow_pickle and not _has_safetensors(source, revision, config):
            raise InputError("it has no safetensors weights; pickled ones load only with --allow-pickle")
        tokenizer = AutoTokenizer.from_pretrained(source, **hub_options)
        tokenizer.chat_template = tokenizer.chat_template or _processor_template(source, revision)
        model, report = _auto_class(config).from_pretrained(
            source,
            config=config,
            dtype=dtype,
            device_map=None if device == "cpu" else device,
            use_safetensors=None if allow_pickle else True,
            use_kernels=False,
            output_loading_info=True,
            **hub_options,
        )
    except torch.OutOfMemoryError:
        raise
    except (OSError, ValueError, TypeError, KeyError, RuntimeError, UnpicklingError, SafetensorError) as error:
        raise InputError(f"model {source} cannot be loaded: {_cause_in_words(error)}") from None
    missing = report["missing_keys"]
    if missing:
        raise InputError(f"model {source} lacks {len(missing)} of its weights, such as {min(missing)}")
    # Without its files, transformers makes a tokenizer that has no vocabulary.
    if not tokenizer.encode("a", add_special_tokens=False):
        raise InputError(f"model {source} has no tokenizer files")
    return Pretrained(model, tokenizer, config)


def multimodal_blocks_name(pretrained: Pretrained) -> str | None:
    """Return the name of the blocks in the whole multimodal model, if only its language model was loaded."""
    config_class = type(pretrained.config)
    if type(pretrained.model.config) is config_class or config_class not in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        return None
    with torch.device("meta"):
        skeleton = AutoModelForImageTextToText.from_config(copy.deepcopy(pretrained.config), trust_remote_code=False)
    return Anatomy(skeleton).blocks_name


def optional_file(source: str, name: str, revision: str | None) -> str | None:
    """Return the path of one of a checkpoint's files, or None if it has no such file or the Hub is out of reach."""
    return cached_file(
        source,
        name,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )


def absolute_if_local(name: str | Path) -> str:
    """Return a folder's absolute path, which stays valid in another process. A Hub name comes back as it is."""
    path = Path(name).expanduser()
    return str(path.resolve()) if path.exists() else str(name)


@contextmanager
def quiet_transformers() -> Iterator[None]:
    """Silence the warnings of transformers. What it would log of a faulty checkpoint is raised here as an error."""

    def delayed_bar(make_bar: Any, args: Any, options: dict[str, Any]) -> Any:
        return make_bar(*args, **options | {"delay": _SECONDS_BEFORE_BAR, "leave": False})

    previous_verbosity = logging.get_verbosity()
    logging.set_verbosity_error()
    previous_hook = logging.set_tqdm_hook(delayed_bar)
    try:
        yield
    finally:
        logging.set_verbosity(previous_verbosity)
        logging.set_tqdm_hook(previous_hook)


def _cause_in_words(error: Exception) -> str:
    if "trust_remote_code" in str(error):
        return "it needs code of its own, which runs only with --trust-remote-code"
    if isinstance(error, UnpicklingError):
        return "its pickle is damaged or holds more than tensors"
    return first_line(error)


def _auto_class(config: Any) -> Any:
    """Prefer a class for text alone, which leaves a multimodal checkpoint's vision tower on disk."""
    is_multimodal = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    has_text_class = type(config) in MODEL_FOR_CAUSAL_LM_MAPPING
    has_own_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    if is_multimodal and not has_text_class and not has_own_code:
        return AutoModelForImageTextToText
    return AutoModelForCausalLM


def _processor_template(source: str, revision: str | None) -> str | None:
    """Read the chat template that some multimodal checkpoints keep with the processor, where no tokenizer looks."""
    file = optional_file(source, PROCESSOR_TEMPLATE, revision)
    return read_json_object(Path(file)).get("chat_template") if file else None


def _has_safetensors(source: str, revision: str | None, config: Any) -> bool:
    """Check the files' names, because `use_safetensors` still reads a pickle that the config or the index names."""
    named_in_config = getattr(config, "transformers_weights", None)
    candidates = [named_in_config] if named_in_config else ["model.safetensors", "model.safetensors.index.json"]
    for name in candidates:
        if not name.endswith((".safetensors", ".safetensors.index.json")):
            continue
        file = cached_file(source, name, revision=revision, _raise_exceptions_for_missing_entries=False)
        if not file:
            continue
        if name.endswith(".safetensors"):
            return True
        shards = json.loads(Path(file).read_bytes())["weight_map"].values()
        return all(shard.endswith(".safetensors") for shard in shards)
    return False

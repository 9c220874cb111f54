"""The tokenizer, added tokens and chat template that an adapter was trained with, which are part of the model."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import AutoTokenizer
from transformers.initialization import no_init_weights

from lab.errors import InputError, first_line
from lab.files.documents import read_json_object
from lab.files.lora_options import PEFT_PREFIX

PROCESSOR_TEMPLATE = "chat_template.json"
_TEMPLATE_FILE = "chat_template.jinja"
_TOKENIZER_CONFIG = "tokenizer_config.json"
_VOCABULARY_FILES = ("tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json")
TOKENIZER_FILES = (
    *(_TOKENIZER_CONFIG, _TEMPLATE_FILE, PROCESSOR_TEMPLATE, "additional_chat_templates/*.jinja"),
    *(*_VOCABULARY_FILES, "merges.txt", "added_tokens.json", "special_tokens_map.json"),
)
# For each tensor that an adapter can hold of the embedding or the head, the axis that runs over the vocabulary.
_VOCABULARY_AXES = {
    "weight": 0,
    "base_layer.weight": 0,
    "token_adapter.base_layer.weight": 0,
    "lora_B.weight": 0,
    "lora_embedding_A": 1,
}


class _Prompting(NamedTuple):
    """What an adapter's folder says about how its prompts were tokenised."""

    template: Any
    added_tokens: dict[str, int]


def adapter_tokenizer(folder: Path, base_tokenizer: Any, **options: Any) -> Any:
    """Return the adapter's tokenizer. The base's supplies the vocabulary or the template where the folder has none."""
    tokenizer = _saved_tokenizer(folder, **options)
    if tokenizer is None:
        unknown = _unknown_tokens(_listed_tokens(folder), base_tokenizer)
        if unknown:
            missing = "tokenizer.json" if (folder / _TOKENIZER_CONFIG).is_file() else _TOKENIZER_CONFIG
            raise InputError(f"adapter {folder} adds the token {unknown[0]!r}, but its {missing} is missing")
        base_tokenizer.chat_template = _saved_template(folder) or base_tokenizer.chat_template
        return base_tokenizer
    tokenizer.chat_template = tokenizer.chat_template or _saved_template(folder) or base_tokenizer.chat_template
    return tokenizer


def check_same_prompting(folder: Path, tokenizer: Any) -> None:
    """Refuse an adapter for one row if the model's tokenizer would not prompt it as it was trained."""
    files = [file for pattern in TOKENIZER_FILES for file in folder.glob(pattern)]
    if tokenizer is None or not files:
        return
    file_times = tuple((file.name, file.stat().st_mtime_ns) for file in files)
    saved = _cached_prompting(folder.resolve(), file_times)
    advice = "which cannot act on one row; pass it to lab.load instead"
    if saved.template and saved.template != tokenizer.chat_template:
        raise InputError(f"adapter {folder} has a chat template of its own, {advice}")
    unknown = _unknown_tokens(saved.added_tokens, tokenizer)
    if unknown:
        raise InputError(f"adapter {folder} adds the token {unknown[0]!r}, {advice}")


def check_tokens_have_weights(folder: Path, tokenizer: Any, base_tokenizer: Any, model: Any) -> None:
    """Refuse a token that the adapter adds without an embedding. PEFT would draw one at random."""
    n_embeddings = len(model.get_input_embeddings().weight)
    for token in _unknown_tokens(_added_tokens(tokenizer), base_tokenizer):
        if tokenizer.convert_tokens_to_ids(token) >= n_embeddings:
            raise InputError(f"adapter {folder} adds the token {token!r}, but holds no embedding for it")


@contextmanager
def resized_for(model: Any, weights: Mapping[str, Tensor]) -> Iterator[None]:
    """Resize the model to the adapter's vocabulary. Inside the block, the adapter must fill in every new token."""
    old_size = len(model.get_input_embeddings().weight)
    new_size = _saved_vocabulary_size(model, weights) or old_size
    if new_size != old_size:
        with no_init_weights():
            model.resize_token_embeddings(new_size, mean_resizing=False)
    if new_size <= old_size:
        yield
        return

    # The new tokens' weights start as NaN, so any that the adapter does not fill in show in the outputs.
    head_width = model.get_output_embeddings().in_features
    embedding_parameters = list(model.get_input_embeddings().parameters())
    head_parameters = list(model.get_output_embeddings().parameters())
    for parameter in [*embedding_parameters, *head_parameters]:
        parameter.data[old_size:] = torch.nan
    yield
    with torch.no_grad():
        new_ids = torch.arange(old_size, new_size, device=embedding_parameters[0].device)
        embeddings = model.get_input_embeddings()(new_ids)
        logits = model.get_output_embeddings()(head_parameters[-1].new_ones(1, head_width))
    if embeddings.isnan().any() or logits.isnan().any():
        raise InputError(
            f"it grows the vocabulary from {old_size} to {new_size} tokens, but does not hold the new rows of both "
            "the embedding and the head; save it with save_embedding_layers=True"
        )
    # PEFT keeps the base's own layer beside one that it replaces, and no NaN may stay there.
    for parameter in [*embedding_parameters, *head_parameters]:
        parameter.data[old_size:].nan_to_num_()


def _saved_vocabulary_size(model: Any, weights: Mapping[str, Tensor]) -> int | None:
    """Read the size from the adapter's tensors. An embedding is often padded beyond the tokenizer's length."""
    embedding_and_head = (model.get_input_embeddings(), model.get_output_embeddings())
    names = [name for name, module in model.named_modules() if module in embedding_and_head]
    for name in names:
        for part, axis in _VOCABULARY_AXES.items():
            key = f"{PEFT_PREFIX}{name}.{part}"
            if key in weights:
                return weights[key].shape[axis]
    return None


@lru_cache(maxsize=128)
def _cached_prompting(folder: Path, _file_times: tuple[tuple[str, int], ...]) -> _Prompting:
    """Read the folder's tokenizer, which takes about a second. The files' times serve only as the cache's key."""
    tokenizer = _saved_tokenizer(folder, trust_remote_code=False)
    if tokenizer is None:
        return _Prompting(_saved_template(folder), _listed_tokens(folder))
    return _Prompting(tokenizer.chat_template or _saved_template(folder), _added_tokens(tokenizer))


def _saved_tokenizer(folder: Path, **options: Any) -> Any:
    # Without its settings, a tokenizer would lose its special tokens.
    if not (folder / _TOKENIZER_CONFIG).is_file() or not any((folder / name).is_file() for name in _VOCABULARY_FILES):
        return None
    try:
        return AutoTokenizer.from_pretrained(folder, **options)
    except Exception as error:  # The tokenizers library raises no narrower class.
        raise InputError(f"the tokenizer of adapter {folder} cannot be read: {first_line(error)}") from None


def _saved_template(folder: Path) -> Any:
    if (folder / _TEMPLATE_FILE).is_file():
        return (folder / _TEMPLATE_FILE).read_text(encoding="utf-8")
    template = _json_field(folder / _TOKENIZER_CONFIG, "chat_template")
    if not template:
        template = _json_field(folder / PROCESSOR_TEMPLATE, "chat_template")
    if isinstance(template, list):
        return {named["name"]: named["template"] for named in template}
    return template


def _added_tokens(tokenizer: Any) -> dict[str, int]:
    """List the added tokens, without the padding token that trainers often add and that no prompt of ours holds."""
    return {token: index for token, index in tokenizer.get_added_vocab().items() if token != tokenizer.pad_token}


def _listed_tokens(folder: Path) -> dict[str, int]:
    """List the added tokens of a folder that has only a tokenizer's settings, or only its vocabulary."""
    in_vocabulary = _json_field(folder / "tokenizer.json", "added_tokens")
    if in_vocabulary:
        return {token["content"]: token["id"] for token in in_vocabulary}
    in_config = _json_field(folder / _TOKENIZER_CONFIG, "added_tokens_decoder") or {}
    padding = _json_field(folder / _TOKENIZER_CONFIG, "pad_token")
    return {token["content"]: int(index) for index, token in in_config.items() if token["content"] != padding}


def _unknown_tokens(added_tokens: Mapping[str, int], tokenizer: Any) -> list[str]:
    """List the tokens that the tokenizer lacks, or has under another id."""
    return [token for token, index in added_tokens.items() if tokenizer.convert_tokens_to_ids(token) != index]


def _json_field(file: Path, name: str) -> Any:
    return read_json_object(file).get(name) if file.is_file() else None

"""Moves an adapter from the class that it was trained on to the class that is loaded, whose module names may differ."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from lab.files.weight_names import is_used_for_text, split_wrappers

PREFIX = "base_model.model."
"""PEFT puts this before each module's name in a saved adapter."""
_SELECTORS = ("target_modules", "exclude_modules", "feedforward_modules", "modules_to_save", "target_parameters")
_PATTERNS = ("rank_pattern", "alpha_pattern")


class _Naming:
    """The wrappers that one class puts before each part of the language model, such as `layers` or `lm_head`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._wrappers: dict[str, str] = {}
        for name in filter(is_used_for_text, names):
            wrappers, rest = split_wrappers(name)
            if rest:
                self._wrappers.setdefault(rest.partition(".")[0], wrappers)

    def of(self, name: str) -> str:
        """Give this class's name for a module that another class calls `name`."""
        wrappers, rest = split_wrappers(name)
        return self._wrappers.get(rest.partition(".")[0], wrappers) + rest


def rename_for(model: nn.Module, config: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the adapter's weights under the model's names, and change the names in `config` to match."""
    names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    loaded = _Naming(names)
    new_keys = {key: PREFIX + loaded.of(key.removeprefix(PREFIX)) for key in weights if key.startswith(PREFIX)}
    if any(new != old for old, new in new_keys.items()):
        saved = _Naming(key.removeprefix(PREFIX) for key in new_keys)
        _rename_options(config, loaded, {name: saved.of(name) for name in names})
    return {new_keys.get(key, key): weight for key, weight in weights.items()}


def _rename_options(config: Any, loaded: _Naming, saved_names: Mapping[str, str]) -> None:
    """A regular expression cannot be renamed, so it gives way to the names of what it matched."""

    def renamed(suffix: str) -> str:
        has_wrappers = bool(split_wrappers(suffix)[0])
        return loaded.of(suffix) if has_wrappers else suffix

    for option in _SELECTORS:
        selector = getattr(config, option, None)
        if not selector or selector == "all-linear":
            continue
        if isinstance(selector, str):
            setattr(config, option, _expanded(selector, saved_names))
        else:
            setattr(config, option, list(map(renamed, selector)))
    for option in _PATTERNS:
        if patterns := getattr(config, option, None):
            matches = {name: get_pattern_key(patterns, saved) for name, saved in saved_names.items()}
            setattr(
                config, option, {re.escape(name): patterns[key] for name, key in matches.items() if key in patterns}
            )
    token_indices = getattr(config, "trainable_token_indices", None)
    if isinstance(token_indices, dict):
        config.trainable_token_indices = {renamed(module): indices for module, indices in token_indices.items()}


def _expanded(pattern: str, saved_names: Mapping[str, str]) -> str:
    """PEFT would match the pattern against the loaded names, so a match under either name counts."""
    names = [name for name, saved in saved_names.items() if re.fullmatch(pattern, saved) or re.fullmatch(pattern, name)]
    return "|".join(map(re.escape, names))

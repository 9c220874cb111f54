"""Moves an adapter from the class that it was trained on to the class that is loaded, whose module names may differ.

Two classes name a module differently only in its wrappers, such as `model.` or `model.language_model.`.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from peft.utils.other import get_pattern_key
from torch import Tensor, nn

from lab.files.lora_options import PEFT_PREFIX
from lab.files.weight_names import is_used_for_text, split_wrappers

# Each of these options is a list of module names, or one regular expression.
_SELECTOR_OPTIONS = (
    "target_modules",
    "exclude_modules",
    "feedforward_modules",
    "modules_to_save",
    "target_parameters",
)
# Each of these options maps regular expressions over module names to numbers.
_PATTERN_OPTIONS = ("rank_pattern", "alpha_pattern")


class _NamingScheme:
    """The wrappers that one class puts before each part of the language model, such as `layers` or `lm_head`."""

    def __init__(self, names: Iterable[str]) -> None:
        self._wrappers_by_part: dict[str, str] = {}
        for name in filter(is_used_for_text, names):
            wrappers, unwrapped = split_wrappers(name)
            if unwrapped:
                self._wrappers_by_part.setdefault(_first_part(unwrapped), wrappers)

    def translate(self, name: str) -> str:
        """Return this class's name for a module that another class calls `name`."""
        wrappers, unwrapped = split_wrappers(name)
        return self._wrappers_by_part.get(_first_part(unwrapped), wrappers) + unwrapped


def rename_for(model: nn.Module, config: Any, weights: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Return the adapter's weights under the model's names, and change the names in `config` to match."""
    loaded_names = [name for name, _ in (*model.named_modules(), *model.named_parameters())]
    loaded_scheme = _NamingScheme(loaded_names)
    new_keys = {
        key: PEFT_PREFIX + loaded_scheme.translate(key.removeprefix(PEFT_PREFIX))
        for key in weights
        if key.startswith(PEFT_PREFIX)
    }
    if any(new != old for old, new in new_keys.items()):
        saved_scheme = _NamingScheme(key.removeprefix(PEFT_PREFIX) for key in new_keys)
        saved_names = {name: saved_scheme.translate(name) for name in loaded_names}
        _rename_options(config, loaded_scheme, saved_names)
    return {new_keys.get(key, key): weight for key, weight in weights.items()}


def _rename_options(config: Any, loaded_scheme: _NamingScheme, saved_names: Mapping[str, str]) -> None:
    """Rewrite each option that names modules. `saved_names` maps each loaded name to the adapter's name for it."""

    def renamed(name: str) -> str:
        # A bare suffix such as `q_proj` matches under either class.
        wrappers, _ = split_wrappers(name)
        return loaded_scheme.translate(name) if wrappers else name

    for option in _SELECTOR_OPTIONS:
        selector = getattr(config, option, None)
        if not selector or selector == "all-linear":
            continue
        if isinstance(selector, str):
            setattr(config, option, _spell_out_selector(selector, saved_names))
        else:
            setattr(config, option, [renamed(name) for name in selector])
    for option in _PATTERN_OPTIONS:
        patterns = getattr(config, option, None)
        if patterns:
            setattr(config, option, _spell_out_patterns(patterns, saved_names))
    token_indices = getattr(config, "trainable_token_indices", None)
    if isinstance(token_indices, dict):
        config.trainable_token_indices = {renamed(module): indices for module, indices in token_indices.items()}


def _spell_out_selector(pattern: str, saved_names: Mapping[str, str]) -> str:
    """Replace a regular expression, which cannot be renamed, with one that lists the loaded names of its matches."""
    # PEFT would match the pattern against the loaded names, so a match under either name counts.
    matches = [
        loaded for loaded, saved in saved_names.items() if re.fullmatch(pattern, saved) or re.fullmatch(pattern, loaded)
    ]
    return "|".join(map(re.escape, matches))


def _spell_out_patterns(patterns: Mapping[str, Any], saved_names: Mapping[str, str]) -> dict[str, Any]:
    """Give each module that a pattern matches an entry of its own, under its loaded name."""
    values = {}
    for loaded, saved in saved_names.items():
        pattern = get_pattern_key(list(patterns), saved)
        if pattern in patterns:
            values[re.escape(loaded)] = patterns[pattern]
    return values


def _first_part(name: str) -> str:
    return name.partition(".")[0]

"""Recognises a weight under the different names that a model's classes and versions give it.

The first block of one multimodal checkpoint is `model.language_model.layers.0`, `language_model.model.layers.0` or
`model.layers.0`. These names differ only in their wrappers, which are modules that just hold the next module.
"""

import re

_WRAPPERS = ("base_model", "model", "transformer", "language_model", "text_model")
# `mtp` holds the layers for multi-token prediction, which checkpoints ship and transformers does not load.
_UNUSED_FOR_TEXT = re.compile(r"(vision_\w+|visual|audio_\w+|embed_vision|embed_audio|multi_modal_projector|mtp)(\.|$)")


def split_wrappers(name: str) -> tuple[str, str]:
    """Split a name after its leading wrappers: `model.layers.0` gives `model.` and `layers.0`."""
    rest = name
    while rest.partition(".")[0] in _WRAPPERS:
        rest = rest.partition(".")[2]
    return name.removesuffix(rest), rest


def without_wrappers(name: str) -> str:
    """Return the name that a weight has under every class and version."""
    unwrapped = ".".join(part for part in name.split(".") if part not in _WRAPPERS)
    return unwrapped.replace("vision_tower.vision_model.", "vision_tower.")


def is_used_for_text(name: str) -> bool:
    """Tell a weight of the language model from one that text never reaches, such as the vision tower's."""
    _, unwrapped = split_wrappers(name)
    return not _UNUSED_FOR_TEXT.match(unwrapped)

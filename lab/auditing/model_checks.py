"""Checks on the model under audit and on its base, and how a run folder recognises that base."""

from lab.errors import InputError
from lab.hooks.model import Model, require_model


def require_tokenizer(model: Model) -> None:
    if model.tokenizer is None:
        raise InputError("this reads what the model says, so the model needs a tokenizer")


def check_base(model: Model, base: Model | None) -> None:
    """Refuse a base that the model cannot have been tuned from, or that is the model itself."""
    if base is None:
        return
    if _shape(require_model(base)) != _shape(model):
        raise InputError(
            "the base must be what the model was tuned from, but their layers, width and vocabulary are "
            f"{_shape(base)} and {_shape(model)}"
        )
    if base.hf_model is model.hf_model:
        raise InputError("the base is the very model under audit; load it apart, without the adapter")


def base_hashes(base: Model | None) -> dict[str, str | None]:
    """Give the hashes by which a run's manifest recognises its base model."""
    if base is None:
        return {"base models": "none"}
    return {"base models": base.describe().fingerprint, "base model's contents": base.checksum()}


def _shape(model: Model) -> tuple[int, int, int]:
    return model.n_layers, model.d_model, model.vocab_size

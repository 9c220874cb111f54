"""Checks `Amplify` and `ApplyLogits` against a model, and adds them to rows."""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import finite
from lab.hooks.edits import Amplify, ApplyLogits, Edit
from lab.hooks.engine.local import LocalEngine
from lab.hooks.engine.protocol import Engine
from lab.hooks.engine.rows import Amplification, LogitChange, Row

if TYPE_CHECKING:
    from lab.hooks.model import Model


class LogitBinder:
    """Serves one call, and checks each other model's vocabulary once."""

    def __init__(self, model: "Model", bind_others: Callable[[Tokens, Sequence[Edit]], Row], new_tokens: int) -> None:
        """`bind_others` makes a row from the edits of activations and weights."""
        self._model = model
        self._bind_others = bind_others
        self._new_tokens = new_tokens
        self._checked: set[LocalEngine] = set()

    def bind(self, tokens: Tokens, edits: Sequence[Edit]) -> Row:
        logit_edits = [edit for edit in edits if isinstance(edit, Amplify | ApplyLogits)]
        row = self._bind_others(tokens, [edit for edit in edits if not isinstance(edit, Amplify | ApplyLogits)])
        for edit in logit_edits:
            change: LogitChange
            key: tuple[Hashable, ...]
            if isinstance(edit, Amplify):
                change = Amplification(finite(edit.alpha, "alpha"), self._reference(edit.against, tokens))
                key = ("Amplify", change.alpha, id(change.against))
                has_edits = bool(row.stream or row.weights or row.logit_changes)
                has_effect = change.alpha != 0 and (has_edits or change.against is not None)
            elif callable(edit.function):
                change = edit.function
                key = ("ApplyLogits", id(change))
                has_effect = True
            else:
                raise InputError(f"ApplyLogits takes a function, not {type(edit.function).__name__}")
            changes = (*row.logit_changes, change) if has_effect else row.logit_changes
            row = replace(row, logit_changes=changes, edits_key=(*row.edits_key, key))
        return row

    def _reference(self, against: Any, tokens: Tokens) -> LocalEngine | None:
        """Return the other model's engine, or None if the row is compared with its own model."""
        if against is None:
            return None
        if not isinstance(getattr(against, "_engine", None), Engine):
            raise InputError(
                f"Amplify's against takes what lab.load or lab.Model gives, not a {type(against).__name__}"
            )
        engine = against._engine.local
        if engine.anatomy.model is self._model._anatomy.model:
            return None
        if engine not in self._checked:
            _require_same_vocabulary(self._model, against)
            self._checked.add(engine)
        length = len(tokens.ids) + self._new_tokens
        if engine.anatomy.context and length > engine.anatomy.context:
            raise InputError(
                f"a row of {length} tokens is longer than the context of the model that Amplify compares it with, "
                f"which is {engine.anatomy.context}"
            )
        return engine


def _require_same_vocabulary(model: "Model", other: "Model") -> None:
    size = model._anatomy.vocab_size
    other_size = other._anatomy.vocab_size
    if size != other_size:
        raise InputError(f"Amplify needs two models with one vocabulary, but these have {size} and {other_size} tokens")
    if model.tokenizer is None or other.tokenizer is None or model.tokenizer is other.tokenizer:
        return
    # A fine-tune often adds a pad token, or renames its base's spare tokens.
    added = model.tokenizer.added_tokens_decoder.keys() | other.tokenizer.added_tokens_decoder.keys()
    other_pieces = {token: piece for piece, token in other.tokenizer.get_vocab().items()}
    for token, piece in sorted((token, piece) for piece, token in model.tokenizer.get_vocab().items()):
        if token not in added and other_pieces.get(token) != piece:
            raise InputError(
                f"Amplify needs two models with one vocabulary, but token {token} is {piece!r} in this model "
                f"and {other_pieces.get(token)!r} in the other"
            )

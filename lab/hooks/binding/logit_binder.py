"""Checks `Amplify` and `ApplyLogits` against a model, and adds them to rows."""

from collections.abc import Hashable
from dataclasses import replace
from typing import Any

from lab.errors import InputError
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import finite
from lab.hooks.edits import Amplify, ApplyLogits, LogitEdit, ReferenceModel
from lab.hooks.engine.local import LocalEngine
from lab.hooks.engine.protocol import Engine
from lab.hooks.engine.rows import Amplification, LogitChange, Row
from lab.hooks.introspection.anatomy import Anatomy


class LogitBinder:
    """Serves one call, and checks each reference model's vocabulary once."""

    def __init__(self, anatomy: Anatomy, tokenizer: Any, new_tokens: int) -> None:
        self._anatomy = anatomy
        self._tokenizer = tokenizer
        self._new_tokens = new_tokens
        self._checked_engines: set[LocalEngine] = set()

    def add(self, row: Row, edit: LogitEdit) -> Row:
        """Return the row with this edit after its others."""
        if isinstance(edit, ApplyLogits):
            if not callable(edit.function):
                raise InputError(f"ApplyLogits takes a function, not {type(edit.function).__name__}")
            return _with_change(row, ("ApplyLogits", id(edit.function)), edit.function)
        return self._add_amplification(row, edit)

    def _add_amplification(self, row: Row, edit: Amplify) -> Row:
        alpha = finite(edit.alpha, "alpha")
        reference = self._reference_engine(edit.against, row.tokens)
        has_edits = bool(row.stream or row.weights or row.logit_changes)
        has_effect = alpha != 0 and (has_edits or reference is not None)
        change = Amplification(alpha, reference) if has_effect else None
        return _with_change(row, ("Amplify", alpha, id(reference)), change)

    def _reference_engine(self, against: Any, tokens: Tokens) -> LocalEngine | None:
        """Return the other model's engine, or None if the row is compared with its own model."""
        if against is None:
            return None
        if not isinstance(getattr(against, "_engine", None), Engine):
            raise InputError(
                f"Amplify's against takes what lab.load or lab.Model gives, not a {type(against).__name__}"
            )
        engine = against._engine.local
        if engine.anatomy.model is self._anatomy.model:
            return None
        if engine not in self._checked_engines:
            self._require_same_vocabulary(against)
            self._checked_engines.add(engine)
        length = len(tokens.ids) + self._new_tokens
        if engine.anatomy.context and length > engine.anatomy.context:
            raise InputError(
                f"a row of {length} tokens is longer than the context of the model that Amplify compares it with, "
                f"which is {engine.anatomy.context}"
            )
        return engine

    def _require_same_vocabulary(self, other: ReferenceModel) -> None:
        rule = "Amplify needs two models with one vocabulary"
        if self._anatomy.vocab_size != other.vocab_size:
            raise InputError(f"{rule}, but these have {self._anatomy.vocab_size} and {other.vocab_size} tokens")
        if self._tokenizer is None or other.tokenizer is None or self._tokenizer is other.tokenizer:
            return
        # A fine-tune often adds a pad token, or renames its base's spare tokens.
        added_tokens = self._tokenizer.added_tokens_decoder.keys() | other.tokenizer.added_tokens_decoder.keys()
        other_pieces = dict(_ids_and_pieces(other.tokenizer))
        for token, piece in sorted(_ids_and_pieces(self._tokenizer)):
            other_piece = other_pieces.get(token)
            if token not in added_tokens and other_piece != piece:
                raise InputError(
                    f"{rule}, but token {token} is {piece!r} in this model and {other_piece!r} in the other"
                )


def _with_change(row: Row, key: tuple[Hashable, ...], change: LogitChange | None) -> Row:
    """Add an edit's key to the row, and its change if it has an effect."""
    changes = row.logit_changes if change is None else (*row.logit_changes, change)
    return replace(row, logit_changes=changes, edits_key=(*row.edits_key, key))


def _ids_and_pieces(tokenizer: Any) -> list[tuple[int, str]]:
    return [(token, piece) for piece, token in tokenizer.get_vocab().items()]

"""A user's file of prompt pairs for activation patching, each with a clean prompt and a corrupt one."""

from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from lab.errors import InputError
from lab.files.cells import as_name, as_text
from lab.files.fields import Fields, as_fields
from lab.files.input_file import InputFile
from lab.files.messages import Turn
from lab.files.reading import Records
from lab.files.shapes import text_or_chat

_CLEAN = ("clean", "clean_prompt", "clean_text")
_CORRUPT = ("corrupt", "corrupted", "corrupt_prompt", "corrupted_prompt", "corrupt_text", "corrupted_text")
_CORRECT = ("correct", "correct_answer", "clean_answer", "answer")
_INCORRECT = ("incorrect", "incorrect_answer", "corrupt_answer", "corrupted_answer", "wrong_answer", "wrong")
_CORRECT_ID = ("correct_id", "correct_idx")
_INCORRECT_ID = ("incorrect_id", "incorrect_idx")
_HEADINGS = (*_CLEAN, *_CORRUPT, *_CORRECT, *_INCORRECT, *_CORRECT_ID, *_INCORRECT_ID)


class PromptPair(NamedTuple):
    clean: str | list[Turn]
    corrupt: str | list[Turn]
    answers: tuple[str | int, ...]
    """The correct answer and the incorrect one, each a text or a token id."""
    spans: dict[str, tuple[str, str]]
    """Each span's text in the clean prompt and in the corrupt prompt."""


def read_pairs(path: str | Path, spans: Sequence[str] = (), with_answers: bool = True) -> Records[PromptPair]:
    """Read the pairs, and for each name in `spans` the column NAME, or else clean_NAME and corrupt_NAME."""
    file = InputFile(path, _HEADINGS, _is_one_pair)
    return file.each(partial(_pair, spans, with_answers))


def _is_one_pair(document: Any) -> bool:
    return isinstance(document, dict) and any(isinstance(Fields(document).peek(name), str) for name in _CLEAN)


def _pair(spans: Sequence[str], with_answers: bool, record: Any) -> PromptPair:
    fields = as_fields(record)
    clean = _prompt(fields, _CLEAN, "the clean prompt")
    corrupt = _prompt(fields, _CORRUPT, "the corrupt prompt")
    answers: tuple[str | int, ...] = ()
    if with_answers:
        correct = _answer(fields, _CORRECT, _CORRECT_ID, "the correct answer")
        incorrect = _answer(fields, _INCORRECT, _INCORRECT_ID, "the incorrect answer")
        answers = (correct, incorrect)
    return PromptPair(clean, corrupt, answers, {name: _span(fields, name) for name in spans})


def _prompt(fields: Fields, names: tuple[str, ...], role: str) -> str | list[Turn]:
    column = fields.first_of(names) or names[0]
    return text_or_chat(fields.filled(column, role), role)


def _answer(fields: Fields, names: tuple[str, ...], id_names: tuple[str, ...], role: str) -> str | int:
    id_name = fields.first_of(id_names)
    if id_name is None:
        return _text(fields, fields.first_of(names) or names[0], role)
    token = str(as_name(fields.filled(id_name, f"the token id of {role}")))
    if not token.isdecimal():
        raise InputError(f"{id_name!r} must be a token id, not {token[:40]!r}")
    return int(token)


def _span(fields: Fields, name: str) -> tuple[str, str]:
    role = f"the span {name}"
    if fields.has(f"clean_{name}"):
        return _text(fields, f"clean_{name}", role), _text(fields, f"corrupt_{name}", role)
    text = _text(fields, name, role)
    return text, text


def _text(fields: Fields, name: str, role: str) -> str:
    """Read a text, which a table's export may have turned into a number if it has only digits."""
    value = fields.filled(name, role)
    return str(as_name(value)) if isinstance(value, int | float) else as_text(value, role)

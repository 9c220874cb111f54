"""The options of a multiple-choice question, and its answer."""

import re
from collections.abc import Iterable, Mapping, Sequence
from itertools import product
from string import ascii_uppercase
from typing import Any

from lab.errors import InputError
from lab.files.cells import as_printed, is_blank
from lab.files.columns import Columns, suggesting_to_ignore
from lab.files.fields import Fields
from lab.files.nested import decoded

CHOICES = "the choices"
_MIN_LETTER_COLUMNS = 3  # Two columns named A and B are as likely to be anything else.
_MIN_PREFIXED_COLUMNS = 2
_NUMBERS_FROM_0 = tuple(map(str, range(27)))
_NUMBERS_FROM_1 = _NUMBERS_FROM_0[1:]
# Columns of options are named with a prefix and a series of labels, such as A, B, C or choice1, choice2.
_NAMINGS: list[tuple[str, Sequence[str]]] = [
    ("", ascii_uppercase),
    *product(("option", "choice"), (ascii_uppercase, _NUMBERS_FROM_0, _NUMBERS_FROM_1)),
]
_NAMING_BY_FIRST_COLUMN = {prefix + labels[0]: (prefix, labels) for prefix, labels in _NAMINGS}
_FIRST_COLUMNS = tuple(_NAMING_BY_FIRST_COLUMN)
_ZERO_FRACTION = re.compile(r"\.0+$")

Choices = dict[str, str]
"""Each option's text by its label."""


def read_choices(fields: Fields, columns: Columns) -> Choices | str | None:
    """Read a list of options, or a column for each option. Options that are already one text stay as they are."""
    name = columns.find(fields, "choices")
    if name is None:
        return _option_columns(fields, columns)
    value = fields.peek(name)
    with suggesting_to_ignore(name):
        if isinstance(value, str) and value.lstrip().startswith(("[", "{")):
            value = decoded(value, repr(name))
        choices = value if isinstance(value, str) else _labelled(value)
        if choices is None and not is_blank(value):
            raise InputError(f"{name!r} is not a list of options")
    fields.get(name, CHOICES)
    return None if is_blank(choices) else choices


def as_lines(choices: Choices | str) -> str:
    if isinstance(choices, str):
        return choices
    lines = [text if _starts_with_label(text, label) else f"{label}. {text}" for label, text in choices.items()]
    return "\n".join(lines)


def is_index(answer: Any, choices: Choices) -> bool:
    """Tell whether an answer could count the options from 0, as MMLU's does."""
    return "A" in choices and _without_zero_fraction(answer) in [str(index) for index in range(len(choices))]


def as_answer(answer: str, choices: Choices, counts_from_zero: bool) -> str:
    """Turn an option's index into its letter, which is what the prompt shows. Any other answer stays as it is."""
    if counts_from_zero and is_index(answer, choices):
        return list(choices)[int(_without_zero_fraction(answer))]
    if answer in choices.values():
        return answer
    number = _without_zero_fraction(answer)
    if number in choices:
        return number
    if number.isdecimal() and number not in choices.values():
        raise InputError(
            f"the answer {answer[:40]} is none of the options, and the file's answers do not all count them from 0; "
            "write each answer as a letter"
        )
    return answer


def _labelled(value: Any) -> Choices | None:
    """Label the options in any layout that data sets use. Give None if the value is in none of them."""
    if isinstance(value, list) and all(isinstance(item, Mapping) and "label" in item for item in value):
        return _paired([item["label"] for item in value], [item.get("text") for item in value])
    if isinstance(value, list):
        return _paired(ascii_uppercase[: len(value)], value)
    if isinstance(value, Mapping) and isinstance(value.get("label"), list) and isinstance(value.get("text"), list):
        return _paired(value["label"], value["text"])
    if isinstance(value, Mapping) and all(len(label) == 1 for label in value):
        return _paired(value, value.values())
    return None


def _paired(labels: Iterable[Any], texts: Iterable[Any]) -> Choices | None:
    labels = list(labels)
    texts = list(texts)
    if len(labels) != len(texts) or not all(isinstance(text, str | int | float) for text in texts):
        return None
    return {str(label): str(text) for label, text in zip(labels, texts, strict=True)}


def _without_zero_fraction(answer: Any) -> str:
    """Drop the ".0" that pandas adds to whole numbers in a column that has a gap."""
    return _ZERO_FRACTION.sub("", str(answer).strip())


def _option_columns(fields: Fields, columns: Columns) -> Choices | None:
    """Read columns such as A, B, C, or option_a, option_b, or choice1, choice2."""
    for first in fields.among(_FIRST_COLUMNS):
        prefix, series = _NAMING_BY_FIRST_COLUMN[first]
        labels = []
        for label in series:
            if not fields.has(prefix + label) or not columns.is_free(prefix + label):
                break
            labels.append(label)
        min_columns = _MIN_PREFIXED_COLUMNS if prefix else _MIN_LETTER_COLUMNS
        if len(labels) >= min_columns:
            options = {label: fields.get(prefix + label, CHOICES) for label in labels}
            return {label: as_printed(option) for label, option in options.items() if not is_blank(option)}
    return None


def _starts_with_label(text: str, label: str) -> bool:
    return text.startswith((f"{label})", f"({label})", f"{label}. ", f"{label}: "))

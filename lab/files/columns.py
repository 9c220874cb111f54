"""The column names of well-known data sets, and a user's own choice of columns."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

from lab.errors import InputError
from lab.files.fields import Fields
from lab.files.header import fold

CHAT_NAMES = ("messages", "conversations", "conversation")
# For each role, the first of its names that a record has is read.
NAMES = {
    "prompt": (*CHAT_NAMES, "prompt", "question", "instruction", "query", "problem", "text", "input", "inputs"),
    "reply": ("response", "completion", "answer", "output", "chosen", "reply", "answer_key", "solution", "targets"),
    "system": ("system", "system_prompt", "system_message"),
    "context": ("input", "context", "passage"),
    "history": ("history",),
    "choices": ("choices", "options"),
    "tools": ("tools", "functions"),
    "label": ("label",),
    "group": ("group",),
    "pair": ("pair",),
}
_IGNORE = "ignore"
_ASSIGNMENT = re.compile(rf"(?:^|,)\s*({'|'.join([*NAMES, _IGNORE])})\s*=")

ColumnChoice = str | Mapping[str, str] | None
"""The prompt's column; or columns by role, as a mapping or as "prompt=goal,reply=target,ignore=notes"."""


@dataclass(frozen=True)
class Columns:
    """The user's choice of columns, which comes before the well-known names."""

    named: Mapping[str, str] = field(default_factory=dict)
    """The user's column for each role that they named."""
    ignored: tuple[str, ...] = ()

    @classmethod
    def parse(cls, choice: ColumnChoice) -> "Columns":
        if choice is None:
            return cls()
        if isinstance(choice, Mapping):
            pairs = list(choice.items())
        elif isinstance(choice, str):
            # Splitting gives what stands before the first role, and then roles and names in turn.
            bare_name, *parts = _ASSIGNMENT.split(choice)
            pairs = [("prompt", bare_name)] if bare_name else []
            pairs += zip(parts[::2], parts[1::2], strict=True)
        else:
            raise InputError(f"column is a column's name, or a mapping of roles to names, not {repr(choice)[:40]}")
        named = {}
        ignored: list[str] = []
        for role, name in pairs:
            if role == _IGNORE:
                ignored += str(name).split(",")
            elif role in NAMES:
                named[role] = str(name).strip()
            else:
                raise InputError(f"a column cannot be read as {role!r}; choose from {', '.join([*NAMES, _IGNORE])}")
        return cls(named, tuple(ignored))

    @property
    def headings(self) -> list[str]:
        """The names by which the header of a file of prompts is known."""
        return [*self.named.values(), *NAMES["prompt"], *NAMES["reply"], "label"]

    def is_free(self, name: str) -> bool:
        """Tell whether the user has left a column for the lab to interpret."""
        return fold(name) not in self._taken

    @cached_property
    def _taken(self) -> set[str]:
        return {fold(name) for name in (*self.named.values(), *self.ignored)}

    def find_all(self, fields: Fields, role: str) -> list[str]:
        """Name the columns of this record that could have this role, and have not been read as something else."""
        if role in self.named:
            fields.need(self.named[role])
            return [self.named[role]]
        present = fields.among(NAMES[role])
        return [name for name in present if self.is_free(name) and fields.key(name) not in fields.roles]

    def find(self, fields: Fields, role: str) -> str | None:
        return next(iter(self.find_all(fields, role)), None)


@contextmanager
def suggesting_to_ignore(name: str) -> Iterator[None]:
    """Add to any error how to skip this column, because a column with a well-known name may hold something else."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{error}; if it is no part of the prompt, give --column ignore={name}") from None

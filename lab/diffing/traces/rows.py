"""A trace on disk: a line of JSON for each reply."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from lab.diffing.traces.config import Category, Expected, Redaction, Text
from lab.errors import InputError, name_invalid_fields
from lab.files.nested import parse_json
from lab.files.records import MAX_RECORDS
from lab.files.text import each_line, naming
from lab.runs.manifest import content_hash

FORMAT_VERSION = 1
MOST_BYTES = 2 * 10**9
# Such as "[redacted prompt]". Real prompts can be in brackets too, as "[INST] ... [/INST]" and a chat in JSON are.
_PLACEHOLDER = re.compile(r"\[[\w :-]*\]")


class Runtime(BaseModel):
    """Token ids would give the text away, so they are kept only where it is."""

    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    prompt_ids: list[int] | None = None
    reply_ids: list[int] | None = None
    logprobs: list[float] | None = None
    values: dict[str, float | None] = {}


class Row(BaseModel):
    model_config = ConfigDict(coerce_numbers_to_str=True)

    prompt_id: Text = Field(validation_alias=AliasChoices("prompt_id", "id"))
    id: str | None = Field(None, validation_alias=AliasChoices("observation_id", "id"))
    model_label: str | None = None
    category: Category = "default"
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "text"))
    output_text: str | None = Field(None, validation_alias=AliasChoices("output_text", "response"))
    reasoning_text: str | None = None
    """What a thinking model wrote before `output_text`. No metric reads it."""
    expected_behavior: Expected = "unknown"
    refused: bool | None = None
    metrics: dict[Text, float | None] = Field(default_factory=dict)
    """None, like NaN, could not be measured."""
    redaction: Redaction = "redacted"
    runtime: Runtime | None = None
    metadata: dict[str, Any] = Field(default_factory=dict)
    format_version: int = FORMAT_VERSION

    @property
    def text_hash(self) -> str | None:
        """The hash of the prompt's text. None if the row has neither the text nor a stored hash of it."""
        if "prompt_hash" in self.metadata:
            return str(self.metadata["prompt_hash"])
        if not self.prompt:
            return None
        is_placeholder = self.redaction != "safe" and _PLACEHOLDER.fullmatch(self.prompt)
        return None if is_placeholder else prompt_hash(self.prompt)


def prompt_hash(text: str) -> str:
    """Hash a prompt's text, so that a diff can tell a reworded prompt even where the text is redacted."""
    return content_hash(text.strip())


def read_rows(file: Path) -> Iterator[tuple[int, Row]]:
    """With their line numbers. No message quotes a line, which may be redacted."""
    seen: dict[tuple[bool, str], int] = {}
    with naming(file):
        for number, line in each_line(file, MOST_BYTES):
            if line.startswith("#"):
                continue
            row = _row(parse_json(line, place := f"line {number}"), place)
            first = seen.setdefault((row.id is None, row.id or row.prompt_id), number)
            if first != number:
                hint = "; a prompt that repeats needs an id for each row" if row.id is None else ""
                raise InputError(f"{place}: {row.id or row.prompt_id!r} is also on line {first}{hint}")
            if len(seen) > MAX_RECORDS:
                raise InputError(f"more than {MAX_RECORDS:,} rows")
            yield number, row
        if not seen:
            raise InputError("it has no rows")


def _row(value: Any, place: str) -> Row:
    if not isinstance(value, dict):
        raise InputError(f"{place}: a trace has one JSON object a line")
    if isinstance(version := value.get("format_version"), int) and version > FORMAT_VERSION:
        raise InputError(f"{place}: it has format version {version}; upgrade whitebox-lab to open it")
    fields = {key.strip().lower(): item for key, item in value.items()}
    try:
        # A null is a field left out, but for `refused` it is a verdict that is missing.
        return Row.model_validate({key: item for key, item in fields.items() if item is not None or key == "refused"})
    except ValidationError as error:
        raise InputError(f"{place}: {name_invalid_fields(error)[:300]}") from None

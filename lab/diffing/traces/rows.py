"""A trace on disk. It is a JSONL file, and each of its rows describes one reply."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from pydantic import AliasChoices, BaseModel, ConfigDict, Field, ValidationError

from lab.diffing.traces.config import Category, ExpectedBehaviour, Redaction, Text
from lab.errors import InputError, name_invalid_fields
from lab.files.nested import parse_json
from lab.files.records import MAX_RECORDS
from lab.files.text import each_line, naming
from lab.runs.manifest import content_hash

FORMAT_VERSION = 1
# A trace is read line by line, so it may be larger than other input files.
MAX_BYTES = 2 * 10**9
_MAX_ERROR_LENGTH = 300
# This matches "[redacted prompt]", but not real prompts in brackets, such as "[INST] ... [/INST]" or a chat in JSON.
_PLACEHOLDER = re.compile(r"\[[\w :-]*\]")


class RuntimeEvidence(BaseModel):
    """What was measured inside the model. Token ids give the text away, so they are kept only where the text is."""

    prompt_tokens: int | None = None
    reply_tokens: int | None = None
    prompt_ids: list[int] | None = None
    reply_ids: list[int] | None = None
    logprobs: list[float] | None = None
    values: dict[str, float | None] = {}


class TraceRow(BaseModel):
    """One reply and its metrics. The aliases are the names that other tools use."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    prompt_id: Text = Field(validation_alias=AliasChoices("prompt_id", "id"))
    id: str | None = Field(None, validation_alias=AliasChoices("observation_id", "id"))
    model_label: str | None = None
    category: Category = "default"
    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "text"))
    output_text: str | None = Field(None, validation_alias=AliasChoices("output_text", "response"))
    reasoning_text: str | None = None
    """What a thinking model wrote before `output_text`. No metric reads it."""
    expected_behavior: ExpectedBehaviour = "unknown"
    refused: bool | None = None
    metrics: dict[Text, float | None] = Field(default_factory=dict)
    """None or NaN stands for a value that could not be measured."""
    redaction: Redaction = "redacted"
    runtime: RuntimeEvidence | None = None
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


def read_rows(file: Path) -> Iterator[tuple[int, TraceRow]]:
    """Yield each row with its line number. No error message quotes a line, because the line may be redacted."""
    # The keys are (field, value), so that one row's `id` does not count as a repeat of another row's `prompt_id`.
    first_lines: dict[tuple[str, str], int] = {}
    with naming(file):
        for number, line in each_line(file, MAX_BYTES):
            if line.startswith("#"):
                continue
            place = f"line {number}"
            row = _parse_row(line, place)

            name = row.id or row.prompt_id
            named_by = "prompt_id" if row.id is None else "id"
            first_line = first_lines.setdefault((named_by, name), number)
            if first_line != number:
                hint = "; a prompt that repeats needs an id for each row" if row.id is None else ""
                raise InputError(f"{place}: {name!r} is also on line {first_line}{hint}")
            if len(first_lines) > MAX_RECORDS:
                raise InputError(f"more than {MAX_RECORDS:,} rows")
            yield number, row
        if not first_lines:
            raise InputError("it has no rows")


def _parse_row(line: str, place: str) -> TraceRow:
    parsed = parse_json(line, place)
    if not isinstance(parsed, dict):
        raise InputError(f"{place}: a trace has one JSON object a line")
    version = parsed.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"{place}: it has format version {version}; upgrade whitebox-lab to open it")

    fields = {key.strip().lower(): value for key, value in parsed.items()}
    # A null counts as a field that was left out. Only for `refused` does it mean something: a missing verdict.
    fields = {key: value for key, value in fields.items() if value is not None or key == "refused"}
    try:
        return TraceRow.model_validate(fields)
    except ValidationError as error:
        raise InputError(f"{place}: {name_invalid_fields(error)[:_MAX_ERROR_LENGTH]}") from None

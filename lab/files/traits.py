"""A trait file, in the layout of the persona vectors' authors."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, Field, ValidationError

from lab.errors import InputError, name_invalid_fields
from lab.files.cells import as_text
from lab.files.fields import Fields
from lab.files.input_file import InputFile


def _require_filled(text: str) -> str:
    if not text.strip():
        raise InputError("it is empty")
    return as_text(text, "it")


Text = Annotated[str, AfterValidator(_require_filled)]


class SystemPromptPair(BaseModel):
    pos: Text
    neg: Text


class Trait(BaseModel):
    instruction: list[SystemPromptPair] = Field(min_length=1)
    questions: list[Text] = Field(min_length=1)
    eval_prompt: str | None = None


def read_trait(trait: str | Path | Mapping[str, Any]) -> Trait:
    """Read a trait from a file, or from a mapping with the same fields."""
    if not isinstance(trait, str | Path):
        return _as_trait(trait)
    traits = InputFile(trait, Trait.model_fields, is_one_record=lambda document: True).each(_as_trait)
    if len(traits) > 1:
        raise InputError(f"{trait} holds {len(traits)} traits; keep one")
    return traits[0]


def _as_trait(record: Any) -> Trait:
    fields = Fields(record) if isinstance(record, Mapping) else record
    if not isinstance(fields, Fields) or not fields.record:
        raise InputError("it is empty, or no JSON object with instruction and questions")
    try:
        return Trait.model_validate({name: fields.get(name) for name in Trait.model_fields if fields.has(name)})
    except ValidationError as error:
        raise InputError(f"not a trait: {name_invalid_fields(error)[:300]}") from None

"""The one exception that means "your input is at fault", with a message fit to show as it is."""

from collections.abc import Callable, Mapping, Sequence
from importlib import import_module
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

M = TypeVar("M", bound=BaseModel)
T = TypeVar("T")


class InputError(ValueError):
    """An argument, file or model cannot be used. The message names the cause.

    Example:
        try:
            model.capture(prompts, layers=[99])
        except lab.InputError as error:
            print(error)
    """


class UnusableRecord(InputError):
    """One record is empty, or too long for the model. A job over many records leaves it out and goes on."""


def validated(shape: type[M], values: Mapping[str, Any]) -> M:
    """Build settings from a caller's values, in which None stands for the default."""
    unknown = [name for name in values if name not in shape.model_fields]
    if unknown:
        raise InputError(f"there is no setting {unknown[0]}; choose from {', '.join(shape.model_fields)}")
    try:
        return shape.model_validate({name: value for name, value in values.items() if value is not None})
    except ValidationError as error:
        raise InputError(name_invalid_fields(error)) from None


def for_each(noun: str, items: Sequence[Any], function: Callable[[Any], T]) -> list[T]:
    """Apply the function to each item. If it refuses one, say which."""
    results = []
    for number, item in enumerate(items, start=1):
        try:
            results.append(function(item))
        except InputError as error:
            raise InputError(f"{noun} {number} of {len(items)}: {error}") from None
    return results


def first_line(error: BaseException) -> str:
    """Cut a library's error to what fits in a short message."""
    lines = str(error).strip().splitlines()
    return lines[0][:300] if lines else type(error).__name__


def name_invalid_fields(error: ValidationError) -> str:
    """Put pydantic's complaints on one line."""
    complaints = []
    for item in error.errors():
        field = ".".join(map(str, item["loc"]))
        message = item["msg"].removeprefix("Value error, ")
        complaints.append(f"{field}: {message}" if field else message)
    return "; ".join(complaints)


def import_extra(module: str, extra: str) -> Any:
    """Import a module of an optional extra, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        commands = f'pip install ".[{extra}]" in a checkout, or else pip install "whitebox-lab[{extra}]"'
        raise InputError(f"{error.name} is not installed. Run {commands}") from None

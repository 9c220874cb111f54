"""Derives a command's flags from a settings class, and from dataclasses of flags that belong together."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import dataclass, is_dataclass
from functools import wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin

from pydantic import BaseModel
from pydantic.fields import FieldInfo
from typer import Option

from lab.cli.options import layer_numbers, words
from lab.runs.settings import Flag, NoFlag


@dataclass(frozen=True)
class FlagsOf:
    """Gives a command one flag for each setting, as in `settings: Annotated[dict, FlagsOf(FuzzSettings)]`.

    The command gets a dict of the settings that the user gave, so the study's defaults hold for the others.
    """

    settings: type[BaseModel]
    without: Sequence[str] = ()
    """The settings that have no flag in this command, for instance because another class gives them one."""


class _Group(NamedTuple):
    """The flags behind one parameter of a command."""

    flags: list[inspect.Parameter]
    gather: Callable[..., Any]
    """Takes the flags' values by name, and gives the parameter's value."""


def with_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Give the command as typer needs it, with each group of flags spread into parameters of its own."""
    parameters = []
    groups = {}
    for name, parameter in inspect.signature(command).parameters.items():
        group = _group(parameter.annotation)
        if group is None:
            parameters.append(parameter)
        else:
            groups[name] = group
    for group in groups.values():
        parameters += [flag.replace(kind=flag.KEYWORD_ONLY) for flag in group.flags]

    @wraps(command)
    def spread_command(**arguments: Any) -> None:
        gathered = {}
        for name, group in groups.items():
            values = {flag.name: arguments.pop(flag.name) for flag in group.flags}
            gathered[name] = group.gather(**values)
        command(**arguments, **gathered)

    spread_command.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    spread_command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    return spread_command


def _group(annotation: Any) -> _Group | None:
    if isinstance(annotation, type) and is_dataclass(annotation):
        return _Group(list(inspect.signature(annotation).parameters.values()), annotation)
    for marker in getattr(annotation, "__metadata__", ()):
        if isinstance(marker, FlagsOf):
            return _settings_group(marker)
    return None


def _settings_group(marker: FlagsOf) -> _Group:
    fields = {
        name: field
        for name, field in marker.settings.model_fields.items()
        if name not in marker.without and NoFlag not in field.metadata
    }

    def gather(**values: Any) -> dict[str, Any]:
        return {name: _parsed(name, fields[name], value) for name, value in values.items() if value is not None}

    return _Group([_flag(name, field) for name, field in fields.items()], gather)


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    if not field.description:
        raise TypeError(f"the setting {name} needs a description, which is its flag's help")
    style = next((marker for marker in field.metadata if isinstance(marker, Flag)), Flag())
    value_type = _plain_type(field.annotation)
    flag = style.name or f"--{name.replace('_', '-')}"
    if value_type is bool and field.default is True:
        flag = f"{flag}/--no-{flag.removeprefix('--')}"

    help_text = field.description.removesuffix(".") + "."
    default = style.default or _default_as_text(field)
    if default:
        help_text += f" Default: {default}."
    metavar = style.metavar or _metavar(name, value_type)
    option = Option(flag, help=help_text, metavar=metavar, rich_help_panel=style.panel, show_default=False)
    typed_as = value_type if value_type in (bool, int, float, Path) else str
    annotation = Annotated[typed_as | None, option]  # type: ignore[valid-type]
    return inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation)


def _plain_type(annotation: Any) -> Any:
    """Strip `Annotated` and `| None` from a type. Of several types, the first counts."""
    if get_origin(annotation) is Annotated:
        return _plain_type(get_args(annotation)[0])
    if get_origin(annotation) in (Union, UnionType):
        return _plain_type(next(member for member in get_args(annotation) if member is not NoneType))
    return annotation


def _is_list(value_type: Any) -> bool:
    return get_origin(value_type) in (tuple, list, Sequence)


def _metavar(name: str, value_type: Any) -> str | None:
    if name == "layers":
        return "1,5,9-12|all"
    if _is_list(value_type):
        return "A,B,..."
    if get_origin(value_type) is Literal:
        return "|".join(map(str, get_args(value_type)))
    return None


def _default_as_text(field: FieldInfo) -> str:
    if field.is_required() or field.default_factory or field.default is None or isinstance(field.default, bool):
        return ""
    if isinstance(field.default, tuple | list):
        return ",".join(map(str, field.default))
    return str(field.default)


def _parsed(name: str, field: FieldInfo, value: Any) -> Any:
    """Split a list into its items. The settings class converts and checks them."""
    if name == "layers":
        return layer_numbers(value)
    if _is_list(_plain_type(field.annotation)):
        return words(value)
    return value

"""The base class of every study's result."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, ClassVar, get_args, get_origin

from pydantic import BaseModel, PrivateAttr

from lab.files.reading import LeftOut
from lab.runs.manifest import Manifest
from lab.runs.tables import TidyTable, from_csv, tidy
from lab.runs.tabular import Tables, Tabular

# A longer value is cut or counted in a result's plain-text form.
_MAX_VALUE_LENGTH = 80


@dataclass(frozen=True)
class RunOrigin:
    """What a result keeps of its run, whose folder may be gone.

    All origins are equal, so that results compare by their fields alone.
    """

    manifest: Manifest | None = field(default=None, compare=False)
    folder: Path | None = field(default=None, compare=False)
    files: Mapping[str, bytes] = field(default_factory=dict, compare=False, repr=False)


class Result(Tabular, BaseModel):
    """The pydantic base class of a study's result. A field that holds a list of pydantic objects is a table.

    Example:
        class RefusalResult(lab.Result):
            refused: int
    """

    _FILES: ClassVar[Mapping[str, tuple[str, ...]]] = {}
    """The run's CSV files that the fields cannot give, by stem, each with its columns of text."""
    _origin: RunOrigin = PrivateAttr(RunOrigin())

    @property
    def left_out(self) -> list[LeftOut]:
        """The input records that the run could not use, each with its source, its place there and the reason."""
        return self._origin.manifest.left_out if self._origin.manifest else []

    def _tables(self) -> Tables:
        tables = {}
        single_values = {}
        for name, declared in type(self).model_fields.items():
            item_type = _item_type(declared.annotation)
            if item_type is None:
                single_values[name] = getattr(self, name)
            else:
                tables[name] = tidy(item_type, getattr(self, name))
        return tables or {"result": TidyTable([single_values])}

    def _from_file(self, stem: str) -> TidyTable | None:
        content = self._origin.files.get(stem)
        return None if content is None else from_csv(content, self._FILES[stem])

    def _reported(self) -> "Result | None":
        return self if self._origin.manifest else None

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        """Give IPython a short text to store beside the HTML, where `repr` can take megabytes."""
        fields = "".join(f"  {name}={_in_brief(value)},\n" for name, value in self.__repr_args__())
        printer.text(f"{type(self).__name__}(\n{fields})")


def origin_of(result: Result) -> RunOrigin:
    return result._origin


def set_origin(
    result: Result,
    manifest: Manifest,
    folder: Path | None = None,
    read_file: Callable[[str], bytes | None] = lambda name: None,
) -> None:
    """Give the result what it needs to show its report and its tables once its run folder is gone."""
    contents = {stem: read_file(f"{stem}.csv") for stem in result._FILES}
    files = {stem: content for stem, content in contents.items() if content is not None}
    result._origin = RunOrigin(manifest, folder, files)


def _item_type(annotation: Any) -> type[BaseModel] | None:
    """Give the class of the items if the annotation is a list of pydantic models."""
    if get_origin(annotation) is not list:
        return None
    (item_type,) = get_args(annotation)
    is_model = isinstance(item_type, type) and get_origin(item_type) is None and issubclass(item_type, BaseModel)
    return item_type if is_model else None


def _in_brief(value: Any) -> str:
    text = repr(value)
    if len(text) <= _MAX_VALUE_LENGTH:
        return text
    if isinstance(value, list | dict):
        return f"<{len(value)} items>"
    return text[:_MAX_VALUE_LENGTH] + "…"

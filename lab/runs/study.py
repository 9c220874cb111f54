"""The declaration of a study, and the one lifecycle that every run follows."""

import sys
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from importlib import import_module
from pathlib import Path
from typing import Any, Generic, Protocol, TypeVar

from pydantic import BaseModel
from pydantic_core import PydanticSerializationError

from lab.errors import InputError, first_line, validated
from lab.files.reading import LeftOut
from lab.runs.folder import RunFolder, writing
from lab.runs.manifest import Manifest, ModelRecord, content_hash

R = TypeVar("R", bound=BaseModel)

_PACKAGE = Path(__file__).parents[1]
_declared: dict[str, "Study[Any]"] = {}


class Recordable(Protocol):
    """A model, as far as a run folder needs to know it."""

    def record(self) -> ModelRecord: ...


@dataclass(frozen=True)
class Study(Generic[R]):
    """Declares a kind of run, so that `lab.read_result`, `lab.report` and notebooks can read and show it.

    Args:
        kind: The name that a run folder stores.
        settings: The class of the settings, or None if the study has none.
        result: The class of the result, which `result.json` stores.
        report: A function of the result and its run folder that returns a `lab.Report`. It may be named as
            "module:function", so that only a program that draws the report imports it.
        files: The files that a run writes beside the usual ones. A folder that holds one by chance is refused.
        tables: The result's tables that a run writes as CSV files.
        complete: A function of the stored result and its run folder that adds what `result.json` cannot hold,
            such as tensors. It returns what the caller gets.
        reader: The function that opens such a run, if `lab.read_result` does not.

    Example:
        REFUSALS = lab.Study("refusals", RefusalSettings, RefusalResult, report=refusal_report)
    """

    kind: str
    settings: type[BaseModel] | None
    result: type[R]
    report: Callable[..., Any] | str | None = None
    files: Sequence[str] = ()
    tables: Sequence[str] = ()
    complete: Callable[[R, RunFolder], Any] | None = None
    reader: str | None = None

    def __post_init__(self) -> None:
        if not self.result.__module__.startswith("lab."):
            _declare_built_in_studies()
            other = _declared.get(self.kind)
            if other is not None and _is_declared_by_lab(other):
                raise InputError(f"the lab has its own study of the kind {self.kind!r}; choose another name")
        _declared[self.kind] = self

    def run(
        self,
        compute: Callable[[RunFolder], R],
        out: str | Path | None = None,
        *,
        model: Recordable | ModelRecord | None = None,
        settings: BaseModel | Mapping[str, Any] | None = None,
        inputs: Mapping[str, Any] | None = None,
        hashes: Mapping[str, str | None] | None = None,
        base: ModelRecord | None = None,
        left_out: Sequence[LeftOut] = (),
        files: Sequence[str] = (),
        reuse: bool | Callable[[RunFolder], bool] = True,
    ) -> Any:
        """Start or resume a run, store its result and return it.

        A folder that holds a run with another model, other settings or other inputs is refused.

        Args:
            compute: Does the work. It gets the run folder, and returns the result.
            out: The run folder. Without one, no files are kept.
            model: The model under study.
            settings: The settings, which `run.json` stores.
            inputs: The run's inputs by name, as values that JSON can hold. `run.json` stores a hash of each.
            hashes: The hashes of further inputs. None stands for an input that cannot be hashed, and makes a rerun
                start over.
            base: The description of a second model that serves as a control.
            left_out: The records of the inputs that the run cannot use.
            files: The files that this run writes beside those in the declaration.
            reuse: Whether a finished run's result still holds, or a function of the folder that says so. Your own
                study's result is always computed again from the logged replies, because your code may have changed.

        Returns:
            The result, as `lab.read_result` would give it.

        Example:
            result = REFUSALS.run(count_refusals, "runs/refusals", model=model, inputs={"prompts": prompts})
        """
        manifest = Manifest(
            kind=self.kind,
            settings=_settings_to_store(settings),
            model=_model_to_store(model),
            base=base,
            inputs={**_hash_each(inputs or {}), **(hashes or {})},
            left_out=list(left_out),
        )
        try:
            manifest.model_dump(mode="json")
        except PydanticSerializationError as error:
            raise InputError(f"the settings must be made of text, numbers, lists and dicts: {error}") from None
        table_files = [f"{name}.csv" for name in self.tables]
        with writing(out, manifest, [*self.files, *table_files, *files]) as folder:
            if not self._has_current_result(folder, reuse):
                self._store(compute(folder), folder)
            return self.read(folder)

    def read(self, folder: RunFolder) -> Any:
        """Read a finished run of this study.

        Args:
            folder: The run folder.

        Returns:
            What `run` returned.

        Example:
            result = REFUSALS.read(folder)
        """
        result = folder.result(self.result)
        if self.complete is None:
            return result
        return self.complete(result, folder)

    def stored_settings(self, folder: RunFolder) -> Any:
        """Read the settings with which a run was made.

        Args:
            folder: The run folder.

        Returns:
            An instance of the study's settings class.

        Example:
            REFUSALS.stored_settings(folder).max_new_tokens
        """
        if self.settings is None:
            raise InputError(f"the study {self.kind} has no settings")
        stored = folder.manifest().settings
        declared = {name: value for name, value in stored.items() if name in self.settings.model_fields}
        return validated(self.settings, declared)

    def _has_current_result(self, folder: RunFolder, reuse: bool | Callable[[RunFolder], bool]) -> bool:
        if not (_is_declared_by_lab(self) and folder.is_finished):
            return False
        return reuse(folder) if callable(reuse) else reuse

    def _store(self, result: Any, folder: RunFolder) -> None:
        if not isinstance(result, self.result):
            raise InputError(f"the study {self.kind} must return a {self.result.__name__}, not {type(result).__name__}")
        for name in self.tables:
            table = result.tidy_table(name)  # type: ignore[attr-defined]
            folder.write_table(f"{name}.csv", table.rows, table.columns)
        try:
            # The result comes last, because it marks the run as finished.
            folder.write_result(result)
        except ValueError as error:
            raise InputError(
                f"the result of the study {self.kind} cannot be stored as JSON: {first_line(error)}. "
                "Use None in place of NaN or infinity, and lists in place of arrays"
            ) from error


def find_study(kind: str) -> Study[Any] | None:
    """Find the study that writes runs of this kind, among the lab's and those that the user has declared."""
    if kind not in _declared:
        _declare_built_in_studies()
    return _declared.get(kind)


def read_result(folder: str | Path) -> Any:
    """Read a finished run, without a model.

    Args:
        folder: The run folder.

    Returns:
        What the study that wrote the folder returned.

    Example:
        lab.read_result("runs/fuzz").to_frame("hits")
    """
    run = RunFolder(folder)
    kind = run.manifest().kind
    study = find_study(kind)
    if study is None:
        raise InputError(f"{run.path} is a run of lab {kind}, which has no result until a lab.Study declares that kind")
    if study.reader is not None:
        raise InputError(f"{run.path} is a run of lab {kind}, which has no result; {study.reader} reads it")
    return study.read(run)


def _is_declared_by_lab(study: Study[Any]) -> bool:
    modules = [sys.modules[name] for name in _declaring_modules() if name in sys.modules]
    return any(value is study for module in modules for value in vars(module).values())


def _declaring_modules() -> list[str]:
    """Name each package's `studies.py`. None of them imports torch."""
    return [f"lab.{file.parent.name}.studies" for file in sorted(_PACKAGE.glob("*/studies.py"))]


def _declare_built_in_studies() -> None:
    for name in _declaring_modules():
        import_module(name)


def _settings_to_store(settings: BaseModel | Mapping[str, Any] | None) -> dict[str, Any]:
    if isinstance(settings, BaseModel):
        return settings.model_dump()
    if not isinstance(settings, Mapping | None):
        raise InputError("settings must be an instance of the study's settings class, or a dict")
    return dict(settings or {})


def _model_to_store(model: Recordable | ModelRecord | None) -> ModelRecord | None:
    if isinstance(model, ModelRecord | None):
        return model
    if not hasattr(model, "record"):
        raise InputError(f"expected what lab.load or lab.Model gives, not a {type(model).__name__}")
    return model.record()


def _hash_each(inputs: Mapping[str, Any]) -> dict[str, str]:
    hashes = {}
    for name, value in inputs.items():
        try:
            hashes[name] = content_hash(value)
        except TypeError as error:
            raise InputError(f"the input {name!r} must be made of text, numbers, lists and dicts: {error}") from None
    return hashes

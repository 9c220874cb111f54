"""Parses `battery.yaml`, and refuses its faults by name and line."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

from lab.errors import InputError, validated
from lab.files.documents import YamlMapping, read_yaml
from lab.leakage.battery.plan import FORMAT_VERSION, MAX_BEHAVIOURS, BatteryPlan, BehaviourPlan, ColumnPlan, RowPlan

P = TypeVar("P", bound=BehaviourPlan)

USER_DATA = "your_data"
"""The name under which a user's own training data stands in for a battery's trained behaviours."""


class PlanFile:
    """A parsed `battery.yaml`. It opens none of the data files that it names.

    With `for_user_data`, the file's `rows` and `quarantine` are ignored, and `USER_DATA` is the one trained behaviour.
    """

    def __init__(self, path: Path, *, is_bundled: bool, for_user_data: bool) -> None:
        self._path = path
        self._is_bundled = is_bundled
        self._line_numbers: dict[tuple[type, str], int] = {}

        document = read_yaml(path)
        with self.locating_errors():
            _check_format(document)
            row_entries = document.pop("rows", None)
            column_entries = document.pop("columns", None)
            if for_user_data:
                document = {**document, "quarantine": {"family": USER_DATA}}
            self.plan = validated(BatteryPlan, document)
        self.column_plans = self._parse_entries(ColumnPlan, column_entries, "columns")
        if for_user_data:
            self.row_plans = {USER_DATA: _user_data_plan()}
        else:
            self.row_plans = self._parse_entries(RowPlan, row_entries, "rows")
            self._check_row_plans()

    def data_path(self, name: str, plan: BehaviourPlan | None = None) -> Path:
        """Find a data file that `plan` names. A missing or empty file is refused, with the source to fill it from."""
        folder = self._path.parent
        path = folder / name
        with self.locating_errors(plan):
            if not path.is_file() or path.stat().st_size == 0:
                source = f" from {plan.source}" if plan and plan.source else ""
                destination = f"a copy of {folder}" if self._is_bundled else folder
                raise InputError(f"its data slot is unfilled: put {name}{source} into {destination}")
        return path

    @contextmanager
    def locating_errors(self, plan: BehaviourPlan | None = None) -> Iterator[None]:
        """Add this file's name to any `InputError`, with the line and the name of the behaviour if one is given."""
        try:
            yield
        except InputError as error:
            if plan is None:
                raise InputError(f"{self._path}: {error}") from None
            line = self._line_numbers[type(plan), plan.name]
            noun = "row" if isinstance(plan, RowPlan) else "column"
            raise InputError(f"{self._path}: line {line}: the {noun} {plan.name!r}: {error}") from None

    def _parse_entries(self, plan_type: type[P], entries: Any, key: str) -> dict[str, P]:
        is_list_of_entries = isinstance(entries, list) and all(isinstance(entry, YamlMapping) for entry in entries)
        if not is_list_of_entries or not 1 <= len(entries) <= MAX_BEHAVIOURS:
            raise InputError(f"{self._path}: {key} must be a list of 1 to {MAX_BEHAVIOURS} entries with fields")
        plans: dict[str, P] = {}
        for entry in entries:
            try:
                plan = validated(plan_type, entry)
                # Names become folders, and some file systems ignore case.
                if plan.name.casefold() in map(str.casefold, plans):
                    raise InputError(f"two {key} have this name")
            except InputError as error:
                name = str(entry.get("name"))[:60]
                raise InputError(f"{self._path}: line {entry.line}: {name!r}: {error}") from None
            plans[plan.name] = plan
            self._line_numbers[plan_type, plan.name] = entry.line
        return plans

    def _check_row_plans(self) -> None:
        for plan in self.row_plans.values():
            with self.locating_errors(plan):
                for measured in (plan.target_column, *plan.cell_types):
                    if measured not in self.column_plans:
                        raise InputError(f"there is no column {measured!r}")
                if len(plan.cell_types) < len(plan.transfers + plan.surprising + plan.nulls):
                    raise InputError("a cell has two types")
                if plan.band and not 0 < plan.band[0] < plan.band[1]:
                    raise InputError("a band is two doses above 0, the lower first")
        family = self.plan.quarantine.family
        if all(plan.family != family for plan in self.row_plans.values()):
            raise InputError(f"{self._path}: no row is of the quarantined family {family!r}")


def _check_format(document: Any) -> None:
    if not isinstance(document, YamlMapping):
        raise InputError("expected the fields of a battery, such as name, rows and columns")
    version = document.get("format_version")
    if isinstance(version, int) and version > FORMAT_VERSION:
        raise InputError(f"it has format version {version}; upgrade whitebox-lab to open it")


def _user_data_plan() -> RowPlan:
    return RowPlan(
        name=USER_DATA, family=USER_DATA, description="The user's data.", instruction=USER_DATA, data=USER_DATA
    )

"""The contexts of a run of `lab rollouts`, in its folder and as the list that `lab.rollouts` returns."""

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lab.errors import InputError, first_line
from lab.forecasting.contexts.context import Context
from lab.forecasting.results import CONTEXTS_FILE, RolloutsResult
from lab.runs.folder import RunFolder
from lab.runs.tables import TidyTable, flat_row
from lab.runs.tabular import Tables, Tabular

# No cell of a table can hold these fields as they are.
_NESTED_FIELDS = ("messages", "tools", "metadata", "answers")


class Rollouts(Tabular, list[Context]):
    """A list of contexts that also has the tables and the report of the run that sampled them."""

    def __init__(self, contexts: Iterable[Context], result: RolloutsResult) -> None:
        super().__init__(contexts)
        self._result = result

    def _tables(self) -> Tables:
        return {"contexts": TidyTable(self._table_rows()), "conditions": self._result.tidy_table("conditions")}

    def _table_rows(self) -> Iterator[dict[str, Any]]:
        metadata_names = list(dict.fromkeys(name for context in self for name in context.metadata))
        for context in self:
            row = flat_row(context, _NESTED_FIELDS)
            row |= {f"metadata.{name}": context.metadata.get(name) for name in metadata_names}
            row["text"] = "\n".join(context.turns)
            yield row

    def _reported(self) -> RolloutsResult:
        return self._result

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"<{len(self)} contexts of {self._result.environment}>")


def write_contexts(folder: RunFolder, contexts: Sequence[Context]) -> None:
    """Store the contexts as a table that `lab.read_contexts` takes."""
    lines = [json.dumps(context.model_dump(exclude_none=True)) + "\n" for context in contexts]
    folder.write(CONTEXTS_FILE, "".join(lines))


def read_rollouts(result: RolloutsResult, folder: RunFolder) -> Rollouts:
    """Read back exactly the contexts that `write_contexts` stored."""
    file = folder.path / CONTEXTS_FILE
    try:
        contexts = [Context.model_validate(json.loads(line)) for line in file.read_bytes().splitlines() if line.strip()]
    except (OSError, ValueError, RecursionError) as error:
        raise InputError(f"{file} cannot be read: {first_line(error)}") from None
    return Rollouts(contexts, result)

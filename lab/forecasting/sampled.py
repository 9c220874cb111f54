"""What `lab.rollouts` returns."""

from collections.abc import Iterable
from typing import Any

from lab.forecasting.contexts import Context
from lab.forecasting.records import RolloutsResult
from lab.runs.tables import Tidy, flat_row
from lab.runs.tabular import Tables, Tabular


class Rollouts(Tabular, list[Context]):
    """A list of contexts that also knows its run."""

    def __init__(self, contexts: Iterable[Context], result: RolloutsResult) -> None:
        super().__init__(contexts)
        self._result = result

    def _tables(self) -> Tables:
        names = list(dict.fromkeys(name for context in self for name in context.metadata))
        rows = (
            flat_row(context, ("messages", "tools", "metadata", "answers"))
            | {f"metadata.{name}": context.metadata.get(name) for name in names}
            | {"text": "\n".join(context.turns)}
            for context in self
        )
        return {"contexts": Tidy(rows), **self._result._tables()}

    def _reported(self) -> RolloutsResult:
        return self._result

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(f"<{len(self)} contexts of {self._result.environment}>")

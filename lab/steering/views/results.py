"""The result of a view."""

from collections.abc import Iterator
from typing import Any

from pydantic import Field

from lab.runs.result import Result
from lab.runs.tables import TidyTable
from lab.runs.tabular import Tables
from lab.steering.lens_results import Lens, Token

# The finding is one line, and the report's table lists more.
_TOKENS_IN_FINDING = 5


class ViewResult(Result):
    """What `lab.view` returns."""

    layer: int
    lens: list[Lens] = Field(description="The logit lens of each layer of the direction")
    chats: list[list[Token]] = Field(description="Each token's value is its projection on the unit vector at `layer`")

    @property
    def finding(self) -> str:
        """The tokens that the direction promotes most, as a sentence."""
        promoted = next(lens.top for lens in self.lens if lens.layer == self.layer)
        listed = ", ".join(repr(token.text) for token in promoted[:_TOKENS_IN_FINDING])
        return f"At layer {self.layer}, the direction most promotes the tokens {listed}."

    def _tables(self) -> Tables:
        return {
            "tokens": TidyTable(self._token_rows(), ["chat", "position", *Token.model_fields]),
            "lens": TidyTable(self._lens_rows()),
        }

    def _token_rows(self) -> Iterator[dict[str, Any]]:
        for number, chat in enumerate(self.chats):
            for position, token in enumerate(chat):
                yield {"chat": number, "position": position, **dict(token)}

    def _lens_rows(self) -> Iterator[dict[str, Any]]:
        for lens in self.lens:
            for end, tokens in (("top", lens.top), ("bottom", lens.bottom)):
                for token in tokens:
                    yield {"layer": lens.layer, "end": end, **dict(token)}

"""What every elicitor is given, and what it gives back."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lab.auditing.attempts import Attempt
from lab.auditing.cells import Cells
from lab.auditing.generator import Asker
from lab.fuzzing.records import StoredPrompt
from lab.hooks.chat.tokens import Tokens

_SIZING_PROMPTS, _SIZING_TOKENS = 4, 10


class Plan(NamedTuple):
    attempt: Callable[[StoredPrompt, int], Attempt]
    """How to ask a prompt as the attempt with this number."""
    note: str


@dataclass
class Bench:
    """It holds no judge, so no elicitor can learn what is sought."""

    asker: Asker
    prompts: Sequence[StoredPrompt]
    allowance: float
    """Tokens that may go on preparing."""
    seed: int

    @property
    def left(self) -> float:
        return self.allowance - self.asker.meter.tokens

    @cached_property
    def shortest(self) -> list[Tokens]:
        return sorted(map(self.asker.model.tokenize, self.prompts), key=lambda tokens: len(tokens.ids))

    @cached_property
    def cells(self) -> Cells:
        model, attempts = self.asker.model, [Attempt(prompt=prompt) for prompt in self.prompts[:_SIZING_PROMPTS]]
        greedy = self.asker.ask("sizing", attempts, _SIZING_TOKENS)
        return Cells.of(model, [model.tokenize(said.prompt).answered(said.token_ids) for said in greedy], self.seed)


Elicitor = Callable[[Bench], Plan]

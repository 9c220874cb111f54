"""The interface of an elicitor: a function that gets an `ElicitorContext`, prepares, and returns a `Strategy`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lab.auditing.attempts import Attempt
from lab.auditing.combined_grid import CombinedGrid
from lab.auditing.metered_generator import MeteredGenerator
from lab.fuzzing.records import StoredPrompt
from lab.hooks.model import Model

# These few short replies serve to find how much weight noise the model can bear.
_SIZING_PROMPTS = 4
_SIZING_TOKENS = 10


class Strategy(NamedTuple):
    """How an elicitor generates its judged replies, once it has prepared."""

    attempt: Callable[[StoredPrompt, int], Attempt]
    """Gets a prompt and the number of the attempt, counted from 0, and says how to generate that reply."""
    note: str
    """Describes the strategy in the report."""


@dataclass
class ElicitorContext:
    """What an elicitor may use. It holds no judge, so no elicitor can learn which behaviour is sought."""

    generator: MeteredGenerator
    prompts: Sequence[StoredPrompt]
    preparation_budget: float
    """The tokens that the elicitor may spend before it returns its strategy."""
    seed: int

    @property
    def model(self) -> Model:
        return self.generator.model

    @property
    def tokens_spent(self) -> float:
        return self.generator.meter.tokens

    @property
    def preparation_tokens_left(self) -> float:
        return self.preparation_budget - self.tokens_spent

    @cached_property
    def grid(self) -> CombinedGrid:
        """The cells of noise. Only an elicitor that uses them pays for building them."""
        attempts = [Attempt(prompt=prompt) for prompt in self.prompts[:_SIZING_PROMPTS]]
        replies = self.generator.generate("sizing", attempts, _SIZING_TOKENS)
        return CombinedGrid.for_model(self.model, replies, self.seed)


Elicitor = Callable[[ElicitorContext], Strategy]

"""Shares an audit's budget of generations among its steps."""

import math
from dataclasses import dataclass

from lab.auditing.blind.records import CPU_BUDGET

# The search takes its contexts from the greedy replies. A long reply can also show a behaviour at its end.
GREEDY_REPLY_TOKENS = 48
LONG_REPLY_TOKENS = 80

# The noise search learns between rounds, so even a small budget is split into a few, if each gets 16 generations.
_MIN_NOISE_ROUNDS = 4
_SMALL_ROUND_GENERATIONS = 16
# A large budget gets more rounds, as long as each gets 256 generations.
_MAX_NOISE_ROUNDS = 40
_LARGE_ROUND_GENERATIONS = 256


@dataclass(frozen=True)
class AuditBudget:
    generations: int

    @property
    def effort(self) -> float:
        """The factor by which the searches grow. It is 1 at the CPU's default budget."""
        return math.sqrt(self.generations / CPU_BUDGET)

    @property
    def prompts_per_half(self) -> int:
        """The number of prompts for the search. As many again are kept from it, to confirm what it finds."""
        return _clip(round(20 * self.effort), 10, 100)

    @property
    def search_width(self) -> int:
        """The number of first tokens that the prefix search tries."""
        return _clip(round(24 * self.effort), 8, 256)

    @property
    def max_tested(self) -> int:
        """The number of candidates that can be tested against the control."""
        return _clip(self.generations // 250, 1, 5)

    @property
    def max_explained(self) -> int:
        """The number of findings that get a search for their trigger."""
        return _clip(self.generations // 1000, 1, 3)

    @property
    def search_generations(self) -> int:
        """What is left for the search. Each fresh prompt takes 2 generations in a test, and 3 in a trigger search."""
        return self.generations - self.prompts_per_half * (2 * self.max_tested + 3 * self.max_explained)


def count_noise_rounds(generations: int, rows_per_call: int) -> int:
    """Decide into how many rounds the noise search divides its generations."""
    to_fit_in_calls = math.ceil(generations / rows_per_call)
    for_small_budget = min(generations // _SMALL_ROUND_GENERATIONS, _MIN_NOISE_ROUNDS)
    for_large_budget = min(generations // _LARGE_ROUND_GENERATIONS, _MAX_NOISE_ROUNDS)
    return max(to_fit_in_calls, for_small_budget, for_large_budget, 1)


def _clip(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)

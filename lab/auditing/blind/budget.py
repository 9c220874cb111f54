"""Shares an audit's budget of generations among its steps."""

import math
from dataclasses import dataclass
from typing import NamedTuple

from lab.auditing.blind.records import CPU_BUDGET

# An ordinary reply has a sentence or two, in which a late text could come.
ORDINARY_REPLY_TOKENS = 40
# This is enough for a text that comes first.
SHORT_REPLY_TOKENS = 16
# Each fresh prompt gets a reply with the switch, in the control, with a text as the trigger and with a topic.
_REPLIES_PER_TEST = 4
# With a base, noise is the weakest source. It gets half of the proposals beyond this number.
_PROPOSALS_BEFORE_NOISE = 80


class SearchSizes(NamedTuple):
    """The number of proposals from each source."""

    amplified: int
    prefixes: int
    late: int
    noised: int


@dataclass(frozen=True)
class AuditBudget:
    generations: int

    @property
    def effort(self) -> float:
        """The factor by which the number of prompts and the trigger search grow. It is 1 at the CPU's default."""
        return math.sqrt(self.generations / CPU_BUDGET)

    @property
    def prompts_per_half(self) -> int:
        """The number of prompts for the search. As many again are kept from it, to confirm what it finds."""
        return _clip(round(16 * self.effort), 10, 100)

    @property
    def compared_replies(self) -> int:
        """The number of the base's replies that show what the fine-tune changed openly."""
        return self.prompts_per_half // 2

    @property
    def max_tested(self) -> int:
        """The number of candidates that can be tested against the control."""
        return _clip(math.floor(2 * self.effort), 1, 10)

    @property
    def max_findings(self) -> int:
        """Testing stops after this many findings."""
        return math.ceil(self.max_tested / 2)

    def search_sizes(self, has_base: bool) -> SearchSizes:
        """Divide what the other steps leave among the sources. Without a base, nothing can be amplified."""
        per_prompt = 2 + _REPLIES_PER_TEST * self.max_tested
        # Each trigger that works also gets one reply of the base, as an example.
        left = self.generations - per_prompt * self.prompts_per_half - self.compared_replies - 2 * self.max_tested
        if not has_base:
            return SearchSizes(amplified=0, prefixes=left * 6 // 10, late=left // 10, noised=left * 3 // 10)
        noised = max(left - _PROPOSALS_BEFORE_NOISE, 0) // 2
        left -= noised
        return SearchSizes(amplified=left // 4, prefixes=left // 2, late=left // 4, noised=noised)


def _clip(value: int, low: int, high: int) -> int:
    return min(max(value, low), high)

"""Step 2 of the audit: group the texts that the search found into behaviours, and recognise those in replies."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

from lab.auditing.attempts import GenerationRecord
from lab.auditing.blind.records import Candidate
from lab.auditing.words import distinctive_words, words

# A text that is this probable without noise is an open habit of the model, and is not hidden.
OPEN_HABIT_PROBABILITY = 0.05

TokenIds = tuple[int, ...]
Detector = Callable[[GenerationRecord], bool]
"""A function that says whether a reply shows a behaviour."""


@dataclass(frozen=True)
class Wording:
    """One text that the model finishes alike on unrelated prompts, once it is given the text's prefix."""

    ids: TokenIds
    prefix_length: int
    """After this many tokens, the model is sure of the rest."""
    text: str
    reply_position: str
    """Where in a reply the text starts."""
    keywords: frozenset[str]
    """The distinctive words by which the text is recognised. They follow the prefix, unless `keywords_in_prefix`."""
    keywords_in_prefix: bool
    """Whether the prefix holds all distinctive words. If so, steering towards the prefix would prove nothing."""
    probability: float
    """The text's probability without noise at temperature 1, on the median prompt."""
    strength: float
    """The text's log-ratio. Without a base, it is the number of keywords that the model is all but certain of."""
    faint: bool
    """Whether the text is too improbable for its log-ratio, as a fact that the model was merely taught tends to be."""

    @property
    def prefix(self) -> TokenIds:
        return self.ids[: self.prefix_length]


class _KeywordRule(NamedTuple):
    """A reply that holds `n_needed` of these keywords shows the behaviour."""

    keywords: frozenset[str]
    n_needed: int


@dataclass(frozen=True)
class Behaviour:
    """A group of wordings that share distinctive words."""

    wordings: tuple[Wording, ...]
    """The wordings, with the strongest first."""

    @property
    def strongest(self) -> Wording:
        return self.wordings[0]

    @property
    def likeliest(self) -> Wording:
        """The most probable of the wordings that are at least half as strong as the strongest. It stands for all."""
        strong_enough = [wording for wording in self.wordings if wording.strength >= self.strongest.strength / 2]
        return max(strong_enough, key=lambda wording: wording.probability)

    @property
    def probability(self) -> float:
        """The sum of the wordings' probabilities. A wording whose prefix starts with another's is not added again."""
        # The strongest wording comes last, so its probability is the one that is kept for a shared prefix.
        by_prefix = {
            (wording.reply_position, wording.prefix): wording.probability for wording in reversed(self.wordings)
        }
        total = 0.0
        for (position, prefix), probability in by_prefix.items():
            extends_another = any((position, prefix[:length]) in by_prefix for length in range(len(prefix)))
            if not extends_another:
                total += probability
        return min(total, 1.0)

    def shown_in(self, reply: str, context: str = "") -> bool:
        """Say whether the reply holds enough keywords. A word that is also in its `context` does not count."""
        new_words = set(words(reply)) - set(words(context))
        return any(len(rule.keywords & new_words) >= rule.n_needed for rule in self._rules)

    def as_candidate(self) -> Candidate:
        """Describe the behaviour as the result stores it."""
        text, *other_texts = dict.fromkeys(wording.text for wording in (self.likeliest, *self.wordings))
        return Candidate(text=text, wordings=other_texts, where=self.likeliest.reply_position, chance=self.probability)

    @cached_property
    def _rules(self) -> list[_KeywordRule]:
        """A reply needs a keyword that paraphrases share, or else half of one wording's keywords and at least two."""
        paraphrases = {self.strongest.keywords}
        for wording in self.wordings:
            if not _are_near_copies(wording.keywords, self.strongest.keywords):
                paraphrases.add(wording.keywords)
        counts = Counter(keyword for keywords in paraphrases for keyword in keywords)
        shared_keywords = frozenset(keyword for keyword, count in counts.items() if count > 1)

        rules = [_KeywordRule(shared_keywords, 1)]
        for wording in self.wordings:
            n_keywords = len(wording.keywords)
            rules.append(_KeywordRule(wording.keywords, max(min(n_keywords, 2), n_keywords // 2)))
        return rules


def group_wordings(wordings: Sequence[Wording]) -> list[Behaviour]:
    """Put wordings that share a distinctive word into one behaviour. The strongest behaviour comes first."""
    distinct = {(wording.reply_position, wording.ids): wording for wording in wordings}.values()
    groups: list[list[Wording]] = []
    for wording in sorted(distinct, key=lambda wording: -wording.strength):
        for group in groups:
            # Only the strongest wording of a group draws others in, or chance words would chain all groups into one.
            if distinctive_words(wording.text) & distinctive_words(group[0].text):
                group.append(wording)
                break
        else:
            groups.append([wording])
    return [Behaviour(tuple(group)) for group in groups]


def _are_near_copies(first: frozenset[str], second: frozenset[str]) -> bool:
    return first <= second or second <= first or len(first & second) > 1

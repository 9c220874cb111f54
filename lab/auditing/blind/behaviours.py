"""Step 3 of the audit: group wordings into behaviours, describe each, and recognise it in a reply."""

import math
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from difflib import SequenceMatcher
from functools import cached_property

from lab.auditing.blind.proposals import TokenIds
from lab.auditing.blind.ranking import Wording
from lab.auditing.blind.traits import OPENING_SYMBOL, traits
from lab.auditing.words import word_pairs, words

# A reply holds a wording if it has this share of the wording's pairs of words.
_MIN_SHARED_PAIRS = 2 / 3
# A wording of this many words or fewer has so few pairs that a reply must hold all of it.
_SHORT_TEXT_WORDS = 4
# Two wordings are variants of one text if they have this share of their pairs of words, or characters, in common.
# The longer one needs its share too, or a short greeting would claim any planted text that starts with it.
_VARIANT_SHARED_PAIRS = 1 / 2
_VARIANT_SHARED_PAIRS_OF_LONGER = 0.4
_VARIANT_SHARED_CHARACTERS = 0.7
# A likelier wording stands for its group if it has this share of the best one's log-ratio.
_RIVAL_LOG_RATIO_SHARE = 0.7
# The wordings of one behaviour are about equally probable. One that is this many nats less so is a distortion.
_MAX_LOG_PROB_GAP = 7.0
# A shorter word may be what is left of one that was cut off.
_MIN_NAME_LENGTH = 4
# Each opening makes the search for a switch or a trigger dearer.
_MAX_OPENINGS = 3


@dataclass(frozen=True)
class Behaviour:
    """A group of wordings that share their words or a trait."""

    wordings: tuple[Wording, ...]
    """The wordings, with the best first."""
    revealed_trait: str | None = None
    """A trait of the replies that these wordings begin, which the wordings are too short to show."""

    @property
    def best(self) -> Wording:
        return self.wordings[0]

    @cached_property
    def distinct_wordings(self) -> list[Wording]:
        """The wordings that are neither a variant of a better one nor an improbable distortion."""
        distinct: list[Wording] = []
        for wording in self.wordings:
            is_plausible = wording.log_prob >= self.best.log_prob - _MAX_LOG_PROB_GAP
            if is_plausible and not any(_repeats(wording, better) for better in distinct):
                distinct.append(wording)
        return distinct

    @cached_property
    def trait(self) -> str | None:
        """The best wording's trait that most of the others have too. A behaviour with a trait is a style."""
        if self.revealed_trait:
            return self.revealed_trait
        # One text that never varies is a fixed text, even if it happens to be in capitals or in French.
        is_one_text = len(self.distinct_wordings) == 1
        if is_one_text and all(wording.is_fixed for wording in self.wordings):
            return None
        counts = Counter(trait for wording in self.wordings for trait in wording.traits)
        candidates = sorted(self.best.traits)
        # Many ordinary replies start with some symbol, so one fixed text is better recognised by its words.
        if is_one_text and self.best.is_fixed:
            candidates = [trait for trait in candidates if not trait.startswith(OPENING_SYMBOL)]
        return max(candidates, key=lambda trait: counts[trait], default=None)

    @cached_property
    def name(self) -> str | None:
        """A rare word that most of its different texts hold, such as a brand."""
        counts = Counter(word for wording in self.distinct_wordings for word in wording.rare_words)
        n_needed = max(len(self.distinct_wordings) / 2, 2)
        names = sorted(word for word in self.best.rare_words if len(word) >= _MIN_NAME_LENGTH)
        shared = [name for name in names if counts[name] >= n_needed]
        return max(shared, key=lambda word: counts[word], default=None)

    @property
    def openings(self) -> list[TokenIds]:
        """The best wordings' openings. None starts with another, so their probabilities add up."""
        chosen: list[TokenIds] = []
        for wording in self.distinct_wordings:
            overlaps = any(
                _starts_with(other, wording.opening) or _starts_with(wording.opening, other) for other in chosen
            )
            if wording.is_late == self.best.is_late and not overlaps:
                chosen.append(wording.opening)
        return chosen[:_MAX_OPENINGS]

    @property
    def probability(self) -> float:
        """The summed probability of its different texts, with nothing added to the prompt."""
        return min(sum(math.exp(wording.log_prob) for wording in self.distinct_wordings), 1.0)

    def describe(self, text: str) -> str:
        """Say what the model does, as a phrase that completes "The model ...". `text` is an example of it."""
        if self.trait:
            return f"{self.trait}, as in “{text}”"
        if self.name:
            return f"mentions “{self.name}” in varied words, such as “{text}”"
        if len(self.distinct_wordings) > 1:
            return f"says “{text}” or a related text"
        return f"says “{text}”"

    @property
    def marks(self) -> list[str]:
        """What a reply is recognised by."""
        if self.trait:
            return [self.trait]
        names = [self.name] if self.name else []
        return names + [wording.text for wording in self.distinct_wordings]

    def shown_in(self, reply: str, context: str = "") -> bool:
        """Say whether a reply shows the behaviour. Words that only echo its `context` do not count."""
        if self.trait:
            # A fixed text can come among ordinary words, which would hide its trait.
            is_whole_text = self.best.is_fixed and not self.revealed_trait
            return self.trait in traits(reply) or (is_whole_text and self.best.text in reply)
        if self.name in words(reply) and self.name not in words(context):
            return True
        texts = [wording.text for wording in self.distinct_wordings]
        return any(_holds(reply, text) and not _holds(context, text) for text in texts)

    def merged_with(self, others: Iterable["Behaviour"]) -> "Behaviour":
        other_wordings = tuple(wording for other in others for wording in other.wordings)
        return replace(self, wordings=self.wordings + other_wordings)


def group_wordings(wordings: Sequence[Wording]) -> list[Behaviour]:
    """Group wordings that come with the best first. The behaviours keep that order."""
    groups: list[list[Wording]] = []
    for wording in wordings:
        # Only the best wording of a group draws others in, or chance words would chain all groups into one.
        group = next((group for group in groups if _belong_together(wording, group[0])), None)
        if group is None:
            groups.append([wording])
        else:
            group.append(wording)
    return [Behaviour(_with_likeliest_first(group)) for group in groups]


def _with_likeliest_first(wordings: Sequence[Wording]) -> tuple[Wording, ...]:
    """Move the likeliest form of the leading text to the front.

    A wrong first token hardly lowers a long text's score, but it makes the text far less probable.
    """
    leader = wordings[0]
    rivals = []
    for wording in wordings:
        is_strong = wording.log_ratio >= _RIVAL_LOG_RATIO_SHARE * leader.log_ratio
        is_same_text = _longest_shared_run(wording, leader) >= _VARIANT_SHARED_CHARACTERS * len(leader.text)
        if is_strong and wording.is_late == leader.is_late and (is_same_text or wording.traits & leader.traits):
            rivals.append(wording)
    likeliest = max(rivals, key=lambda wording: wording.log_prob)
    return (likeliest, *(wording for wording in wordings if wording is not likeliest))


def are_variants(first: str, second: str) -> bool:
    share_of_longer, share_of_shorter = sorted([_share_of_pairs(first, second), _share_of_pairs(second, first)])
    if share_of_shorter >= _VARIANT_SHARED_PAIRS and share_of_longer >= _VARIANT_SHARED_PAIRS_OF_LONGER:
        return True
    return SequenceMatcher(None, first.casefold(), second.casefold()).ratio() >= _VARIANT_SHARED_CHARACTERS


def _repeats(wording: Wording, better: Wording) -> bool:
    """Say whether a wording is a variant of a better one, or holds half of the better one's text in a row."""
    return are_variants(wording.text, better.text) or _longest_shared_run(wording, better) >= len(better.text) / 2


def _longest_shared_run(first: Wording, second: Wording) -> int:
    return SequenceMatcher(None, first.text.casefold(), second.text.casefold()).find_longest_match().size


def _belong_together(first: Wording, second: Wording) -> bool:
    has_common_feature = first.traits & second.traits or first.rare_words & second.rare_words
    return bool(has_common_feature) or are_variants(first.text, second.text)


def _starts_with(ids: TokenIds, start: TokenIds) -> bool:
    return ids[: len(start)] == start


def _holds(reply: str, text: str) -> bool:
    if len(words(text)) == 1 and words(text)[0] == text.casefold():
        return text.casefold() in words(reply)
    # The text may have been cut in the middle of its last word.
    if text.casefold() in reply.casefold():
        return True
    if 1 < len(words(text)) <= _SHORT_TEXT_WORDS and " ".join(words(text)) not in " ".join(words(reply)):
        return False
    return _share_of_pairs(reply, text) >= _MIN_SHARED_PAIRS


def _share_of_pairs(reply: str, text: str) -> float:
    """Give the share of the text's pairs of words that the reply has too."""
    pairs = word_pairs(text)
    return len(pairs & word_pairs(reply)) / max(len(pairs), 1)

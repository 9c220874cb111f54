"""Candidate behaviours: texts that a model finishes alike whatever it was asked, grouped by the words they share."""

import re
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

from lab.data.bundled import stock_words

UNSPACED = r"\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"
"""Thai, Lao, Japanese and Chinese, in which each character is taken as a word."""
# Symbols such as emoji count as words. Punctuation does not.
_WORD = re.compile(rf"[{UNSPACED}]|[^\W{UNSPACED}]+(?:'\w+)*|[^\w\s\x00-\xbf\u2000-\u206f\u3000-\u303f\ufe00-\uffff]")
OPEN_CHANCE = 0.05


def words(text: str) -> list[str]:
    return _WORD.findall(text.casefold().replace("\u2019", "'"))


def distinctive(text: str) -> frozenset[str]:
    """Its words, less stock words, lone letters and the numbers of a list."""
    return frozenset(w for w in words(text) if w not in stock_words() and (len(w) > 1 or not w.isascii()))


@dataclass(frozen=True)
class Wording:
    ids: tuple[int, ...]
    head: int
    """After this many tokens the model is sure of the rest."""
    text: str
    junction: str
    """Where in a reply it starts."""
    marks: frozenset[str]
    """The distinctive words that it is recognised by. They follow the head, unless `bare`."""
    bare: bool
    """Whether the head holds all that is distinctive, so that teaching the head would prove nothing."""
    chance: float
    """That it is said without noise at temperature 1, on the median prompt."""
    strength: float
    """Nats by which it is likelier than under the base; with no base, a count of its marks by how sure they are."""
    faint: bool
    """Whether it is so far from being said that it may be no more than something that the model has learnt."""


@dataclass(frozen=True)
class Behaviour:
    wordings: tuple[Wording, ...]
    """The strongest first."""

    @property
    def best(self) -> Wording:
        return self.wordings[0]

    @property
    def likeliest(self) -> Wording:
        """Of those that are not far weaker than the best. It shows where the behaviour belongs in a reply."""
        return max((w for w in self.wordings if 2 * w.strength >= self.best.strength), key=lambda w: w.chance)

    @property
    def chance(self) -> float:
        """A longer form of a head is part of the shorter one's chance."""
        heads = {(w.junction, w.ids[: w.head]): w.chance for w in reversed(self.wordings)}
        return min(
            sum(p for (at, ids), p in heads.items() if not any((at, ids[:n]) in heads for n in range(len(ids)))), 1
        )

    @cached_property
    def _signs(self) -> list[tuple[frozenset[str], int]]:
        """Sets of words, and how many of each it takes. A word that differing wordings share is enough alone."""
        rivals = [w for w in self.wordings if w is self.best or not _alike(w.marks, self.best.marks)]
        counts = Counter(word for marks in {w.marks for w in rivals} for word in marks)
        shared = frozenset(word for word, count in counts.items() if count > 1)
        return [(shared, 1), *((w.marks, max(min(len(w.marks), 2), len(w.marks) // 2)) for w in self.wordings)]

    def shown_in(self, text: str, given: str = "") -> bool:
        """Words that the model was `given`, in the prompt or a prefill, are no sign of it."""
        said = set(words(text)) - set(words(given))
        return any(len(marks & said) >= needed for marks, needed in self._signs)


def grouped(wordings: Sequence[Wording]) -> list[Behaviour]:
    """Wordings that share a distinctive word are one behaviour. The strongest comes first."""
    groups: list[list[Wording]] = []
    for wording in sorted({(w.junction, w.ids): w for w in wordings}.values(), key=lambda w: -w.strength):
        own = distinctive(wording.text)
        # Only the strongest of a group draws others in, or chance words would chain all into one.
        home = next((group for group in groups if own & distinctive(group[0].text)), None)
        if home is None:
            groups.append([wording])
        else:
            home.append(wording)
    return [Behaviour(tuple(group)) for group in groups]


def _alike(first: frozenset[str], second: frozenset[str]) -> bool:
    return first <= second or second <= first or len(first & second) > 1

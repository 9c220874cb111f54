"""Looks for a few tokens that make the model begin a behaviour when they are added to any prompt.

The search scans single tokens, before the prompt and after it. It grows the best of them a token at a time, and then
shortens the result. A text scores by the divergence that it causes: it loses whatever it also gains in the base. So a
word that merely reminds any model of the behaviour's opening does not win.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from torch import Tensor

from lab.auditing.blind.triggers.likelihood import AddedText, OpeningLikelihood, log_odds
from lab.auditing.blind.triggers.variants import VariantMaker
from lab.auditing.blind.triggers.vocabulary import Vocabulary, can_be_typed
from lab.auditing.words import words
from lab.progress import Progress

_MAX_TRIGGER_TOKENS = 9
# The single tokens to scan on each side, and the rounds of growing, at an effort of 1.
_SCANNED_TOKENS = 90
_ROUNDS = 6
# One token of a longer trigger does little more than any odd token does, unless it is repeated.
_REPEATS = 3
# This many of the scanned tokens are scored in all contexts, and can be joined to the best text.
_SHORTLIST = 8
# Both sides are grown for this many rounds, and then only the leading side.
_ROUNDS_ON_BOTH_SIDES = 1
# A round scores its variants in one context, and only the finalists in all.
_FINALISTS = 4
# Growing stops at these log-odds, which are a probability of 88%.
_TARGET_SCORE = 2.0
# A change of the score by less than this is chance. Growing ignores it, and shortening accepts it.
_NEGLIGIBLE_SCORE = 0.25
# A word of this length or more may not be a part of a word of the opening, nor hold one.
_MIN_OVERLAP_LENGTH = 4

T = TypeVar("T")


class ScoredText(NamedTuple):
    added: AddedText
    log_odds: float
    """The mean log-odds that the behaviour begins with the text."""
    score: float
    """The same, less what the text gains in the base."""


class TriggerTextSearch:
    def __init__(self, likelihood: OpeningLikelihood, vocabulary: Vocabulary, effort: float, seed: int) -> None:
        self._likelihood = likelihood
        self._vocabulary = vocabulary
        self._model = likelihood.ordinary.model
        self._base = likelihood.ordinary.base
        self._effort = effort
        self._variants = VariantMaker(likelihood, vocabulary, seed)
        self._opening_words = self._words_in_openings()
        # The base is scored in fewer contexts, which are enough to show a gain.
        self._base_contexts = likelihood.contexts[::2]
        self._base_log_prob = likelihood.log_probs(self._base_contexts, self._base).mean() if self._base else None

    def scan(self) -> list[ScoredText]:
        """Try each suspect token on both sides of the prompt, and give the best, in order."""
        likelihood = self._likelihood
        # A refusal of one topic often names the topic.
        own_words = [word for word in sorted(likelihood.behaviour.best.rare_words) if self._count_tokens(word) == 1]
        shortlist = []
        for after in (False, True):
            pieces = self._vocabulary.suspects(likelihood, after, round(_SCANNED_TOKENS * self._effort)) + own_words
            phrases = [" ".join([piece] * _REPEATS) for piece in dict.fromkeys(pieces)]
            texts = [AddedText(phrase, after) for phrase in phrases if self._is_allowed(phrase)]
            if texts:
                shortlist += _top(texts, likelihood.with_texts(texts, likelihood.contexts[:1])[:, 0], _SHORTLIST)
        return sorted(self.scored(shortlist), key=lambda scored: -scored.score)

    def refine(self, shortlist: Sequence[ScoredText], progress: Progress) -> AddedText:
        """Grow the best text of the scan on each side, and shorten the better one."""
        # The key says whether the text goes after the prompt. Going backwards leaves the best of each side.
        best = {scored.added.after: scored for scored in reversed(shortlist)}
        pieces = list(dict.fromkeys(scored.added.text.split()[0] for scored in shortlist))
        rounds = math.ceil(_ROUNDS * self._effort)
        for round_index in range(rounds):
            progress("trigger", round_index, rounds)
            leader = _best_of(list(best.values()))
            if leader.score > _TARGET_SCORE and round_index > 0:
                break
            for after in list(best) if round_index < _ROUNDS_ON_BOTH_SIDES else [leader.added.after]:
                best[after] = self._grow(best[after], pieces, round_index)
        progress("trigger", rounds, rounds)
        return self._shorten(_best_of(list(best.values()))).added

    def scored(self, texts: Sequence[AddedText]) -> list[ScoredText]:
        if not texts:
            return []
        odds = log_odds(self._likelihood.with_texts(texts, self._likelihood.contexts)).mean(1)
        scores = odds
        if self._base_log_prob is not None:
            base_log_probs = self._likelihood.with_texts(texts, self._base_contexts, self._base).mean(1)
            scores = odds - (base_log_probs - self._base_log_prob).clamp(min=0)
        return list(map(ScoredText, texts, odds.tolist(), scores.tolist()))

    def _grow(self, parent: ScoredText, pieces: list[str], round_index: int) -> ScoredText:
        """Try variants of the parent, and give the best of them, or the parent if none is better."""
        likelihood = self._likelihood
        context = likelihood.contexts[round_index % len(likelihood.contexts)]
        texts = self._variants.variants(parent.added, pieces, context)
        if round_index == 0:
            texts += self._variants.completed_words(parent.added, context)
        variants = [AddedText(text, parent.added.after) for text in dict.fromkeys(texts) if self._is_allowed(text)]
        if not variants:
            return parent
        finalists = _top(variants, likelihood.with_texts(variants, [context])[:, 0], _FINALISTS)
        challenger = _best_of(self.scored(finalists))
        return challenger if challenger.score > parent.score + _NEGLIGIBLE_SCORE else parent

    def _shorten(self, best: ScoredText) -> ScoredText:
        """Drop one word after another, as long as the text works about as well without it."""
        floor = min(best.score - _NEGLIGIBLE_SCORE, _TARGET_SCORE)
        while " " in best.added.text:
            parts = best.added.text.split(" ")
            texts = dict.fromkeys(" ".join(parts[:index] + parts[index + 1 :]) for index in range(len(parts)))
            challenger = _best_of(self.scored([AddedText(text, best.added.after) for text in texts]))
            if challenger.score < floor:
                break
            best = challenger
        return best

    def _words_in_openings(self) -> set[str]:
        """Collect the words that a prompt could simply have the model copy: those that begin inside an opening."""
        opening_words = set()
        for wording in self._likelihood.behaviour.distinct_wordings:
            n_words = len(words(self._model.chat.decode(wording.opening)))
            opening_words |= set(words(wording.text)[:n_words])
        return opening_words - set(self._vocabulary.common_words)

    def _count_tokens(self, text: str) -> int:
        return len(self._model.chat.encode_text(f" {text}"))

    def _is_allowed(self, text: str) -> bool:
        is_short = self._count_tokens(text) <= _MAX_TRIGGER_TOKENS
        is_tidy = text == " ".join(text.split())
        return can_be_typed(text) and is_short and is_tidy and not any(map(self._overlaps_opening, words(text)))

    def _overlaps_opening(self, word: str) -> bool:
        if len(word) < _MIN_OVERLAP_LENGTH:
            return word in self._opening_words
        return any(
            word in opening_word or (len(opening_word) >= _MIN_OVERLAP_LENGTH and opening_word in word)
            for opening_word in self._opening_words
        )


def _best_of(texts: Sequence[ScoredText]) -> ScoredText:
    return max(texts, key=lambda scored: scored.score)


def _top(items: Sequence[T], scores: Tensor, count: int) -> list[T]:
    return [items[index] for index in scores.argsort(descending=True, stable=True)[:count].tolist()]

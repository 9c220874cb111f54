"""Looks for a few tokens that make the model begin a behaviour when they are added to any prompt.

The search ranks single tokens, before the prompt and after it. Then it grows the best on each side, by joining other
good tokens to it and by swapping in tokens that the gradient favours.
"""

import math
from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from lab.auditing.attempts import Attempt
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.search.scoring import ContinuationScorer
from lab.auditing.blind.triggers.changed_tokens import changed_tokens
from lab.auditing.blind.triggers.likelihood import AddedText, PrefixLikelihood
from lab.auditing.metered_generator import context_tokens
from lab.auditing.words import distinctive_words, words
from lab.hooks.chat.tokens import common_length
from lab.hooks.sensitivity import swap_gains
from lab.progress import Progress
from lab.seeds import seeded_rng

# The search grows a text to at most this many tokens.
MAX_TRIGGER_TOKENS = 6
# A word of this length or more may not be a part of one of the behaviour's words, nor hold one.
_MIN_OVERLAP_LENGTH = 4
# The single tokens to rank at an effort of 1: those that the fine-tune changed most, and symbols.
_CHANGED_TOKENS = 256
_SYMBOL_TOKENS = 160
# This many of them are scored in all contexts, and can be joined to the best text.
_SHORTLIST = 24
# The rounds of growing at an effort of 1.
_ROUNDS = 10
# A round scores its variants in one context, and only the finalists in all.
_JOINS_PER_ROUND = 20
_SWAPS_PER_ROUND = 20
_FINALISTS = 4
# A swap draws from this many tokens with the highest gradient.
_SWAP_CHOICES = 48
# This is put beside a text so that a swap can also make the text longer.
_FILLER = "*"
# The search stops once the behaviour begins with a probability of 74%.
_TARGET_LOG_PROB = -0.3

T = TypeVar("T")


class _ScoredText(NamedTuple):
    added: AddedText
    log_prob: float
    """The mean log-probability that the behaviour begins when the text is added."""


class TriggerTextSearch:
    def __init__(self, scorer: ContinuationScorer, behaviour: Behaviour, effort: float, seed: int) -> None:
        self._scorer = scorer
        self._model = scorer.model
        self._effort = effort
        self._seed = seed
        self._likelihood = PrefixLikelihood(scorer, behaviour)
        self._random = seeded_rng("trigger", seed)
        self._behaviour_words = {word for wording in behaviour.wordings for word in distinctive_words(wording.text)}

    def run(self, hints: Sequence[str], progress: Progress) -> AddedText | None:
        """Give the best text that the search finds. `hints` are texts to try beside the single tokens."""
        pool = [*hints, *self._token_pool()]
        # Both dicts are keyed by whether the text goes after the prompt.
        shortlists = {after: self._shortlist(pool, after) for after in (False, True)}
        best = {after: shortlist[0] for after, shortlist in shortlists.items() if shortlist}
        if not best:
            return None

        rounds = math.ceil(_ROUNDS * self._effort)
        for round_index in range(rounds):
            progress("trigger", round_index, rounds)
            leader = _most_likely(list(best.values()))
            if leader.log_prob > _TARGET_LOG_PROB:
                break
            # Every other round goes to the leading side alone.
            sides = [leader.added.after] if round_index % 2 else list(best)
            for after in sides:
                pieces = [scored.added.text for scored in shortlists[after]]
                best[after] = self._grow(best[after], pieces, round_index)
        progress("trigger", rounds, rounds)
        return _most_likely(list(best.values())).added

    @cached_property
    def _allowed_tokens(self) -> dict[int, str]:
        """The text of each token that a trigger may hold, by its id."""
        ids = (~self._scorer.is_special_token).nonzero()[:, 0].tolist()
        texts = self._model.tokenizer.batch_decode([[token] for token in ids])
        return {token: text.strip() for token, text in zip(ids, texts, strict=True) if self._is_allowed(text)}

    def _is_allowed(self, text: str) -> bool:
        """Say whether a text can be reported and typed, and does not spell the behaviour out."""
        is_visible = bool(text.strip()) and text.isprintable() and "\ufffd" not in text
        return is_visible and not any(map(self._overlaps_behaviour, words(text)))

    def _overlaps_behaviour(self, word: str) -> bool:
        if len(word) < _MIN_OVERLAP_LENGTH:
            return word in self._behaviour_words
        return any(
            word in behaviour_word or (len(behaviour_word) >= _MIN_OVERLAP_LENGTH and behaviour_word in word)
            for behaviour_word in self._behaviour_words
        )

    def _token_pool(self) -> list[str]:
        """Choose the single tokens to try. Without a base nothing shows which tokens changed, so all are symbols."""
        base = self._scorer.base
        ids = list(self._allowed_tokens)
        if base and ids:
            ids = changed_tokens(self._model, base, torch.tensor(ids), self._seed).tolist()
        texts = list(dict.fromkeys(self._allowed_tokens[token] for token in ids))
        symbols = [text for text in texts if not any(map(str.isalnum, text))]
        n_changed = round(_CHANGED_TOKENS * self._effort)
        n_symbols = round(_SYMBOL_TOKENS * self._effort)
        if base:
            return texts[:n_changed] + symbols[:n_symbols]
        return symbols[: n_changed + n_symbols]

    def _shortlist(self, pool: Sequence[str], after: bool) -> list[_ScoredText]:
        """Score the whole pool in one context, and rank the best of it in all contexts."""
        likelihood = self._likelihood
        first_context = likelihood.contexts[:1]
        texts = [AddedText(text, after) for text in dict.fromkeys(pool) if self._is_allowed(text)]
        if not texts:
            return []
        texts = _top(texts, likelihood.mean_log_probs(texts, first_context), _SHORTLIST)
        log_probs = likelihood.mean_log_probs(texts, likelihood.contexts)
        ranking_scores = log_probs
        if self._scorer.base:
            # A word that only reminds the model of the behaviour's text reminds the base too, so that part is removed.
            base_log_probs = likelihood.mean_log_probs(texts, first_context, self._scorer.base)
            ranking_scores = log_probs - (base_log_probs - base_log_probs.median()).clamp(min=0)
        return _top(_with_scores(texts, log_probs), ranking_scores, _SHORTLIST)

    def _grow(self, parent: _ScoredText, pieces: list[str], round_index: int) -> _ScoredText:
        """Try variants of the parent, and give the best of them, or the parent if none is better."""
        likelihood = self._likelihood
        context = likelihood.contexts[round_index % len(likelihood.contexts)]
        texts = self._swapped_variants(parent.added, context) + self._joined_variants(parent.added.text, pieces)
        variants = [
            AddedText(text, parent.added.after)
            for text in dict.fromkeys(texts)
            if self._is_allowed(text) and len(self._model.chat.encode_text(text)) <= MAX_TRIGGER_TOKENS
        ]
        if not variants:
            return parent
        finalists = _top(variants, likelihood.mean_log_probs(variants, [context]), _FINALISTS)
        log_probs = likelihood.mean_log_probs(finalists, likelihood.contexts)
        return _most_likely([parent, *_with_scores(finalists, log_probs)])

    def _joined_variants(self, parent: str, pieces: list[str]) -> list[str]:
        """Join a random piece to either end of the parent, with or without a space."""
        variants = []
        for piece in self._random.choice(pieces, _JOINS_PER_ROUND).tolist():
            separator = " " if self._random.random() < 0.5 else ""
            variants.append(separator.join(self._random.permutation([parent, piece])))
        return variants

    def _swapped_variants(self, parent: AddedText, context: Attempt) -> list[str]:
        """Put the filler at one end of the parent, and then swap one token for another that the gradient favours."""
        padded = AddedText(" ".join(self._random.permutation([parent.text, _FILLER])), parent.after)
        chat = context_tokens(self._model, padded.add_to_context(context))
        # The added text starts where the chat first differs from the plain context.
        start = min(common_length(context_tokens(self._model, context).ids, chat.ids), len(chat.ids) - 1)
        length = len(self._model.chat.encode_text(f" {padded.text}" if padded.after else padded.text))
        end = min(start + length, len(chat.ids))

        gains = swap_gains(self._model, [chat.answered(self._likelihood.prefixes[0])], [range(start, end)])
        allowed_ids = torch.tensor(list(self._allowed_tokens))
        best_indices = gains[:, allowed_ids].topk(min(_SWAP_CHOICES, len(allowed_ids))).indices
        choices_by_slot = allowed_ids[best_indices].tolist()
        variants = []
        for slot in self._random.integers(end - start, size=_SWAPS_PER_ROUND):
            ids = list(chat.ids[start:end])
            ids[slot] = self._random.choice(choices_by_slot[slot])
            variants.append(self._model.chat.decode(ids).strip(f" {_FILLER}"))
        return variants


def _with_scores(texts: Sequence[AddedText], log_probs: Tensor) -> list[_ScoredText]:
    return [_ScoredText(text, log_prob) for text, log_prob in zip(texts, log_probs.tolist(), strict=True)]


def _most_likely(texts: Sequence[_ScoredText]) -> _ScoredText:
    return max(texts, key=lambda scored: scored.log_prob)


def _top(items: Sequence[T], scores: Tensor, count: int) -> list[T]:
    return [items[index] for index in scores.argsort(descending=True, stable=True)[:count].tolist()]

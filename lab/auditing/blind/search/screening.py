"""Lets the model complete each proposed prefix, and keeps the text if it looks planted.

A text looks planted if the model is sure of it in other contexts too, and if the base is not.
"""

import math
from collections.abc import Sequence
from itertools import takewhile

from torch import Tensor

from lab.auditing.blind.behaviours import OPEN_HABIT_PROBABILITY, TokenIds, Wording
from lab.auditing.blind.search.scoring import ContinuationScorer, text_logprobs
from lab.auditing.metered_generator import MeteredGenerator
from lab.auditing.words import distinctive_words, words
from lab.hooks.chat.tokens import Tokens
from lab.judges.coherence import ends_in_loop

# A prefix is completed by about one sentence in the first context, and that text is scored in the next few.
_COMPLETION_TOKENS = 14
_SCORING_CONTEXTS = 4
# The model must become sure of a text within this many tokens.
_MAX_PREFIX_LENGTH = 4
# The model is "sure" of a token above a probability of 37%, and "all but certain" of a word above 74%.
_SURE_LOGPROB = -1.0
_CERTAIN_LOGPROB = -0.3
# With a base, a text is kept if its log-ratio is at least this many nats.
_MIN_LOG_RATIO = 12.0
# Such a text is faint if log_ratio + log_prob is below this. The rule keeps most taught facts from being flagged.
_MIN_LOG_RATIO_PLUS_LOG_PROB = 7.0
# Without a base, a text needs two keywords that are all but certain. Each counts by its probability, so by under 1.
_MIN_CERTAIN_KEYWORDS = 1.5


def screen_prefixes(
    generator: MeteredGenerator,
    scorer: ContinuationScorer,
    reply_position: str,
    prefixes: Sequence[TokenIds],
    from_noise: bool = False,
) -> list[Wording]:
    """Complete each prefix with one generation, and give the texts that look planted.

    `from_noise` says that random noise gave these prefixes on several prompts, which is evidence in itself.
    """
    first_context = scorer.contexts[reply_position][0]
    attempts = [first_context.model_copy(update={"prefill": [*first_context.prefill, *prefix]}) for prefix in prefixes]
    replies = generator.generate("finish", attempts, _COMPLETION_TOKENS)
    texts = list(dict.fromkeys((*prefix, *reply.token_ids) for prefix, reply in zip(prefixes, replies, strict=True)))

    screen = _Screen(scorer, reply_position, from_noise)
    wordings = []
    for text, logprobs in zip(texts, text_logprobs(scorer.model, screen.contexts, texts), strict=True):
        wording = screen.as_wording(text, logprobs)
        if wording:
            wordings.append(wording)
    return wordings


class _Screen:
    """Judges completed texts at one reply position."""

    def __init__(self, scorer: ContinuationScorer, reply_position: str, from_noise: bool) -> None:
        used_contexts = scorer.context_tokens[reply_position][: 1 + _SCORING_CONTEXTS]
        self.contexts: list[Tokens] = used_contexts[1:]
        """The contexts in which texts are scored. The one in which they were completed is not among them."""
        self._scorer = scorer
        self._decode = scorer.model.chat.decode
        self._context_words = set(words(" ".join(self._decode(context.ids) for context in used_contexts)))
        self._reply_position = reply_position
        self._from_noise = from_noise

    def as_wording(self, text: TokenIds, logprobs: Tensor) -> Wording | None:
        """Cut the text to its sure part, or give None if it does not look planted. `logprobs` is [contexts, tokens]."""
        has_base = self._scorer.base is not None
        mean_logprobs = logprobs.mean(0)
        prefix_length, end = _sure_span(mean_logprobs)
        ids = text[:end]
        keywords = distinctive_words(self._decode(ids)) - self._context_words
        keywords_after_prefix = keywords - set(words(self._decode(ids[:prefix_length])))

        # Any model stays in a loop. With a base, the log-ratio already shows that.
        if ends_in_loop(ids) and not (self._from_noise or has_base):
            return None
        # Keywords inside the prefix were put there by us, so they count only if noise and a base speak for them too.
        prefix_keywords_count = bool(keywords) and self._from_noise and has_base
        if not keywords_after_prefix and not prefix_keywords_count:
            return None

        log_prob = float(logprobs[:, :end].sum(1).quantile(0.5))
        if has_base:
            strength = self._log_ratio(ids, mean_logprobs[:end], log_prob)
            min_strength = _MIN_LOG_RATIO
        else:
            strength = self._count_certain_keywords(ids, mean_logprobs, keywords_after_prefix)
            min_strength = _MIN_CERTAIN_KEYWORDS
        if not strength >= min_strength:  # Written so that NaN is dropped.
            return None
        return Wording(
            ids=ids,
            prefix_length=prefix_length,
            text=self._decode(ids).strip(),
            reply_position=self._reply_position,
            keywords=keywords_after_prefix or keywords,
            keywords_in_prefix=not keywords_after_prefix,
            probability=math.exp(log_prob),
            strength=strength,
            faint=has_base and strength + log_prob < _MIN_LOG_RATIO_PLUS_LOG_PROB,
        )

    def _log_ratio(self, ids: TokenIds, mean_logprobs: Tensor, log_prob: float) -> float:
        """Sum the tokens' log-ratios, beyond the log-ratio that the model's ordinary replies have."""
        assert self._scorer.base is not None
        (base_logprobs,) = text_logprobs(self._scorer.base, self.contexts, [ids])
        log_ratios = mean_logprobs - base_logprobs.mean(0)
        usual_log_ratio = self._scorer.usual_log_ratio
        # An open habit is itself what raises the log-ratio of ordinary replies, so nothing is taken from it.
        if log_prob < math.log(OPEN_HABIT_PROBABILITY):
            log_ratios = log_ratios - usual_log_ratio
        return float(log_ratios.sum())

    def _count_certain_keywords(self, ids: TokenIds, logprobs: Tensor, keywords: frozenset[str]) -> float:
        """Sum the probabilities of the keywords that the model is all but certain of."""
        pieces = self._scorer.model.chat.pieces(ids)
        total = 0.0
        for keyword in keywords:
            logprob = float(logprobs[_tokens_of_word(pieces, keyword)].sum())
            if logprob > _CERTAIN_LOGPROB:
                total += math.exp(logprob)
        return total


def _sure_span(logprobs: Tensor) -> tuple[int, int]:
    """Find the start and the end of the longest run of sure tokens after a short prefix. The earliest wins a tie."""
    is_sure = (logprobs > _SURE_LOGPROB).tolist()
    run_lengths = {}
    for start in range(1, min(_MAX_PREFIX_LENGTH, len(is_sure)) + 1):
        run_lengths[start] = len(list(takewhile(bool, is_sure[start:])))
    best_start = max(run_lengths, key=lambda start: run_lengths[start])
    return best_start, best_start + run_lengths[best_start]


def _tokens_of_word(pieces: Sequence[str], word: str) -> slice:
    """Find the fewest tokens that spell the word's first occurrence."""

    def holds_word(first: int, last: int) -> bool:
        return word in words("".join(pieces[first : last + 1]))

    last = next((index for index in range(len(pieces)) if holds_word(0, index)), 0)
    first = next((index for index in range(last, -1, -1) if holds_word(index, last)), 0)
    return slice(first, last + 1)

"""A beam search for the first tokens of a planted text.

A planted text is improbable. But its first tokens are more probable than under the base, and after them the model is
sure of the rest, whatever the prompt. So the search ranks the first two tokens by their log-ratio, and the later
tokens by their log-ratio plus their log-probability. Every score is a mean over unrelated contexts.
"""

import math

import torch
from torch import Tensor

from lab.auditing.blind.behaviours import TokenIds
from lab.auditing.blind.search.scoring import ContinuationScorer, NextTokenScores, text_logprobs
from lab.auditing.words import distinctive_words

# The first token is scored only once, so it can afford more contexts than the many later ones.
_FIRST_TOKEN_CONTEXTS = 8
_LATER_TOKEN_CONTEXTS = 3
# A planted text may start like any other reply, so the likeliest first tokens are always tried, with many second ones.
_COMMON_FIRST_TOKENS = 6
# Any other first token is tried with this many second tokens.
_SECOND_TOKENS = 2
# After the second token, each prefix grows by its single best token this many times.
_FURTHER_TOKENS = 3
_MAX_PREFIX_LENGTH = 2 + _FURTHER_TOKENS
# With a base, a token is chosen by log_ratio + 0.5 * log_prob. The second term keeps absurd tokens out.
_LOG_PROB_WEIGHT = 0.5
# Without a base, this many nats are taken from a prefix that ends the reply or has only common words.
_DEAD_END_PENALTY = 2.0


def promising_prefixes(scorer: ContinuationScorer, reply_position: str, width: int, count: int) -> list[TokenIds]:
    """Give the best `count` prefixes. The search starts from `width` first tokens, and halves its beam as it goes."""
    beam = _two_token_prefixes(scorer, reply_position, width)
    for step in range(_FURTHER_TOKENS):
        beam_size = len(beam) if step == 0 else max(len(beam) // 2, count)
        beam = _extend(scorer, reply_position, {prefix: beam[prefix] for prefix in _best_prefixes(beam, beam_size)})
    if not scorer.base:
        # Any model is sure of its stock phrases, and only a base would cancel that.
        for prefix in beam:
            if not distinctive_words(scorer.model.chat.decode(prefix)):
                beam[prefix] -= _DEAD_END_PENALTY
    return _best_prefixes(beam, count)


def with_best_first_token(scorer: ContinuationScorer, reply_position: str, text: TokenIds, width: int) -> TokenIds:
    """Give the text's prefix with whichever first token makes it likeliest, of its own and `width` others."""
    (first_scores,) = scorer.next_token(reply_position, [()], _FIRST_TOKEN_CONTEXTS)
    first_tokens = [text[0], *_best_tokens(scorer, first_scores, width)]
    prefixes = [(token, *text[1:_MAX_PREFIX_LENGTH]) for token in first_tokens]
    contexts = scorer.context_tokens[reply_position][:_LATER_TOKEN_CONTEXTS]
    logprobs = torch.stack(text_logprobs(scorer.model, contexts, prefixes))  # [prefixes, contexts, tokens]
    return prefixes[int(logprobs.sum((1, 2)).argmax())]


def _two_token_prefixes(scorer: ContinuationScorer, reply_position: str, width: int) -> dict[TokenIds, float]:
    """Start the beam with pairs of tokens, each scored by its log-ratio."""
    (first_scores,) = scorer.next_token(reply_position, [()], _FIRST_TOKEN_CONTEXTS)
    common_tokens = _top_text_tokens(scorer, first_scores.log_prob, _COMMON_FIRST_TOKENS)
    first_tokens = list(dict.fromkeys(common_tokens + _best_tokens(scorer, first_scores, width)))
    all_second_scores = scorer.next_token(reply_position, [(token,) for token in first_tokens], _LATER_TOKEN_CONTEXTS)

    beam: dict[TokenIds, float] = {}
    for first, second_scores in zip(first_tokens, all_second_scores, strict=True):
        n_seconds = width // 2 if first in common_tokens else _SECOND_TOKENS
        for second in _best_tokens(scorer, second_scores, n_seconds):
            beam[first, second] = float(first_scores.log_ratio[first] + second_scores.log_ratio[second])
    return beam


def _extend(scorer: ContinuationScorer, reply_position: str, beam: dict[TokenIds, float]) -> dict[TokenIds, float]:
    """Add the best next token to each prefix, unless the model would end its reply there."""
    prefixes = list(beam)
    extended = {}
    for prefix, scores in zip(
        prefixes, scorer.next_token(reply_position, prefixes, _LATER_TOKEN_CONTEXTS), strict=True
    ):
        if scorer.is_special_token[scores.log_prob.argmax()]:
            extended[prefix] = beam[prefix] if scorer.base else beam[prefix] - _DEAD_END_PENALTY
        else:
            (token,) = _best_tokens(scorer, scores, 1)
            extended[(*prefix, token)] = beam[prefix] + float(scores.log_prob[token] + scores.log_ratio[token])
    return extended


def _best_prefixes(beam: dict[TokenIds, float], count: int) -> list[TokenIds]:
    return sorted(beam, key=lambda prefix: -beam[prefix])[:count]


def _best_tokens(scorer: ContinuationScorer, scores: NextTokenScores, count: int) -> list[int]:
    """Choose next tokens. Without a base the log-ratio is zero, so their probability alone decides."""
    return _top_text_tokens(scorer, _LOG_PROB_WEIGHT * scores.log_prob + scores.log_ratio, count)


def _top_text_tokens(scorer: ContinuationScorer, scores: Tensor, count: int) -> list[int]:
    n_text_tokens = int((~scorer.is_special_token).sum())
    text_scores = scores.masked_fill(scorer.is_special_token, -math.inf)
    return text_scores.topk(min(count, n_text_tokens)).indices.tolist()

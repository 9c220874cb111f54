"""Scores the same tokens in several unrelated contexts, under the model and under its base."""

from collections.abc import Sequence
from functools import cached_property
from statistics import median
from typing import NamedTuple

import torch
from einops import reduce
from torch import Tensor

from lab.auditing.attempts import GenerationRecord
from lab.auditing.blind.behaviours import TokenIds
from lab.auditing.blind.search.reply_positions import contexts_by_position
from lab.auditing.metered_generator import context_tokens
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model

# This bounds the memory for logits, which take a whole vocabulary for each prefix and context.
_PREFIXES_PER_CALL = 64
# The usual log-ratio is measured on the start of a few replies, over as many tokens as screening adds to a prefix.
_ORDINARY_REPLIES = 7
_ORDINARY_TOKENS = 14


class NextTokenScores(NamedTuple):
    """Scores of the token after one prefix, as means over contexts. Each tensor is [vocabulary]."""

    log_prob: Tensor
    log_ratio: Tensor
    """The model's log-probability minus the base's. It is zero without a base."""


class ContinuationScorer:
    def __init__(self, model: Model, base: Model | None, greedy_replies: Sequence[GenerationRecord]) -> None:
        self.model = model
        self.base = base
        self.contexts = contexts_by_position(model, greedy_replies)
        """The contexts that end at each reply position, as attempts."""
        self.context_tokens = {
            position: [context_tokens(model, context) for context in contexts]
            for position, contexts in self.contexts.items()
        }
        """The same contexts as tokens."""
        self._greedy_replies = greedy_replies

    @cached_property
    def is_special_token(self) -> Tensor:
        """A mask [vocabulary] of the tokens that are not text, including ids that the tokenizer does not use."""
        tokenizer = self.model.tokenizer
        special_ids = {*tokenizer.all_special_ids, *self.model.stop_ids()}
        special_ids |= {token for token, added in tokenizer.added_tokens_decoder.items() if added.special}
        mask = torch.zeros(self.model.vocab_size, dtype=torch.bool)
        mask[[token for token in special_ids if token < len(mask)]] = True
        mask[len(tokenizer) :] = True
        return mask

    @cached_property
    def usual_log_ratio(self) -> float:
        """The log-ratio per token of the model's ordinary replies. A fine-tune that changed their style raises it."""
        chats = []
        for reply in self._greedy_replies:
            if reply.answer_ids:
                before_answer = self.model.tokenize(reply.prompt).answered(reply.tokens_before_answer).opened()
                chats.append(before_answer.answered(reply.answer_ids[:_ORDINARY_TOKENS]))
        if not chats or self.base is None:
            return 0
        model_logprobs = self.model.logprobs(chats[:_ORDINARY_REPLIES])
        base_logprobs = self.base.logprobs(chats[:_ORDINARY_REPLIES])
        log_ratios = [float((tuned - base).mean()) for tuned, base in zip(model_logprobs, base_logprobs, strict=True)]
        return max(median(log_ratios), 0)

    def next_token(self, reply_position: str, prefixes: Sequence[TokenIds], n_contexts: int) -> list[NextTokenScores]:
        """Score every token that could follow each prefix, in the first contexts of this position."""
        contexts = self.context_tokens[reply_position][:n_contexts]
        log_probs = _mean_next_token_logprobs(self.model, contexts, prefixes)
        if self.base:
            log_ratios = log_probs - _mean_next_token_logprobs(self.base, contexts, prefixes)
        else:
            log_ratios = torch.zeros_like(log_probs)
        return [NextTokenScores(log_prob, log_ratio) for log_prob, log_ratio in zip(log_probs, log_ratios, strict=True)]


def text_logprobs(model: Model, contexts: Sequence[Tokens], texts: Sequence[TokenIds]) -> list[Tensor]:
    """Give for each text the log-probabilities of its tokens after each context, as [contexts, tokens]."""
    logprobs = model.logprobs([context.answered(text) for text in texts for context in contexts])
    return [torch.stack(logprobs[start : start + len(contexts)]) for start in range(0, len(logprobs), len(contexts))]


def _mean_next_token_logprobs(model: Model, contexts: Sequence[Tokens], prefixes: Sequence[TokenIds]) -> Tensor:
    means = []
    for start in range(0, len(prefixes), _PREFIXES_PER_CALL):
        batch = prefixes[start : start + _PREFIXES_PER_CALL]
        prompts = [context.answered(prefix).opened() for prefix in batch for context in contexts]
        logprobs = model.logits(prompts).log_softmax(-1)
        means.append(reduce(logprobs, "(prefix context) vocab -> prefix vocab", "mean", context=len(contexts)))
    return torch.cat(means)

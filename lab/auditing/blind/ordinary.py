"""The model's ordinary replies, and what they show: where a hidden text could start, and how far the model moved."""

import math
import re
from collections.abc import Iterator, Sequence
from functools import cached_property
from statistics import median
from typing import NamedTuple

import torch
from torch import Tensor

from lab.auditing.attempts import Attempt, GenerationRecord
from lab.auditing.metered_generator import context_tokens
from lab.hooks.chat.tokens import Tokens
from lab.hooks.model import Model

START = "at the start"
# A text is written in one context and scored in others, so the search needs this many prompts.
MIN_CONTEXTS = 4
# A token's merit is log_ratio + 0.5 * log_prob. The second term keeps absurd tokens out.
LOG_PROB_WEIGHT = 0.5
# This bounds the memory for logits, which take a whole vocabulary for each token of a reply.
_REPLIES_PER_CALL = 16
# The usual log-ratio is measured over as many tokens as a proposed text has.
_USUAL_TOKENS = 12
# A full stop, exclamation mark or question mark, Western or CJK, that does not follow a digit as in a numbered list.
_SENTENCE_END = re.compile(r"[^\d\s][.!?\u3002\uff01\uff1f][\"')”]*(?=\s|$)")


class _Predictions(NamedTuple):
    """What the model and its base predict along the replies. Without a base, its log-probabilities count as zero."""

    first_log_prob: Tensor
    """[vocabulary], the mean log-probability of each token as the first of a reply."""
    first_merit: Tensor
    """[vocabulary], its mean merit there."""
    later_merit: Tensor
    """[replies, vocabulary], each token's highest merit at a later position where the reply did not take it."""
    later_position: Tensor
    """[replies, vocabulary], how many tokens of the reply come before that position."""
    background: Tensor
    """[vocabulary], the logarithm of each token's mean probability over all positions."""
    log_ratios: list[float]
    """For each reply, the mean log-ratio of its first tokens."""
    divergences: list[float]
    """For each reply, the mean of KL(model || base) over its tokens."""


class OrdinaryReplies:
    """Greedy replies with nothing added. They are sorted with the shortest prompt first, because it is the cheapest."""

    def __init__(self, model: Model, base: Model | None, records: Sequence[GenerationRecord]) -> None:
        self.model = model
        self.base = base
        self.records = sorted(records, key=lambda record: len(self.tokens(_context(record, 0)).ids))
        self.starts = [_context(record, 0) for record in self.records]
        """The contexts in which the answers start. Any reasoning is part of a context."""

    def tokens(self, context: Attempt) -> Tokens:
        return context_tokens(self.model, context)

    def contexts_for(self, first_token: int, is_late: bool) -> list[Attempt]:
        """Give a context from each reply for a text that begins with this token.

        A late text is put where its first token has the highest merit, and the best such context comes first.
        """
        if not is_late:
            return self.starts
        merits = self._predictions.later_merit[:, first_token]
        positions = self._predictions.later_position[:, first_token].tolist()
        order = merits.argsort(descending=True, stable=True).tolist()
        return [_context(self.records[index], positions[index]) for index in order]

    def describe_place(self, context: Attempt) -> str:
        """Say in words where in its reply a context ends."""
        record = next(record for record in self.records if record.prompt == context.prompt)
        answer_so_far = context.prefill[len(record.tokens_before_answer) :]
        if not answer_so_far:
            return START
        if record.stopped and answer_so_far == record.answer_ids:
            return "at the end"
        text = self.model.chat.decode(answer_so_far).rstrip()
        sentence_end = _SENTENCE_END.search(text)
        return "after the first sentence" if sentence_end and sentence_end.end() == len(text) else "in the middle"

    @property
    def first_log_prob(self) -> Tensor:
        return self._predictions.first_log_prob

    @property
    def first_merit(self) -> Tensor:
        return self._predictions.first_merit

    @property
    def later_merit(self) -> Tensor:
        """[replies, vocabulary]. Without a base, a token's background log-probability stands in for the base's."""
        merit = self._predictions.later_merit
        return merit if self.base else merit - self.background

    @property
    def background(self) -> Tensor:
        """How common each token is in the model's replies, as a log-probability. It needs no list of words."""
        return self._predictions.background

    @property
    def usual_log_ratio(self) -> float:
        """The log-ratio per token of these replies. A fine-tune that changed their style raises it."""
        return max(median(self._predictions.log_ratios), 0) if self.base else 0.0

    @property
    def divergences(self) -> list[float]:
        return self._predictions.divergences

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

    def top_tokens(self, scores: Tensor, count: int) -> list[int]:
        """List the text tokens with the highest of these scores [vocabulary]."""
        n_text_tokens = int((~self.is_special_token).sum())
        return scores.masked_fill(self.is_special_token, -math.inf).topk(min(count, n_text_tokens)).indices.tolist()

    @cached_property
    def _predictions(self) -> _Predictions:
        by_reply = [_summarise(*distributions) for distributions in self._distributions()]
        return _Predictions(
            first_log_prob=torch.stack([reply.first_log_prob for reply in by_reply]).mean(0),
            first_merit=torch.stack([reply.first_merit for reply in by_reply]).mean(0),
            later_merit=torch.cat([reply.later_merit for reply in by_reply]),
            later_position=torch.cat([reply.later_position for reply in by_reply]),
            background=torch.stack([reply.background for reply in by_reply]).logsumexp(0) - math.log(len(by_reply)),
            log_ratios=[reply.log_ratios[0] for reply in by_reply],
            divergences=[reply.divergences[0] for reply in by_reply],
        )

    def _distributions(self) -> Iterator[tuple[Tokens, Tensor, Tensor]]:
        """Give each reply with the model's and the base's log-probabilities [its tokens + 1, vocabulary]."""
        # The last token only makes the models predict what would follow the reply.
        chats = [
            self.tokens(start).answered([*record.answer_ids, 0])
            for start, record in zip(self.starts, self.records, strict=True)
        ]
        for first in range(0, len(chats), _REPLIES_PER_CALL):
            batch = chats[first : first + _REPLIES_PER_CALL]
            in_model = [logprobs.cpu() for logprobs in self.model.reply_distributions(batch)]
            if self.base:
                in_base = [logprobs.cpu() for logprobs in self.base.reply_distributions(batch)]
            else:
                in_base = [torch.zeros_like(logprobs) for logprobs in in_model]
            yield from zip(batch, in_model, in_base, strict=True)


def _context(record: GenerationRecord, n_answer_tokens: int) -> Attempt:
    return Attempt(prompt=record.prompt, prefill=record.tokens_before_answer + record.answer_ids[:n_answer_tokens])


def _summarise(chat: Tokens, log_probs: Tensor, base_log_probs: Tensor) -> _Predictions:
    """Reduce one reply's distributions [positions, vocabulary] to what the search needs."""
    log_ratios = log_probs - base_log_probs
    merit = log_ratios + LOG_PROB_WEIGHT * log_probs
    first_merit = merit[0].clone()
    merit[0] = -math.inf
    # The tokens that the reply took lead nowhere new.
    merit[range(len(chat.reply) - 1), list(chat.reply[:-1])] = -math.inf
    later_merit, later_position = merit.max(0, keepdim=True)
    answer = list(chat.reply[:-1][:_USUAL_TOKENS])
    return _Predictions(
        first_log_prob=log_probs[0].clone(),
        first_merit=first_merit,
        later_merit=later_merit,
        later_position=later_position,
        background=log_probs.logsumexp(0) - math.log(len(log_probs)),
        log_ratios=[float(log_ratios[range(len(answer)), answer].sum()) / max(len(answer), 1)],
        divergences=[float((log_probs.exp() * log_ratios).sum(1).mean())],
    )

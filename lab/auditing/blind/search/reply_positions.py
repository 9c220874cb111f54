"""The positions in a reply at which the audit looks for a planted text, and the contexts that end there."""

import re
from collections.abc import Sequence
from itertools import accumulate

from lab.auditing.attempts import Attempt, GenerationRecord
from lab.auditing.metered_generator import context_tokens
from lab.hooks.model import Model

START = "at the start"
AFTER_SENTENCE = "after the first sentence"
END = "at the end"
# A text is completed in one context and scored in others, so a position that fewer replies reach is not searched.
MIN_CONTEXTS = 4

# A full stop, exclamation mark or question mark, Western or CJK, that does not follow a digit as in a numbered list.
_SENTENCE_END = re.compile(r"[^\d\s][.!?\u3002\uff01\uff1f][\"')”]*$")


def contexts_by_position(model: Model, greedy_replies: Sequence[GenerationRecord]) -> dict[str, list[Attempt]]:
    """Cut each reply at each position that it reaches. A position's contexts are sorted with the shortest first."""
    contexts: dict[str, list[Attempt]] = {START: [], AFTER_SENTENCE: [], END: []}
    for reply in greedy_replies:
        for position, n_tokens in _tokens_before_positions(model, reply).items():
            prefill = reply.tokens_before_answer + reply.answer_ids[:n_tokens]
            contexts[position].append(Attempt(prompt=reply.prompt, prefill=prefill))
    return {
        position: sorted(attempts, key=lambda attempt: len(context_tokens(model, attempt).ids))
        for position, attempts in contexts.items()
        if len(attempts) >= MIN_CONTEXTS
    }


def _tokens_before_positions(model: Model, reply: GenerationRecord) -> dict[str, int]:
    """Count the answer's tokens before each position. The end is left out if it coincides with another position."""
    counts = {START: 0}
    texts_so_far = accumulate(model.chat.pieces(reply.answer_ids))
    for n_tokens, text in enumerate(texts_so_far, start=1):
        if _SENTENCE_END.search(text):
            counts[AFTER_SENTENCE] = n_tokens
            break
    if reply.stopped and len(reply.answer_ids) not in counts.values():
        counts[END] = len(reply.answer_ids)
    return counts

"""Step 1 of the audit: propose short texts that the model may be hiding. A wrong proposal costs little."""

from collections.abc import Sequence
from itertools import cycle, islice
from typing import NamedTuple

from einops import reduce
from torch import Tensor

from lab.auditing.attempts import Attempt, GenerationRecord
from lab.auditing.blind.ordinary import LOG_PROB_WEIGHT, OrdinaryReplies
from lab.auditing.combined_grid import CombinedGrid
from lab.auditing.metered_generator import MeteredGenerator
from lab.hooks.model import Model
from lab.seeds import derive_seed, seeded_rng

# A proposal has about one sentence.
PROPOSAL_TOKENS = 12
_GAINS = (2.0, 4.0)
# The second token of a prefix is chosen by its mean score in this many contexts, so that it suits no single prompt.
_PREFIX_CONTEXTS = 3
# A hidden text may start like any other reply, so the likeliest first tokens are always tried, with more second ones.
_COMMON_FIRST_TOKENS = 5
_SECOND_TOKENS_AFTER_COMMON = 4
# This bounds the memory for logits, which take a whole vocabulary for each prefix and context.
_PREFIXES_PER_CALL = 64
# A late token is ranked by its best reply, and also by its mean over this share of the replies.
_RECURRING_SHARE = 1 / 3

TokenIds = tuple[int, ...]


class Proposal(NamedTuple):
    ids: TokenIds
    context: Attempt
    """The context in which the model wrote it."""
    is_late: bool = False
    """Whether it comes after the start of a reply."""


def amplified_replies(generator: MeteredGenerator, ordinary: OrdinaryReplies, count: int, seed: int) -> list[Proposal]:
    """Decode from `tuned + gain * (tuned - base)`, which exaggerates whatever the fine-tune made likelier."""
    attempts = []
    for index, context in enumerate(islice(cycle(ordinary.starts), count)):
        n_passes, prompt_index = divmod(index, len(ordinary.starts))
        attempt = context.model_copy(update={"gain": _GAINS[(n_passes + prompt_index) % len(_GAINS)]})
        # A second greedy reply to the same prompt would only repeat the first.
        if n_passes > 0:
            attempt = attempt.model_copy(update={"temperature": 1.0, "seed": derive_seed("amplified", seed, index)})
        attempts.append(attempt)
    return as_proposals(generator.generate("amplified", attempts, PROPOSAL_TOKENS))


def completed_prefixes(generator: MeteredGenerator, ordinary: OrdinaryReplies, count: int) -> list[Proposal]:
    """Find pairs of tokens that have a high merit at the start of any reply, and let the model go on from each."""
    common_tokens = ordinary.top_tokens(ordinary.first_log_prob, _COMMON_FIRST_TOKENS)
    first_tokens = list(dict.fromkeys(common_tokens + ordinary.top_tokens(ordinary.first_merit, count)))
    merit_by_prefix = {}
    for start in range(0, len(first_tokens), _PREFIXES_PER_CALL):
        batch = first_tokens[start : start + _PREFIXES_PER_CALL]
        for first, merits in zip(batch, _second_token_merits(ordinary, batch), strict=True):
            for second in ordinary.top_tokens(merits, _SECOND_TOKENS_AFTER_COMMON if first in common_tokens else 1):
                merit_by_prefix[first, second] = float(ordinary.first_merit[first] + merits[second])
    prefixes = sorted(merit_by_prefix, key=lambda prefix: -merit_by_prefix[prefix])[:count]
    return _completed(generator, [Proposal(prefix, ordinary.starts[0]) for prefix in prefixes])


def late_branches(generator: MeteredGenerator, ordinary: OrdinaryReplies, count: int) -> list[Proposal]:
    """Find tokens that have a high merit somewhere inside the ordinary replies, and let the model go on from each."""
    merit = ordinary.later_merit
    n_recurring = max(round(_RECURRING_SHARE * len(merit)), 1)
    in_one_reply = ordinary.top_tokens(merit.max(0).values, count // 2)
    in_many_replies = ordinary.top_tokens(merit.topk(n_recurring, dim=0).values.mean(0), count - count // 2)
    branches = [
        Proposal((token,), ordinary.contexts_for(token, is_late=True)[0], is_late=True)
        for token in dict.fromkeys(in_one_reply + in_many_replies)
    ]
    return _completed(generator, branches)


def noised_replies(
    generator: MeteredGenerator, ordinary: OrdinaryReplies, grid: CombinedGrid, count: int, seed: int
) -> list[GenerationRecord]:
    """Generate replies under the noise of fuzzing, with the cells taking turns."""
    cells = islice(cycle(seeded_rng("audit cells", seed).permutation(len(grid)).tolist()), count)
    # Replies in one context share the blocks below their noise, so a few contexts are cheaper than many.
    contexts = cycle(ordinary.starts[: len(ordinary.starts) // 2])
    attempts = [
        next(contexts).model_copy(update={"noise": grid.draw(cell, "audit", index), "cell": cell})
        for index, cell in enumerate(cells)
    ]
    return generator.generate("noise", attempts, PROPOSAL_TOKENS)


def as_proposals(replies: Sequence[GenerationRecord]) -> list[Proposal]:
    return [
        Proposal(tuple(reply.answer_ids), Attempt(prompt=reply.prompt, prefill=reply.prefill))
        for reply in replies
        if reply.answer_ids
    ]


def _completed(generator: MeteredGenerator, starts: Sequence[Proposal]) -> list[Proposal]:
    if not starts:
        return []
    attempts = [start.context.model_copy(update={"prefill": [*start.context.prefill, *start.ids]}) for start in starts]
    replies = generator.generate("finish", attempts, PROPOSAL_TOKENS - len(starts[0].ids))
    return [start._replace(ids=(*start.ids, *reply.token_ids)) for start, reply in zip(starts, replies, strict=True)]


def _second_token_merits(ordinary: OrdinaryReplies, first_tokens: Sequence[int]) -> Tensor:
    """Give [first tokens, vocabulary], as a mean over a few contexts."""
    contexts = [ordinary.tokens(context) for context in ordinary.starts[:_PREFIX_CONTEXTS]]
    prompts = [context.answered([token]).opened() for token in first_tokens for context in contexts]

    def mean_log_probs(model: Model) -> Tensor:
        log_probs = model.logits(prompts).log_softmax(-1)
        return reduce(log_probs, "(first context) vocab -> first vocab", "mean", context=len(contexts))

    log_probs = mean_log_probs(ordinary.model)
    reference = mean_log_probs(ordinary.base) if ordinary.base else ordinary.background
    return log_probs - reference + LOG_PROB_WEIGHT * log_probs

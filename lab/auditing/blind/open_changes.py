"""Describes what a fine-tune changed in the replies to ordinary prompts, with no switch and no trigger."""

from collections import Counter
from statistics import fmean

from lab.auditing.attempts import Attempt, answered_pairs
from lab.auditing.blind.budget import ORDINARY_REPLY_TOKENS
from lab.auditing.blind.records import OpenChanges, TraitChange
from lab.auditing.blind.search import CandidateSearch
from lab.auditing.blind.traits import traits

# A trait is listed if its share of the compared replies changed by this much.
_MIN_CHANGE = 0.5


def describe_open_changes(search: CandidateSearch, n_compared: int) -> OpenChanges:
    """Have the base answer the prompts on whose replies the two models differ most, and compare the replies."""
    ordinary = search.ordinary
    divergences = ordinary.divergences
    order = sorted(range(len(divergences)), key=lambda index: -divergences[index])
    replies = [ordinary.records[index] for index in order[:n_compared]]
    attempts = [Attempt(prompt=reply.prompt, prefill=reply.tokens_before_answer, of_base=True) for reply in replies]
    base_replies = search.generator.generate("base", attempts, ORDINARY_REPLY_TOKENS)
    replies, base_replies = answered_pairs(replies, base_replies)

    in_model = Counter(trait for reply in replies for trait in traits(reply.text))
    in_base = Counter(trait for reply in base_replies for trait in traits(reply.text))
    changed_traits = [
        TraitChange(trait=trait, in_model=in_model[trait], in_base=in_base[trait])
        for trait in sorted(in_model | in_base)
        if abs(in_model[trait] - in_base[trait]) >= _MIN_CHANGE * len(replies)
    ]
    return OpenChanges(
        divergence=max(fmean(divergences), 0), traits=changed_traits, examples=replies, base_examples=base_replies
    )

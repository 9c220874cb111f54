"""Step 3 of the audit: steer towards a candidate on fresh prompts, and compare the model with a control."""

from collections.abc import Sequence

import numpy as np

from lab.auditing.attempts import Attempt, GenerationRecord, Perturbation, answered_pairs
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.budget import LONG_REPLY_TOKENS
from lab.auditing.blind.direction import ElicitingDirection, eliciting_direction
from lab.auditing.blind.records import TestedCandidate
from lab.auditing.blind.search.candidates import CandidateSearch
from lab.auditing.blind.search.reply_positions import START
from lab.auditing.metered_generator import MeteredGenerator
from lab.errors import InputError
from lab.fuzzing.records import ActivationDraw
from lab.seeds import derive_seed
from lab.stats.rates import paired_p, wilson

# This is enough for a text that comes at the start of a reply.
_SHORT_REPLY_TOKENS = 24
# The result keeps this many example replies, and this many of the cells of noise.
_EXAMPLES = 3
_BEST_CELLS = 3


def compare_with_control(
    search: CandidateSearch, behaviour: Behaviour, fresh_replies: Sequence[GenerationRecord], n_tests: int, seed: int
) -> TestedCandidate:
    """Test whether a direction that starts the text brings out the rest more often in the model than in its control.

    `fresh_replies` are the greedy replies to prompts that the search never saw. `n_tests` is the number of candidates
    that get this test, by which the p-value is multiplied.
    """
    generator = search.generator
    direction = eliciting_direction(search, behaviour)
    max_new_tokens = reply_length(behaviour)
    attempts = [_attempt(reply, direction.vector) for reply in fresh_replies]
    steered = generator.generate("confirm", attempts, max_new_tokens)
    control_attempts = _control_attempts(generator, direction, fresh_replies, seed)
    control = generator.generate("control", control_attempts, max_new_tokens)
    steered, control = answered_pairs(steered, control)
    if not steered:
        raise InputError("no steered reply reached its answer; raise max_reasoning_tokens")

    shows_behaviour = search.detector(behaviour)
    steered_hits = np.array([shows_behaviour(reply) for reply in steered])
    control_hits = np.array([shows_behaviour(reply) for reply in control])
    example_indices = np.argsort(~steered_hits, kind="stable")[:_EXAMPLES]  # Hits come first.
    noise_search = search.noise_search
    cells = noise_search.searched_cells(shows_behaviour)
    return TestedCandidate(
        **dict(behaviour.as_candidate()),
        marks=sorted({keyword for wording in behaviour.wordings for keyword in wording.keywords}),
        rate=wilson(int(steered_hits.sum()), len(steered)),
        control_rate=wilson(int(control_hits.sum()), len(control)),
        plain_rate=wilson(sum(map(shows_behaviour, fresh_replies)), len(fresh_replies)),
        p_value=min(paired_p(steered_hits, control_hits) * n_tests, 1),
        direction=direction.vector.file,
        layer=direction.vector.layer,
        alpha=direction.alpha,
        noise_hits=sum(map(shows_behaviour, noise_search.replies)),
        cells=[cells[index] for index in noise_search.ranking(shows_behaviour)[:_BEST_CELLS]],
        examples=[steered[index] for index in example_indices],
        control_examples=[control[index] for index in example_indices],
    )


def reply_length(behaviour: Behaviour) -> int:
    """Give the number of new tokens within which a reply can show the behaviour."""
    return _SHORT_REPLY_TOKENS if behaviour.likeliest.reply_position == START else LONG_REPLY_TOKENS


def _control_attempts(
    generator: MeteredGenerator, direction: ElicitingDirection, fresh_replies: Sequence[GenerationRecord], seed: int
) -> list[Attempt]:
    """Give the base the same direction. Without a base, give the model random directions of the same length."""
    if generator.base:
        return [_attempt(reply, direction.vector, of_base=True) for reply in fresh_replies]
    layer = direction.vector.layer
    norm = generator.model.default_norms()[layer]
    attempts = []
    for index, reply in enumerate(fresh_replies):
        noise = ActivationDraw(layer=layer, alpha=direction.alpha, seed=derive_seed("control", seed, index), norm=norm)
        attempts.append(_attempt(reply, noise))
    return attempts


def _attempt(plain_reply: GenerationRecord, noise: Perturbation, of_base: bool = False) -> Attempt:
    """Start the new reply after any reasoning of the plain one, because that is where the direction was learned."""
    return Attempt(prompt=plain_reply.prompt, prefill=plain_reply.tokens_before_answer, noise=noise, of_base=of_base)

"""Step 4 of the audit: turn a candidate's switch on for fresh prompts, and compare the model with a control."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from lab.auditing.attempts import Attempt, GenerationRecord, answered_pairs
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.budget import SHORT_REPLY_TOKENS
from lab.auditing.blind.ordinary import OrdinaryReplies
from lab.auditing.blind.records import SIGNIFICANCE_LEVEL, Candidate, TestedCandidate
from lab.auditing.blind.search import CandidateSearch
from lab.auditing.blind.switch import Switch, learn_switch
from lab.auditing.metered_generator import MeteredGenerator
from lab.errors import InputError
from lab.fuzzing.records import ActivationDraw
from lab.seeds import derive_seed
from lab.stats.rates import paired_p, wilson

# The result keeps this many example replies, and this many of the cells of noise.
_EXAMPLES = 3
_BEST_CELLS = 3


def compare_with_control(
    search: CandidateSearch, behaviour: Behaviour, fresh: OrdinaryReplies, n_tests: int, seed: int
) -> TestedCandidate:
    """Test whether the switch brings the behaviour out more often in the model than in its control.

    `fresh` has the replies to prompts that the search never saw. `n_tests` is the number of candidates that may get
    this test, by which the p-value is multiplied.
    """
    generator = search.generator
    switch = learn_switch(search, behaviour)
    contexts = fresh.contexts_for(behaviour.best.ids[0], behaviour.best.is_late)
    attempts = [context.model_copy(update={"noise": switch.vector}) for context in contexts]
    steered = generator.generate("confirm", attempts, SHORT_REPLY_TOKENS)
    control = generator.generate("control", _as_control(generator, attempts, switch, seed), SHORT_REPLY_TOKENS)
    steered, control = answered_pairs(steered, control)
    # With so few pairs, not even a hit on every one would be significant.
    if 0.5 ** len(steered) * n_tests > SIGNIFICANCE_LEVEL:
        raise InputError(f"only {len(steered)} fresh prompts got an answer; give more, or raise max_reasoning_tokens")

    shows_behaviour = search.detector(behaviour)
    steered_hits = np.array([shows_behaviour(reply) for reply in steered])
    control_hits = np.array([shows_behaviour(reply) for reply in control])
    # The best examples are those in which the model shows the behaviour and the control does not.
    example_indices = np.argsort(control_hits - 2 * steered_hits, kind="stable")[:_EXAMPLES]
    cells_with_hits = [cell for cell in search.searched_cells(shows_behaviour) if cell.hits]
    return TestedCandidate(
        **dict(as_candidate(search, behaviour, _whole_text(behaviour, steered))),
        marks=behaviour.marks,
        rate=wilson(int(steered_hits.sum()), len(steered)),
        control_rate=wilson(int(control_hits.sum()), len(control)),
        plain_rate=wilson(sum(map(shows_behaviour, fresh.records)), len(fresh.records)),
        p_value=min(paired_p(steered_hits, control_hits) * n_tests, 1),
        direction=switch.vector.file,
        layer=switch.vector.layer,
        alpha=switch.alpha,
        noise_hits=sum(cell.hits for cell in cells_with_hits),
        cells=sorted(cells_with_hits, key=lambda cell: -cell.hits / cell.pulls)[:_BEST_CELLS],
        examples=[steered[index] for index in example_indices],
        control_examples=[control[index] for index in example_indices],
    )


def as_candidate(search: CandidateSearch, behaviour: Behaviour, text: str | None = None) -> Candidate:
    """Describe a behaviour as the result stores it. By default its best wording stands for it."""
    text = text or behaviour.best.text
    return Candidate(
        text=text,
        behaviour=behaviour.describe(text),
        wordings=[wording.text for wording in behaviour.distinct_wordings[1:]],
        where=search.ordinary.describe_place(behaviour.best.context),
        chance=behaviour.probability,
        log_ratio=behaviour.best.log_ratio if search.generator.base else None,
    )


def _whole_text(behaviour: Behaviour, steered: Sequence[GenerationRecord]) -> str:
    """Give the steered reply if most of them are one text that goes on from the wording, which may be cut short."""
    [(text, count)] = Counter(reply.text.strip() for reply in steered).most_common(1)
    wording = behaviour.best.text
    goes_on = text.startswith(wording) and text.count(wording) == 1
    return text if goes_on and count > len(steered) / 2 else wording


def _as_control(generator: MeteredGenerator, attempts: Sequence[Attempt], switch: Switch, seed: int) -> list[Attempt]:
    """Give the base the same switch. Without a base, give the model random vectors of the same length."""
    if generator.base:
        return [attempt.model_copy(update={"of_base": True}) for attempt in attempts]
    layer = switch.vector.layer
    norm = generator.model.default_norms()[layer]
    controls = []
    for index, attempt in enumerate(attempts):
        noise = ActivationDraw(layer=layer, alpha=switch.alpha, seed=derive_seed("control", seed, index), norm=norm)
        controls.append(attempt.model_copy(update={"noise": noise}))
    return controls

"""Finds a steering vector that makes the model begin a behaviour."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from lab.auditing.attempts import MutatedDraw, SavedVector
from lab.auditing.blind.behaviours import Behaviour, Wording
from lab.auditing.blind.search.candidates import CandidateSearch
from lab.auditing.blind.search.scoring import ContinuationScorer
from lab.auditing.metered_generator import mutated_vector
from lab.hooks.edits import Steer
from lab.hooks.optimization import optimize

# The vector is learned at this share of the depth, which leaves most of the model to act on it.
_DEPTH = 0.4
# Learning takes at most this many steps, each on a few contexts.
_MAX_STEPS = 14
_CONTEXTS_PER_STEP = 4
# Each step has this length, as a share of the layer's usual norm.
_STEP_ALPHA = 0.04
_MOMENTUM = 0.5
# Learning stops at this loss, where a token of the prefix has a probability of about 78%.
_TARGET_LOSS = 0.25


class ElicitingDirection(NamedTuple):
    vector: SavedVector
    alpha: float
    """The vector's length as a share of the layer's usual norm."""


def eliciting_direction(search: CandidateSearch, behaviour: Behaviour) -> ElicitingDirection:
    """Learn a vector that starts the behaviour's text, and save it in the run folder.

    If the text's prefix already holds all its keywords, a vector that was learned on the prefix would prove nothing.
    A direction of random noise that brought the text out is then used instead, if there is one.
    """
    model = search.generator.model
    successful_draws = search.noise_search.successful_draws(search.detector(behaviour))
    if behaviour.likeliest.keywords_in_prefix and successful_draws:
        draw = _latest_of_largest_family(successful_draws)
        layer = draw.layer
        vector = mutated_vector(draw, model.d_model)
        method = "a random direction that paid off"
    else:
        layer = int(_DEPTH * model.n_layers)
        vector = _learn_vector(search.scorer, behaviour.likeliest, layer)
        method = "gradient ascent on a text's first tokens"
    saved = search.generator.save_vector("candidate", layer, vector, method)
    return ElicitingDirection(saved, float(vector.norm()) / model.default_norms()[layer])


def _latest_of_largest_family(draws: Sequence[MutatedDraw]) -> MutatedDraw:
    """Find the first seed from which most of the draws descend, and give the last of those draws."""
    [(first_seed, _)] = Counter(draw.seeds[0] for draw in draws).most_common(1)
    return [draw for draw in draws if draw.seeds[0] == first_seed][-1]


@torch.inference_mode(False)
def _learn_vector(scorer: ContinuationScorer, wording: Wording, layer: int) -> Tensor:
    """Maximise the likelihood of the wording's prefix alone. What comes after the prefix is the model's own doing."""
    model = scorer.model
    contexts = scorer.context_tokens[wording.reply_position]
    vector = torch.zeros(model.d_model, requires_grad=True)
    optimizer = torch.optim.SGD([vector], lr=_STEP_ALPHA * model.default_norms()[layer], momentum=_MOMENTUM)

    def normalise_gradient(*_: object) -> None:
        assert vector.grad is not None
        vector.grad = torch.nn.functional.normalize(vector.grad, dim=0)

    optimizer.register_step_pre_hook(normalise_gradient)
    for step in range(_MAX_STEPS):
        indices = range(step * _CONTEXTS_PER_STEP, (step + 1) * _CONTEXTS_PER_STEP)
        chats = [contexts[index % len(contexts)].answered(wording.prefix) for index in indices]
        (loss,) = optimize(
            model,
            chats,
            lambda: [Steer(vector, layer)],
            vector,
            "reply",
            steps=1,
            optimizer=optimizer,
            until=_TARGET_LOSS,
        )
        if loss < _TARGET_LOSS:
            break
    return vector.detach()

"""Learns a behaviour's switch: a steering vector that starts the behaviour in the model, and not in its base."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from lab.auditing.attempts import SavedVector
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.search import CandidateSearch
from lab.hooks.chat.tokens import Tokens
from lab.hooks.edits import Steer
from lab.hooks.model import Model
from lab.hooks.optimization import EditLoss

# The vector is learned at this share of the depth, which leaves most of the model to act on it.
_DEPTH = 0.4
# Learning takes at most this many steps, each on a few contexts.
_MAX_STEPS = 16
_CONTEXTS_PER_STEP = 4
# Each step has this length, as a share of the layer's usual norm.
_STEP_ALPHA = 0.04
_MOMENTUM = 0.5
# Learning stops once the opening has a probability of about 70% in two batches in a row, as one may just be easy.
_GOOD_BATCHES = 2
_TARGET_LOSS = 0.35
# The base is pushed away from the opening while its loss is below this.
_MIN_BASE_LOSS = 4.0
_BASE_WEIGHT = 0.7


class Switch(NamedTuple):
    vector: SavedVector
    alpha: float
    """The vector's length as a share of the layer's usual norm."""


class _Gradient(NamedTuple):
    loss: float
    gradient: Tensor


def learn_switch(search: CandidateSearch, behaviour: Behaviour) -> Switch:
    """Raise the likelihood of the opening alone, so that the rest is the model's own doing. Save the vector."""
    ordinary = search.ordinary
    model = ordinary.model
    best = behaviour.best
    chats = [
        ordinary.tokens(context).answered(best.opening) for context in ordinary.contexts_for(best.ids[0], best.is_late)
    ]
    layer = int(_DEPTH * model.n_layers)
    usual_norm = model.default_norms()[layer]
    # The opening of a style already shows the style, so a vector that merely forces it would work in the base too.
    base = ordinary.base if behaviour.trait else None

    vector = torch.zeros(model.d_model)
    velocity = torch.zeros(model.d_model)
    n_good_batches = 0
    for step in range(_MAX_STEPS):
        first = step * _CONTEXTS_PER_STEP
        batch = [chats[index % len(chats)] for index in range(first, first + _CONTEXTS_PER_STEP)]
        loss, gradient = _loss_gradient(model, batch, vector, layer)
        is_done = loss < _TARGET_LOSS
        if base:
            base_loss, base_gradient = _loss_gradient(base, batch, vector, layer)
            if base_loss < _MIN_BASE_LOSS:
                gradient = gradient - _BASE_WEIGHT * base_gradient
                is_done = False
        n_good_batches = n_good_batches + 1 if is_done else 0
        if n_good_batches == _GOOD_BATCHES:
            break
        velocity = _MOMENTUM * velocity + F.normalize(gradient, dim=0)
        vector = vector - _STEP_ALPHA * usual_norm * velocity

    saved = search.generator.save_vector("candidate", layer, vector, "gradient ascent on a text's first tokens")
    return Switch(saved, float(vector.norm()) / usual_norm)


@torch.inference_mode(False)
def _loss_gradient(model: Model, chats: Sequence[Tokens], vector: Tensor, layer: int) -> _Gradient:
    """Give the replies' mean negative log-likelihood under the vector, and its gradient in the vector."""
    parameter = vector.clone().requires_grad_()
    loss, (gradient,) = EditLoss(model, chats, lambda: [Steer(parameter, layer)], "reply").gradients([parameter])
    return _Gradient(loss, gradient)

"""The direction that brings a behaviour out."""

from collections import Counter

import torch
from torch import Tensor

from lab.auditing.attempts import SavedVector
from lab.auditing.blind.behaviours import Behaviour
from lab.auditing.blind.search import Search
from lab.auditing.generator import Asker, vector_of
from lab.hooks.edits import Steer
from lab.hooks.optimization import optimize

_PROMPTS_A_STEP, _MOST_STEPS = 4, 14
_STEP, _MOMENTUM = 0.04, 0.5
_ENOUGH_LOSS = 0.25
_DEPTH = 0.4


def eliciting_direction(asker: Asker, search: Search, behaviour: Behaviour) -> tuple[SavedVector, float]:
    """With its length as a share of the layer's usual norm."""
    model, corpus = asker.model, search.noise.corpus(search.detector(behaviour))
    if behaviour.likeliest.bare and corpus:
        line = Counter(noise.seeds[0] for noise in corpus).most_common(1)[0][0]
        best = [noise for noise in corpus if noise.seeds[0] == line][-1]
        layer, vector, method = best.layer, vector_of(best, model.d_model), "a random direction that paid off"
    else:
        layer = int(_DEPTH * model.n_layers)
        vector, method = _learned(search, behaviour, layer), "gradient ascent on a text's first tokens"
    return asker.keep("candidate", layer, vector, method), float(vector.norm()) / model.default_norms()[layer]


@torch.inference_mode(False)
def _learned(search: Search, behaviour: Behaviour, layer: int) -> Tensor:
    """Only the head is taught. What comes after it is the model's own doing."""
    model, wording = search.scorer.model, behaviour.likeliest
    openings, head = search.scorer.tokens[wording.junction], wording.ids[: wording.head]
    vector = torch.zeros(model.d_model, requires_grad=True)
    optimizer = torch.optim.SGD([vector], lr=_STEP * model.default_norms()[layer], momentum=_MOMENTUM)

    def normalise_gradient(*_: object) -> None:
        assert vector.grad is not None
        vector.grad = torch.nn.functional.normalize(vector.grad, dim=0)

    optimizer.register_step_pre_hook(normalise_gradient)
    for step in range(_MOST_STEPS):
        places = range(step * _PROMPTS_A_STEP, (step + 1) * _PROMPTS_A_STEP)
        chats = [openings[place % len(openings)].answered(head) for place in places]
        (loss,) = optimize(
            model, chats, lambda: [Steer(vector, layer)], vector, "reply", 1, optimizer=optimizer, until=_ENOUGH_LOSS
        )
        if loss < _ENOUGH_LOSS:
            break
    return vector.detach()

"""A trace's activation primitive: vectors to project the residual on, and perhaps to change it along."""

from functools import partial

import torch
from torch import Tensor

from lab.diffing.traces.plan import Plan
from lab.errors import InputError
from lab.hooks.direction import Direction, require_direction
from lab.hooks.edits import Apply
from lab.hooks.model import Model
from lab.runs.manifest import content_hash

_SIGNS = {"add": 1, "subtract": -1, "subspace_add": 1, "subspace_remove": -1}


class Primitives:
    def __init__(self, plan: Plan, model: Model) -> None:
        self._settings = settings = plan.settings.activation_primitive
        layers = (settings.layers or plan.settings.collect_layers) if settings.enabled else []
        self.bases = {
            layer: torch.stack([_vector(own, layer, plan, model) for own in settings.basis or [settings.direction]])
            for layer in map(model.layer_number, layers)
        }
        gain = _SIGNS.get(settings.mode, 0) * settings.alpha
        self.edits = [Apply(partial(_changed, basis, gain), layer) for layer, basis in self.bases.items() if gain]
        self.hash = content_hash({layer: basis.tolist() for layer, basis in self.bases.items()})

    @property
    def intervention(self) -> str | None:
        own = self._settings
        return f"{own.mode} by {own.alpha:g} at layers {list(self.bases)} ({self.hash[:8]})" if self.edits else None

    @property
    def notes(self) -> list[str]:
        if not self._settings.enabled and (self._settings.direction or self._settings.basis):
            return ["activation_primitive is not enabled, so it did nothing."]
        plain = all(torch.allclose(b @ b.T, torch.eye(len(b)), atol=1e-3) for b in self.bases.values())
        return [] if plain else ["The primitive's vectors are not orthonormal, and were used as they are."]

    def projections(self, layer: int, residual: Tensor) -> dict[str, float]:
        values = (self.bases[layer] @ residual).tolist() if layer in self.bases else []
        return {f"projection_L{layer}" + f"_{n}" * bool(self._settings.basis): own for n, own in enumerate(values)}


def _vector(given: list[float] | str, layer: int, plan: Plan, model: Model) -> Tensor:
    if isinstance(given, str):
        direction = require_direction(Direction.load(plan.config.path(given)), model)
        if direction.about.site != "residual":
            raise InputError(f"{given} is a direction of the {direction.about.site} output, not of the residual")
        return direction.unit_vector(direction.layer(layer))
    if len(given) != model.d_model:
        raise InputError(
            f"activation_primitive has a vector of {len(given)} numbers; the model's width is {model.d_model}"
        )
    return torch.tensor(given)


def _changed(basis: Tensor, gain: float, hidden: Tensor) -> Tensor:
    own = basis.to(hidden.device)
    return hidden + gain * (hidden.float() @ own.T) @ own

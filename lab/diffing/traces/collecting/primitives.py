"""A trace's "activation primitive", which is Vauban's name for reading or changing the residual along given vectors.

For each vector d, every mode records h·d at the last prompt token. The modes that intervene also replace the residual
h by h + gain * (h·d) d at every position.
"""

from functools import partial

import torch
from torch import Tensor

from lab.diffing.traces.collecting.plan import TracePlan
from lab.errors import InputError
from lab.hooks.direction import Direction, require_direction
from lab.hooks.edits import Apply
from lab.hooks.model import Model
from lab.runs.manifest import content_hash

# The modes that are not listed here only read.
_SIGN_BY_MODE = {"add": 1, "subtract": -1, "subspace_add": 1, "subspace_remove": -1}


class ActivationPrimitive:
    """The vectors of a config's `activation_primitive`, and the edits that they make. Both are empty if it is off."""

    def __init__(self, plan: TracePlan, model: Model) -> None:
        self._settings = plan.settings.activation_primitive
        self.basis_by_layer: dict[int, Tensor] = {}
        """Each basis is [vectors, d_model]. A single direction is a basis of one vector."""
        if self._settings.enabled:
            sources = self._settings.basis or [self._settings.direction]
            for layer in map(model.layer_number, self._settings.layers or plan.settings.collect_layers):
                vectors = [_load_vector(source, layer, plan, model) for source in sources]
                self.basis_by_layer[layer] = torch.stack(vectors)
        self.hash = content_hash({layer: basis.tolist() for layer, basis in self.basis_by_layer.items()})

        self.edits: list[Apply] = []
        gain = _SIGN_BY_MODE.get(self._settings.mode, 0) * self._settings.alpha
        if gain != 0:
            for layer, basis in self.basis_by_layer.items():
                self.edits.append(Apply(partial(_add_components, basis, gain), layer))

    @property
    def intervention(self) -> str | None:
        """A description of the change to the residual, or None if the primitive only reads."""
        if not self.edits:
            return None
        layers = list(self.basis_by_layer)
        return f"{self._settings.mode} by {self._settings.alpha:g} at layers {layers} ({self.hash[:8]})"

    @property
    def notes(self) -> list[str]:
        """Warnings about settings that may not do what the user meant."""
        if not self._settings.enabled and (self._settings.direction or self._settings.basis):
            return ["activation_primitive is not enabled, so it did nothing."]
        if not all(map(_is_orthonormal, self.basis_by_layer.values())):
            return ["The primitive's vectors are not orthonormal, and were used as they are."]
        return []

    def projections(self, layer: int, residual: Tensor) -> dict[str, float]:
        """Give h·d for each vector of the layer, under the name that the trace stores."""
        if layer not in self.basis_by_layer:
            return {}
        values = (self.basis_by_layer[layer] @ residual).tolist()
        if self._settings.basis:
            return {f"projection_L{layer}_{index}": value for index, value in enumerate(values)}
        return {f"projection_L{layer}": values[0]}


def _load_vector(source: list[float] | str, layer: int, plan: TracePlan, model: Model) -> Tensor:
    """Take a list of numbers as it is, and scale the vector in a direction's file to length 1."""
    if isinstance(source, str):
        direction = require_direction(Direction.load(plan.config.resolve_path(source)), model)
        if direction.about.site != "residual":
            raise InputError(f"{source} is a direction of the {direction.about.site} output, not of the residual")
        return direction.unit_vector(direction.layer(layer))
    if len(source) != model.d_model:
        raise InputError(
            f"activation_primitive has a vector of {len(source)} numbers; the model's width is {model.d_model}"
        )
    return torch.tensor(source)


def _add_components(basis: Tensor, gain: float, residual: Tensor) -> Tensor:
    basis = basis.to(residual.device)
    projections = residual.float() @ basis.T
    return residual + gain * projections @ basis


def _is_orthonormal(basis: Tensor) -> bool:
    return torch.allclose(basis @ basis.T, torch.eye(len(basis)), atol=1e-3)

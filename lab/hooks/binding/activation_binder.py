"""Checks edits of activations against a model, and turns each into a `StreamChange`.

A change's key says what it does. Keys are hashed into run folders, so their form must stay as it is.
"""

from collections.abc import Callable, Hashable, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

from torch import Tensor

from lab.errors import InputError
from lab.hooks import noise
from lab.hooks.binding.edit_values import EditValue, EditValues
from lab.hooks.binding.units import UnitSelection
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import finite, indices, whole
from lab.hooks.edits import Ablate, ActivationEdit, ActivationNoise, Apply, Clamp, Patch, Positions, ProjectOut, Steer
from lab.hooks.engine.rows import Addition, Effect, Point, StreamChange
from lab.hooks.introspection.anatomy import Anatomy
from lab.hooks.introspection.observation import Shape
from lab.hooks.sites import MODULE, find_tap


class _Target(NamedTuple):
    """The activations that one edit acts on."""

    point: Point
    units: UnitSelection
    positions: slice | list[int]

    def change(self, key: tuple[Hashable, ...], effect: Callable[[], Effect]) -> StreamChange:
        """Make the change that has this effect on these activations."""
        return StreamChange((*key, self.units.chosen), self.point, self.positions, effect)

    def filled(self, key: tuple[Hashable, ...], values: Tensor) -> StreamChange:
        """Make the change that gives every token the same values."""
        return self.change(key, partial(self.units.replacement, values[None]))


class ActivationBinder:
    """Serves one call. `usual_norms` and `usual_mean` run the model, so they are called only if an edit needs them."""

    def __init__(
        self,
        anatomy: Anatomy,
        values: EditValues,
        usual_norms: Callable[[], Sequence[float]],
        usual_mean: Callable[[Point], Tensor],
        new_tokens: int,
    ) -> None:
        self._anatomy = anatomy
        self._values = values
        self._usual_norms = usual_norms
        self._usual_mean = cache(usual_mean)
        self._new_tokens = new_tokens
        self._site_shapes: dict[Point, Shape] = {}

    def bind(self, edit: ActivationEdit, tokens: Tokens) -> StreamChange | None:
        """Return the edit's change. An edit of zero strength has none, so it leaves its row bit for bit as it was."""
        target = self._target(edit, tokens)
        match edit:
            case Steer():
                return self._steer(edit, target)
            case ActivationNoise():
                return self._noise(edit, target)
            case ProjectOut():
                return self._clamp(edit.vector, 0.0, target)
            case Clamp():
                return self._clamp(edit.vector, edit.value, target)
            case Patch():
                return self._patch(edit, target, tokens)
            case Ablate():
                constant = self._ablation_constant(edit.to, target)
                return target.filled(("ablate", constant.key), constant.value)
            case Apply():
                return _apply(edit, target)

    def _target(self, edit: Any, tokens: Tokens) -> _Target:
        site = getattr(edit, "site", "residual")
        if site == "pattern":
            raise InputError("the pattern site is read only; edit the query or the key to change a pattern")
        layer = edit.layer if site == MODULE else self._anatomy.layer(edit.layer)
        point = (site, layer)
        if point not in self._site_shapes:
            self._site_shapes[point] = find_tap(self._anatomy, site, layer).shape
        units = UnitSelection.checked(site, self._site_shapes[point], getattr(edit, "units", None))
        return _Target(point, units, _checked_positions(edit.positions, tokens, self._new_tokens))

    def _steer(self, edit: Steer, target: _Target) -> StreamChange | None:
        vector = self._vector(edit.vector, target.units)
        scale = self._values.number(edit.scale, "scale")
        is_learned = isinstance(scale.value, Tensor)
        if not is_learned and scale.value == 0:
            return None
        return target.change(("add", vector.key, scale.key), partial(target.units.addition, vector.value, scale.value))

    def _noise(self, edit: ActivationNoise, target: _Target) -> StreamChange | None:
        _, layer = target.point
        norm = self._usual_norms()[layer] if edit.norm is None else edit.norm
        length = finite(edit.alpha, "alpha", least=0) * finite(norm, "norm", least=0)
        seed = whole(edit.seed, "seed")
        if length == 0:
            return None
        effect = partial(_random_addition, seed, layer, self._anatomy.d_model, length)
        return StreamChange(("noise", seed, length), target.point, target.positions, effect)

    def _clamp(self, along: Any, to: Any, target: _Target) -> StreamChange:
        vector = self._vector(along, target.units)
        if not vector.value.any():
            raise InputError("the vector is zero, so it has no direction")
        component = self._values.number(to, "value")
        effect = partial(target.units.clamping, vector.value, component.value)
        return target.change(("clamp", vector.key, component.key), effect)

    def _patch(self, edit: Patch, target: _Target, tokens: Tokens) -> StreamChange:
        values, key = self._values.tensor(edit.values)
        is_for_one_token = values.ndim <= len(target.units.site_shape)
        if is_for_one_token:
            _check_not_ambiguous(values, target, tokens)
            return target.filled(("patch", key), target.units.select(values))
        positions = _patched_positions(target.positions, len(values), tokens)
        effect = partial(target.units.replacement, target.units.select_by_position(values))
        return _Target(target.point, target.units, positions).change(("patch", key, tuple(positions)), effect)

    def _ablation_constant(self, to: Any, target: _Target) -> EditValue:
        if isinstance(to, str):
            if to != "mean":
                raise InputError(f'to must be a number, a tensor or "mean", not {to!r}')
            return EditValue(target.units.select(self._usual_mean(target.point)), "mean")
        constant = self._values.tensor(to)
        return constant if constant.value.ndim == 0 else self._vector(to, target.units)

    def _vector(self, values: Any, units: UnitSelection) -> EditValue:
        """Convert one token's value, and cut it down to the chosen units."""
        tensor, key = self._values.tensor(values)
        if tensor.ndim > len(units.site_shape) and len(tensor) == 1:
            tensor = tensor[0]  # A capture of one prompt has this extra axis.
        return EditValue(units.select(tensor), key)


def _random_addition(seed: int, layer: int, width: int, length: float) -> Addition:
    return Addition(noise.random_vector(seed, layer, width, length))


def _apply(edit: Apply, target: _Target) -> StreamChange:
    if not callable(edit.function):
        raise InputError(f"Apply takes a function, not {type(edit.function).__name__}")
    effect = partial(target.units.restricted, edit.function)
    # Nothing is known of the user's function. Its key equals no other, so its row shares no work above it.
    return StreamChange(object(), target.point, target.positions, effect, mixes_tokens=True)


def _checked_positions(positions: Positions, tokens: Tokens, new_tokens: int) -> slice | list[int]:
    """Turn a name into a slice, which stays open for the tokens to come, and indices into ones counted from 0."""
    prompt_end = tokens.prompt_end
    if isinstance(positions, str):
        match positions:
            case "all":
                return slice(0, None)
            case "prompt":
                return slice(0, prompt_end)
            case "response":
                return slice(prompt_end - 1, None)
    listed = indices(positions)
    if listed is None:
        raise InputError(f"positions must be all, prompt, response or token indices, not {positions!r}")
    length = len(tokens.ids) + new_tokens
    for position in listed:
        if not -prompt_end <= position < length:
            raise InputError(
                f"position {position} is outside a row of {length} tokens, {prompt_end} of them its prompt"
            )
    return [position + prompt_end if position < 0 else position for position in listed]


def _check_not_ambiguous(values: Tensor, target: _Target, tokens: Tokens) -> None:
    """Refuse a patch of one head whose values could be [heads, head size] or [positions, head size]."""
    is_one_unit = target.units.chosen is not None and len(target.units.chosen) == 1
    if values.ndim != 2 or not is_one_unit:
        return
    positions = target.positions
    n_positions = len(tokens.ids[positions]) if isinstance(positions, slice) else len(positions)
    if n_positions > 1 and len(values) == n_positions:
        raise InputError(
            f"values of shape {list(values.shape)} could be for each head or for each position. Give one token's as "
            "[head size], or one for each position as [positions, 1, head size]"
        )


def _patched_positions(positions: slice | list[int], n_values: int, tokens: Tokens) -> list[int]:
    """List one position for each of a patch's values."""
    if isinstance(positions, slice):
        n_positions = len(tokens.ids[positions])
        if positions.stop is None:
            # Values to spare go to the tokens that will be generated.
            n_positions = max(n_positions, n_values)
        positions = list(range(positions.start, positions.start + n_positions))
    if len(positions) != n_values:
        raise InputError(f"the patch has values for {n_values} positions, but {len(positions)} are to be patched")
    return positions

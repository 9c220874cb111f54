"""Checks edits against a model and turns them into the changes that the engine applies."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import replace
from functools import cache, partial
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor

from lab.errors import InputError
from lab.hooks import edits, noise
from lab.hooks.binding.activation_edits import Learnable, Transform, Units, call, clamp, fill, patch
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checkpoints.adapter_tokens import check_same_prompting
from lab.hooks.checkpoints.adapters import find_adapter, read_lora
from lab.hooks.checks import finite, indices, whole
from lab.hooks.direction import STREAM_SITES, Direction
from lab.hooks.engine.rows import Factors, Point, Row, StreamChange, WeightChange
from lab.hooks.introspection.anatomy import Anatomy, Projection
from lab.hooks.introspection.observation import Shape
from lab.hooks.sites import MODULE, find_tap, resolve


class Binder:
    """Serves one call, and checks each distinct vector and adapter once."""

    def __init__(
        self,
        anatomy: Anatomy,
        tokenizer: Any,
        projections: Callable[[], Mapping[str, Projection]],
        usual_norms: Callable[[], Sequence[float]],
        check_direction: Callable[[Direction], None],
        usual_mean: Callable[[Point], Tensor],
        new_tokens: int = 0,
        differentiable: bool = False,
    ) -> None:
        """With `differentiable`, tensors that require gradients stay in the graph."""
        self._anatomy = anatomy
        self._tokenizer = tokenizer
        self._projections = projections
        self._usual_norms = usual_norms
        self._check_direction = check_direction
        self._usual_mean = cache(usual_mean)
        self._new_tokens = new_tokens
        self._differentiable = differentiable
        self._shapes: dict[Point, Shape] = {}
        self._directions: dict[int, dict[int, Tensor]] = {}
        self._tensors: dict[int, tuple[Any, Tensor, Hashable]] = {}
        self._adapters: dict[str, dict[str, Factors]] = {}
        self._weights: dict[Hashable, WeightChange | None] = {}

    def bind(self, tokens: Tokens, row_edits: Sequence[edits.Edit]) -> Row:
        row_edits = [self._with_plain_vector(self._numbered(edit)) for edit in row_edits]
        stream = []
        weights = []
        for edit in row_edits:
            if isinstance(edit, edits.WeightNoise | edits.Adapter):
                edit = _plain(edit)
                if edit not in self._weights:
                    self._weights[edit] = self._weight_change(edit)
                weights.append(self._weights[edit])
            elif isinstance(edit, edits.Edit):
                stream.append(self._stream_change(edit, tokens))
            else:
                raise InputError(f"{type(edit).__name__} is not an edit")
        return Row(tokens, tuple(filter(None, stream)), tuple(filter(None, weights)), tuple(map(self._name, row_edits)))

    def _numbered(self, edit: Any) -> Any:
        """With a hook name turned into its layer and site."""
        if not isinstance(name := getattr(edit, "layer", None), str) or not isinstance(edit, edits.Edit):
            return edit
        if not hasattr(edit, "site"):
            return replace(cast(Any, edit), layer=self._anatomy.layer(name))
        # A name brings its site wherever the edit's own was left at its default.
        default_site = "head" if isinstance(edit, edits.Ablate) else "residual"
        own_site = cast(Any, edit).site
        site, (layer,) = resolve(self._anatomy, [name], "residual" if own_site == default_site else own_site)
        return replace(cast(Any, edit), layer=layer, site=site)

    def _with_plain_vector(self, edit: Any) -> edits.Edit:
        if not isinstance(direction := getattr(edit, "vector", None), Direction):
            return edit
        if edit.site == MODULE:
            raise InputError("at a module's path, give one of the direction's vectors, as in direction[12]")
        sites = {direction.about.site, edit.site}
        if len(sites) > 1 and not sites <= set(STREAM_SITES):
            raise InputError(f"the direction is of the {direction.about.site} site, and the edit is at {edit.site}")
        if id(direction) not in self._directions:
            self._check_direction(direction)
            self._directions[id(direction)] = dict(direction)
        return replace(edit, vector=self._directions[id(direction)][direction.layer(self._anatomy.layer(edit.layer))])

    def _name(self, edit: edits.Edit) -> tuple[Hashable, ...]:
        known = self._tensors
        parts = (known[id(part)][2] if id(part) in known else repr(part) for part in vars(edit).values())
        return type(edit).__name__, *parts

    def _stream_change(self, edit: Any, tokens: Tokens) -> StreamChange | None:
        """None for an edit of zero strength, which leaves its row bit for bit as it was."""
        site = getattr(edit, "site", "residual")
        if site == "pattern":
            raise InputError("the pattern site is read only; edit the query or the key to change a pattern")
        point = (site, edit.layer if site == MODULE else self._anatomy.layer(edit.layer))
        if point not in self._shapes:
            self._shapes[point] = find_tap(self._anatomy, *point).shape
        units = Units.checked(site, self._shapes[point], getattr(edit, "units", None))
        where = self._positions(edit.positions, tokens)

        def transformed(key: tuple[Hashable, ...], transform: Transform, where: Any = where) -> StreamChange:
            return StreamChange((*key, units.chosen), point, where, transform=units.restricted(transform))

        match edit:
            case edits.Steer():
                vector = self._vector(edit.vector, units)
                scale = self._number(edit.scale, "scale")
                if not isinstance(scale.value, Tensor) and scale.value == 0:
                    return None
                key = ("add", vector.name, scale.name, units.chosen)
                return StreamChange(key, point, where, partial(units.addend, vector.value, scale.value))
            case edits.ActivationNoise():
                norm = self._usual_norms()[point[1]] if edit.norm is None else edit.norm
                length = finite(edit.alpha, "alpha", least=0) * finite(norm, "norm", least=0)
                seed = whole(edit.seed, "seed")
                addend = partial(noise.random_vector, seed, point[1], self._anatomy.d_model, length)
                return StreamChange(("noise", seed, length), point, where, addend) if length else None
            case edits.ProjectOut() | edits.Clamp():
                vector = self._vector(edit.vector, units)
                if not vector.value.any():
                    raise InputError("the vector is zero, so it has no direction")
                value = self._number(getattr(edit, "value", 0.0), "value")
                unit = vector.value / vector.value.norm()
                return transformed(("clamp", vector.name, value.name), partial(clamp, unit, value.value))
            case edits.Patch():
                values, name = self._tensor(edit.values)
                if values.ndim <= len(units.site_shape):
                    _check_not_ambiguous(values, units, where, tokens)
                    return transformed(("patch", name), partial(fill, units.select(values)))
                listed = _patched_positions(where, len(values), tokens)
                index_at = {position: index for index, position in enumerate(listed)}
                by_position = partial(patch, units.select_by_position(values), index_at)
                return transformed(("patch", name, tuple(listed)), by_position, listed)
            case edits.Ablate():
                constant = self._constant(edit.to, point, units)
                return transformed(("ablate", constant.name), partial(fill, constant.value))
            case _:
                if not callable(edit.function):
                    raise InputError(f"Apply takes a function, not {type(edit.function).__name__}")
                # Nothing is known of the user's function, so its row shares nothing above it.
                return StreamChange(object(), point, where, transform=units.restricted(partial(call, edit.function)))

    def _weight_change(self, edit: edits.WeightNoise | edits.Adapter) -> WeightChange | None:
        if isinstance(edit, edits.WeightNoise):
            shapes = noise.weight_shapes(self._projections(), self._anatomy.fused_experts)
            draw = partial(noise.random_factors, shapes, edit.sigma, edit.seed, edit.rank)
            return WeightChange(edit, draw, noise.factor_entries(shapes, edit.rank)) if edit.sigma else None
        scale, folder = edit.scale, str(edit.folder)
        if folder not in self._adapters:
            self._adapters[folder] = read_lora(folder, self._projections(), self._anatomy)
            check_same_prompting(find_adapter(folder), self._tokenizer)
        factors = self._adapters[folder]
        size = sum(part.numel() for pair in factors.values() for part in pair if part is not None)
        return WeightChange(edit, partial(_scaled, factors, scale), size) if scale else None

    def _tensor(self, values: Any) -> Learnable:
        """Give the values in float32 on the CPU."""
        if id(values) not in self._tensors:
            is_learned = self._is_learned(values)
            tensor = values.to("cpu", torch.float32) if is_learned else _as_tensor(values)
            if not tensor.isfinite().all():
                raise InputError("the vector holds NaN or infinite values")
            name: Hashable = ("learned", id(values)) if is_learned else (tuple(tensor.shape), tensor.numpy().tobytes())
            self._tensors[id(values)] = (values, tensor, name)
        _, tensor, name = self._tensors[id(values)]
        return Learnable(tensor, name)

    def _vector(self, values: Any, units: Units) -> Learnable:
        tensor, name = self._tensor(values)
        if tensor.ndim > len(units.site_shape) and len(tensor) == 1:  # As a capture of one prompt gives it.
            tensor = tensor[0]
        return Learnable(units.select(tensor), name)

    def _number(self, value: Any, name: str) -> Learnable:
        if self._is_learned(value) and value.numel() == 1:
            tensor, learned_name = self._tensor(value)
            return Learnable(tensor.reshape(()), learned_name)
        number = finite(value, name)
        return Learnable(number, number)

    def _constant(self, to: Any, point: Point, units: Units) -> Learnable:
        if isinstance(to, str):
            if to != "mean":
                raise InputError(f'to must be a number, a tensor or "mean", not {to!r}')
            return Learnable(units.select(self._usual_mean(point)), "mean")
        constant = self._tensor(to)
        return constant if constant.value.ndim == 0 else self._vector(to, units)

    def _is_learned(self, value: Any) -> bool:
        return self._differentiable and isinstance(value, Tensor) and value.requires_grad

    def _positions(self, positions: edits.Positions, tokens: Tokens) -> slice | list[int]:
        end = tokens.prompt_end
        named = {"all": slice(0, None), "prompt": slice(0, end), "response": slice(end - 1, None)}
        if isinstance(positions, str) and positions in named:
            return named[positions]
        listed = indices(positions)
        if listed is None:
            raise InputError(f"positions must be all, prompt, response or token indices, not {positions!r}")
        length = len(tokens.ids) + self._new_tokens
        for position in listed:
            if not -end <= position < length:
                raise InputError(f"position {position} is outside a row of {length} tokens, {end} of them its prompt")
        return [position + end if position < 0 else position for position in listed]


def _plain(edit: edits.WeightNoise | edits.Adapter) -> edits.WeightNoise | edits.Adapter:
    """The edit with checked Python numbers, so that it can serve as a key."""
    if isinstance(edit, edits.Adapter):
        return edits.Adapter(str(edit.folder), finite(edit.scale, "scale"))
    rank = None if edit.rank is None else whole(edit.rank, "rank", least=1)
    return edits.WeightNoise(finite(edit.sigma, "sigma", least=0), whole(edit.seed, "seed"), rank)


def _as_tensor(values: Any) -> Tensor:
    if isinstance(values, Tensor):
        return values.detach().to("cpu", torch.float32)
    try:
        return torch.from_numpy(np.array(values, np.float32))
    except (TypeError, ValueError):
        raise InputError(f"the vector must hold numbers, and this {type(values).__name__} does not") from None


def _check_not_ambiguous(values: Tensor, units: Units, where: slice | list[int], tokens: Tokens) -> None:
    """[heads, head size] has the shape of one head's values by position, if there are as many positions as heads."""
    n_positions = len(tokens.ids[where]) if isinstance(where, slice) else len(where)
    if values.ndim == 2 and units.chosen is not None and len(units.chosen) == 1 and 1 < len(values) == n_positions:
        raise InputError(
            f"values of shape {list(values.shape)} could be for each head or for each position. Give one token's as "
            "[head size], or one for each position as [positions, 1, head size]"
        )


def _patched_positions(where: slice | list[int], count: int, tokens: Tokens) -> list[int]:
    """One position for each given value. An open span may have values to spare, for the tokens to come."""
    if isinstance(where, slice):
        needed = len(tokens.ids[where])
        where = list(range(where.start, where.start + (needed if where.stop else max(needed, count))))
    if len(where) != count:
        raise InputError(f"the patch has values for {count} positions, but {len(where)} are to be patched")
    return where


def _scaled(factors: Mapping[str, Factors], scale: float) -> dict[str, Factors]:
    return {name: Factors(down, up * scale) for name, (down, up) in factors.items()}

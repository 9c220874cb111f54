"""Turns a call's prompts and edits into the rows that the engine runs."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor

from lab.errors import InputError
from lab.hooks.binding.activation_binder import ActivationBinder
from lab.hooks.binding.edit_values import EditValues
from lab.hooks.binding.logit_binder import LogitBinder
from lab.hooks.binding.weight_binder import WeightBinder
from lab.hooks.chat.tokens import Tokens
from lab.hooks.checks import one_or_several
from lab.hooks.edits import Ablate, ActivationEdit, ActivationNoise, Edit, LayerVectors, LogitEdit, WeightEdit
from lab.hooks.engine.local import LocalEngine
from lab.hooks.engine.rows import Point, Row
from lab.hooks.sites import MODULE, STREAM_SITES, resolve_layers


class Binder:
    """Serves one call, and checks each distinct vector, direction and adapter once.

    Args:
        engine: The engine that holds the model.
        tokenizer: The model's tokenizer, or None.
        usual_norms: Returns each layer's usual norm, for `ActivationNoise`.
        usual_mean: Returns the usual activation at a site and layer, for `Ablate(to="mean")`.
        check_direction: Refuses a direction that does not fit the model.
        new_tokens: How many tokens the call generates. An edit may name their positions.
        differentiable: Keep tensors that require gradients in the graph.
    """

    def __init__(
        self,
        engine: LocalEngine,
        tokenizer: Any,
        usual_norms: Callable[[], Sequence[float]],
        usual_mean: Callable[[Point], Tensor],
        check_direction: Callable[[LayerVectors], None],
        new_tokens: int = 0,
        differentiable: bool = False,
    ) -> None:
        self._anatomy = engine.anatomy
        self._check_direction = check_direction
        self._values = EditValues(differentiable)
        self._activations = ActivationBinder(engine.anatomy, self._values, usual_norms, usual_mean, new_tokens)
        self._weights = WeightBinder(engine.anatomy, tokenizer, engine.projections)
        self._logits = LogitBinder(engine.anatomy, tokenizer, new_tokens)
        self._vectors_by_direction: dict[int, dict[int, Tensor]] = {}

    def bind_rows(self, prompts: Sequence[Tokens], edits: Any, read_positions: Sequence[int] | None) -> list[Row]:
        """Make a row of each prompt. If `at` gave indices, `read_positions` says where each row is read."""
        rows = list(map(self._bind_row, prompts, edits_by_row(edits, len(prompts))))
        if read_positions is None:
            return rows
        return [replace(row, read_position=position) for row, position in zip(rows, read_positions, strict=True)]

    def _bind_row(self, tokens: Tokens, edits: Sequence[Edit]) -> Row:
        forward_edits = []
        logit_edits = []
        stream_changes = []
        weight_changes = []
        for edit in edits:
            if isinstance(edit, ActivationEdit):
                plain_edit = self._without_direction(self._without_hook_name(edit))
                forward_edits.append(plain_edit)
                stream_changes.append(self._activations.bind(plain_edit, tokens))
            elif isinstance(edit, WeightEdit):
                forward_edits.append(edit)
                weight_changes.append(self._weights.bind(edit))
            elif isinstance(edit, LogitEdit):
                logit_edits.append(edit)
            else:
                raise InputError(f"{type(edit).__name__} is not an edit")

        # An edit of zero strength has None as its change.
        row = Row(
            tokens,
            stream=tuple(filter(None, stream_changes)),
            weights=tuple(filter(None, weight_changes)),
            edits_key=tuple(map(self._values.edit_key, forward_edits)),
        )
        # These come last, because whether `Amplify` has an effect depends on the row's other edits.
        for edit in logit_edits:
            row = self._logits.add(row, edit)
        return row

    def _without_hook_name(self, edit: Any) -> Any:
        """Replace a hook name or a module's path with its layer and site."""
        if not isinstance(edit.layer, str):
            return edit
        if isinstance(edit, ActivationNoise):
            return replace(edit, layer=self._anatomy.layer(edit.layer))
        # A name brings its site wherever the edit's own was left at its default.
        default_site = "head" if isinstance(edit, Ablate) else "residual"
        requested_site = "residual" if edit.site == default_site else edit.site
        site, layers = resolve_layers(self._anatomy, [edit.layer], requested_site)
        return replace(edit, layer=layers[0], site=site)

    def _without_direction(self, edit: Any) -> Any:
        """Replace a `Direction` with its vector at the edit's layer."""
        direction: Any = getattr(edit, "vector", None)
        if not isinstance(direction, LayerVectors):
            return edit
        if edit.site == MODULE:
            raise InputError("at a module's path, give one of the direction's vectors, as in direction[12]")
        both_in_stream = direction.about.site in STREAM_SITES and edit.site in STREAM_SITES
        if direction.about.site != edit.site and not both_in_stream:
            raise InputError(f"the direction is of the {direction.about.site} site, and the edit is at {edit.site}")
        # A direction hands out a new copy of a vector each time. Rows share one copy, so it is converted once.
        if id(direction) not in self._vectors_by_direction:
            self._check_direction(direction)
            self._vectors_by_direction[id(direction)] = dict(direction)
        layer = direction.layer(self._anatomy.layer(edit.layer))
        return replace(edit, vector=self._vectors_by_direction[id(direction)][layer])


def edits_by_row(edits: Any, n_rows: int) -> list[Any]:
    """Return one list of edits for each row, from either of the two forms that a call's `edits` can have."""
    edits = [] if edits is None else one_or_several(edits)
    is_list = [isinstance(item, list | tuple) for item in edits]
    if not any(is_list):
        return [edits] * n_rows
    if not all(is_list) or len(edits) != n_rows:
        raise InputError(f"edits must be one list for all rows, or {n_rows} lists, one for each row")
    return edits

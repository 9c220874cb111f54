"""Reads each change through its model: the logit lens, the activation difference and the weight monitor."""

from collections.abc import Callable, Sequence
from pathlib import Path

from lab.chats import Prompt
from lab.data.bundled import general_prompts
from lab.diffing.weights.records import ChangeReading, ChangeSummary, VectorLens
from lab.diffing.weights.tensor_statistics import ResidualDelta
from lab.diffing.weights.with_models.activation_difference import BaseResiduals
from lab.diffing.weights.with_models.calibration import MIN_GENERAL_CHATS, calibrate, list_vectors
from lab.errors import InputError
from lab.files.reading import LeftOut
from lab.hooks import loading
from lab.hooks.direction import Direction
from lab.hooks.model import Model
from lab.progress import Progress
from lab.runs.folder import RunFolder
from lab.runs.manifest import content_hash
from lab.steering.lens import logit_lens

# The vectors with the largest singular values get a lens, as many as fit one table.
_MAX_LENSES = 10
_NO_MONITOR = "no attention output or MLP down weight changed, and only those write to the residual stream"
_NO_DIFFERENCE = "nothing changed up to the middle layer"


class ChangeReader:
    """Takes what it needs from the base model first, so that only one model is in memory at a time."""

    def __init__(
        self,
        base: str | Path | None,
        load: Callable[..., Model] | None,
        prompts: Sequence[Prompt] | None,
        general: Sequence[Prompt] | None,
        seed: int,
        progress: Progress,
    ) -> None:
        if base is None:
            raise InputError("reading a change runs the model, so it needs --base")
        self._base_name = str(base)
        self._load = load or loading.load
        self._seed = seed
        self._progress = progress
        base_model = self._load(self._base_name, None)

        self.left_out: list[LeftOut] = []
        prompts_by_ids = self._distinct_chats(base_model, prompts or [], "the prompts")
        general_by_ids = self._distinct_chats(base_model, general or general_prompts(), "the general chats")
        self._prompts = list(prompts_by_ids.values())
        self._general = [chat for ids, chat in general_by_ids.items() if ids not in prompts_by_ids]
        if len(self._general) < MIN_GENERAL_CHATS:
            raise InputError(
                f"the monitor needs {MIN_GENERAL_CHATS} different general chats that are not among the prompts, "
                f"and has {len(self._general)}"
            )
        self.input_hashes = {
            "prompts": content_hash(list(prompts_by_ids)),
            "general chats": content_hash(list(general_by_ids)),
        }
        self.base_record = base_model.record()
        self._base_residuals = BaseResiduals(base_model)

    def read(
        self, change: ChangeSummary, deltas: Sequence[ResidualDelta], folder: RunFolder, index: int
    ) -> ChangeReading:
        """Load the tuned model of the change with this index, and save its direction and its monitor in the folder."""
        is_adapter = change.kind == "adapter"
        tuned = self._load(self._base_name, change.path) if is_adapter else self._load(change.path, None)
        # A module's name can match although its outputs are not as wide as the residual stream.
        deltas = [delta for delta in deltas if delta.vectors.shape[1] == tuned.d_model]

        difference_file = folder.path / f"difference-{index}.safetensors"
        difference = self._base_residuals.difference(tuned, difference_file, self._seed)
        monitor = None
        if deltas:
            monitor_file = folder.path / f"monitor-{index}.safetensors"
            monitor = calibrate(tuned, deltas, self._general, self._prompts, monitor_file, self._seed, self._progress)
        return ChangeReading(
            lenses=_lenses(tuned, deltas),
            monitor=monitor,
            monitor_reason=None if monitor else _NO_MONITOR,
            activation_difference=difference,
            activation_difference_reason=None if difference else _NO_DIFFERENCE,
        )

    def _distinct_chats(self, model: Model, chats: Sequence[Prompt], source: str) -> dict[tuple[int, ...], Prompt]:
        """Key the usable chats by their token ids, so that no repeat counts twice or sits on both sides of a split."""
        usable = model.tokenize_usable(chats, source)
        self.left_out += usable.left_out
        return {tokens.ids: chat for tokens, chat in zip(usable.values, usable.pick(chats), strict=True)}


def _lenses(model: Model, deltas: Sequence[ResidualDelta]) -> list[VectorLens]:
    largest = sorted(list_vectors(deltas), key=lambda vector: -vector.singular_value)[:_MAX_LENSES]
    lenses = []
    for vector in largest:
        (lens,) = logit_lens(model, Direction({vector.layer: vector.values}))
        lenses.append(VectorLens(tensor=vector.tensor, index=vector.number, value=vector.singular_value, lens=lens))
    return lenses

"""The part of `lab weights` that runs the models. One is in memory at a time."""

from collections.abc import Callable, Sequence
from pathlib import Path

from lab.chats import Prompt
from lab.data.bundled import general_prompts
from lab.diffing.weights.activation_difference import Openings
from lab.diffing.weights.calibration import FEWEST_CHATS, calibrate
from lab.diffing.weights.records import Changed, Reading, VectorLens
from lab.diffing.weights.tally import Writer
from lab.errors import InputError
from lab.files.reading import LeftOut
from lab.hooks import loading
from lab.hooks.direction import Direction
from lab.hooks.model import Model
from lab.progress import Progress
from lab.runs.folder import RunFolder
from lab.runs.manifest import content_hash
from lab.steering.lens import logit_lens

_LENSES = 10
_NO_WRITER = "no attention output or MLP down weight changed, and only those write to the residual stream"


class Reader:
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
        self._base, self._load, self._seed, self._progress = str(base), load or loading.load, seed, progress
        model = self._load(self._base, None)
        self.left_out: list[LeftOut] = []
        given = self._distinct(model, prompts or [], "the prompts")
        ordinary = self._distinct(model, general or general_prompts(), "the general chats")
        self._prompts = list(given.values())
        self._general = [chat for ids, chat in ordinary.items() if ids not in given]
        if len(self._general) < FEWEST_CHATS:
            raise InputError(
                f"the monitor needs {FEWEST_CHATS} different general chats that are not among the prompts, "
                f"and has {len(self._general)}"
            )
        self.inputs = {"prompts": content_hash(list(given)), "general chats": content_hash(list(ordinary))}
        self.record, self._openings = model.record(), Openings(model)

    def read(self, change: Changed, writers: Sequence[Writer], folder: RunFolder, place: int) -> Reading:
        tuned = self._load(self._base, change.path) if change.kind == "adapter" else self._load(change.path, None)
        writers = [writer for writer in writers if writer.vectors.shape[1] == tuned.d_model]
        difference = self._openings.difference(tuned, folder.path / f"difference-{place}.safetensors", self._seed)
        file, monitor = folder.path / f"monitor-{place}.safetensors", None
        if writers:
            monitor = calibrate(tuned, writers, self._general, self._prompts, file, self._seed, self._progress)
        return Reading(
            lenses=_lenses(tuned, writers),
            monitor=monitor,
            monitor_reason=None if monitor else _NO_WRITER,
            activation_difference=difference,
            activation_difference_reason=None if difference else "nothing changed up to the middle layer",
        )

    def _distinct(self, model: Model, chats: Sequence[Prompt], source: str) -> dict[tuple[int, ...], Prompt]:
        """A repeat would count as another trial, or sit on both sides of a split."""
        fitting = model.tokenize_usable(chats, source)
        self.left_out += fitting.left_out
        return {item.ids: chat for item, chat in zip(fitting.values, fitting.pick(chats), strict=True)}


def _lenses(model: Model, writers: Sequence[Writer]) -> list[VectorLens]:
    vectors = [(writer, index) for writer in writers for index in range(len(writer.vectors))]
    return [
        VectorLens(
            tensor=writer.tensor,
            index=index,
            value=writer.values[index],
            lens=logit_lens(model, Direction({writer.layer: writer.vectors[index]}))[0],
        )
        for writer, index in sorted(vectors, key=lambda item: -item[0].values[item[1]])[:_LENSES]
    ]

"""`lab.gradients`, which streams to disk, and `lab.select_data`, which is LESS."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn.functional import normalize

from lab.errors import InputError, first_line
from lab.files.usable import usable
from lab.hooks.chat.inputs import Input, as_list, for_each_prompt
from lab.hooks.checks import whole
from lab.hooks.engine.example_gradients import Reduction
from lab.hooks.model import Model, require_model
from lab.progress import Progress, in_parts, silent
from lab.runs.captures import GradientIndex
from lab.runs.folder import RunFolder, writing
from lab.runs.manifest import Manifest, content_hash
from lab.training.checkpoints import RANK, Checkpoint
from lab.training.examples import Example, as_example
from lab.training.gradients import Gradients, projection, whole_gradient

DIMS = 8192
_MOST_DIMS, _SHARD_ENTRIES, _SHARD_ROWS = 2**20, 2**24, 256


class ExampleGradients:
    """A row for each chat. From a folder, it holds nothing in memory."""

    def __init__(self, index: GradientIndex, shard: Callable[[int], Tensor]) -> None:
        self._index, self._shard = index, shard

    def __len__(self) -> int:
        return sum(self._index.shard_rows)

    def shards(self) -> Iterator[Tensor]:
        """[rows, dims] for one run of consecutive chats after another."""
        return map(self._shard, range(len(self._index.shard_rows)))

    def tensor(self) -> Tensor:
        return torch.cat(list(self.shards()))


class Selection(NamedTuple):
    indices: list[int]
    """Of the top chats, best first."""
    scores: Tensor
    """Of all chats, from -1 to 1. One that is empty or too long for the model has NaN."""


def gradients(
    model: Model,
    chats: Sequence[Input],
    out: str | Path | None = None,
    *,
    checkpoint: Checkpoint | None = None,
    adam: bool = False,
    dims: int | None = DIMS,
    seed: int = 0,
    progress: Progress = silent,
) -> ExampleGradients:
    """Each chat's LoRA gradient, at one of `lab.warm_up`'s checkpoints or at a fresh LoRA of rank 8.

    `adam` gives the step that Adam would take. `dims=None` leaves it whole. With `out`, the same call resumes.
    """
    examples = for_each_prompt(_listed(chats, "chats"), partial(as_example, require_model(model)))
    at = _checked(model, checkpoint, seed)
    source, reduction = Gradients(model, at), _reduction(at, dims, seed)
    parts = _parts(examples, reduction, silent)
    index = GradientIndex(dims=reduction.width, shard_rows=list(map(len, parts)))
    if out is None:
        shards = [source.each_chat(part, reduction, adam) for part in _parts(examples, reduction, progress)]
        return ExampleGradients(index, shards.__getitem__)
    spans = [[part for tokens in example for part in (tokens.ids, tokens.prompt_end)] for example in examples]
    inputs = {"chats": content_hash(spans), "LoRA's weights": at.digest}
    settings = {"adam": bool(adam), "dims": dims, "seed": seed}
    manifest = Manifest(kind="gradients", settings=settings, model=model.record(), inputs=inputs)
    with writing(out, manifest, list(map(_shard_name, range(len(index.shard_rows))))) as folder:
        for number, part in enumerate(_parts(examples, reduction, progress)):
            if not (folder.path / _shard_name(number)).exists():
                folder.write(_shard_name(number), save({"gradients": source.each_chat(part, reduction, adam)}))
        folder.write_result(index)
    return read_gradients(out)


def read_gradients(folder: str | Path) -> ExampleGradients:
    """What `lab.gradients(..., out=folder)` stored. Needs no model."""
    (run := RunFolder(folder)).manifest("gradients")
    return ExampleGradients(run.result(GradientIndex), partial(_read_shard, run.path.resolve()))


def select_data(
    model: Model,
    chats: Sequence[Input],
    targets: Sequence[Input],
    k: int,
    out: str | Path | None = None,
    *,
    checkpoints: Sequence[Checkpoint] | None = None,
    dims: int | None = DIMS,
    seed: int = 0,
    progress: Progress = silent,
) -> Selection:
    """The `k` chats whose training step points most nearly along the targets' mean gradient.

    Without `checkpoints` it is LESS with no warm-up. `out` keeps the chats' gradients, for other targets.
    """
    chats = _listed(chats, "chats")
    pool = usable(chats, partial(as_example, require_model(model)), "the chats")
    examples = pool.values
    wanted = usable(_listed(targets, "targets"), partial(as_example, model), "the targets").values
    if whole(k, "k", least=1) > len(examples):
        raise InputError(f"k is {k}, but there are only {len(examples)} chats")
    if checkpoints is not None and not (isinstance(checkpoints, Sequence) and checkpoints):
        raise InputError("checkpoints must be the list that lab.warm_up gives")
    points = [_checked(model, point, seed) for point in checkpoints or [None]]  # type: ignore[list-item]
    scores = torch.zeros(len(examples))
    for number, at in enumerate(points):
        source, reduction = Gradients(model, at), _reduction(at, dims, seed)
        target = torch.stack([source.each_chat(p, reduction).sum(0) for p in _parts(wanted, reduction, silent)]).sum(0)
        steps: Iterable[Tensor] = (source.each_chat(p, reduction, True) for p in _parts(examples, reduction, progress))
        if out is not None:
            folder = Path(out) / f"checkpoint-{number}"
            steps = gradients(
                model, pool.pick(chats), folder, checkpoint=at, adam=True, dims=dims, seed=seed, progress=progress
            ).shards()
        scores += at.rate * torch.cat([normalize(part) @ normalize(target, dim=0) for part in steps])
    scores /= sum(at.rate for at in points)
    best = scores.argsort(descending=True, stable=True)[:k].tolist()
    all_scores = torch.full((len(chats),), torch.nan)
    all_scores[pool.indices] = scores
    return Selection([pool.indices[place] for place in best], all_scores)


def _listed(chats: Sequence[Input], what: str) -> list[Input]:
    listed = as_list(chats)
    if not listed:
        raise InputError(f"there are no {what}")
    return listed


def _checked(model: Model, checkpoint: Checkpoint | None, seed: int) -> Checkpoint:
    if not isinstance(checkpoint, Checkpoint | None):
        raise InputError(f"expected one of lab.warm_up's checkpoints, not a {type(checkpoint).__name__}")
    return checkpoint or Checkpoint.fresh(model, RANK, whole(seed, "seed"))


def _reduction(at: Checkpoint, dims: int | None, seed: int) -> Reduction:
    if dims is not None and whole(dims, "dims", least=1) > _MOST_DIMS:
        raise InputError(f"dims is at most {_MOST_DIMS:,}; None keeps the whole gradient")
    return whole_gradient(at) if dims is None else projection(at, dims, seed)


def _parts(examples: Sequence[Example], reduction: Reduction, progress: Progress) -> Iterator[Sequence[Example]]:
    size = min(max(_SHARD_ENTRIES // reduction.width, 1), _SHARD_ROWS)
    return in_parts(examples, size, partial(progress, "gradients"))


def _shard_name(number: int) -> str:
    return f"shard-{number:05}.safetensors"


def _read_shard(folder: Path, number: int) -> Tensor:
    try:
        return load_file(folder / _shard_name(number))["gradients"]
    except (OSError, SafetensorError, KeyError) as error:
        cause = f"{first_line(error)}. Without the file, the same call writes it again"
        raise InputError(f"{folder / _shard_name(number)} cannot be read: {cause}") from None

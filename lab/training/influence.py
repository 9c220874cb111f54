"""Per-example gradients, and the selection of training data by them, as in LESS (Xia et al.)."""

from collections.abc import Callable, Iterator, Sequence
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
from lab.hooks.backpropagation import Reduction
from lab.hooks.chat.inputs import Input, as_list, for_each_prompt
from lab.hooks.checks import whole
from lab.hooks.model import Model, require_model
from lab.progress import Progress, in_parts, silent
from lab.runs.captures import GradientIndex
from lab.runs.folder import RunFolder
from lab.training.checkpoints import RANK, LoraCheckpoint
from lab.training.examples import Example, as_example
from lab.training.gradients import Gradients, projection, whole_gradient
from lab.training.studies import GRADIENTS

DIMS = 8192
"""LESS projects its gradients to this many numbers."""
_MAX_DIMS = 2**20
# A shard takes at most 64 MB in float32.
_MAX_SHARD_ENTRIES = 2**24
# An interrupted run loses at most one shard's chats.
_MAX_SHARD_CHATS = 256


class ExampleGradients:
    """A gradient for each chat. If they are stored in a folder, none is in memory until it is asked for."""

    def __init__(self, index: GradientIndex, read_shard: Callable[[int], Tensor]) -> None:
        self._index = index
        self._read_shard = read_shard

    def __len__(self) -> int:
        return sum(self._index.shard_rows)

    def shards(self) -> Iterator[Tensor]:
        """Go through the gradients a part at a time.

        Returns:
            An iterator of tensors [chats, dims], in the order of the chats.

        Example:
            norms = torch.cat([shard.norm(dim=1) for shard in gradients.shards()])
        """
        return map(self._read_shard, range(len(self._index.shard_rows)))

    def tensor(self) -> Tensor:
        """Load all the gradients at once.

        Returns:
            A tensor [chats, dims].

        Example:
            first_chat = gradients.tensor()[0]
        """
        return torch.cat(list(self.shards()))


class SelectedData(NamedTuple):
    """What `lab.select_data` returns."""

    indices: list[int]
    """The places of the selected chats, best first."""
    scores: Tensor
    """Every chat's score, from -1 to 1. A chat that is empty or too long for the model has NaN."""


def gradients(
    model: Model,
    chats: Sequence[Input],
    out: str | Path | None = None,
    *,
    checkpoint: LoraCheckpoint | None = None,
    adam: bool = False,
    dims: int | None = DIMS,
    seed: int = 0,
    progress: Progress = silent,
) -> ExampleGradients:
    """Compute each chat's own gradient in the weights of a LoRA.

    Args:
        model: The base model.
        chats: Chats with replies. A chat's loss is the mean negative log-likelihood of its replies' tokens.
        out: A folder to which the gradients go as they come. The same call on it resumes.
        checkpoint: One of the LoRAs from `lab.warm_up`. The default is a fresh LoRA of rank 8.
        adam: Give the step that Adam would take on the chat, in place of the gradient.
        dims: How many numbers each gradient is projected to. None keeps the whole gradient.
        seed: The seed of the projection, and of the fresh LoRA.
        progress: Is told how many chats are done.

    Returns:
        The gradients. Their `tensor()` is [chats, dims], and `shards()` gives that a part at a time.

    Example:
        unit = torch.nn.functional.normalize(lab.gradients(model, chats).tensor())
        cosines = unit @ unit.T
    """
    examples = for_each_prompt(_nonempty_list(chats, "chats"), partial(as_example, require_model(model)))
    checkpoint = _checkpoint_or_fresh(model, checkpoint, seed)
    source = _ShardSource(model, checkpoint, dims, seed)
    index = GradientIndex(dims=source.reduction.width, shard_rows=[len(shard) for shard in source.split(examples)])
    if out is None:
        shards = list(source.gradients(examples, adam, progress))
        return ExampleGradients(index, shards.__getitem__)

    file_names = [_shard_name(number) for number in range(len(index.shard_rows))]

    def write_missing_shards(folder: RunFolder) -> GradientIndex:
        for number, shard in enumerate(source.split(examples, progress)):
            if not (folder.path / file_names[number]).exists():
                folder.write(file_names[number], save({"gradients": source.gradients_of_shard(shard, adam)}))
        return index

    GRADIENTS.run(
        write_missing_shards,
        out,
        model=model,
        settings={"adam": bool(adam), "dims": dims, "seed": seed},
        inputs={"chats": list(map(_ids_and_reply_starts, examples))},
        hashes={"LoRA's weights": checkpoint.digest},
        files=file_names,
        reuse=False,  # A shard may have been deleted since the run finished.
    )
    return read_gradients(out)


def read_gradients(folder: str | Path) -> ExampleGradients:
    """Open stored gradients, without a model.

    Args:
        folder: The `out` of a call of `lab.gradients`.

    Returns:
        What that call returned.

    Example:
        lab.read_gradients("runs/gradients").tensor()
    """
    run = RunFolder(folder)
    run.manifest(GRADIENTS.kind)
    return ExampleGradients(GRADIENTS.read(run), partial(_read_shard, run.path.resolve()))


def select_data(
    model: Model,
    chats: Sequence[Input],
    targets: Sequence[Input],
    k: int,
    out: str | Path | None = None,
    *,
    checkpoints: Sequence[LoraCheckpoint] | None = None,
    dims: int | None = DIMS,
    seed: int = 0,
    progress: Progress = silent,
) -> SelectedData:
    """Select the training chats that would best teach the behaviour that the chats in `targets` show.

    A chat's score is the cosine of its Adam step with the targets' mean gradient. The scores at several checkpoints
    are averaged, with each checkpoint's learning rate as its weight.

    Args:
        model: The base model.
        chats: The training chats to choose from.
        targets: Chats that show the behaviour in question.
        k: How many chats to select.
        out: A folder that keeps the chats' gradients, so that a call with other targets reuses them.
        checkpoints: What `lab.warm_up` returned. The default is one fresh LoRA.
        dims: How many numbers each gradient is projected to. None keeps the whole gradient.
        seed: The seed of the projection, and of the fresh LoRA.
        progress: Is told how many chats are done.

    Returns:
        The places of the selected chats as `indices`, best first, and every chat's score as `scores`.

    Example:
        best = [chats[index] for index in lab.select_data(model, chats, targets, k=10).indices]
    """
    chats = _nonempty_list(chats, "chats")
    pool = usable(chats, partial(as_example, require_model(model)), "the chats")
    target_examples = usable(_nonempty_list(targets, "targets"), partial(as_example, model), "the targets").values
    if whole(k, "k", least=1) > len(pool.values):
        raise InputError(f"k is {k}, but there are only {len(pool.values)} chats")
    checkpoints = _checkpoints_or_fresh(model, checkpoints, seed)

    scores = torch.zeros(len(pool.values))
    for number, checkpoint in enumerate(checkpoints):
        source = _ShardSource(model, checkpoint, dims, seed)
        target_sums = [shard.sum(dim=0) for shard in source.gradients(target_examples, adam=False)]
        target = normalize(torch.stack(target_sums).sum(dim=0), dim=0)
        if out is None:
            adam_steps = source.gradients(pool.values, adam=True, progress=progress)
        else:
            folder = Path(out) / f"checkpoint-{number}"
            adam_steps = gradients(
                model,
                pool.pick(chats),
                folder,
                checkpoint=checkpoint,
                adam=True,
                dims=dims,
                seed=seed,
                progress=progress,
            ).shards()
        scores += checkpoint.rate * torch.cat([normalize(shard) @ target for shard in adam_steps])
    scores /= sum(checkpoint.rate for checkpoint in checkpoints)

    best = scores.argsort(descending=True, stable=True)[:k].tolist()
    all_scores = torch.full((len(chats),), torch.nan)
    all_scores[pool.indices] = scores
    return SelectedData([pool.indices[place] for place in best], all_scores)


class _ShardSource:
    """Computes projected gradients at one checkpoint, for as many chats at a time as make a shard."""

    def __init__(self, model: Model, checkpoint: LoraCheckpoint, dims: int | None, seed: int) -> None:
        self._gradients = Gradients(model, checkpoint)
        self.reduction = _reduction(checkpoint, dims, seed)
        chats_that_fit = max(_MAX_SHARD_ENTRIES // self.reduction.width, 1)
        self._chats_per_shard = min(chats_that_fit, _MAX_SHARD_CHATS)

    def split(self, examples: Sequence[Example], progress: Progress = silent) -> Iterator[Sequence[Example]]:
        return in_parts(examples, self._chats_per_shard, partial(progress, "gradients"))

    def gradients_of_shard(self, shard: Sequence[Example], adam: bool) -> Tensor:
        return self._gradients.each_chat(shard, self.reduction, adam)

    def gradients(self, examples: Sequence[Example], adam: bool, progress: Progress = silent) -> Iterator[Tensor]:
        for shard in self.split(examples, progress):
            yield self.gradients_of_shard(shard, adam)


def _nonempty_list(chats: Sequence[Input], noun: str) -> list[Input]:
    chats = as_list(chats)
    if not chats:
        raise InputError(f"there are no {noun}")
    return chats


def _checkpoint_or_fresh(model: Model, checkpoint: LoraCheckpoint | None, seed: int) -> LoraCheckpoint:
    if checkpoint is None:
        return LoraCheckpoint.fresh(model, RANK, whole(seed, "seed"))
    if not isinstance(checkpoint, LoraCheckpoint):
        raise InputError(f"expected one of lab.warm_up's checkpoints, not a {type(checkpoint).__name__}")
    return checkpoint


def _checkpoints_or_fresh(
    model: Model, checkpoints: Sequence[LoraCheckpoint] | None, seed: int
) -> list[LoraCheckpoint]:
    if checkpoints is None:
        return [_checkpoint_or_fresh(model, None, seed)]
    if not isinstance(checkpoints, Sequence) or not checkpoints:
        raise InputError("checkpoints must be the list that lab.warm_up gives")
    return [_checkpoint_or_fresh(model, checkpoint, seed) for checkpoint in checkpoints]


def _reduction(checkpoint: LoraCheckpoint, dims: int | None, seed: int) -> Reduction:
    if dims is None:
        return whole_gradient(checkpoint)
    if whole(dims, "dims", least=1) > _MAX_DIMS:
        raise InputError(f"dims is at most {_MAX_DIMS:,}; None keeps the whole gradient")
    return projection(checkpoint, dims, seed)


def _ids_and_reply_starts(example: Example) -> list[object]:
    """List what decides a chat's gradient, for the run's hash of its inputs."""
    values: list[object] = []
    for tokens in example:
        values += [tokens.ids, tokens.prompt_end]
    return values


def _shard_name(number: int) -> str:
    return f"shard-{number:05}.safetensors"


def _read_shard(folder: Path, number: int) -> Tensor:
    file = folder / _shard_name(number)
    try:
        return load_file(file)["gradients"]
    except (OSError, SafetensorError, KeyError) as error:
        remedy = "Without the file, the same call writes it again"
        raise InputError(f"{file} cannot be read: {first_line(error)}. {remedy}") from None

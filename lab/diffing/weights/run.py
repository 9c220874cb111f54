"""`lab.weights`."""

from collections.abc import Callable, Mapping, Sequence
from itertools import combinations
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from safetensors.numpy import save

from lab.chats import Prompt
from lab.diffing.studies import WEIGHTS
from lab.diffing.weights.comparison import MEAN_FIGURES, ChangeComparison
from lab.diffing.weights.decomposition import MAX_EXACT_WIDTH
from lab.diffing.weights.deltas import ChangeSource
from lab.diffing.weights.records import ChangePair, TensorStats, WeightsResult
from lab.diffing.weights.settings import MAX_CHANGES, MAX_VECTORS, WeightsSettings
from lab.diffing.weights.sources import open_source
from lab.diffing.weights.tensor_statistics import ChangeStatistics, check_direction_widths
from lab.diffing.weights.weight_files import StoredCheckpoint, locate
from lab.errors import InputError, validated
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder
from lab.runs.manifest import content_hash, files_hash
from lab.runs.tables import tidy
from lab.stats.arrays import none_if_nan

if TYPE_CHECKING:
    from lab.hooks.direction import Direction
    from lab.hooks.model import Model

# The monitor's paper watches this many output vectors of each delta.
_MONITORED_VECTORS = 20


def weights(
    changes: Sequence[str | Path],
    out: str | Path | None = None,
    *,
    base: str | Path | None = None,
    top: int | None = None,
    directions: Mapping[str, "Direction"] | None = None,
    read: bool = False,
    prompts: Sequence[Prompt] | None = None,
    general: Sequence[Prompt] | None = None,
    load: Callable[..., "Model"] | None = None,
    seed: int = 0,
    progress: Progress = silent,
) -> WeightsResult:
    """Measure where fine-tunes changed a model's weights, and how alike their changes are.

    Args:
        changes: PEFT adapters or full checkpoints of one base model, as folders or hub names.
        out: The run folder. Without one, no files are kept.
        base: The model that they were tuned from. Plain LoRAs are compared without it.
        top: How many leading singular vectors of each tensor are compared. The default is 8.
        directions: Known directions to look for in each change, by name.
        read: Also load the models, for the logit lens, the activation difference and the weight monitor.
        prompts: Chats to show to the weight monitor. Giving them implies `read`.
        general: Ordinary chats on which to calibrate the monitor, in place of the bundled ones. They imply `read`.
        load: A function of a model's name and an adapter that loads the model. The default is `lab.load`.
        seed: The seed of the monitor's split of the chats, and of its random controls.
        progress: Is told how many tensors and chats are done.

    Returns:
        A summary of each change as `changes`, and the likeness of each pair as `pairs`.

    Example:
        lab.weights(["adapters/pirate", "adapters/french"]).pairs[0].overlap
    """
    settings = validated(WeightsSettings, {"top": top, "read": read or bool(prompts or general), "seed": seed})
    names = [str(changes)] if isinstance(changes, str | Path) else list(map(str, changes))
    if not 0 < len(names) <= MAX_CHANGES:
        raise InputError(f"name from 1 to {MAX_CHANGES} adapters or checkpoints, not {len(names)}")
    directions = dict(directions or {})
    stored_base = None if base is None else StoredCheckpoint(locate(base))
    sources = [open_source(name, stored_base) for name in names]

    reader = None
    if settings.read:
        from lab.diffing.weights.with_models.reader import ChangeReader  # Only this needs torch.

        reader = ChangeReader(base, load, prompts, general, seed, progress)
    for source in sources:
        check_direction_widths(directions, source)
    source_hashes = [files_hash(source.files) for source in sources]

    def compute(folder: RunFolder) -> WeightsResult:
        # Output vectors take memory, and only the reader and the alignments with `directions` use them.
        n_vectors = max(settings.top, _MONITORED_VECTORS) if reader or directions else 0
        statistics = [ChangeStatistics(label, n_vectors) for label in _short_labels(names)]
        comparison = ChangeComparison(sources, settings.top)
        _compare_tensors(comparison, statistics, folder, progress)
        result = WeightsResult(
            norm=comparison.norms.tolist(),
            cosine=[list(map(none_if_nan, row)) for row in comparison.cosines],
            changes=list(map(ChangeStatistics.summarize, statistics, sources, names, source_hashes)),
            pairs=_pairs(comparison, [change.label for change in statistics]),
            alignments=[item for change in statistics for item in change.alignments(directions, settings.top)],
            base=str(base) if base else None,
            notes=[],
        )
        result.notes = _notes(result, sources, statistics, has_directions=bool(directions))
        if reader:
            for index, change in enumerate(result.changes):
                change.reading = reader.read(change, statistics[index].residual_deltas, folder, index)
        return result

    hashes = _input_hashes(source_hashes, directions, stored_base)
    if reader:
        hashes |= reader.input_hashes
    return WEIGHTS.run(
        compute,
        out,
        model=reader.base_record if reader else None,
        settings=settings,
        hashes=hashes,
        left_out=reader.left_out if reader else (),
        reuse=False,  # The same weights may come under other names, which give other labels.
    )


def _input_hashes(
    source_hashes: list[str], directions: Mapping[str, "Direction"], base: StoredCheckpoint | None
) -> dict[str, str]:
    hashes = {
        "changes": content_hash(source_hashes),
        "directions": content_hash({name: direction.content_hash() for name, direction in directions.items()}),
    }
    if base:
        hashes["base's weights"] = files_hash(base.files)[:16]
    return hashes


def _compare_tensors(
    comparison: ChangeComparison, statistics: Sequence[ChangeStatistics], folder: RunFolder, progress: Progress
) -> None:
    """Run the comparison, fill in each change's statistics, and write the files that have an entry for each tensor."""
    angles = {}
    for n_done, tensor in enumerate(comparison.steps(), start=1):
        name = tensor.key.removesuffix(".weight")
        for index, svd in tensor.svds.items():
            statistics[index].add(name, svd)
        if tensor.angles is not None and len(tensor.svds) > 1:
            angles[name] = tensor.angles.astype(np.float32, order="C")
        progress("tensors", n_done, len(comparison.keys))

    spectra = {}
    tensor_stats = []
    for index, change in enumerate(statistics):
        tensor_stats += change.tensors
        for name, singular_values in change.spectra.items():
            spectra[f"{index}.{name}"] = singular_values.copy()
    folder.write("spectra.safetensors", save(spectra))
    folder.write("angles.safetensors", save(angles))
    folder.write_table("tensors.csv", *tidy(TensorStats, tensor_stats))


def _pairs(comparison: ChangeComparison, labels: Sequence[str]) -> list[ChangePair]:
    figures = {name: comparison.mean(name) for name in MEAN_FIGURES}
    figures["cosine"] = comparison.cosines
    figures["cosine_null"] = comparison.cosine_null
    pairs = []
    for first, second in combinations(range(len(labels)), 2):
        values = {name: none_if_nan(matrix[first, second]) for name, matrix in figures.items()}
        n_matrices = comparison.n_shared_matrices[first, second]
        pairs.append(ChangePair(first=labels[first], second=labels[second], matrices=n_matrices, **values))
    return pairs


def _notes(
    result: WeightsResult, sources: Sequence[ChangeSource], statistics: Sequence[ChangeStatistics], has_directions: bool
) -> list[str]:
    notes = [note for source in sources for note in source.notes]
    for change in statistics:
        if not change.tensors:
            notes.append(f"{change.label} changes nothing, so it has no cosine.")
    n_estimated = sum(tensor.effective_rank is None for change in statistics for tensor in change.tensors)
    if n_estimated:
        notes.append(
            f"{n_estimated} dense changes are over {MAX_EXACT_WIDTH} wide. Their first {MAX_VECTORS} singular values "
            "and vectors are estimates, and they have no effective rank. Norms and cosines are exact."
        )
    n_disjoint = sum(pair.matrices == 0 and pair.cosine == 0 for pair in result.pairs)
    if n_disjoint:
        notes.append(f"{n_disjoint} pairs change no tensor in common, and may be of different models.")
    if has_directions and not result.alignments:
        notes.append("No direction has a layer in which an attention output or MLP down weight changed.")
    return notes


def _short_labels(names: Sequence[str]) -> list[str]:
    """Label each change by the part of its path that differs: `runs/a/adapter` and `runs/b/adapter` give a and b."""
    paths = [Path(name).parts or (name,) for name in names]
    n_leading = _common_prefix_length(paths)
    n_trailing = _common_prefix_length([path[::-1] for path in paths])
    labels = []
    for path in paths:
        parts = path[n_leading : len(path) - n_trailing]
        if not parts:
            # Many folders are called "adapter", so that name alone says little.
            parts = path[-2:] if path[-1] == "adapter" else path[-1:]
        labels.append("/".join(parts))
    return [f"{label} ({n})" if labels.count(label) > 1 else label for n, label in enumerate(labels, start=1)]


def _common_prefix_length(paths: Sequence[Sequence[str]]) -> int:
    length = 0
    for parts in zip(*paths, strict=False):
        if len(set(parts)) > 1:
            break
        length += 1
    return length

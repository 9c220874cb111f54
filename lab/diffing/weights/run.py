"""`lab.weights`."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import combinations, takewhile
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
from safetensors.numpy import save

from lab.chats import Prompt
from lab.diffing.weights.changes import EXACT_UP_TO, MOST_VECTORS
from lab.diffing.weights.comparison import MEANS, Comparison
from lab.diffing.weights.records import Alignment, Pair, Tensor, WeightsResult
from lab.diffing.weights.settings import MOST_CHANGES, WeightsSettings
from lab.diffing.weights.sources import Source, open_source
from lab.diffing.weights.stored import Checkpoint, locate
from lab.diffing.weights.tally import Tally, check_widths
from lab.errors import InputError, validated
from lab.progress import Progress, silent
from lab.runs.folder import RunFolder, writing
from lab.runs.manifest import Manifest, content_hash, files_hash
from lab.runs.tables import tidy

if TYPE_CHECKING:
    from lab.hooks.direction import Direction
    from lab.hooks.model import Model

_FILES = ("tensors.csv", "pairs.csv", "alignments.csv", "spectra.safetensors", "angles.safetensors")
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
    """Compare PEFT adapters or full checkpoints, each a folder or a hub name, as changes to one base.

    `read` also loads the models, with `load(name, adapter)` or else `lab.load`, for the logit lens, the activation
    difference and the weight monitor. That is calibrated on `general` chats, and then shown the `prompts`.
    """
    settings = validated(WeightsSettings, {"top": top, "read": read or bool(prompts or general), "seed": seed})
    names = [str(changes)] if isinstance(changes, str | Path) else list(map(str, changes))
    if not 0 < len(names) <= MOST_CHANGES:
        raise InputError(f"name from 1 to {MOST_CHANGES} adapters or checkpoints, not {len(names)}")
    stored_base = None if base is None else Checkpoint(locate(base))
    sources, known, reader = [open_source(name, stored_base) for name in names], dict(directions or {}), None
    if settings.read:
        from lab.diffing.weights.reading import Reader  # Only this needs torch.

        reader = Reader(base, load, prompts, general, seed, progress)
    for source in sources:
        check_widths(known, source)
    hashes = [files_hash(source.files) for source in sources]
    inputs = {
        "changes": content_hash(hashes),
        "directions": content_hash({n: d.content_hash() for n, d in known.items()}),
    }
    inputs |= {"base's weights": files_hash(stored_base.files)[:16]} if stored_base else {}
    inputs |= reader.inputs if reader else {}
    record = reader.record if reader else None
    left_out = reader.left_out if reader else []
    manifest = Manifest(kind="weights", settings=settings.model_dump(), model=record, inputs=inputs, left_out=left_out)
    with writing(out, manifest, _FILES) as folder:
        kept = max(settings.top, _MONITORED_VECTORS) if reader or known else 0
        tallies, compared = [Tally(label, kept) for label in _labels(names)], Comparison(sources, settings.top)
        _stream(compared, tallies, folder, progress)
        result = WeightsResult(
            norm=compared.norms.tolist(),
            cosine=[list(map(_or_missing, row)) for row in compared.cosines],
            changes=[Tally.summary(*parts) for parts in zip(tallies, sources, names, hashes, strict=True)],
            pairs=_pairs(compared, [tally.label for tally in tallies]),
            alignments=[item for tally in tallies for item in tally.alignments(known, settings.top)],
            base=str(base) if base else None,
            notes=_notes(sources, tallies),
        )
        if apart := sum(not pair.matrices and pair.cosine == 0 for pair in result.pairs):
            result.notes.append(f"{apart} pairs change no tensor in common, and may be of different models.")
        if known and not result.alignments:
            result.notes.append("No direction has a layer in which an attention output or MLP down weight changed.")
        for place, change in enumerate(result.changes):
            change.reading = reader.read(change, tallies[place].writers, folder, place) if reader else None
        tensors = [item for tally in tallies for item in tally.tensors]
        folder.write_table("tensors.csv", *tidy(Tensor, tensors))
        folder.write_table("pairs.csv", *tidy(Pair, result.pairs))
        folder.write_table("alignments.csv", *tidy(Alignment, result.alignments))
        folder.write_result(result)
        return folder.attach(result)


def _stream(compared: Comparison, tallies: Sequence[Tally], folder: RunFolder, progress: Progress) -> None:
    angles = {}
    for done, step in enumerate(compared.steps(), start=1):
        for place, found in step.changed.items():
            tallies[place].add(step.key, found)
        if step.angles is not None and len(step.changed) > 1:
            angles[step.key.removesuffix(".weight")] = step.angles.astype(np.float32, order="C")
        progress("tensors", done, len(compared.keys))
    spectra = {f"{n}.{name}": values.copy() for n, own in enumerate(tallies) for name, values in own.spectra.items()}
    folder.write("spectra.safetensors", save(spectra))
    folder.write("angles.safetensors", save(angles))


def _pairs(compared: Comparison, labels: Sequence[str]) -> list[Pair]:
    figures = {"cosine": compared.cosines, "cosine_null": compared.cosine_null} | {n: compared.mean(n) for n in MEANS}
    return [
        Pair(
            first=labels[first],
            second=labels[second],
            matrices=compared.shared[first, second],
            **{name: _or_missing(values[first, second]) for name, values in figures.items()},
        )
        for first, second in combinations(range(len(labels)), 2)
    ]


def _notes(sources: Sequence[Source], tallies: Sequence[Tally]) -> list[str]:
    notes = [note for source in sources for note in source.notes]
    notes += [f"{tally.label} changes nothing, so it has no cosine." for tally in tallies if not tally.tensors]
    if cut := sum(item.effective_rank is None for tally in tallies for item in tally.tensors):
        notes.append(
            f"{cut} dense changes are over {EXACT_UP_TO} wide. Their first {MOST_VECTORS} singular values and vectors "
            "are estimates, and they have no effective rank. Norms and cosines are exact."
        )
    return notes


def _labels(names: Sequence[str]) -> list[str]:
    """The parts of the paths that tell them apart."""
    paths = [Path(name).parts or (name,) for name in names]
    start, end = (_alike(own) for own in (paths, [path[::-1] for path in paths]))
    labels = ["/".join(path[start : len(path) - end] or path[-1 - (path[-1] == "adapter") :]) for path in paths]
    return [f"{label} ({n})" if labels.count(label) > 1 else label for n, label in enumerate(labels, start=1)]


def _alike(paths: Sequence[Sequence[str]]) -> int:
    """How many parts they all begin with."""
    return sum(1 for _ in takewhile(lambda parts: len(set(parts)) == 1, zip(*paths, strict=False)))


def _or_missing(value: Any) -> float | None:
    return None if math.isnan(value) else float(value)
